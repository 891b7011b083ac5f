"""Records in each job the findings that began while it had their GPU, and counts those that drain the node."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from exporter.base.actions import worst
from exporter.health.causes import grouped
from exporter.health.history import REPEAT_OFFENDER
from exporter.health.rule import EventRule
from exporter.health.rules import RULES
from exporter.health.state import NEVER, EventCount, Finding, State
from exporter.jobs.readings import JobFinding
from exporter.jobs.state import Job

# A graphics engine exception, a page fault, and a channel that was stopped after an application's error.
APPLICATION_XIDS = ("13", "31", "43")


def with_faults(job: Job, state: State) -> Job:
    """Returns the job with any new findings that affected it, or the same object if there are none.

    A finding with the action `watch` is recorded, but is not counted as a fault. Each finding keeps the worst action
    that it has had.
    """
    hits = []
    for address in ("", *job.spans):
        hits += [finding for finding in state.findings_by_gpu.get(address, ()) if _hits(finding, job)]
    recorded = {(finding.name, finding.gpu): finding for finding in job.record.findings}
    if all(_is_up_to_date(finding, recorded.get((finding.name, finding.gpu)), job) for finding in hits):
        return job
    faults, counted = job.faults, dict(job.counted)
    for incident in grouped(state.open_findings):
        own = [finding for finding in incident.findings if _hits(finding, job)]
        if any(finding.drains for finding in own) and not any(_is_counted(finding, job) for finding in own):
            faults += 1
        for finding in own:
            if finding.drains:
                counted[_identity(finding)] = _began_at(finding)
            before = recorded.get((finding.name, finding.gpu))
            action = worst(finding.action, before.action) if before else finding.action
            recorded[finding.name, finding.gpu] = JobFinding(finding.name, finding.gpu, action)
    return replace(job, faults=faults, counted=counted, record=replace(job.record, findings=tuple(recorded.values())))


def with_application_xids(job: Job, counts: Sequence[EventCount]) -> Job:
    """Returns the job with those Xids that were last logged while it had the GPU, or the same object if none were."""
    for count in counts:
        xid = count.gpu, int(count.event)
        if xid not in job.record.application_xids and _held_at(job, count.gpu, count.last_at_boot_seconds):
            job = replace(job, record=replace(job.record, application_xids=(*job.record.application_xids, xid)))
    return job


def _hits(finding: Finding, job: Job) -> bool:
    """Returns True if the finding began, or its event was logged again, while the job had its GPU.

    A finding that has no GPU applies to every job on the node.
    """
    if not finding.is_open or finding.name == REPEAT_OFFENDER or finding.tracking.predates_exporter:
        return False
    times = [_began_at(finding)]
    if isinstance(RULES.get(finding.name), EventRule):
        times.append(finding.tracking.last_seen_boot_seconds)
    return any(_held_at(job, finding.gpu, at) for at in times)


def _held_at(job: Job, gpu: str, at_boot_seconds: float) -> bool:
    """Returns True if the job held this GPU at that time. An empty address stands for any GPU."""
    if not gpu:
        return any(_held_at(job, address, at_boot_seconds) for address in job.spans)
    if (span := job.spans.get(gpu)) is None:
        return False
    until = math.inf if span.until_boot_seconds is None else span.until_boot_seconds
    return span.from_boot_seconds < at_boot_seconds <= until


def _is_counted(finding: Finding, job: Job) -> bool:
    return job.counted.get(_identity(finding)) == _began_at(finding)


def _is_up_to_date(finding: Finding, recorded: JobFinding | None, job: Job) -> bool:
    """Returns True if the job's record already has this finding, at least as severe, and has counted any fault."""
    if recorded is None or worst(finding.action, recorded.action) != recorded.action:
        return False
    return _is_counted(finding, job) or not finding.drains


def _identity(finding: Finding) -> str:
    return f"{finding.name} {finding.gpu}"


def _began_at(finding: Finding) -> float:
    since = finding.tracking.since_boot_seconds
    return NEVER if since is None else since
