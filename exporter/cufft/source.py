"""Calls to libcuda and libcufft, through ctypes. They run only in short-lived workers of their own."""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from exporter.base.records import SourceError
from exporter.base.units import printable
from exporter.config import Config

# From cuda.h. `cuGetErrorName` is not asked, because a stub or a mismatched library answers nothing.
STATUS_NAMES = {
    2: "out_of_memory",
    3: "not_initialized",
    34: "stub_library",
    46: "device_unavailable",
    100: "no_device",
    214: "ecc_uncorrectable",
    220: "nvlink_uncorrectable",
    221: "no_jit_compiler",
    304: "operating_system",
    802: "system_not_ready",
    803: "driver_mismatch",
    804: "compat_not_supported",
}
COMPUTE_MODE_ATTRIBUTE = 20
REAL_TO_COMPLEX = 0x2A
WARM_UP_SHAPES = ((4, 4, 4), (8, 8, 8))
# Below a CUDA toolkit, a conda environment, a virtual environment, or a site-packages folder.
LAYOUTS = (".", "lib64", "lib", "targets/*/lib", "lib/python3*/site-packages/nvidia/*/lib", "nvidia/*/lib")


class Cuda:
    """Calls the CUDA driver API in libcuda, and turns a failed call into a SourceError."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            is_absent = str(error).startswith("libcuda.so.1: cannot open shared object file: No such file")
            raise SourceError("no_library" if is_absent else "error", printable(str(error))) from None

    def call(self, name: str, *arguments: object) -> None:
        """Calls a libcuda function. Raises SourceError, whose detail starts with the status's name and a colon."""
        if status := getattr(self._library, name)(*arguments):
            raise SourceError("error", f"{STATUS_NAMES.get(status, 'cuda_error')}: {name} returned {status}")

    def number(self, name: str, *arguments: object) -> int:
        result = ctypes.c_int()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value


class PlanProbe:
    """Times the first cuFFT plan of a shape in a new process. Each method is a stage, and they are called in order.

    cuFFT answers INTERNAL_ERROR for every problem of the driver, so libcuda is called first. No buffer is allocated and
    no transform is run.
    """

    def __init__(self, config: Config) -> None:
        self._settings = config.cufft
        self._holds_context = False

    def load(self) -> str:
        """Loads both libraries and returns their versions. A missing libcufft is found here, before a GPU is used."""
        self._cuda = Cuda()
        cuda_version = self._cuda.number("cuDriverGetVersion")
        self._cufft, path = load_cufft(self._settings.library, cuda_version // 1000)
        version = ctypes.c_int()
        self._call("cufftGetVersion", ctypes.byref(version))
        return f"cuFFT {version.value} from {path!a} on CUDA {cuda_version}"

    def init(self) -> None:
        self._cuda.call("cuInit", 0)
        self._device = self._cuda.number("cuDeviceGet", 0)
        if self._cuda.number("cuDeviceGetAttribute", COMPUTE_MODE_ATTRIBUTE, self._device):
            raise SourceError("error", "exclusive_mode: a context would take the GPU's only slot")

    def context(self) -> None:
        context = ctypes.c_void_p()
        self._cuda.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self._holds_context = True
        self._cuda.call("cuCtxSetCurrent", context)

    def warm_up(self) -> None:
        """Makes a plan of another shape, so that the library's start-up is not part of the timed plan."""
        self._time_plan(next(shape for shape in WARM_UP_SHAPES if shape != self._settings.shape))

    def plan(self) -> float:
        return self._time_plan(self._settings.shape)

    def repeat(self) -> float:
        return self.plan()

    def bytes_in_use(self) -> int:
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self._cuda.call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value

    def close(self) -> None:
        if self._holds_context:
            self._holds_context = False
            self._cuda.call("cuDevicePrimaryCtxRelease_v2", self._device)

    def _time_plan(self, shape: tuple[int, ...]) -> float:
        handle, work_size = ctypes.c_int(), ctypes.c_size_t()
        self._call("cufftCreate", ctypes.byref(handle))
        self._call("cufftSetAutoAllocation", handle, 0)
        started = time.perf_counter()
        self._call("cufftMakePlan3d", handle, *shape, REAL_TO_COMPLEX, ctypes.byref(work_size))
        seconds = time.perf_counter() - started
        self._call("cufftDestroy", handle)
        return seconds

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._cufft, name)(*arguments):
            raise SourceError("error", f"cufft_error: {name} returned {status}")


def load_cufft(configured: str | None, driver_cuda_major: int) -> tuple[ctypes.CDLL, str]:
    # The soname is one behind CUDA: libcufft.so.11 is CUDA 12's, and libcufft.so.12 is CUDA 13's.
    names = [f"libcufft.so.{major - 1}" for major in range(driver_cuda_major, 11, -1)]
    for candidate in _candidates(configured, names):
        with suppress(OSError):
            return ctypes.CDLL(candidate), candidate
    wanted = " or ".join(names) or "libcufft of CUDA 12 or later, which this driver is too old for,"
    raise SourceError("no_library", f"no {wanted} could be loaded" + (f" from {configured}" if configured else ""))


def _candidates(configured: str | None, names: list[str]) -> Iterator[str]:
    if configured:
        yield from [configured] if Path(configured).is_file() else _below([configured], names)
        return
    named = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"))
    yield from _below([sys.prefix, *filter(None, named)], names)
    yield from names
    yield from _below(sorted(map(str, Path("/usr/local").glob("cuda*")), reverse=True), names)


def _below(prefixes: list[str], names: list[str]) -> Iterator[str]:
    for prefix in prefixes:
        for name in names:
            for layout in LAYOUTS:
                yield from map(str, sorted(Path(prefix).glob(f"{layout}/{name}")))
