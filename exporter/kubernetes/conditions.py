"""Decides what the node's conditions should say, from a Report and from what they say now. It does no I/O."""

from collections.abc import Callable, Mapping
from datetime import datetime, timezone

from msgspec import Struct
from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.config import Config
from exporter.core.report import Report
from exporter.health.causes import NO_CRITICAL_ALERT_PREFIXES, RELOAD, causes_first
from exporter.health.history import REPEAT_OFFENDER, all_entries
from exporter.health.incidents import incidents_of
from exporter.health.nvlink_faults import may_be_of_nvlink_domain
from exporter.health.rules import RULES
from exporter.health.rules.driver import cuda_unusable, fabric_not_joined, last_cuda_state
from exporter.health.rules.links import GPUS_OF_A_FULL_MESH
from exporter.health.rules.repeats import repeated_incidents
from exporter.health.rules.shared import LET_THE_JOB_FINISH
from exporter.health.state import Entry, Finding, Health, State
from exporter.health.verdict import Verdict, describe, verdict_of

UNHEALTHY = "GPUUnhealthy"
NEEDS_REBOOT = "GPUNeedsReboot"
NEEDS_REPLACEMENT = "GPUNeedsReplacement"
NO_FINDING = "NoFinding"
VERDICT_UNKNOWN = "VerdictUnknown"
FALSE_MESSAGES = {
    UNHEALTHY: "No finding drains the node",
    NEEDS_REBOOT: "No fault of this node's own hardware needs an immediate reset or reboot",
    NEEDS_REPLACEMENT: "No GPU needs replacing",
}
READY_MESSAGE = f"{NEEDS_REBOOT} and {NEEDS_REPLACEMENT} are both False"
# Cooling, power, a network switch or the NVLink fabric's manager can give these findings to many nodes at once.
SHARED_PREFIXES = (*NO_CRITICAL_ALERT_PREFIXES, "fabric_")
# Returns the line that `health` prints for a verdict that drains the node or is unknown.
VerdictLine = Callable[[Verdict], str]


class Condition(Struct, frozen=True, rename="camel"):
    """One entry of a node's `status.conditions`."""

    type: str
    status: str = ""  # "True", "False" or "Unknown"
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    last_heartbeat_time: datetime | None = None


def wanted_conditions(
    report: Report, present: Mapping[str, Condition], now: Moment, line: VerdictLine
) -> list[Condition]:
    """Returns all of our conditions as they should be written now. `present` has the node's conditions, by type."""
    health = report.snapshot.find(Health)
    if health is None or report.snapshot.simulated:
        return []
    verdict = verdict_of(report.snapshot, report.config, now)
    unhealthy, reboot, replacement = (
        _condition(kind, report, health, verdict, present.get(kind), line)
        for kind in (UNHEALTHY, NEEDS_REBOOT, NEEDS_REPLACEMENT)
    )
    wanted = [unhealthy, reboot, replacement]
    if name := report.config.kubernetes.ready_condition:
        wanted.append(_ready_condition(name, replacement, reboot))
    return [_with_times(condition, present.get(condition.type), now) for condition in wanted]


def reason_for(finding_name: str) -> str:
    """Returns a finding's name in CamelCase, such as XidSerious."""
    return finding_name.title().replace("_", "")


def timestamp(wall_seconds: float) -> datetime:
    """Returns a time as Kubernetes stores it, in whole seconds."""
    return datetime.fromtimestamp(int(wall_seconds), timezone.utc)


def _condition(
    kind: str, report: Report, health: Health, verdict: Verdict, present: Condition | None, line: VerdictLine
) -> Condition:
    """Returns the condition of type `kind`, without its times. `present` is that condition as the node has it now."""
    is_known = verdict.state == "current"
    was_true = present if present and present.status == "True" else None
    # A pause hides the findings from the verdict, so they are taken from the state.
    for finding in causes_first(health.state.open_findings):
        if kind not in _conditions_set_by(finding, health.state, report.config):
            continue
        if is_known:
            message = line(verdict)
        elif was_true:
            message = was_true.message
        else:
            message = line(Verdict("current", finding.action, f"{finding.name}: {describe(finding)}"))
        return Condition(kind, "True", reason_for(finding.name), message)
    if was_true and _may_still_be_true(was_true, report, health, is_known):
        return was_true
    if is_known:
        return Condition(kind, "False", NO_FINDING, FALSE_MESSAGES[kind])
    return Condition(kind, "Unknown", VERDICT_UNKNOWN, line(verdict))


def _conditions_set_by(finding: Finding, state: State, config: Config) -> tuple[str, ...]:
    """Returns the types of the conditions that an open finding makes True."""
    if not finding.drains:
        return ()
    if _may_be_shared(finding, state) or _lets_the_job_finish(finding):
        return (UNHEALTHY,)
    if finding.name == REPEAT_OFFENDER:
        own_incidents = incidents_of(state, finding.gpu, leave_out=lambda entry: _may_be_shared(entry, state))
        if not any(repeated_incidents(own_incidents.starts, config)):
            return (UNHEALTHY,)
    if finding.action == "replace" or finding.name == REPEAT_OFFENDER:
        return UNHEALTHY, NEEDS_REPLACEMENT
    if finding.action in ("reset", "reboot"):
        return UNHEALTHY, NEEDS_REBOOT
    return (UNHEALTHY,)


def _lets_the_job_finish(finding: Finding) -> bool:
    """Returns True if the rule's usual advice, or the advice for this finding, is to wait for the running job."""
    steps = RULES[finding.name].next_step, finding.tracking.next_step
    return any(step.startswith(LET_THE_JOB_FINISH) for step in steps)


def _may_be_shared(finding: Finding | Entry, state: State) -> bool:
    """Returns True for a fault that many nodes can have at once, such as a switch outage or a driver mismatch."""
    # A board of eight GPUs has its own NVLink switches, even if the driver names a domain for it.
    may_be_in_a_rack = len(state.gpus) < GPUS_OF_A_FULL_MESH
    if may_be_in_a_rack and finding.name != REPEAT_OFFENDER and may_be_of_nvlink_domain(finding, state):
        return True
    if finding.name == cuda_unusable.name:
        # It calls for a reset only when CUDA names an uncorrectable error. All its other causes can be software.
        return finding.tracking.own_action != "reset"
    return finding.name.startswith(SHARED_PREFIXES) or finding.tracking.next_step == RELOAD


def _may_still_be_true(condition: Condition, report: Report, health: Health, is_verdict_known: bool) -> bool:
    """Returns True if a condition that is True on the node must stay so, although no open finding sets it.

    That is the case when the history does not show that its finding ended, so the daemon may have lost its state, and
    the daemon has not yet been able to look for the fault again.
    """
    since = condition.last_transition_time.timestamp() if condition.last_transition_time else 0
    for entry in all_entries(health.state):
        if entry.kind != "finding" or reason_for(entry.name) != condition.reason:
            continue
        if entry.ended_seconds is None or entry.ended_seconds >= since:
            return False
    if condition.reason in (reason_for(cuda_unusable.name), reason_for(fabric_not_joined.name)):
        # The first verdict of a run comes before `cuInit` has been tried.
        cuda = last_cuda_state(report.snapshot, report.config)
        if cuda is None or cuda.outcome in ("unknown", "fails"):
            return True
    return not is_verdict_known or any(reason_for(pending.name) == condition.reason for pending in health.pending)


def _ready_condition(name: str, *faults: Condition) -> Condition:
    """Returns a condition that is False if any of `faults` is True, True if all are False, and otherwise Unknown."""
    for fault_status, status in (("True", "False"), ("Unknown", "Unknown")):
        for fault in faults:
            if fault.status == fault_status:
                return Condition(name, status, fault.reason, fault.message)
    return Condition(name, "True", NO_FINDING, READY_MESSAGE)


def _with_times(condition: Condition, present: Condition | None, now: Moment) -> Condition:
    """Returns the condition with a new heartbeat. Its transition time changes only if its status has changed."""
    heartbeat = transition = timestamp(now.wall_seconds)
    if present and present.status == condition.status and present.last_transition_time:
        transition = present.last_transition_time
    return replace(condition, last_transition_time=transition, last_heartbeat_time=heartbeat)
