"""Opens and ends findings, reading by reading."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from exporter.config.schema import HealthSettings
from exporter.findings.catalogue import GPU_RULES, NODE_RULES, RULES
from exporter.findings.interconnect import links_up
from exporter.findings.rule import Case, Evidence, NotKnown, Rule
from exporter.findings.trends import Trend
from exporter.readings.gpu import Identity
from exporter.readings.health import STATE_VERSION, Finding, PastFinding, RememberedGpu, State, Tally
from exporter.readings.snapshot import GpuStatus, Snapshot

HISTORY_PER_GPU = 20
HISTORY_GPUS = 64
THE_NODE = GpuStatus("", "nvidia", Identity())


class Ledger:
    """`readings_to_confirm` is how many in a row must show a condition. A daemon can afford to doubt the first."""

    def __init__(self, saved: State, boot_id: str, readings_to_confirm: int) -> None:
        self._boot_id = boot_id
        self._readings_to_confirm = readings_to_confirm
        self._gpus = dict(saved.gpus)
        self._tallies = {(tally.gpu, tally.event): tally for tally in saved.tallies}
        self._findings = {(finding.name, finding.gpu): finding for finding in saved.findings if finding.name in RULES}
        self._history = dict(saved.history)
        self._trends: defaultdict[str, Trend] = defaultdict(Trend)
        # Conditions that hold and are no finding yet: since when, on the monotonic clock, and in how many readings.
        self._pending: dict[tuple[str, str], tuple[float, int]] = {}
        self._has_advanced = False
        # For each GPU: when its energy counter was last seen going on, and how many readings since have been lower.
        self._energy_marks: dict[str, tuple[float, int]] = dict.fromkeys(self._gpus, (time.time(), 0))
        if saved.boot_id != boot_id:
            self._end(_ends_with_a_reset, "reboot")
            self._tallies.clear()
            self._gpus = {address: RememberedGpu(gpu.vendor, gpu.identity) for address, gpu in self._gpus.items()}

    @property
    def state(self) -> State:
        return State(
            STATE_VERSION,
            self._boot_id,
            gpus=dict(self._gpus),
            tallies=tuple(tally for _, tally in sorted(self._tallies.items())),
            findings=tuple(self._findings.values()),
            history=dict(self._history),
        )

    def advance(self, snapshot: Snapshot, events: Iterable[Tally], settings: HealthSettings) -> None:
        new_events: defaultdict[str, dict[str, Tally]] = defaultdict(dict)
        addresses = {gpu.address for gpu in snapshot.gpus}
        for event in (event for event in events if event.gpu in addresses):
            before = self._tallies.get((event.gpu, event.event))
            self._tallies[event.gpu, event.event] = replace(event, count=event.count + (before.count if before else 0))
            # What happened long before the exporter first looked has probably been dealt with.
            if snapshot.taken_at_seconds - event.last_at_seconds <= settings.backlog:
                new_events[event.gpu][event.event] = event
        for address in self._gpus.keys() - addresses:
            self.forget_gpu(address)
        for gpu in (THE_NODE, *snapshot.gpus):
            remembered = self._remember(gpu, settings) if gpu.address else RememberedGpu(gpu.vendor, gpu.identity)
            case = Case(gpu, snapshot, remembered, self._trends[gpu.address], new_events[gpu.address], settings, 0)
            for rule in GPU_RULES if gpu.address else NODE_RULES:
                # While paused nothing is read, so only events can be judged.
                if not snapshot.paused_until_seconds or rule.ending == "reset":
                    self._apply(rule, case)
        self._has_advanced = True

    def acknowledge(self, gpu: str | None, name: str | None) -> list[Finding]:
        chosen = [it for it in self.state.open_findings if gpu in (None, it.gpu) and name in (None, it.name)]
        self._end(chosen.__contains__, "ack")
        for finding in chosen:
            self._trends[finding.gpu].forget()
            if RULES[finding.name].ending == "clears":
                self._findings[finding.name, finding.gpu] = replace(finding, acknowledged=True)
        return chosen

    def forget_gpu(self, address: str) -> None:
        self._end(lambda finding: finding.gpu == address, "removal")
        self._gpus.pop(address, None)
        self._trends.pop(address, None)
        self._tallies = {key: tally for key, tally in self._tallies.items() if tally.gpu != address}

    def forget_pending(self) -> None:
        self._pending.clear()

    def _remember(self, gpu: GpuStatus, settings: HealthSettings) -> RememberedGpu:
        known = self._gpus.get(gpu.address) or RememberedGpu(gpu.vendor, gpu.identity)
        if reading := gpu.reading:
            if known.identity.uuid and gpu.identity.uuid and known.identity.uuid != gpu.identity.uuid:
                self.forget_gpu(gpu.address)
                known = RememberedGpu(gpu.vendor, gpu.identity)
            energy = self._follow_energy(gpu.address, known.energy_joules, reading.energy_joules_total)
            known = RememberedGpu(gpu.vendor, gpu.identity, energy, max(known.most_links_up, links_up(reading)))
            self._trends[gpu.address].follow(reading, time.monotonic(), settings.window)
        self._gpus[gpu.address] = known
        return known

    def _follow_energy(self, address: str, before: float, now: float | None) -> float:
        """A counter that has started again shows a reset. What was logged since it was last seen may be newer."""
        seen_at, readings_lower = self._energy_marks.get(address, (0, 0))
        if now is None:
            return before
        if now < before:
            if readings_lower + 1 < self._readings_to_confirm:
                self._energy_marks[address] = seen_at, readings_lower + 1
                return before
            self._end(
                lambda it: (
                    it.gpu == address
                    and _ends_with_a_reset(it)
                    and (it.acknowledged or it.last_seen_seconds <= seen_at)
                ),
                "reset",
            )
            self._trends.pop(address, None)
        self._energy_marks[address] = time.time(), 0
        return now

    def _apply(self, rule: Rule, case: Case) -> None:
        key, settings, now = (rule.name, case.gpu.address), case.settings, case.snapshot.taken_at_seconds
        finding = self._findings.get(key)
        if settings.actions.get(rule.name) == "none":
            self._end(lambda it: it is finding, "config")
            return
        if finding and rule.name in settings.actions:
            finding = self._findings[key] = replace(finding, action=settings.actions[rule.name])
        if rule.threshold is not None:
            case = case._replace(threshold=settings.thresholds.get(rule.name, rule.threshold))
        try:
            evidence = rule.observe(case)
        except NotKnown:
            return
        if evidence:
            self._note(rule, case, evidence)
            return
        self._pending.pop(key, None)
        if finding and rule.ending == "clears":
            self._end(lambda it: it is finding, "cleared")
        elif finding and rule.ending == "quiet" and now - finding.last_seen_seconds >= settings.quiet_time:
            self._end(lambda it: it is finding, "quiet time")

    def _note(self, rule: Rule, case: Case, evidence: Evidence) -> None:
        key, now = (rule.name, case.gpu.address), case.snapshot.taken_at_seconds
        finding, since = self._findings.get(key), now
        if finding and finding.acknowledged:
            if evidence.level <= finding.level:
                self._findings[key] = replace(finding, level=evidence.level)
                return
            finding = None
        if finding is None and rule.ending == "clears":
            began, readings = self._pending.get(key, (time.monotonic(), 0))
            self._pending[key] = began, readings + 1
            lasted = time.monotonic() - began
            # The first verdict must not be "healthy" merely because there has been no second reading.
            if (self._has_advanced and readings + 1 < self._readings_to_confirm) or (
                rule.is_sustained and lasted < case.threshold
            ):
                return
            since -= lasted
        self._pending.pop(key, None)
        if finding and rule.ending != "clears" and evidence.level < finding.level:
            # A milder event does not take the place of a worse one.
            self._findings[key] = replace(finding, last_seen_seconds=now)
            return
        action = case.settings.actions.get(rule.name) or evidence.action or rule.action
        since = finding.since_seconds if finding else round(since, 3)
        self._findings[key] = Finding(*key, case.gpu.identity.serial, action, evidence.text, since, now, evidence.level)

    def _end(self, chosen: Callable[[Finding], bool], ended_by: str) -> None:
        for key, finding in [(key, finding) for key, finding in self._findings.items() if chosen(finding)]:
            del self._findings[key]
            if not finding.acknowledged:
                who = finding.serial or finding.gpu or "node"
                times = finding.since_seconds, round(time.time(), 3)
                past = PastFinding(finding.name, finding.gpu, finding.action, finding.evidence, *times, ended_by)
                self._history[who] = (*self._history.pop(who, ()), past)[-HISTORY_PER_GPU:]
                self._history = dict(list(self._history.items())[-HISTORY_GPUS:])


def _ends_with_a_reset(finding: Finding) -> bool:
    return finding.acknowledged or RULES[finding.name].ending != "clears"
