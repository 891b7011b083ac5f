"""Takes events, readings and an operator's commands, and keeps the node's findings and the state to save.

It does no I/O and reads no clock, so the same saved state, inputs, settings and times always give the same findings.
"""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.gpu import Vendor, XidsSeen
from exporter.core.snapshot import BusDevice, GpuStatus, Snapshot
from exporter.data_path.readings import DataPath
from exporter.doctor.readings import CudaStart
from exporter.health import causes, incidents, path_state, rails, startup, totals
from exporter.health.baseline import Baseline
from exporter.health.conditions import judge_conditions
from exporter.health.debounce import Debouncer, spacing_seconds
from exporter.health.events import EventCounter, KernelLineParser, LoggedEvent
from exporter.health.logged_faults import LoggedFaults
from exporter.health.rule import ConditionRule, GpuInput, NodeInput
from exporter.health.rules import GPU_CONDITIONS, NODE_CONDITIONS, RULES
from exporter.health.rules.rdma import rdma_port_flapping, rdma_port_slow
from exporter.health.rules.repeats import repeat_offender, repeated_incidents
from exporter.health.state import (
    AckedBy,
    EventCount,
    Finding,
    Health,
    LogBatch,
    State,
    Unread,
)
from exporter.health.trends import Trend

OFF_THE_BUS_EVENTS = ("79", "fell_off_bus", "reset_failed")
SMALLEST_CLOCK_STEP_SECONDS = 60


class Tracker:
    """Tracks the node's health through one run of the exporter.

    With `is_daemon` False, as in a command that takes only one reading, that reading is enough to confirm a fault.
    """

    def __init__(self, saved: State, boot_id: str, config: Config, now: Moment, *, is_daemon: bool) -> None:
        self.has_rebooted = startup.is_new_boot(saved, boot_id, now)
        self.has_kernel_log = False
        self.state = state = startup.restore(saved, boot_id, now)
        self._baseline = Baseline(state, on_forget=self._forget_readings)
        self._gpus, self._findings = self._baseline.gpus, self._baseline.findings
        self._parser = KernelLineParser(state)
        self._events = EventCounter()
        self._logged = LoggedFaults(state, self._findings, self._gpus)
        self.debouncer = Debouncer(self._findings, state, has_one_reading=not is_daemon)
        self._path = rails.view_of(DataPath(), state.path, config, len(state.gpus), state.findings)
        self._path_trend = Trend()
        self._unread: list[Unread] = []
        self._is_daemon = is_daemon
        self._has_had_reading = self._was_unknown = False
        self._last_step_at = now
        self._last_incident_of_earlier_runs = state.last_incident
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        self._config = config
        self._events.match_seconds = 2 * config.sampling.idle_interval + 30

    @property
    def health(self) -> Health:
        return Health(self.state, self.debouncer.pending, (*self._unread, *self._logged.broken_rules.values()))

    def paused_until(self, now: Moment) -> float:
        """Returns the end of the pause on the wall clock, or 0 if there is none."""
        end = self.state.paused_until_boot_seconds
        return now.wall_seconds_at(end) if end is not None and end > now.boot_seconds else 0

    # Events

    def add_log(self, batch: LogBatch, now: Moment) -> bool:
        """Queues the events in these kernel lines, and returns True if there were any."""
        events = self._parser.events_in(batch, now)
        self.add_events(events)
        return bool(events)

    def add_events(self, events: Iterable[LoggedEvent]) -> None:
        """Queues events that have been found in a kernel log."""
        for event in events:
            self._events.add_logged(event)

    def add_xids(self, gpu: str, seen: XidsSeen, now: Moment) -> bool:
        """Queues the Xids that NVML has reported, and returns True if any is new."""
        return self._events.add_totals(gpu, seen, now)

    def lost_gpus(self, bus: Mapping[str, BusDevice]) -> dict[str, Vendor]:
        """Returns the GPUs that left the bus before this run, and that are known only from the kernel log."""
        if self._has_had_reading:
            return {}
        fallen = [gpu for gpu, event in self._events.waiting() if event in OFF_THE_BUS_EVENTS and gpu not in bus]
        vendors = {device.vendor for device in bus.values()}
        # The line does not name the vendor. If there are more such addresses than GPUs, the log is another machine's.
        return dict.fromkeys(fallen, vendors.pop()) if len(vendors) == 1 and len(set(fallen)) <= len(bus) else {}

    def apply_events(self, now: Moment) -> None:
        """Judges the queued events with no reading. They stay queued until the first reading has found the GPUs."""
        if self._has_had_reading:
            self._begin_step(now)
            self._judge_events([], now)
            self._end_step(now)

    def _judge_events(self, unlogged: Iterable[EventCount], now: Moment) -> None:
        events = [*self._events.take(set(self._gpus), now), *unlogged]
        self.state = self._parser.with_position(self.state)
        if self.has_kernel_log and not self._parser.is_behind:
            self._set(log_read_at_boot_seconds=now.boot_seconds, has_read_log=True)
        self._logged.count(events)
        for address in self._gpus:
            self._baseline.apply_reset(address, self._logged.reset_logged_at(address), now)
        self._logged.judge(events, self._path, self._config, now, paused=bool(self.paused_until(now)))

    # Readings

    def apply_reading(self, snapshot: Snapshot, now: Moment) -> None:
        """Judges a reading, and the queued events. In a pause a Snapshot shows only which GPUs are on the bus."""
        self._begin_step(now)
        self._has_had_reading = True
        for gpu in snapshot.gpus:
            if (reading := gpu.reading or gpu.late_reading) and reading.xids_seen:
                self.add_xids(gpu.address, reading.xids_seen, now)
        for address in self._gpus.keys() - {gpu.address for gpu in snapshot.gpus}:
            self._baseline.exclude(address, snapshot, now)
        snapshot = replace(snapshot, gpus=tuple(self._baseline.identify(gpu, snapshot, now) for gpu in snapshot.gpus))
        if snapshot.paused_until_seconds:
            self.debouncer.interrupt()
            self._path = self._path._replace(past=path_state.in_a_pause(self._path.past))
            self._judge_events([], now)
            self._end_step(now)
            return
        self._update_path(snapshot, now)
        # A scheduler keeps its drain for as long as the verdict is unknown.
        may_be_drained = self._was_just_drained(now) or self._was_unknown
        self.debouncer.begin_reading(now, self._config, may_be_drained=may_be_drained)
        self._judge_events([] if self.has_kernel_log else self._logged.unlogged_events(snapshot, now), now)
        self._logged.apply_reading(snapshot, self._path, self.debouncer.elapsed_seconds, self._config, now)
        self._judge_conditions(snapshot, now)
        self._end_step(now)
        self._judge_repeat_offenders(snapshot, now)
        self._was_unknown = bool(self._unread) or any(gpu.failure for gpu in snapshot.gpus)
        self._end_drain_if_verdict_is_good(now)

    def _end_drain_if_verdict_is_good(self, now: Moment) -> None:
        is_unknown = self._was_unknown or self.debouncer.pending or self._parser.is_behind or self.paused_until(now)
        if self._has_had_reading and not (is_unknown or self.state.is_drained):
            self._findings.totals = totals.after_good_verdict(self._findings.totals)
            self._set(totals=self._findings.totals)

    def _judge_conditions(self, snapshot: Snapshot, now: Moment) -> None:
        self._unread = [Unread(why) for why in rails.failed_readings(self._path)]
        for gpu in snapshot.gpus:
            self._baseline.record_reading(gpu, self._config, now)
        for gpu in snapshot.gpus:
            self._ask(GPU_CONDITIONS, self._inputs(gpu, snapshot), now)
        inputs = NodeInput(config=self._config, path=self._path, snapshot=snapshot, trend=self._path_trend)
        self._ask(NODE_CONDITIONS, inputs, now)
        if self._awaits_cuda(snapshot, now):
            self._unread.append(Unread("it is not yet confirmed that CUDA starts"))

    def _judge_repeat_offenders(self, snapshot: Snapshot, now: Moment) -> None:
        """Runs `repeat_offender`.

        It comes last, because every GPU's findings are needed to tell what caused an incident.
        """
        if self.state.findings or self.state.entries:
            for gpu in snapshot.gpus:
                own = incidents.incidents_of(self.state, gpu.address)
                self._ask([repeat_offender], replace(self._inputs(gpu, snapshot), incidents=own), now)
            self._end_step(now)

    def _ask(self, rules: Iterable[ConditionRule], inputs: NodeInput, now: Moment) -> None:
        self._unread += judge_conditions(rules, inputs, self._findings, self.debouncer, now)

    def _forget_readings(self, address: str) -> None:
        self._logged.counts.pop(address, None)
        self.debouncer.forget(address)

    def _update_path(self, snapshot: Snapshot, now: Moment) -> None:
        reading, config = snapshot.find(DataPath), self._config
        past = self._path.past
        if reading:
            past = path_state.after_reading(past, reading, config, now.boot_seconds, spacing_seconds(config))
        self._path = rails.view_of(reading or DataPath(), past, config, snapshot.card_count, self.state.findings)
        trend = self._path_trend
        if reading and trend.is_due(now.boot_seconds, spacing_seconds(config)):
            counters = dict(rails.counters_of(self._path))
            # A port may spend days in a pod, where it cannot be read, so it is not known when its counters grew.
            trend = trend.keeping(counters)
            self._path_trend = trend.counted(counters.items(), now.boot_seconds, config.health.window)

    def _inputs(self, gpu: GpuStatus, snapshot: Snapshot) -> GpuInput:
        return GpuInput(
            config=self._config,
            path=self._path,
            snapshot=snapshot,
            trend=self._baseline.trends.get(gpu.address, Trend()),
            gpu=gpu,
            remembered=self._gpus,
            event_counts=self._logged.counts[gpu.address],
        )

    def _was_just_drained(self, now: Moment) -> bool:
        drained_at = self.state.drained_at_boot_seconds
        return drained_at is not None and now.boot_seconds - drained_at <= self._config.health.window

    def _awaits_cuda(self, snapshot: Snapshot, now: Moment) -> bool:
        """Returns True if the node has just been drained, and `cuInit` has yet to be tried."""
        if not (self._is_daemon and self._config.doctor.cuda_init and self._was_just_drained(now)):
            return False
        return snapshot.find(CudaStart) is None and any(gpu.vendor == "nvidia" and gpu.reading for gpu in snapshot.gpus)

    # An operator's commands

    def pause(self, seconds: float, now: Moment) -> None:
        """Begins a pause. If one is already in effect, the later end time applies."""
        self._findings.drains.record_possible_reset()
        self.apply_events(now)
        end = max(now.boot_seconds + seconds, self.state.paused_until_boot_seconds or 0)
        self._set(paused_until_seconds=now.wall_seconds_at(end), paused_until_boot_seconds=end)
        self.debouncer.interrupt()

    def resume(self, now: Moment) -> None:
        self.apply_events(now)
        self._set(paused_until_seconds=0, paused_until_boot_seconds=None)

    def record_reset(self, addresses: Iterable[str], began_at_boot_seconds: float, now: Moment) -> None:
        """Records a successful reset of these GPUs. It clears only what was last seen before it began."""
        self.apply_events(now)
        for address in addresses:
            if address in self._gpus:
                self._baseline.apply_reset(address, began_at_boot_seconds, now)
        self.apply_events(now)

    def acknowledge(self, gpu: str | None, name: str | None, acked_by: AckedBy, now: Moment) -> list[Finding]:
        """Ends the open findings that match, and returns them. None matches any address, or any name."""
        self._begin_step(now)
        ended = []
        # `repeat_offender` comes last, since a false alarm may withdraw it.
        for finding in sorted(self.state.open_findings, key=lambda finding: finding.name == repeat_offender.name):
            is_withdrawn = self._findings.get(finding.name, finding.gpu) is None
            if is_withdrawn or not _is_about(finding, gpu) or name not in (None, finding.name):
                continue
            ended.append(finding)
            self._findings.acknowledge(finding, acked_by, now)
            self._forget_past_readings(finding)
            if acked_by.is_false_alarm and (offender := self._unfounded_repeat_offender(finding.gpu)):
                ended.append(offender)
                self._findings.end(offender, "false_alarm", now, by_a_person=True)
                self._findings.record_ack(offender, acked_by, now)
        self._end_step(now)
        self._end_drain_if_verdict_is_good(now)
        return ended

    def _unfounded_repeat_offender(self, address: str) -> Finding | None:
        """Returns the GPU's open `repeat_offender` finding, if the incidents that now count are too few for it."""
        offender = self._findings.get(repeat_offender.name, address)
        if offender is None or not offender.is_open:
            return None
        state = replace(self.state, findings=tuple(self._findings), entries=self._findings.entries)
        if any(repeated_incidents(incidents.incidents_of(state, address).starts, self._config)):
            return None
        return offender

    def _forget_past_readings(self, finding: Finding) -> None:
        """Forgets the past readings that would open an acknowledged finding again at once."""
        rule, path, trends = RULES[finding.name], self._path, self._baseline.trends
        if rule is rdma_port_slow:
            self._path = path._replace(past=path_state.without_speeds(path.past, finding.tracking.parts))
        elif rule is rdma_port_flapping:
            self._path = path._replace(past=path_state.without_drops(path.past))
        elif isinstance(rule, ConditionRule) and not finding.gpu:
            self._path_trend = self._path_trend.without(rule.signals)
        elif isinstance(rule, ConditionRule) and finding.gpu in trends:
            trends[finding.gpu] = trends[finding.gpu].without(rule.signals)

    def forget_gpu(self, address: str, acked_by: AckedBy, now: Moment) -> None:
        """Ends the findings of a GPU that was removed on purpose. A repeat offender stays one if it is put back."""
        self._begin_step(now)
        for finding in self._findings.of(address):
            self._findings.end(finding, "removal", now, by_a_person=True)
            if finding.is_open and finding.name != repeat_offender.name:
                self._findings.record_ack(finding, acked_by, now)
        self._baseline.forget(address)
        self._end_step(now)

    def forget_device(self, address: str, acked_by: AckedBy, now: Moment) -> bool:
        """Stops expecting the RDMA card or NVSwitch at this address. Returns False if none was remembered."""
        past = path_state.without_device(self._path.past, address)
        if past == self._path.past:
            return False
        self._begin_step(now)
        self._path = self._path._replace(past=past)
        for finding in self.state.open_findings:
            if _is_about(finding, address):
                self._findings.record_ack(finding, acked_by, now)
        self._end_step(now)
        return True

    # The state

    def _begin_step(self, now: Moment) -> None:
        """Records the time, and corrects the dates of this run's incidents if the wall clock has been stepped."""
        if self.state.is_drained:
            self._set(drained_at_boot_seconds=now.boot_seconds)
        step = now.wall_seconds - self._last_step_at.wall_seconds_at(now.boot_seconds)
        self._last_step_at = now
        if abs(step) >= SMALLEST_CLOCK_STEP_SECONDS:
            self.state = incidents.after_clock_step(self.state, step, self._last_incident_of_earlier_runs)

    def _end_step(self, now: Moment) -> None:
        """Numbers the incidents, and puts together the state."""
        gpu_count = sum(not gpu.identity.is_integrated for gpu in self._gpus.values())
        findings, last_incident = incidents.numbered(
            list(self._findings), self.state.findings, gpu_count, self.state.last_incident, now
        )
        findings = causes.with_first_faults(findings, self.state.findings, now)
        for finding in findings:
            self._findings.store(finding, now)
        self._findings.drains.update(findings, now)
        self._findings.totals = totals.after_step(self._findings.totals, findings, now)
        self._set(
            drains=self._findings.drains.all,
            totals=self._findings.totals,
            gpus=dict(self._gpus),
            excluded_gpus=dict(self._baseline.excluded),
            path=self._path.past,
            event_counts=tuple(self._logged.all_counts()),
            findings=tuple(findings),
            entries=self._findings.entries,
            last_incident=last_incident,
            running_at_boot_seconds=now.boot_seconds,
            cleared_at_boot_seconds=self.debouncer.cleared_at,
        )

    def _set(self, **fields: object) -> None:
        self.state = replace(self.state, **fields)


def _is_about(finding: Finding, address: str | None) -> bool:
    return address in (None, finding.gpu, *(part.partition("/")[0] for part in finding.tracking.parts))
