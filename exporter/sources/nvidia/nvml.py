"""The one door to NVML: every call's error becomes a SourceError here."""

import struct
from collections.abc import Iterable
from typing import Any

import pynvml

from exporter.readings.base import Reason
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

# nvmlFieldValue_t from its value type on. Decoding it here is several times faster than through the binding's structs.
FIELD_ENTRY = struct.Struct("=24xII8s")
FIELD_VALUE_TYPES = dict(enumerate(map(struct.Struct, ("d", "I", "L", "Q", "q", "i", "H"))))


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


class Fields:
    """A batch of field values, fetched in one call. Each entry succeeds or fails by itself."""

    def __init__(self, handle: object, requests: Iterable[tuple[int, int]]) -> None:
        wanted = list(requests)
        self._entries: dict[tuple[int, int], tuple[int, int, bytes]] = {}
        self._error = SourceError("unsupported")
        try:
            if wanted:
                values = bytes(call("nvmlDeviceGetFieldValues", handle, wanted))
                self._entries = dict(zip(wanted, FIELD_ENTRY.iter_unpack(values), strict=True))
        except SourceError as error:
            self._error = error

    def get(self, field: int, scope: int = 0) -> float:
        if (field, scope) not in self._entries:
            raise SourceError(self._error.failure.reason, self._error.failure.detail)
        value_type, status, raw = self._entries[field, scope]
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
