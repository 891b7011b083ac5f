"""Times the first cuFFT plan of a shape in a new process. Each method is a stage, and they are called in order.

cuFFT answers INTERNAL_ERROR for every problem of the driver, so libcuda is called first. No buffer is allocated and no
transform is run.
"""

import ctypes
import time

from exporter.config import Config
from exporter.sources.base import SourceError
from exporter.sources.cuda.driver import COMPUTE_MODE_ATTRIBUTE, Cuda
from exporter.sources.cuda.find_cufft import load_cufft

REAL_TO_COMPLEX = 0x2A
WARM_UP_SHAPES = ((4, 4, 4), (8, 8, 8))


class PlanProbe:
    def __init__(self, config: Config) -> None:
        self._settings = config.cufft
        self._holds_context = False

    def load(self) -> str:
        """Says which versions were loaded. A node without libcufft finds out here, before a GPU is touched."""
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
        """A plan of another shape absorbs the library's own start."""
        self._time_plan(next(shape for shape in WARM_UP_SHAPES if shape != self._settings.shape))

    def plan(self) -> float:
        return self._time_plan(self._settings.shape)

    repeat = plan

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
