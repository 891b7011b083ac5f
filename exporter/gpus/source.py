"""The interface of a source of GPU readings, and the helpers that record which values a reading lacks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from exporter.base import units
from exporter.base.records import Failure, Reason, SourceError
from exporter.config import Config
from exporter.core.gpu import Driver, Gpu, Memory, Occupancy, Vendor, XidsSeen

K = TypeVar("K")
T = TypeVar("T")

# These say that the GPU or its driver is gone, so no part of the reading can be trusted.
WHOLE_GPU_REASONS: tuple[Reason, ...] = ("lost", "reset_required", "no_driver")


class GpuSource(ABC):
    """One way to read a vendor's GPUs. It runs in a worker, where any method may raise SourceError, hang or crash."""

    waiting_methods = ("next_xids",)

    @abstractmethod
    def open(self) -> Driver: ...

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def read(self, address: str) -> Gpu: ...

    def identify(self, index: int) -> dict[str, Vendor]:
        """Returns the address and vendor of the library's GPU of this index, which the PCI bus may not show."""
        raise SourceError("unsupported")

    def occupancy(self, address: str) -> Occupancy:
        raise SourceError("unsupported")

    def xids(self) -> dict[str, XidsSeen]:
        """Returns the Xid totals by address, including Xids that came since the last reading or in a failed one."""
        return {}

    def next_xids(self, interval_seconds: float) -> dict[str, XidsSeen]:
        """Polls for Xids at this interval, with no time limit, and returns the totals once they have grown."""
        raise SourceError("unsupported")

    def forget_answers(self) -> None:  # noqa: B027 - most sources keep nothing that an event can change
        """Discards the cached answers, so that the next reading of each GPU asks the driver for them again."""

    def close(self) -> None:  # noqa: B027 - only a library has anything to close
        pass


class BackendSpec(NamedTuple):
    """How the server starts a GpuSource. `make_source` imports the vendor's library, so only a worker calls it."""

    name: str
    make_source: Callable[[Config], GpuSource]
    one_thread: bool = False
    queues_xids: bool = False
    keeps_answers: bool = False


class Parts:
    """Reads the parts of one GPU's reading separately. A part that fails is left out, and `gaps` has the reason."""

    def __init__(self) -> None:
        self.gaps: dict[str, Failure] = {}

    def one(self, name: str, read: Callable[[], T]) -> T | None:
        """Returns the result of `read`, or None if it failed. The failure is recorded under `name`."""
        try:
            return read()
        except SourceError as error:
            self.record_gap(name, error)
            return None

    def each(self, name: str, keys: dict[K, Any] | Iterable[K], read: Callable[[Any], T]) -> dict[K, T]:
        """Returns a value for each key that can be read. `read` is passed `keys[key]` for a dict, or else the key."""
        known = {}
        arguments = keys if isinstance(keys, dict) else {key: key for key in keys}
        for key, argument in arguments.items():
            try:
                if (value := read(argument)) is not None:
                    known[key] = value
            except SourceError as error:
                self.record_gap(name, error)
        # Having only some of the sensors or engines is ordinary, and not worth a series in every scrape.
        if known and name in self.gaps and self.gaps[name].reason == "unsupported":
            del self.gaps[name]
        return known

    def record_gap(self, name: str, error: SourceError) -> None:
        """Keeps the reason why a part is missing, or raises the error again if it concerns the whole GPU."""
        if error.failure.reason in WHOLE_GPU_REASONS:
            raise error
        if name not in self.gaps or self.gaps[name].reason == "unsupported":
            self.gaps[name] = error.failure


def first_supported(*reads: Callable[[], T]) -> T:
    """Returns the first result that is not "unsupported". Other errors are raised, so that a series has one source."""
    for read in reads[:-1]:
        try:
            return read()
        except SourceError as error:
            if error.failure.reason != "unsupported":
                raise
    return reads[-1]()


def require_signs_of_life(gpu: Gpu) -> Gpu:
    """Returns the reading, or raises if every sensor failed: the driver still knows a dead GPU's name and size."""
    if not (gpu.temperature_celsius or gpu.utilization_ratio or gpu.power_watts):
        for part in ("temperature", "power", "utilization"):
            if (gap := gpu.gaps.get(part)) and gap.reason not in ("unsupported", "unknown_table"):
                raise SourceError(gap.reason, gap.detail, gap.origin)
    return gpu


def checked_memory(total: int, free: int, used: int | None, reserved: int | None = None) -> Memory:
    """Returns the sizes as a Memory, or raises SourceError if they cannot be true."""
    if total == 0:
        raise SourceError("unsupported")
    units.within(total, 1, 1 << 46)
    for part in (free, used, reserved):
        units.within(part or 0, 0, total)
    return Memory(total, free, used, reserved)
