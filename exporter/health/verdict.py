"""Combines the node's findings into one verdict: an action, and the reason for it."""

from typing import Literal

from msgspec import Struct

from exporter.base.actions import Action, takes_out_of_service, worst
from exporter.base.clock import Moment, time_in_words
from exporter.base.records import explain
from exporter.config import Config
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.health.causes import causes_first
from exporter.health.rules.presence import may_hide_gpus
from exporter.health.state import Finding, Health
from exporter.owners.ownership import owners_in_words, ownership

STALE_INTERVALS = 3


class Verdict(Struct):
    """Whether jobs can run on this node, and why.

    The state `blind` means that the verdict is unknown, because something that it needs could not be read or confirmed.
    """

    state: Literal["current", "blind", "paused", "stale"]
    action: Action
    reason: str


def open_findings(snapshot: Snapshot) -> list[Finding]:
    """Returns the open findings, causes first. It returns none during a pause, so that maintenance raises no alerts."""
    return causes_first(unordered_findings(snapshot))


def unordered_findings(snapshot: Snapshot) -> list[Finding]:
    """Returns the open findings in no order, for a caller that runs once for each GPU or each rule."""
    health = snapshot.find(Health)
    if health is None or snapshot.paused_until_seconds:
        return []
    return health.state.open_findings


def action_for(gpu: GpuStatus, snapshot: Snapshot) -> Action | None:
    """Returns the action of the GPU's most severe finding, or None if the GPU's health is unknown."""
    health, findings = snapshot.find(Health), []
    if health and not snapshot.paused_until_seconds:
        findings = health.state.findings_by_gpu.get(gpu.address, [])
    action = worst(*(finding.action for finding in findings if finding.is_open))
    if takes_out_of_service(action):
        return action
    if gpu.reading is None or gpu.reading.is_empty:
        return None
    if health is None:
        return action
    if health.is_kernel_log_behind:
        return None
    unknown = [pending.gpu for pending in health.pending if not pending.may_be_a_glitch]
    unknown += [unread.gpu for unread in health.unread]
    return None if gpu.address in unknown else action


def _subject(gpu: str) -> str:
    return f"GPU {gpu}" if gpu else "The node"


def describe(finding: Finding) -> str:
    who = _subject(finding.gpu)
    if finding.serial:
        who += f" (serial {finding.serial})"
    return f"{who}: {finding.evidence}, since {time_in_words(finding.since_seconds)}"


def describe_with_owners(finding: Finding, owners: str) -> str:
    return f"{describe(finding)}. In use by: {owners}" if owners else describe(finding)


def verdict_of(snapshot: Snapshot, config: Config, now: Moment) -> Verdict:
    """Returns the node's verdict: the most severe action, with the likeliest cause as its reason."""
    findings, age = open_findings(snapshot), now.boot_seconds - snapshot.taken_at.boot_seconds
    action = worst(*(finding.action for finding in findings))
    if snapshot.paused_until_seconds:
        return Verdict("paused", "none", f"paused until {time_in_words(snapshot.paused_until_seconds)}")
    if age > STALE_INTERVALS * config.sampling.idle_interval + config.sampling.deadline + config.doctor.deadline:
        return Verdict("stale", "none", f"the last reading is {age:.0f} s old")
    if not takes_out_of_service(action) and (why := _why_unknown(snapshot)):
        return Verdict("blind", action, why)
    if not findings:
        limit = "" if config.health.read_kernel_log else ", but the kernel log is not read"
        return Verdict("current", "none", f"{len(snapshot.gpus)} GPUs, and no finding{limit}")
    more = f" (and {len(findings) - 1} more)" if len(findings) > 1 else ""
    owners = owners_in_words(ownership(snapshot, config), findings[0].gpu)
    reason = f"{findings[0].name}: {describe_with_owners(findings[0], owners)}{more}"
    if findings[0].tracking.is_effect and (silent := _unreadable_gpu(snapshot, findings[0])) and silent.failure:
        reason = f"GPU {silent.address} cannot be read: {explain(silent.failure)}. This may have caused {reason}"
    return Verdict("current", action, reason)


def _why_unknown(snapshot: Snapshot) -> str:
    """Returns why the node cannot be called healthy, or an empty string if it can."""
    if failures := [gpu.failure for gpu in snapshot.gpus if gpu.failure and not gpu.late_reading]:
        return f"{len(failures)} of {len(snapshot.gpus)} GPUs cannot be read: {explain(failures[0])}"
    if empty := [gpu.address for gpu in snapshot.gpus if gpu.reading and gpu.reading.is_empty]:
        return f"the driver reports nothing about GPU {empty[0]}"
    if not snapshot.gpus and (failure := may_hide_gpus(snapshot)):
        return f"no GPU can be found: {explain(failure)}"
    if not snapshot.gpus and snapshot.partial:
        return "the first reading has not finished"
    if (health := snapshot.find(Health)) is None:
        return ""
    if health.is_kernel_log_behind:
        return "the kernel log has not been read to its end yet"
    for pending in health.pending:
        if not pending.may_be_a_glitch:
            return f"not yet confirmed: {pending.name}: {_subject(pending.gpu)}: {pending.evidence}"
    if health.unread:
        return health.unread[0].why
    if health.kernel_log_failure and snapshot.gpus:
        advice = "Let the exporter read it, or set health.read_kernel_log to false"
        return f"the kernel log cannot be read ({health.kernel_log_failure.detail}). {advice}"
    return ""


def _unreadable_gpu(snapshot: Snapshot, effect: Finding) -> GpuStatus | None:
    """Returns another GPU that used to be readable and now fails, if there is one.

    It is the likely cause of `effect`, even before it has a finding of its own.
    """
    health = snapshot.find(Health)
    was_read = {address for address, gpu in health.state.gpus.items() if gpu.identity.model} if health else set()
    silent = (gpu for gpu in snapshot.gpus if gpu.failure and gpu.failure.origin == "target" and not gpu.late_reading)
    return next((gpu for gpu in silent if gpu.address != effect.gpu and gpu.address in was_read), None)
