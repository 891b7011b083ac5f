"""Finds a libcufft that the driver can run."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from exporter.sources.base import SourceError

# Below a CUDA toolkit, a conda environment, a virtual environment, or a site-packages folder.
LAYOUTS = (
    ".",
    "lib64",
    "lib",
    "targets/*/lib",
    "lib/python3*/site-packages/nvidia/*/lib",
    "nvidia/*/lib",
)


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
