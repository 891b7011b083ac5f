"""Whose work is on a GPU."""

from typing import Literal

from exporter.readings.base import Record


class Owner(Record, frozen=True, order=True):
    """A job inside a pod has both. What does not apply is empty."""

    source: Literal["process", "kubelet", "prolog"]
    user: str = ""
    slurm_job: str = ""
    namespace: str = ""
    pod: str = ""
    pod_uid: str = ""
    container: str = ""
    unit: str = ""
    pid: str = ""


class Allocation(Record, frozen=True):
    device: str  # as its source names it; see `checks.owners`
    owner: Owner


class Allocations(Record, frozen=True):
    held: tuple[Allocation, ...] = ()
    problems: tuple[str, ...] = ()
    answered: bool = True
