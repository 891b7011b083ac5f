"""The one door to NVML: every call's error becomes a SourceError here."""

import ctypes
import struct
from functools import lru_cache
from typing import Any

import pynvml

from exporter.readings.base import Failure, Reason
from exporter.sources.base import SourceError

STATUS_REASONS: dict[int, Reason] = {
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
INVALID_ARGUMENT = 2

# nvmlFieldValue_t: the id and scope that are asked for, and the type, status and value that come back.
FIELD_REQUEST = struct.Struct("=II32x")
FIELD_ENTRY = struct.Struct("=24xII8s")
FIELD_VALUE_TYPES = dict(enumerate(map(struct.Struct, ("d", "I", "L", "Q", "q", "i", "H"))))
Requests = tuple[tuple[int, int], ...]


def status_error(status: int, name: str) -> SourceError:
    words = pynvml.NVMLError._errcode_to_string.get(status, "error")
    return SourceError(STATUS_REASONS.get(status, "error"), f"{name}: {words} (NVML code {status})")


def call(name: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        raise status_error(error.value, name) from None
    except UnicodeDecodeError:
        raise SourceError("garbage", f"{name} gave text that is not UTF-8") from None


@lru_cache(maxsize=16)
def _packed(requests: Requests) -> bytes:
    return b"".join(FIELD_REQUEST.pack(*request) for request in requests)


def nvmlDeviceGetFieldValues(handle: object, requests: Requests) -> bytes:
    """The binding's function of this name fills in its structs one by one, which takes a fifth of a reading."""
    values = ctypes.create_string_buffer(packed := _packed(requests), len(packed))
    function = call("_nvmlGetFunctionPointer", "nvmlDeviceGetFieldValues")
    if status := function(handle, len(requests), values):
        raise status_error(status, "nvmlDeviceGetFieldValues")
    return values.raw


class Fields:
    """A batch of field values, each asked for by its id and scope, in one call. Each succeeds or fails by itself."""

    def __init__(self, handle: object, requests: Requests) -> None:
        self._entries: dict[tuple[int, int], tuple[int, int, bytes]] = {}
        self._failure = Failure("unsupported")
        try:
            values = nvmlDeviceGetFieldValues(handle, requests)
            self._entries = dict(zip(requests, FIELD_ENTRY.iter_unpack(values), strict=True))
        except SourceError as error:
            self._failure = error.failure

    def get(self, field: int, scope: int = 0) -> float:
        if (entry := self._entries.get((field, scope))) is None:
            raise SourceError(self._failure.reason, self._failure.detail)
        value_type, status, raw = entry
        if status == INVALID_ARGUMENT:
            # This is how a driver answers for a field that is newer than it is.
            raise SourceError("unsupported")
        if status:
            raise status_error(status, f"field {field}")
        if value_type not in FIELD_VALUE_TYPES:
            raise SourceError("garbage", f"field {field} has the unknown type {value_type}")
        value: float = FIELD_VALUE_TYPES[value_type].unpack_from(raw)[0]
        return value


def pci_address(pci_info: Any) -> str:
    return f"{pci_info.domain:04x}:{pci_info.bus:02x}:{pci_info.device:02x}.{_pci_function(pci_info)}"


def _pci_function(pci_info: Any) -> str:
    try:
        function = pci_info.busId[-1:]
    except UnicodeDecodeError:
        function = ""
    return function if function in tuple("01234567") else "0"
