"""Records when a job started and ended, and when it held each GPU."""

from msgspec.structs import replace

from exporter.base.clock import Moment
from exporter.jobs.holders import Presence
from exporter.jobs.state import Job, Span

# If the wall clock is changed by more than this, the start time of each running job is corrected.
CLOCK_STEP_SECONDS = 2


def with_presence(job: Job, presence: Presence, unconfirmed_gpus: set[str], silent: set[str], now: Moment) -> Job:
    """Returns a running job, updated with the GPUs, user and account that a reading shows for it."""
    spans = dict(job.spans)
    for gpu in presence.gpus:
        if gpu not in spans or spans[gpu].until_boot_seconds is not None:
            spans[gpu] = Span(now.boot_seconds)
    for gpu in spans.keys() - presence.gpus - unconfirmed_gpus:
        spans[gpu] = _closed(spans[gpu], now)
    record = replace(
        job.record,
        user=job.record.user or presence.user,
        account=job.record.account or presence.account,
        gpus=tuple(sorted(spans)),
        started_seconds=_started_seconds(job, now),
    )
    return replace(
        job,
        record=record,
        spans=spans,
        seen_boot_seconds=now.boot_seconds,
        sources=tuple(sorted(presence.sources | silent.intersection(job.sources))),
        pod_uid=presence.pod_uid or job.pod_uid,
    )


def ended(job: Job, now: Moment, last_ran_boot_seconds: float) -> Job:
    """Returns the job marked as ended, with `last_ran_boot_seconds` as the end time in its record."""
    started_seconds = _started_seconds(job, now)
    ended_seconds = round(started_seconds + last_ran_boot_seconds - job.started_boot_seconds, 3)
    return replace(
        job,
        record=replace(job.record, started_seconds=started_seconds, ended_seconds=ended_seconds),
        ended_boot_seconds=now.boot_seconds,
        spans={gpu: _closed(span, now) for gpu, span in job.spans.items()},
        awaits_name=False,
    )


def _closed(span: Span, now: Moment) -> Span:
    if span.until_boot_seconds is None:
        return Span(span.from_boot_seconds, now.boot_seconds)
    return span


def _started_seconds(job: Job, now: Moment) -> float:
    """Returns when the job started, by the wall clock as it is now set."""
    started_seconds = now.wall_seconds_at(job.started_boot_seconds)
    if abs(started_seconds - job.record.started_seconds) > CLOCK_STEP_SECONDS:
        return started_seconds
    return job.record.started_seconds


def seconds_since_end(job: Job, now: Moment) -> float:
    return 0 if job.ended_boot_seconds is None else now.boot_seconds - job.ended_boot_seconds
