"""The records that describe who uses a GPU, and who has been allocated it."""

from typing import Literal

from exporter.base.records import Record


class Owner(Record, frozen=True, order=True):
    """The user, job, pod or systemd unit behind some work. Fields that do not apply are empty.

    A Slurm job that runs inside a pod has the fields of both.
    """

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
    """A device that a scheduler has given to an owner."""

    device: str  # as its source names it; see `ownership.device_places`
    owner: Owner


class Allocations(Record, frozen=True):
    """The devices that one source reports as allocated, and any problems in reading that source."""

    held: tuple[Allocation, ...] = ()
    problems: tuple[str, ...] = ()
    answered: bool = True


class ProcessOwners(dict[int, Owner | None]):
    """The owner of each GPU process by its pid, or None for one that cannot be seen."""


class AllocationsBySource(dict[str, Allocations]):
    """The allocations from each source: "kubelet", "prolog" for a Prolog's files, or HOOK."""


class AnswerAfterPodChange(Record, frozen=True):
    """The kubelet's allocations, fetched just after a reading showed that a pod had started or stopped using a GPU."""

    allocations: Allocations


# The key of the allocations that the Slurm hook has reported. Their owners have the source "prolog".
HOOK = "hook"
