"""What every source shares: its interface, its error, and the record of what a reading lacks."""

import errno
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, Protocol, TypeVar

from exporter.readings.base import Failure, Reason
from exporter.readings.gpu import Driver, Gpu

K = TypeVar("K")
T = TypeVar("T")

# These say that the GPU or its driver is gone, so no part of the reading can be trusted.
WHOLE_GPU_REASONS: tuple[Reason, ...] = ("lost", "reset_required", "no_driver")
ERRNO_REASONS: dict[int | None, Reason] = {
    errno.ENOENT: "unsupported",
    errno.EOPNOTSUPP: "unsupported",
    errno.EACCES: "no_permission",
    errno.ENODEV: "lost",
}


class SourceError(Exception):
    def __init__(self, reason: Reason, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.failure = Failure(reason, detail)

    @classmethod
    def from_os_error(cls, error: OSError, path: object) -> "SourceError":
        return cls(ERRNO_REASONS.get(error.errno, "error"), f"{path}: {error.strerror}")


class GpuSource(Protocol):
    """Built from the Config in a worker process. Any method may raise SourceError, hang or crash.

    One that can have GPUs which no PCI bus shows also has `identify(index)`, which gives an address and its vendor.
    """

    def open(self) -> Driver: ...

    def count(self) -> int: ...

    def read(self, address: str) -> Gpu: ...

    def close(self) -> None: ...


class Parts:
    """Reads the parts of one GPU so that a failed part costs only itself, and keeps the reason in `gaps`."""

    def __init__(self) -> None:
        self.gaps: dict[str, Failure] = {}

    def one(self, name: str, read: Callable[[], T]) -> T | None:
        try:
            return read()
        except SourceError as error:
            self._note(name, error)
            return None

    def each(self, name: str, keys: Mapping[K, Any] | Iterable[K], read: Callable[[Any], T]) -> dict[K, T]:
        """Reads a value for each key. `read` gets what the key maps to, or else the key itself."""
        known = {}
        for key, argument in keys.items() if isinstance(keys, Mapping) else ((key, key) for key in keys):
            try:
                if (value := read(argument)) is not None:
                    known[key] = value
            except SourceError as error:
                self._note(name, error)
        # Having only some of the sensors or engines is ordinary, and not worth a series on every page.
        if known and name in self.gaps and self.gaps[name].reason == "unsupported":
            del self.gaps[name]
        return known

    def _note(self, name: str, error: SourceError) -> None:
        if error.failure.reason in WHOLE_GPU_REASONS:
            raise error
        if name not in self.gaps or self.gaps[name].reason == "unsupported":
            self.gaps[name] = error.failure


def first_supported(*reads: Callable[[], T]) -> T:
    """Falls back only on `unsupported`: a passing error must not switch a series to another origin."""
    for read in reads[:-1]:
        try:
            return read()
        except SourceError as error:
            if error.failure.reason != "unsupported":
                raise
    return reads[-1]()


def require_signs_of_life(gpu: Gpu) -> Gpu:
    """A GPU whose sensors all fail was not reached, even if the driver still remembers its name and size."""
    if not (gpu.temperature_celsius or gpu.utilization_ratio or gpu.power_watts):
        for part in ("temperature", "power", "utilization"):
            if (gap := gpu.gaps.get(part)) and gap.reason not in ("unsupported", "unknown_table"):
                raise SourceError(gap.reason, gap.detail)
    return gpu


def driver_call_in(frame: FrameType) -> str:
    """The vendor function that a stack frame is, or the sysfs file that it reads."""
    function = frame.f_code.co_name
    if function == "read_bytes" and frame.f_globals["__name__"] == "exporter.sources.sysfs":
        return str(frame.f_locals["path"]).rpartition("/")[2]
    return function if function.startswith(("nvml", "amdsmi_")) else ""
