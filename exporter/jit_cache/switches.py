"""The variables that switch a cache off. Each library reads a truth value in its own way."""

from collections.abc import Callable, Mapping
from typing import NamedTuple


class Switch(NamedTuple):
    """A setting that turns a cache off. The first of its variable names that is set decides.

    `means_off` raises ValueError for a value that makes the library itself fail.
    """

    names: tuple[str, ...]
    means_off: Callable[[str], bool]

    def names_to_unset(self, variables: Mapping[str, str]) -> list[str]:
        """Returns the variables that must be unset to turn the cache back on, or an empty list if it is on."""
        given = [name for name in self.names if name in variables]
        if not given or not self.means_off(variables[given[0]]):
            return []
        return [name for name in given if self.means_off(variables[name])]


def _any_case(*words: str) -> Callable[[str], bool]:
    return lambda value: value.lower() in words


def _is_the_integer_one(value: str) -> bool:
    try:
        return int(value) == 1
    except ValueError:
        return False


def _true_to_pytorch(value: str) -> bool:
    """Reads a switch as PyTorch does: even `false` is true (utils/_config_module.py, PyTorch 2.13)."""
    return value not in ("0", "")


CUDA = Switch(("CUDA_CACHE_DISABLE",), _any_case("1"))
TRITON = Switch(("TRITON_ALWAYS_COMPILE",), _any_case("1", "true", "on", "y", "yes"))
TORCH_COMPILE = Switch(("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "TORCH_COMPILE_FORCE_DISABLE_CACHES"), _true_to_pytorch)
FX_GRAPH = Switch(
    ("TORCHINDUCTOR_FX_GRAPH_CACHE", "TORCHINDUCTOR_FX_GRAPH_CACHE_DEFAULT"), lambda value: not _true_to_pytorch(value)
)
VLLM = Switch(("VLLM_DISABLE_COMPILE_CACHE",), lambda value: int(value) != 0)
CUPY = Switch(("CUPY_CACHE_IN_MEMORY",), _is_the_integer_one)
MIOPEN = Switch(("MIOPEN_DISABLE_CACHE",), _any_case("1", "true", "on", "yes", "enable", "enabled"))
COMGR = Switch(("AMD_COMGR_CACHE",), _any_case("0"))
ROCFFT_READ = Switch(("ROCFFT_RTC_CACHE_READ_DISABLE",), bool)
ROCFFT_WRITE = Switch(("ROCFFT_RTC_CACHE_WRITE_DISABLE",), bool)
