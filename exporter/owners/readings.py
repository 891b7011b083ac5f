"""Whose work is on a GPU."""

from typing import Literal

from exporter.base.records import Record


class Owner(Record, frozen=True, order=True):
    """An Owner is the user, job, pod or unit behind some work. A job inside a pod has both; the rest is empty."""

    source: Literal["process", "kubelet", "prolog"]
    user: str = ""
    slurm_job: str = ""
    namespace: str = ""
    pod: str = ""
    pod_uid: str = ""
    container: str = ""
    unit: str = ""
    pid: str = ""
    uid: str = ""  # never a label
    account: str = ""  # a Slurm job's, as the hook reports it; never a label of an owner
    slurm_partition: str = ""  # as a Prolog reports it; a label only under the names of AMD's exporter


class Allocation(Record, frozen=True):
    """An Allocation is a device that a scheduler has given to an owner."""

    device: str  # as its source names it; see `ownership.device_places`
    owner: Owner


class Allocations(Record, frozen=True):
    """Lists what the kubelet or the prolog says is allocated, and any problems in reading it."""

    held: tuple[Allocation, ...] = ()
    problems: tuple[str, ...] = ()
    answered: bool = True


class ProcessOwners(dict[int, Owner | None]):
    """The owner of each GPU process by its pid, or None for one that cannot be seen."""


class AllocationsBySource(dict[str, Allocations]):
    """What the kubelet and the prolog each say is allocated."""


class AnswerAfterPodChange(Record, frozen=True):
    """What the kubelet said just after the last reading in which a pod's processes had come to a GPU, or left it."""

    allocations: Allocations


# The key of the allocations that the Slurm hook has reported. Their owners have the source "prolog".
HOOK = "hook"
