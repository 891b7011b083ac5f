"""Where each library keeps its JIT cache, and what switches it off. Finding a cache and fixing one both go by this."""

from typing import NamedTuple

from exporter.readings.caches import CacheKind


class Kind(NamedTuple):
    """`places` are tried in turn, and the first whose variables are all set wins.

    `{home}` and `{user}` are as Python finds them, with the password database behind the environment. The CUDA driver
    has no such fallback, and uses `{HOME}`.
    """

    title: str
    places: tuple[str, ...]
    off_switch: tuple[str, str] | None = None
    library: str = ""
    is_file: bool = False

    @property
    def variable(self) -> str:
        return self.places[0][1:].partition("}")[0]


def _under_xdg(name: str) -> tuple[str, str]:
    return f"{{XDG_CACHE_HOME}}/{name}", f"{{home}}/.cache/{name}"


KINDS: dict[CacheKind, Kind] = {
    "cuda": Kind("CUDA", ("{CUDA_CACHE_PATH}", "{HOME}/.nv/ComputeCache"), ("CUDA_CACHE_DISABLE", "1"), "libcuda.so"),
    "triton": Kind(
        "Triton", ("{TRITON_CACHE_DIR}", "{TRITON_HOME}/.triton/cache", "{home}/.triton/cache"), library="libtriton"
    ),
    "inductor": Kind(
        "Inductor",
        ("{TORCHINDUCTOR_CACHE_DIR}", "{TMPDIR}/torchinductor_{user}", "/tmp/torchinductor_{user}"),
        ("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1"),
    ),
    "vllm": Kind("vLLM", ("{VLLM_CACHE_ROOT}", *_under_xdg("vllm")), ("VLLM_DISABLE_COMPILE_CACHE", "1"), "/vllm/"),
    "flashinfer": Kind(
        "FlashInfer",
        ("{FLASHINFER_WORKSPACE_BASE}/.cache/flashinfer", "{home}/.cache/flashinfer"),
        library="/flashinfer",
    ),
    "cupy": Kind("CuPy", ("{CUPY_CACHE_DIR}", "{home}/.cupy/kernel_cache"), ("CUPY_CACHE_IN_MEMORY", "1"), "/cupy/"),
    "miopen": Kind(
        "MIOpen", ("{MIOPEN_CUSTOM_CACHE_DIR}", "{HOME}/.cache/miopen"), ("MIOPEN_DISABLE_CACHE", "1"), "libMIOpen"
    ),
    "comgr": Kind("comgr", ("{AMD_COMGR_CACHE_DIR}", *_under_xdg("comgr")), ("AMD_COMGR_CACHE", "0"), "libamd_comgr"),
    # With no path, rocFFT keeps its kernels in memory, and that is its default.
    "rocfft": Kind("rocFFT", ("{ROCFFT_RTC_CACHE_PATH}",), is_file=True),
}
CUDA_LIMIT_VARIABLE = "CUDA_CACHE_MAXSIZE"
