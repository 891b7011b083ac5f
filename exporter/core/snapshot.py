"""Everything that is known about the node at one moment."""

from functools import cached_property
from typing import Any, TypeVar

from exporter.base.clock import Moment
from exporter.base.records import Failure, Record
from exporter.core.gpu import Driver, Gpu, GpuProcess, Identity, Partition, Vendor

T = TypeVar("T")


class BusDevice(Record, frozen=True):
    """A GPU as the PCI bus shows it, with the kernel driver that is bound to it, if any."""

    vendor: Vendor
    kernel_driver: str
    device_id: int | None = None
    is_virtual_function: bool = False  # of a GPU that is on this bus too, so never in a guest

    @property
    def passed_through(self) -> bool:
        """True if the device is reserved for a virtual machine, so that the host must not read it."""
        # A vGPU host's functions are bound to nvidia, or to nothing. Only amdgpu runs a host's own jobs on one.
        if self.is_virtual_function:
            return self.kernel_driver != "amdgpu"
        return "vfio" in self.kernel_driver or self.kernel_driver in ("pci-stub", "pciback", "gim")


class GpuStatus(Record, frozen=True):
    """A GPU that should be there, with this reading of it or the reason why there is none."""

    address: str
    vendor: Vendor
    identity: Identity
    source: str = ""
    reading: Gpu | None = None
    failure: Failure | None = None
    # These are kept from the last successful reading. `partitions` is None until they have been read once.
    processes: tuple[GpuProcess, ...] = ()
    partitions: tuple[Partition, ...] | None = None
    # An earlier poll's answer that missed its deadline. It is too old for `/metrics`, but the health rules use it.
    late_reading: Gpu | None = None


class SourceStatus(Record, frozen=True):
    """The result of reading one source. `target` names a GPU, or is empty for the source itself."""

    source: str
    target: str = ""
    failure: Failure | None = None
    duration_seconds: float | None = None
    driver: Driver | None = None
    needed: bool = True
    is_survey: bool = False


class ProcessUsage(Record, frozen=True):
    """The resources that the exporter and its workers use, added together."""

    start_time_seconds: float
    cpu_seconds: float
    resident_bytes: int
    open_fds: int
    threads: int
    processes: int


class Snapshot(Record, frozen=True, dict=True):
    """The GPUs as one poll read them, and the records that the features have added."""

    taken_at: Moment
    gpus: tuple[GpuStatus, ...] = ()
    bus: dict[str, BusDevice] | None = None  # None where there is no PCI bus to see
    sources: tuple[SourceStatus, ...] = ()
    source_errors: dict[tuple[str, str, str], int] = {}
    records: tuple[object, ...] = ()
    paused_until_seconds: float = 0
    usage: ProcessUsage | None = None
    hostname: str = ""
    simulated: bool = False
    for_a_person: bool = False  # True for a command, where the caller's own caches and settings matter
    partial: bool = False  # the poll has not finished
    reload_error: str = ""
    available_memory_bytes: int | None = None  # of the host

    @property
    def card_count(self) -> int:
        """The number of GPUs, not counting a CPU's integrated graphics."""
        return sum(not gpu.identity.is_integrated for gpu in self.gpus)

    @cached_property
    def readings_by_model(self) -> dict[str, dict[str, Gpu]]:
        """The readable GPUs of each model, by address."""
        by_model: dict[str, dict[str, Gpu]] = {}
        for gpu in self.gpus:
            if gpu.reading:
                by_model.setdefault(gpu.identity.model, {})[gpu.address] = gpu.reading
        return by_model

    @cached_property
    def links_up(self) -> dict[str, int]:
        """How many links each readable GPU has up, by address."""
        return {gpu.address: [link.up for link in gpu.reading.links].count(True) for gpu in self.gpus if gpu.reading}

    def find(self, kind: type[T]) -> T | None:
        """Returns the record of exactly this type, or None if its survey is off, has not finished, or has expired."""
        record: T | None = self._records_by_type.get(kind)
        return record

    @cached_property
    def _records_by_type(self) -> dict[type, Any]:
        return {type(record): record for record in reversed(self.records)}


def gpu_kinds(snapshot: Snapshot) -> list[GpuStatus]:
    """Returns one GPU of each model, preferring one that could be read."""
    known = sorted((gpu for gpu in snapshot.gpus if gpu.identity.model), key=lambda gpu: gpu.reading is not None)
    return list({gpu.identity.model: gpu for gpu in known}.values())
