"""The table of JIT caches: where each library keeps its own, and what it needs of that place.

It follows the sources of Triton 3.9, PyTorch 2.13, vLLM 0.35, FlashInfer 0.7, CuPy 14, MIOpen, comgr and rocFFT.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from exporter.config.schema import CacheKind
from exporter.jit_cache import switches
from exporter.jit_cache.switches import Switch

HEADERS_VARIABLE = "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"

# Characters that a library cannot have in its cache's path, as the inside of a regular expression's `[]`.
NOT_UTF8 = "\udc80-\udcff"
# Inductor joins its C++ compiler's arguments unquoted, and splits them again as a shell would.
SPLIT_BY_A_SHELL = NOT_UTF8 + " \t\r\n'\"\\\\"
# PyTorch writes paths into build.ninja with only their spaces escaped, and FlashInfer with nothing escaped.
SPECIAL_TO_NINJA = NOT_UTF8 + "$:|\r\n"

# A `triton_module` is an ELF file that Triton builds again if the loader refuses it, as it does one with no header.
# With its header and without its end, it crashes the process.
FileFormat = Literal["json", "elf", "triton_module", "python", "python_dict"]

# Triton 3.5 fails on a kernel whose group file lists a binary that is missing.
TRITON_GROUP_FILE = "__grp__{stem}.json"
MIOPEN_DATABASES = r".*\.(udb|udb\.txt|ufdb\.txt)"
# A regular expression that matches no name.
NOTHING = "(?!)"


class Entries(NamedTuple):
    """A library's requirements for the entries in its cache, other than writable folders and readable files.

    The patterns are regular expressions for a whole name.
    """

    depth: int = 2
    # What the library makes at the top. The rest is someone else's, as when the cache is /tmp itself.
    own_names: str = ".*"
    # For a library whose folders at the top can also have any name: the file that tells them from other programs'.
    marker: str = ""
    # The files that it opens for writing where they lie.
    rewritten: str = NOTHING
    # The files that it loads without a check, so that a damaged one stops it. The first pattern that matches applies.
    loaded: Mapping[FileFormat, str] = {}
    # The path of one more such file from each folder at `depth`, which is looked at without listing those folders.
    deeper_file: str = ""
    # The file beside a damaged one that must be removed with it, for the library to build the entry again.
    build_record: str = ""
    # The path within the cache of the file that it writes last into an entry. Such an entry is never written again.
    finished_by: str = NOTHING
    # Whether a file named `lock` holds up a build merely by existing.
    has_lock_files: bool = False


class Kind(NamedTuple):
    """Describes one library's cache. Its place is the first of `places` whose variables are all set.

    `{home}`, `{user}` and `{tmp}` are as Python finds them. The CUDA driver has no fallback, and uses `{HOME}`.
    """

    title: str
    places: tuple[str, ...]
    switches: tuple[Switch, ...] = ()
    # Another library's switches, which turn this cache off too but are no sign that it is used.
    borrowed_switches: tuple[Switch, ...] = ()
    library: str = ""
    is_file: bool = False
    # A library in Python takes an empty variable for the working directory, and opens its folder even when off.
    in_python: bool = False
    fails_if_empty: bool = False
    expands_tilde: Literal["", "as Python", "as MIOpen"] = ""
    # Whether it loads shared objects from the cache. The others hold GPU code, which is only read.
    loads_code: bool = False
    bad_characters: str = ""
    # For a cache that no variable moves: the one that, if not 1, has the library do without it.
    needed_if: str = ""
    entries: Entries = Entries()

    @property
    def variable(self) -> str:
        """The environment variable that moves this cache."""
        return self.needed_if or self.place_variables[0]

    @property
    def place_variables(self) -> list[str]:
        return re.findall(r"\{([A-Z_]+)\}", " ".join(self.places))

    def exports(self, folder: str) -> dict[str, str]:
        """Returns the environment variables that move the cache into this folder."""
        if self.needed_if:
            return {self.needed_if: "0"}
        return {self.variable: f"{folder}/kernels.db" if self.is_file else folder}


def _under_xdg(name: str) -> tuple[str, str]:
    return f"{{XDG_CACHE_HOME}}/{name}", f"{{home}}/.cache/{name}"


KINDS: dict[CacheKind, Kind] = {
    "cuda": Kind(
        "CUDA",
        ("{CUDA_CACHE_PATH}", "{HOME}/.nv/ComputeCache"),
        (switches.CUDA,),
        library="libcuda.so",
        entries=Entries(own_names="index|[0-9a-f]"),
    ),
    "triton": Kind(
        "Triton",
        ("{TRITON_CACHE_DIR}", "{TRITON_HOME}/.triton/cache", "{home}/.triton/cache"),
        (switches.TRITON,),
        library="libtriton",
        in_python=True,
        fails_if_empty=True,
        loads_code=True,
        bad_characters=NOT_UTF8,
        entries=Entries(
            # A hash in base 32, or in older versions in base 64 or 16.
            own_names=r"[A-Z2-7]{52}|[\w-]{43}|[0-9a-f]{32}|[0-9a-f]{64}",
            # Triton 3.9 replaces a damaged group file, but 3.5 fails on it. Damaged IR and PTX stop neither.
            loaded={"json": r".*\.json", "elf": r".*\.(cubin|hsaco)", "triton_module": r".*\.so"},
            build_record=TRITON_GROUP_FILE,
            finished_by=r"[^/]+/(__grp__.*|.*\.so|.*\.autotune\.json)",
        ),
    ),
    "inductor": Kind(
        "Inductor",
        ("{TORCHINDUCTOR_CACHE_DIR}", "{tmp}/torchinductor_{user}"),
        (switches.TORCH_COMPILE, switches.FX_GRAPH),
        in_python=True,
        loads_code=True,
        bad_characters=SPLIT_BY_A_SHELL,
        entries=Entries(
            # Unless TRITON_CACHE_DIR is set, Triton's entries are in triton/DEVICE.
            depth=4,
            own_names="[a-z2-7]{2}|aotautograd|cache|dynamo|fxgraph|locks|triton",
            rewritten=r".*\.lock",
            loaded={
                "json": r".*\.json",
                "triton_module": r".*\.cpython-.*\.so",
                "elf": r".*\.(so|cubin|hsaco)",
                "python": r".*\.py",
            },
            build_record=TRITON_GROUP_FILE,
            finished_by=r"(aotautograd|fxgraph/\w+)/\w+/\w+|triton/\w+/[^/]+/(__grp__.*|.*\.so)",
        ),
    ),
    # Inductor keeps these in its default folder even when TORCHINDUCTOR_CACHE_DIR is set (_inductor/codecache.py).
    "inductor_headers": Kind(
        "Inductor header",
        ("{tmp}/torchinductor_{user}/precompiled_headers",),
        in_python=True,
        needed_if=HEADERS_VARIABLE,
        bad_characters=SPLIT_BY_A_SHELL,
        entries=Entries(rewritten=r".*\.lock"),
    ),
    "torch_extensions": Kind(
        "torch extensions",
        ("{TORCH_EXTENSIONS_DIR}", *_under_xdg("torch_extensions")),
        library="/torch_extensions/",
        in_python=True,
        loads_code=True,
        bad_characters=SPECIAL_TO_NINJA,
        entries=Entries(
            depth=3,
            # As py311_cu128 or py312_rocm6241133-dd7f95766. Under TORCH_EXTENSIONS_DIR the builds are at the top.
            own_names=r"py\d+[a-z]*_.+",
            marker="build.ninja",
            rewritten=r"lock|\.ninja_log",
            loaded={"elf": r".*\.(so|o)"},
            build_record=".ninja_log",
            has_lock_files=True,
        ),
    ),
    "vllm": Kind(
        "vLLM",
        ("{VLLM_CACHE_ROOT}", *_under_xdg("vllm")),
        (switches.VLLM,),
        (switches.TORCH_COMPILE,),
        library="/vllm/",
        in_python=True,
        expands_tilde="as Python",
        loads_code=True,
        bad_characters=NOT_UTF8,
        entries=Entries(
            depth=3,
            own_names="torch_compile_cache|dummy_cache|modelinfos|deep_gemm|startup_plan|flashinfer_autotune_cache"
            "|rocm_segmented_attention|gpu_p2p_access_cache_.*",
            loaded={"json": r"gpu_p2p_access_cache_.*\.json", "python_dict": r"vllm_compile_cache\.py"},
            # From torch_compile_cache/HASH/rank_I_J.
            deeper_file="backbone/vllm_compile_cache.py",
        ),
    ),
    "flashinfer": Kind(
        "FlashInfer",
        ("{FLASHINFER_WORKSPACE_BASE}/.cache/flashinfer", "{home}/.cache/flashinfer"),
        library="/flashinfer",
        in_python=True,
        loads_code=True,
        bad_characters=SPECIAL_TO_NINJA + " ",
        # Builds and their locks are in VERSION/ARCHITECTURE/cached_ops/*/.
        entries=Entries(
            depth=5,
            rewritten=r"flashinfer_jit\.log|.*\.lock",
            loaded={"elf": r".*\.(so|cuda\.o)"},
            build_record=".ninja_log",
        ),
    ),
    "cupy": Kind(
        "CuPy",
        ("{CUPY_CACHE_DIR}", "{home}/.cupy/kernel_cache"),
        (switches.CUPY,),
        library="/cupy/",
        in_python=True,
        fails_if_empty=True,
        entries=Entries(own_names=r".*\.(cubin|hsaco)"),
    ),
    "miopen": Kind(
        "MIOpen",
        ("{MIOPEN_CUSTOM_CACHE_DIR}", "~/.cache/miopen"),
        (switches.MIOPEN,),
        library="libMIOpen",
        expands_tilde="as MIOpen",
        entries=Entries(own_names=r"\d+\.\d+\..*|.*\.ukdb", rewritten=r".*\.ukdb"),
    ),
    "miopen_db": Kind(
        "MIOpen user database",
        ("{MIOPEN_USER_DB_PATH}", "~/.config/miopen"),
        library="libMIOpen",
        expands_tilde="as MIOpen",
        entries=Entries(own_names=f"{MIOPEN_DATABASES}|miopen-lockfiles", rewritten=MIOPEN_DATABASES),
    ),
    "comgr": Kind(
        "comgr",
        ("{AMD_COMGR_CACHE_DIR}", *_under_xdg("comgr")),
        (switches.COMGR,),
        library="libamd_comgr",
        entries=Entries(own_names="llvmcache.*"),
    ),
    # With no path, rocFFT keeps its kernels in memory, and that is its default.
    "rocfft": Kind("rocFFT", ("{ROCFFT_RTC_CACHE_PATH}",), (switches.ROCFFT_READ, switches.ROCFFT_WRITE), is_file=True),
}
