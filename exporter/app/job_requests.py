"""Carries out the Slurm hook's requests at the start and the end of a job."""

from exporter.app.control_messages import JobEnded, JobStarted, Reply
from exporter.app.sampler import Sampler
from exporter.base import units
from exporter.base.clock import current_moment
from exporter.jobs.words import totals_line
from exporter.owners.hook_jobs import DEFAULT_TIME_LIMIT_SECONDS, HookJob
from exporter.owners.readings import Owner


async def record_job(sampler: Sampler, request: JobStarted | JobEnded) -> Reply:
    """Takes a reading while the job holds its GPUs, so that its totals begin and end with its allocation.

    The reply to a job's end has the line for the log, unless the job held no GPU here.
    """
    if isinstance(request, JobStarted):
        sampler.hook_allocations.add(_job(request))
        await sampler.read_now()
        return Reply(True, "")
    await sampler.read_now()
    sampler.hook_allocations.remove(request.job_id)
    record = sampler.jobs.end_slurm_job(request.job_id)
    sampler.announce_again()
    return Reply(True, totals_line(record) if record else "")


def _job(request: JobStarted) -> HookJob:
    now = current_moment()
    time_limit_at = now.boot_seconds + DEFAULT_TIME_LIMIT_SECONDS
    if request.time_limit_at_seconds > now.wall_seconds:
        time_limit_at = now.boot_seconds_at(request.time_limit_at_seconds)
    user, account, partition = map(units.text, (request.user, request.account, request.partition))
    return HookJob(
        Owner("prolog", user, request.job_id, uid=request.uid, account=account, slurm_partition=partition),
        tuple(map(units.text, request.devices)),
        now.boot_seconds,
        time_limit_at,
        request.sluid,
        request.may_have_no_cgroup,
    )
