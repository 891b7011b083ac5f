"""Opens findings for Xids and kernel messages, and ends them after a reset or after `health.quiet_time`.

A GPU counts as reset only if `gpunode-exporter reset` succeeded, its driver was loaded or bound again, or amdgpu logged
a reset that a person requested. All times are on the boot clock.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.kernel_event import (
    DRIVER_LOADED,
    RESET,
    RESET_BY_DRIVER,
    RESET_BY_USER,
    RESET_FAILED,
    RESET_SUCCEEDED,
)
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.gpus.nvidia.nvrm_messages import RESET_REQUIRED
from exporter.gpus.vendors import VENDORS
from exporter.health.events import USER_RESET_DONE
from exporter.health.findings import Findings
from exporter.health.rails import PathView
from exporter.health.rule import HEALTHY, Answer, EventInput, EventRule, Fault, Rule, ask
from exporter.health.rules import GPU_EVENT_RULES, NODE_EVENT_RULES, RULES
from exporter.health.rules.logged import EVENTS
from exporter.health.state import NEVER, EventCount, Finding, RememberedGpu, State, Unread

NODE_FINDINGS = {rule.name for rule in NODE_EVENT_RULES}
OLD_FAULT_EVIDENCE = ", logged before the exporter first ran"
OLD_FAULT_STEP = (
    "If this was repaired since, run gpunode-exporter ack {which}. If not, drain the node and run "
    "gpunode-exporter reset {gpus}, or reboot."
)


class LoggedFaults:
    """Counts the events of this boot, and keeps the event rules' findings up to date."""

    def __init__(self, state: State, findings: Findings, gpus: Mapping[str, RememberedGpu]) -> None:
        self.counts: defaultdict[str, dict[str, EventCount]] = defaultdict(dict)  # by GPU and event
        for count in state.event_counts:
            self.counts[count.gpu][count.event] = count
        self.broken_rules: dict[str, Unread] = {}  # their events may be lost, so this lasts until a restart
        self._findings = findings
        self._gpus = gpus
        self._is_first_log_read = not state.has_read_log

    def all_counts(self) -> Iterator[EventCount]:
        for _, counts in sorted(self.counts.items()):
            yield from (count for _, count in sorted(counts.items()))

    def count(self, events: Iterable[EventCount]) -> None:
        for event in events:
            before = self.counts[event.gpu].get(event.event)
            self.counts[event.gpu][event.event] = replace(event, count=event.count + (before.count if before else 0))

    def unlogged_events(self, snapshot: Snapshot, now: Moment) -> Iterator[EventCount]:
        """Yields an event for each rise in amdgpu's count of fatal errors, for use when the kernel log is not read."""
        for gpu in snapshot.gpus:
            known = self._gpus[gpu.address]
            if gpu.reading and known.fatal_errors is not None and (gpu.reading.fatal_errors or 0) > known.fatal_errors:
                # Date it at the previous reading, because a GPU cannot be read between such an error and its reset.
                at = known.read_at_boot_seconds
                yield EventCount(gpu.address, "ras_fatal", 1, now.wall_seconds_at(at), at)

    def reset_logged_at(self, address: str) -> float:
        """Returns when the kernel last logged a user's reset of this GPU, or the loading of its driver."""
        times = [self._logged_at(address, USER_RESET_DONE), self._logged_at(address, DRIVER_LOADED)]
        if self._gpus[address].vendor == "nvidia":
            times.append(self._logged_at("", DRIVER_LOADED))  # NVIDIA's line names no GPU.
        return max(times)

    def judge(self, events: Iterable[EventCount], path: PathView, config: Config, now: Moment, *, paused: bool) -> None:
        """Runs the event rules on new events, and again on those of existing findings, as the config may be new."""
        new_events: defaultdict[str, dict[str, float]] = defaultdict(dict)
        for event in events:
            if event.event != RESET or not self._is_expected_reset(event, paused=paused):
                is_the_nodes = event.event in EVENTS and EVENTS[event.event].finding in NODE_FINDINGS
                new_events["" if is_the_nodes else event.gpu][event.event] = event.last_at_boot_seconds
        addresses = dict.fromkeys(new_events)
        for finding in self._logged_findings():
            addresses[finding.gpu] = None
            cleared_at = self._cleared_at(RULES[finding.name], finding.gpu, finding.tracking.events)
            if finding.tracking.last_seen_boot_seconds <= cleared_at:
                self._findings.end(finding, "reset", now)
        for address in sorted(addresses, key=lambda address: not address):
            if not address and self._has_gpu_that_needs_a_reset():
                # The line names no GPU, so assume that it is about the GPU that already needs a reset.
                new_events[address].pop(RESET_REQUIRED, None)
            # A changed action can move an Xid from one finding to another.
            open_events = [event for own in self._findings.of(address) if own.is_open for event in own.tracking.events]
            inputs = EventInput(config=config, path=path, events=tuple(open_events))
            for rule in GPU_EVENT_RULES if address else NODE_EVENT_RULES:
                self._apply(rule, address, inputs, new_events[address], now)

    def apply_reading(
        self, snapshot: Snapshot, path: PathView, elapsed_seconds: float, config: Config, now: Moment
    ) -> None:
        """Adds to the quiet time of each logged finding whose GPU was read, and ends those that have had enough.

        A fault that was logged before the exporter first ran is only watched. It gets its full action here if the first
        reading shows that the GPU is still faulty.
        """
        gpus_at = {gpu.address: (gpu,) for gpu in snapshot.gpus}
        for finding in self._logged_findings():
            rule, tracking = RULES[finding.name], finding.tracking
            gpus = gpus_at.get(finding.gpu, ()) if finding.gpu else snapshot.gpus
            is_undecided = tracking.predates_exporter and not tracking.clean_readings
            if is_undecided and any(_shows_a_fault(gpu, self.counts[gpu.address]) for gpu in gpus):
                self._findings.store(replace(finding, tracking=replace(tracking, predates_exporter=False)), now)
                self.judge([], path, config, now, paused=False)
                continue
            if (finding.gpu or is_undecided) and not all(gpu.reading for gpu in gpus):
                continue
            tracking = replace(
                tracking,
                clean_readings=tracking.clean_readings + 1,
                clean_seconds=tracking.clean_seconds + elapsed_seconds,
            )
            ends_when_quiet = rule.ending == "quiet" or tracking.predates_exporter
            if ends_when_quiet and tracking.clean_seconds >= config.health.quiet_time:
                self._findings.end(finding, "quiet time", now)
            else:
                self._findings.store(replace(finding, tracking=tracking), now)

    def _apply(
        self, rule: EventRule, address: str, inputs: EventInput, new_events: Mapping[str, float], now: Moment
    ) -> None:
        finding, config = self._findings.get(rule.name, address), inputs.config
        new = {event: at for event, at in new_events.items() if at > self._cleared_at(rule, address, [event])}
        events = tuple(dict.fromkeys([*(finding.tracking.events if finding else ()), *inputs.events, *new]))
        answer: Answer = HEALTHY
        if rule.is_enabled(config):
            if not events:
                return
            answer = ask(rule, replace(inputs, finding=finding, events=events))
        if isinstance(answer, Fault):
            times = [new[event] for event in answer.events if event in new]
            if finding is None:
                finding = self._opened(rule, address, answer, times or [now.boot_seconds], config, now)
            elif times:
                finding = self._findings.with_fault(finding, answer, config, now.at(max(times)))
            if finding:
                self._findings.store(_with_current_action(finding, rule, answer, config), now)
        elif answer is HEALTHY and finding:
            self._findings.suspend(finding, "config", now)
        elif isinstance(answer, Unread):
            self.broken_rules[rule.name] = answer

    def _opened(
        self, rule: EventRule, address: str, fault: Fault, times: list[float], config: Config, now: Moment
    ) -> Finding | None:
        """Returns the finding for a fault that was logged at these times, or None if it is too old and mild."""
        is_old = now.boot_seconds - max(times) > config.health.backlog
        drains = takes_out_of_service(rule.action_for(fault.action, config))
        if is_old and not drains and rule.ending == "quiet":
            return None
        # Somebody may have reset the GPU by hand before the exporter was installed.
        predates_exporter = is_old and drains and rule.ends_with_reset and self._is_first_log_read
        age_seconds = 0 if predates_exporter else now.boot_seconds - min(times)
        finding = self._findings.new_finding(rule, address, now, age_seconds)
        finding = self._findings.with_fault(finding, fault, config, now.at(max(times)))
        return replace(finding, tracking=replace(finding.tracking, predates_exporter=predates_exporter))

    def _cleared_at(self, rule: Rule, address: str, events: Iterable[str]) -> float:
        """Returns the time up to which resets have cleared these events of a rule, or NEVER."""
        if not rule.ends_with_reset:
            return NEVER
        if not address:
            return min(map(self._cleared_on_node_at, events), default=NEVER)
        reset_at = self._gpus[address].reset_at_boot_seconds
        if rule.name == RESET_FAILED:
            # Any successful reset clears a failed one, whoever started it.
            return max(reset_at, self._logged_at(address, RESET_SUCCEEDED))
        return reset_at

    def _cleared_on_node_at(self, event: str) -> float:
        """Returns the time up to which resets have cleared an event of the whole node.

        Each GPU that logged it must have been reset since. If it names none, all of that driver's GPUs must have been.
        """
        resets = {address: gpu.reset_at_boot_seconds for address, gpu in self._gpus.items()}
        if reporters := [address for address in resets if event in self.counts[address]]:
            is_cleared = all(self._logged_at(address, event) <= resets[address] for address in reporters)
            return math.inf if is_cleared else NEVER
        vendors = [vendor for vendor, row in VENDORS.items() if EVENTS.get(event) in row.kernel_events]
        return min((resets[address] for address, gpu in self._gpus.items() if gpu.vendor in vendors), default=NEVER)

    def _is_expected_reset(self, reset: EventCount, *, paused: bool) -> bool:
        """Returns True if this amdgpu reset must not raise `driver_recovered`.

        Either a more exact event already covers it, or it happened while the exporter was paused.
        """
        exact_times = (self._logged_at(reset.gpu, event) for event in (RESET_BY_USER, RESET_BY_DRIVER))
        return paused or reset.last_at_boot_seconds in exact_times

    def _has_gpu_that_needs_a_reset(self) -> bool:
        findings = [finding for finding in self._findings if finding.name in ("xid_serious", "recovery_action")]
        return any(finding.drains and finding.action in ("reset", "reboot") for finding in findings)

    def _logged_at(self, address: str, event: str) -> float:
        count = self.counts[address].get(event)
        return count.last_at_boot_seconds if count else NEVER

    def _logged_findings(self) -> Iterator[Finding]:
        for finding in self._findings:
            if isinstance(RULES[finding.name], EventRule) and (not finding.gpu or finding.gpu in self._gpus):
                yield finding


def _with_current_action(finding: Finding, rule: EventRule, fault: Fault, config: Config) -> Finding:
    """Returns the finding with the action, evidence and advice that its events call for under this config."""
    action, evidence, next_step = rule.action_for(fault.action, config), fault.evidence, fault.next_step
    if finding.tracking.predates_exporter:
        action, evidence = "watch", evidence + OLD_FAULT_EVIDENCE
        next_step = OLD_FAULT_STEP.format(
            which=f"{finding.gpu} --finding {rule.name}".strip(), gpus=finding.gpu or "--all"
        )
    tracking = replace(finding.tracking, own_action=fault.action, events=fault.events, next_step=next_step)
    return replace(finding, action=action, evidence=evidence, level=fault.level, suspended=False, tracking=tracking)


def _shows_a_fault(gpu: GpuStatus, counts: Mapping[str, EventCount]) -> bool:
    """Returns True if the GPU asks for a recovery, or fails to answer for a cause that is not the exporter's."""
    if gpu.reading:
        return gpu.reading.recovery_action not in (None, "none")
    if "probe_failed" in counts:
        return True
    if gpu.failure is None or gpu.failure.origin != "target":
        return False
    return gpu.failure.reason not in ("no_permission", "not_found", "unsupported", "unknown_table")
