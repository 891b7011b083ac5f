"""The CUDA driver API, through ctypes."""

import ctypes

from exporter.sources.base import SourceError
from exporter.sources.units import printable

# From cuda.h. `cuGetErrorName` is not asked, because a stub or a mismatched library answers nothing.
STATUS_NAMES = {
    2: "out_of_memory",
    3: "not_initialized",
    34: "stub_library",
    46: "device_unavailable",
    100: "no_device",
    214: "ecc_uncorrectable",
    221: "no_jit_compiler",
    304: "operating_system",
    802: "system_not_ready",
    803: "driver_mismatch",
    804: "compat_not_supported",
}
COMPUTE_MODE_ATTRIBUTE = 20


class Cuda:
    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            is_absent = str(error).startswith("libcuda.so.1: cannot open shared object file: No such file")
            raise SourceError("no_library" if is_absent else "error", printable(str(error))) from None

    def call(self, name: str, *arguments: object) -> None:
        """A failure's detail starts with the name of its status, and a colon."""
        if status := getattr(self._library, name)(*arguments):
            raise SourceError("error", f"{STATUS_NAMES.get(status, 'cuda_error')}: {name} returned {status}")

    def number(self, name: str, *arguments: object) -> int:
        result = ctypes.c_int()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value
