"""Tracks the jobs that the Slurm hook has reported, and ends those whose Epilog never comes. It does no I/O."""

from collections.abc import Iterable

from msgspec.structs import replace

from exporter.base.records import Record
from exporter.owners.readings import HOOK, Allocation, Allocations, AllocationsBySource, Owner

MAX_JOBS = 1024
# A Prolog runs before the job has a cgroup.
SECONDS_TO_START = 300
# An `salloc` can lose its cgroup between two steps, so a job that has lost it is remembered for this long.
REMEMBER_SECONDS = 24 * 3600
# Used when Slurm does not give a Prolog the job's time limit, as in 22.05.
DEFAULT_TIME_LIMIT_SECONDS = 7 * 24 * 3600


class HookJob(Record, frozen=True):
    """One job's allocation on this node. Its times are on the boot clock."""

    owner: Owner
    devices: tuple[str, ...]
    started_at: float
    time_limit_at: float
    sluid: str = ""  # the name of its cgroup in Slurm 26.05 and later
    may_have_no_cgroup: bool = False
    has_had_cgroup: bool = False
    gone_since: float | None = None  # None while it holds its GPUs


def after_look(job: HookJob, with_cgroup: set[str] | None, now: float) -> HookJob | None:
    """Returns the job, updated from the list of Slurm's cgroups, or None if the job can be forgotten.

    `with_cgroup` has the jobs that have a cgroup, and is None if Slurm has no cgroups on this node. A job ends when its
    cgroup disappears, or has not appeared within SECONDS_TO_START. It starts again if the cgroup comes back within
    REMEMBER_SECONDS. Where a job may never get a cgroup, it lasts until its time limit.
    """
    if with_cgroup and not with_cgroup.isdisjoint((job.owner.slurm_job, job.sluid)):
        return replace(job, has_had_cgroup=True, gone_since=None)
    if job.gone_since is not None:
        return job if now - job.gone_since < REMEMBER_SECONDS else None
    if job.has_had_cgroup:
        return replace(job, gone_since=now)
    waits_from = job.time_limit_at if with_cgroup is None or job.may_have_no_cgroup else job.started_at
    return replace(job, gone_since=now) if now - waits_from > SECONDS_TO_START else job


def allocations_of(jobs: Iterable[HookJob]) -> Allocations:
    held = []
    for job in jobs:
        if job.gone_since is None:
            held += [Allocation(device, job.owner) for device in job.devices]
    return Allocations(tuple(held))


def with_hook(by_source: AllocationsBySource, reported: Allocations) -> AllocationsBySource:
    """Returns the allocations with the hook's added. A Prolog's file is ignored if the hook has reported its job."""
    merged = AllocationsBySource({**by_source, HOOK: reported})
    if files := merged.get("prolog"):
        job_ids = {allocation.owner.slurm_job for allocation in reported.held}
        others = tuple(allocation for allocation in files.held if allocation.owner.slurm_job not in job_ids)
        merged["prolog"] = replace(files, held=others)
    return merged
