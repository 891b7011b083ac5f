"""Makes every call to NVML, and turns its errors into SourceError."""

import ctypes
import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, TypeVar

import pynvml

from exporter.base import units
from exporter.base.driver_calls import DriverCall
from exporter.base.records import Failure, Origin, Reason, SourceError
from exporter.gpus.source import WHOLE_GPU_REASONS

T = TypeVar("T")
STATUS_REASONS: dict[int, Reason] = {
    0: "not_found",  # the binding raises Success when asking for the size of a list finds it empty
    1: "no_driver",  # Uninitialized, which a driver restart brings about
    3: "unsupported",
    4: "no_permission",
    6: "not_found",
    9: "no_driver",
    10: "timeout",
    12: "no_library",
    13: "unsupported",  # the driver is too old to have the function
    15: "lost",
    16: "reset_required",
    17: "no_permission",  # blocked by the operating system, as a device cgroup does
    18: "version_mismatch",
    25: "unsupported",  # the driver is too old for this version of a struct
    26: "unsupported",  # deprecated
    28: "lost",
}
# This process or its limits can cause these errors, so they do not count against the GPU. Any other error is the
# driver's report about the GPU, such as 8 (power cables), 11 (interrupts), 27 (not ready) and 29 (bad state).
OWN_TROUBLE = {
    7,  # a buffer is too small
    20,  # out of memory
    23,  # out of other resources
}
INVALID_ARGUMENT = 2
BUFFER_TOO_SMALL = 7
FUNCTION_NOT_FOUND = 13
CORRUPTED_INFOROM = 14
# Invalid bytes are dropped from these calls' text. A UUID must be exact, since a new one is taken for a new card.
CLEANED_TEXTS = ("nvmlDeviceGetName", "nvmlDeviceGetSerial", "nvmlSystemGetDriverVersion", "nvmlSystemGetNVMLVersion")

# nvmlFieldValue_t: the id and scope that are asked for, and the type, status and value that come back.
FIELD_REQUEST = struct.Struct("=II32x")
FIELD_ENTRY = struct.Struct("=24xII8s")
FIELD_VALUE_TYPES = dict(enumerate(map(struct.Struct, ("d", "I", "L", "Q", "q", "i", "H"))))
UNSIGNED_TYPES = (1, 2, 3, 6)
Requests = tuple[tuple[int, int], ...]

_statuses: ContextVar[frozenset[int]] = ContextVar("statuses", default=frozenset())


def statuses_seen() -> frozenset[int]:
    """Returns every error code that a call or a field has given on this thread since `forget_statuses`."""
    return _statuses.get()


def forget_statuses() -> None:
    _statuses.set(frozenset())


def status_error(status: int, name: str) -> SourceError:
    """Returns the SourceError for an NVML status, and adds the status to `statuses_seen`."""
    _statuses.set(statuses_seen() | {status})
    origin: Origin = "exporter" if status in OWN_TROUBLE else "target"
    detail = f"{name}: {_status_words(status)} (NVML code {status})"
    return SourceError(STATUS_REASONS.get(status, "error"), detail, origin)


@lru_cache(maxsize=64)
def _status_words(status: int) -> str:
    return str(pynvml.NVMLError(status))


def call(name: str, *arguments: object) -> Any:
    """Calls the pynvml function with this name, and turns its errors into SourceError."""
    if (function := getattr(pynvml, name, None)) is None:
        raise SourceError("unsupported", f"this nvidia-ml-py is too old to have {name}")
    try:
        with (driver_call := DriverCall(name)):
            return function(*arguments)
    except pynvml.NVMLError as error:
        if error.value not in STATUS_REASONS:
            # With hung firmware, each call waits for its own timeout and then gives an unknown error.
            driver_call.record_error()
        raise status_error(error.value, name) from None
    except UnicodeDecodeError as error:
        if name in CLEANED_TEXTS:
            return error.object.decode(errors="ignore")
        raise SourceError("garbage", f"{name} gave text that is not UTF-8") from None


class FieldBatch:
    """The fields to ask for in one call, each by its id and scope. It is made once, and used at every reading."""

    def __init__(self, requests: Requests) -> None:
        self.packed = b"".join(FIELD_REQUEST.pack(*request) for request in requests)
        self.offsets = {request: place * FIELD_ENTRY.size for place, request in enumerate(requests)}


_batch_of = lru_cache(maxsize=16)(FieldBatch)


@lru_cache(maxsize=16)
def _counts_layout(value_type: int, entry_count: int) -> struct.Struct:
    """Returns the layout that gives the type, status and value of each of these entries, if all are of this type."""
    value = FIELD_VALUE_TYPES[value_type]
    return struct.Struct(f"24xII{value.format}{8 - value.size}x" * entry_count)


def _field_values(handle: object, batch: FieldBatch) -> bytes:
    """Returns the raw results of a batch of fields.

    It bypasses the binding, which fills in its structs one by one and so takes a fifth of a reading's time.
    """
    values = ctypes.create_string_buffer(batch.packed, len(batch.packed))
    if status := call_library("nvmlDeviceGetFieldValues", handle, len(batch.packed) // FIELD_REQUEST.size, values):
        raise status_error(status, "nvmlDeviceGetFieldValues")
    return values.raw


def call_library(name: str, *arguments: object) -> int:
    """Calls a C function of NVML directly, and returns its status. It is faster than the binding's wrapper."""
    if (function := _library_function(name)) is None:
        return FUNCTION_NOT_FOUND
    with (driver_call := DriverCall(name)):
        status: int = function(*arguments)
    if status not in STATUS_REASONS:
        driver_call.record_error()
    return status


@cache
def _library_function(name: str) -> Any:
    """Looks a function up in the library that the binding has loaded under the same name."""
    return getattr(ctypes.CDLL("libnvidia-ml.so.1"), name, None)


class Fields:
    """A batch of field values, each asked for by its id and scope, in one call. Each succeeds or fails by itself."""

    def __init__(self, handle: object, requests: Requests) -> None:
        self._offsets: dict[tuple[int, int], int] = {}
        self._entries = b""
        self._failure = Failure("unsupported")
        batch = _batch_of(requests)
        try:
            self._entries = _field_values(handle, batch)
            self._offsets = batch.offsets
        except SourceError as error:
            self._failure = error.failure

    def has(self, requests: Requests) -> bool:
        return all(map(self._offsets.__contains__, requests))

    def counts(self, field: int, scopes: range) -> dict[int, int]:
        """Returns the counts by scope, or none unless all are valid. It is far quicker than `get` for each.

        The field's scopes must have been asked for one after another, in order.
        """
        start = self._offsets.get((field, scopes[0]))
        if start is None:
            return {}
        entries = self._entries[start : start + len(scopes) * FIELD_ENTRY.size]
        value_type, _, _ = FIELD_ENTRY.unpack_from(entries)
        if value_type not in UNSIGNED_TYPES:
            return {}
        columns = _counts_layout(value_type, len(scopes)).unpack(entries)
        value_types, statuses, values = columns[0::3], columns[1::3], columns[2::3]
        if any(statuses) or value_types.count(value_type) != len(scopes):
            return {}
        if units.PLACEHOLDER in values or max(values) > units.LARGEST_COUNT:
            return {}
        return dict(zip(scopes, values, strict=True))

    def get(self, field: int, scope: int = 0) -> float:
        if (offset := self._offsets.get((field, scope))) is None:
            raise SourceError(self._failure.reason, self._failure.detail, self._failure.origin)
        value_type, status, raw = FIELD_ENTRY.unpack_from(self._entries, offset)
        if status == INVALID_ARGUMENT:
            # This is how a driver answers for a field that is newer than it is.
            raise SourceError("unsupported")
        if status:
            raise status_error(status, f"field {field}")
        if value_type not in FIELD_VALUE_TYPES:
            raise SourceError("garbage", f"field {field} has the unknown type {value_type}")
        value: float = FIELD_VALUE_TYPES[value_type].unpack_from(raw)[0]
        return value


def field_or_getter(from_fields: Callable[[], T], from_getter: Callable[[], T]) -> T:
    """Returns a value from the batch of fields, which costs no call, or from its getter if the field failed."""
    try:
        return from_fields()
    except SourceError as error:
        if error.failure.reason in WHOLE_GPU_REASONS:
            raise
    return from_getter()


def pci_address(pci_info: Any) -> str:
    return f"{pci_info.domain:04x}:{pci_info.bus:02x}:{pci_info.device:02x}.{_pci_function(pci_info)}"


def _pci_function(pci_info: Any) -> str:
    try:
        function = pci_info.busId[-1:]
    except UnicodeDecodeError:
        function = ""
    return function if function in tuple("01234567") else "0"
