"""Decides when a condition has lasted long enough to open a finding, or been absent long enough to end it.

The result depends on time rather than on the number of scrapes: a reading that closely follows another counts as a
fraction of one. Only a healthy answer brings a finding closer to its end, so a restart or an unreadable GPU clears
nothing.
"""

from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.actions import takes_out_of_service
from exporter.base.clock import Moment
from exporter.config import Config
from exporter.health.findings import Findings
from exporter.health.rule import HEALTHY, UNKNOWN, Answer, ConditionRule, Fault, GpuInput, NodeInput
from exporter.health.state import EndedBy, Finding, Pending, State

READINGS_IN_A_ROW = 2
READINGS_IN_A_WINDOW = 3
LONGEST_SPACING_SECONDS = 15
# Scrapes that are meant to be one interval apart can come a little sooner.
SPACING_TOLERANCE = 0.9
LOADED_RATIO = 0.5
Key = tuple[str, str]  # a finding's name, and its GPU


def spacing_seconds(config: Config) -> float:
    """Returns how long after another a reading must come to count in full. With no `share_window`, all count."""
    if not config.sampling.share_window:
        return 0
    return SPACING_TOLERANCE * min(config.sampling.idle_interval, LONGEST_SPACING_SECONDS)


class Run(NamedTuple):
    """A run of readings that showed a condition, with no good reading between them. Times are on the boot clock."""

    began_at: float
    last_seen_at: float
    readings: float = 0
    seconds_at_fault: float = 0


class PendingCondition(NamedTuple):
    """A condition that has been seen within `health.window`, and has not opened a finding."""

    fault: Fault
    runs: tuple[Run, ...]
    readings_in_a_row: float  # 0 once a good reading has ended the last run
    drains: bool = False
    may_be_a_glitch: bool = False


class Debouncer:
    """Takes the condition rules' answers, one reading at a time, and opens, updates and ends their findings."""

    def __init__(self, findings: Findings, state: State, *, has_one_reading: bool) -> None:
        self.cleared_at = state.cleared_at_boot_seconds
        self.elapsed_seconds = 0.0  # between the last two readings
        self._findings = findings
        self._readings_to_confirm = 1 if has_one_reading else READINGS_IN_A_ROW
        self._pending: dict[Key, PendingCondition] = {}
        self._answers: dict[Key, Answer] = {}  # each rule's latest answer
        self._now: Moment | None = None
        self._weight = 1.0  # how much of a reading the latest one counts as
        self._may_be_drained = False

    @property
    def pending(self) -> tuple[Pending, ...]:
        """Returns the conditions that are present now and would drain the node, but have not yet opened a finding."""
        return tuple(
            Pending(name, gpu, pending.fault.evidence, pending.may_be_a_glitch)
            for (name, gpu), pending in self._pending.items()
            if pending.drains and pending.readings_in_a_row
        )

    def next_reading_at(self, config: Config) -> float | None:
        """Returns the boot time at which another reading would confirm a pending fault, or None if there is none."""
        waits = []
        for key, pending in self._pending.items():
            if pending.readings_in_a_row < READINGS_IN_A_ROW and isinstance(self._answers.get(key), Fault):
                waits.append((READINGS_IN_A_ROW - pending.readings_in_a_row) * spacing_seconds(config))
        return self._now.boot_seconds + min(waits) if self._now and any(waits) else None

    @property
    def awaits_confirmation(self) -> bool:
        """Returns True if the next reading may confirm a condition that drains, or that any finding has gone."""
        for key, pending in self._pending.items():
            is_half_confirmed = 0 < pending.readings_in_a_row < READINGS_IN_A_ROW
            if pending.drains and is_half_confirmed and isinstance(self._answers.get(key), Fault):
                return True
        for finding in self._findings:
            answer = self._answers.get((finding.name, finding.gpu))
            if 0 < finding.tracking.clean_readings < READINGS_IN_A_ROW and _is_known(answer):
                return True
        return False

    def forget(self, gpu: str) -> None:
        self._pending = {key: pending for key, pending in self._pending.items() if key[1] != gpu}
        self._answers = {key: answer for key, answer in self._answers.items() if key[1] != gpu}

    def interrupt(self) -> None:
        """Forgets what earlier readings showed, because the next one will not follow on from them."""
        self._pending, self._answers, self._now = {}, {}, None

    def begin_reading(self, now: Moment, config: Config, *, may_be_drained: bool) -> None:
        """Records the time of a new reading, and works out what fraction of a full reading it counts as."""
        spacing, longest = spacing_seconds(config), max(config.health.window, 2 * config.sampling.idle_interval)
        self.elapsed_seconds = min(now.boot_seconds - self._now.boot_seconds, longest) if self._now else 0
        self._weight = min(self.elapsed_seconds / spacing, 1) if self._now and spacing else 1
        self._now, self._may_be_drained = now, may_be_drained

    def switch_off(self, rule: ConditionRule, gpu: str, now: Moment) -> None:
        """Drops the pending condition and suspends the finding of a rule that the config has disabled."""
        self._pending.pop((rule.name, gpu), None)
        if finding := self._findings.get(rule.name, gpu):
            self._findings.suspend(finding, "config", now)

    def apply(self, rule: ConditionRule, inputs: NodeInput, answer: Answer, now: Moment) -> None:
        """Takes one rule's answer for one GPU, or for the node."""
        key, finding = (rule.name, inputs.address), inputs.finding
        previous = self._answers.get(key, UNKNOWN)
        self._answers[key] = answer
        if key in self._pending:
            self._drop_old_runs(key, previous, now.boot_seconds - inputs.config.health.window)
        if isinstance(answer, Fault):
            self._apply_fault(rule, inputs, answer, previous, now)
        elif answer is HEALTHY:
            if key in self._pending:
                self._end_run(key, previous)
            if finding:
                self._apply_clean_reading(rule, inputs, finding, previous, now)

    def _apply_fault(self, rule: ConditionRule, inputs: NodeInput, fault: Fault, previous: Answer, now: Moment) -> None:
        finding, drains = inputs.finding, takes_out_of_service(fault.action or rule.action)
        if finding is None:
            is_new = True
        elif finding.acknowledged:
            # An error count that has fallen was restarted from zero, so the errors that it now shows are new.
            has_fallen = rule.ending == "clears after reset" and fault.level < finding.level
            is_new = fault.level > finding.level or has_fallen
        else:
            is_new = drains and not inputs.is_draining
        if is_new or finding is None:
            self._open_if_confirmed(rule, inputs, fault, previous, now)
            return
        self._pending.pop((rule.name, finding.gpu), None)
        if finding.is_open and inputs.is_draining and not drains:
            # A milder action lets the node resume, so it must last as long as a healthy answer would have to.
            finding = self._with_clean_reading(inputs, finding, previous)
            if not self._ending(rule, inputs, finding):
                self._findings.store(finding, now)
                return
        self._findings.store(self._findings.with_fault(finding, fault, inputs.config, now), now)

    def _open_if_confirmed(
        self, rule: ConditionRule, inputs: NodeInput, fault: Fault, previous: Answer, now: Moment
    ) -> None:
        key = rule.name, inputs.address
        self._pending[key] = pending = self._with_bad_reading(rule, inputs, fault, previous, now)
        runs, latest = pending.runs, pending.runs[-1]
        needed_seconds = inputs.threshold if rule.opens == "sustained" else 0
        has_lasted = (
            pending.readings_in_a_row >= self._readings_to_confirm and latest.seconds_at_fault >= needed_seconds
        )
        has_added_up = (
            sum(run.readings for run in runs) >= READINGS_IN_A_WINDOW
            and sum(run.seconds_at_fault for run in runs) >= needed_seconds
        )
        if not (rule.opens == "at once" or has_lasted or has_added_up):
            return
        del self._pending[key]
        is_intermittent = has_added_up and not has_lasted
        began_at = runs[0].began_at if is_intermittent else latest.began_at
        finding = self._findings.new_finding(rule, inputs.address, now, now.boot_seconds - began_at)
        cleared_at = self.cleared_at.get(" ".join(key))
        if is_intermittent or (cleared_at is not None and now.boot_seconds - cleared_at <= inputs.config.health.window):
            finding = replace(finding, tracking=replace(finding.tracking, has_come_back=True))
        self._findings.store(self._findings.with_fault(finding, fault, inputs.config, now), now)

    def _with_bad_reading(
        self, rule: ConditionRule, inputs: NodeInput, fault: Fault, previous: Answer, now: Moment
    ) -> PendingCondition:
        """Returns the rule's pending condition, with one more reading that shows it."""
        before = self._pending.get((rule.name, inputs.address))
        if before and before.readings_in_a_row:
            *earlier, run = before.runs
            in_a_row = before.readings_in_a_row + self._weight
            may_be_a_glitch = before.may_be_a_glitch and in_a_row < READINGS_IN_A_ROW
            if isinstance(previous, Fault):
                run = run._replace(seconds_at_fault=run.seconds_at_fault + self.elapsed_seconds)
        else:
            earlier, run = list(before.runs if before else ()), Run(now.boot_seconds, now.boot_seconds)
            in_a_row, may_be_a_glitch = 1, False
        # One bad reading after a good one may be a glitch, but it must not let a drained node resume.
        may_be_a_glitch = (may_be_a_glitch or previous is HEALTHY) and not self._may_be_drained
        run = run._replace(last_seen_at=now.boot_seconds, readings=run.readings + self._weight)
        drains = takes_out_of_service(rule.action_for(fault.action, inputs.config))
        return PendingCondition(fault, (*earlier, run), in_a_row, drains, may_be_a_glitch)

    def _drop_old_runs(self, key: Key, previous: Answer, oldest: float) -> None:
        pending = self._pending.pop(key)
        runs = tuple(run for run in pending.runs if run.last_seen_at >= oldest)
        if not runs and isinstance(previous, Fault):
            runs = pending.runs[-1:]  # Readings are more than a window apart.
        if runs:
            self._pending[key] = pending._replace(runs=runs)

    def _end_run(self, key: Key, previous: Answer) -> None:
        pending = self._pending.pop(key)
        if pending.fault.adds_up:
            *earlier, last = pending.runs
            if isinstance(previous, Fault):
                # The fault ended at some time between the two readings.
                seconds = min(self.elapsed_seconds / 2, LONGEST_SPACING_SECONDS)
                last = last._replace(seconds_at_fault=last.seconds_at_fault + seconds)
            self._pending[key] = PendingCondition(pending.fault, (*earlier, last), readings_in_a_row=0)

    def _apply_clean_reading(
        self, rule: ConditionRule, inputs: NodeInput, finding: Finding, previous: Answer, now: Moment
    ) -> None:
        finding = self._with_clean_reading(inputs, finding, previous)
        if ended_by := self._ending(rule, inputs, finding):
            self._findings.end(finding, ended_by, now)
            if finding.is_open:
                self.cleared_at = self.cleared_at | {f"{finding.name} {finding.gpu}": now.boot_seconds}
        else:
            self._findings.store(finding, now)

    def _with_clean_reading(self, inputs: NodeInput, finding: Finding, previous: Answer) -> Finding:
        before = finding.tracking
        if not before.clean_readings:
            return replace(finding, tracking=replace(before, clean_readings=1))
        seconds = self.elapsed_seconds if _is_known(previous) else 0
        tracking = replace(
            before,
            clean_readings=before.clean_readings + self._weight,
            clean_seconds=before.clean_seconds + seconds,
            loaded_seconds=before.loaded_seconds + (seconds if is_under_load(inputs) else 0),
        )
        return replace(finding, tracking=tracking)

    def _ending(self, rule: ConditionRule, inputs: NodeInput, finding: Finding) -> EndedBy | None:
        """Returns how the finding has ended, given its healthy readings so far, or None if it stays open."""
        settings, tracking = inputs.config.health, finding.tracking
        has_worked = tracking.loaded_seconds >= settings.window
        is_quiet = tracking.clean_seconds >= settings.quiet_time
        is_absent = tracking.clean_readings >= (self._readings_to_confirm if tracking.was_reset else READINGS_IN_A_ROW)
        match rule.ending:
            case "quiet" | "quiet load":
                return "quiet time" if is_quiet and (has_worked or rule.ending == "quiet") else None
            case "clears":
                must_stay_away = tracking.has_come_back and not tracking.was_reset
                has_cleared = is_absent and (tracking.clean_seconds >= settings.window or not must_stay_away)
            case "stays clear":
                has_cleared = is_absent and tracking.clean_seconds >= inputs.threshold
            case "clears after reset":
                has_cleared = is_absent and (tracking.was_reset or finding.acknowledged)
            case "load":
                has_cleared = has_worked
            case _:
                has_cleared = rule.ending == "ack, follows card"
        return "cleared" if has_cleared else None


def _is_known(answer: Answer | None) -> bool:
    return answer is HEALTHY or isinstance(answer, Fault)


def is_under_load(inputs: NodeInput) -> bool:
    if not isinstance(inputs, GpuInput) or (gpu := inputs.gpu.reading) is None:
        return False
    if "compute" in gpu.utilization_ratio:
        return gpu.utilization_ratio["compute"] >= LOADED_RATIO
    # Under MIG the driver gives no utilisation.
    return bool(gpu.power_watts and gpu.power_limit_watts and gpu.power_watts >= LOADED_RATIO * gpu.power_limit_watts)
