"""Corrects a Snapshot for owners that became known only after its reading was taken."""

from msgspec.structs import replace

from exporter.config import Config
from exporter.core.snapshot import Snapshot
from exporter.owners.readings import HOOK, Allocations, AllocationsBySource, AnswerAfterPodChange, ProcessOwners


def survey_lag_seconds(config: Config) -> float:
    """Returns the greatest age that the list of allocations can have while the kubelet and the Prolog's files work."""
    return config.owners.interval + config.owners.timeout


def with_late_answers(previous: Snapshot, snapshot: Snapshot) -> Snapshot | None:
    """Returns the previous Snapshot with the owners that have been found since, or None if there is nothing new.

    Owners are looked up after the reading that first lists a process, but its job must be charged from that reading.
    The kubelet's answer is late in the same way when a pod's processes have started or ended.
    """
    known = previous.find(ProcessOwners) or ProcessOwners()
    newer = snapshot.find(ProcessOwners) or ProcessOwners()
    late = {}
    for gpu in previous.gpus:
        for process in gpu.processes:
            if process.pid not in known and process.pid in newer:
                late[process.pid] = newer[process.pid]
    answer = snapshot.find(AnswerAfterPodChange)
    is_answer_new = answer is not previous.find(AnswerAfterPodChange)
    if not (late or is_answer_new):
        return None
    # Just after a start, the kubelet has not yet said whose those processes are either.
    first_answers = {source: answer for source, answer in _allocations(snapshot).items() if source != HOOK}
    by_source = AllocationsBySource(first_answers | _allocations(previous))
    if answer and is_answer_new:
        by_source["kubelet"] = answer.allocations
    return replace(previous, records=(ProcessOwners(known | late), by_source, answer))


def hook_job_ids(snapshot: Snapshot) -> set[str]:
    """Returns the ids of the jobs that the Slurm hook has reported as running."""
    return {allocation.owner.slurm_job for allocation in _allocations(snapshot).get(HOOK, Allocations()).held}


def without_jobs(snapshot: Snapshot, job_ids: set[str]) -> Snapshot:
    """Returns the Snapshot without the allocations and the processes' owners of these Slurm jobs."""
    if not job_ids:
        return snapshot
    by_source = AllocationsBySource()
    for source, allocations in _allocations(snapshot).items():
        held = tuple(allocation for allocation in allocations.held if allocation.owner.slurm_job not in job_ids)
        by_source[source] = replace(allocations, held=held)
    owners = ProcessOwners(snapshot.find(ProcessOwners) or {})
    for pid, owner in owners.items():
        if owner and owner.slurm_job in job_ids:
            owners[pid] = None
    return replace(snapshot, records=(by_source, owners))


def _allocations(snapshot: Snapshot) -> AllocationsBySource:
    return snapshot.find(AllocationsBySource) or AllocationsBySource()
