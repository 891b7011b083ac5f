"""Finds the processes that use a GPU, for the privileged helper."""

import os
import re
from contextlib import suppress
from pathlib import Path

from exporter.base.privileges import CAP_DAC_OVERRIDE
from exporter.base.records import SourceError
from exporter.base.sysfs import names_in
from exporter.config import Config
from exporter.jit_cache.kinds import KINDS
from exporter.jit_cache.readings import CacheUser, Process
from exporter.jit_cache.variables import CACHE_VARIABLES, PLACE_VARIABLES

GPU_DEVICE = re.compile(r"/dev/(nvidia\d+|nvidia-uvm|kfd)")
# Monitors open the same devices, and load neither of these.
COMPUTE_RUNTIMES = (b"libcuda.so", b"libhsa-runtime64.so")
MAX_ENVIRONMENT_BYTES = 2 << 20
MAX_DESCRIPTORS = 4096


class ProcessSource:
    """Finds the GPU processes in procfs, and reads each one's identity and cache variables."""

    def __init__(self, config: Config) -> None:
        self._procfs = config.sampling.procfs

    def gpu_pids(self) -> list[int]:
        return sorted(int(name) for name in names_in(self._procfs) if name.isdecimal() and self._holds_gpu(name))

    def describe(self, pid: int) -> CacheUser | None:
        """Returns the identity and cache variables of one process.

        Reading another process's memory can block, so each process gets a separate call.
        """
        try:
            folder = os.open(f"{self._procfs}/{pid}", os.O_RDONLY | os.O_DIRECTORY)
            try:
                return _describe(pid, Path(f"/proc/self/fd/{folder}"))
            finally:
                os.close(folder)
        except (FileNotFoundError, ProcessLookupError):
            return None
        except OSError:
            raise SourceError("no_permission") from None

    def _holds_gpu(self, pid: str) -> bool:
        with suppress(OSError), os.scandir(f"{self._procfs}/{pid}/fd") as descriptors:
            # The kernel lists them in rising order, and a GPU is opened early.
            for descriptor, _ in zip(descriptors, range(MAX_DESCRIPTORS), strict=False):
                with suppress(OSError):
                    if GPU_DEVICE.fullmatch(os.readlink(descriptor.path)):  # noqa: PTH115
                        return True
        return False


def start_ticks(stat: bytes) -> int:
    return int(stat.rpartition(b")")[2].split()[19])


def cache_environment(block: bytes) -> dict[str, bytes] | None:
    """Picks the cache variables out of a process's environment, whose other entries hold secrets.

    setproctitle, which vLLM calls, overwrites the block while the process keeps its real environment. That must not be
    read as a process with no HOME.
    """
    entries = [entry.partition(b"=") for entry in block.removesuffix(b"\0").split(b"\0")]
    if len(block) > MAX_ENVIRONMENT_BYTES or not all(equals for _, equals, _ in entries):
        return None
    named = ((name.decode("latin-1"), value) for name, _, value in reversed(entries))
    return {name: value[:4096] for name, value in named if name in CACHE_VARIABLES}


def _describe(pid: int, folder: Path) -> CacheUser | None:
    maps = (folder / "maps").read_bytes()
    if not any(runtime in maps for runtime in COMPUTE_RUNTIMES):
        return None
    status = {row[0]: row[1:] for row in map(bytes.split, (folder / "status").read_bytes().split(b"\n")) if row}
    with (folder / "environ").open("rb") as file:
        environment = cache_environment(file.read(MAX_ENVIRONMENT_BYTES + 1))
    paths = (value for name, value in (environment or {}).items() if name in PLACE_VARIABLES)
    has_relative_path = any(not path.startswith(b"/") for path in paths)
    links = ["ns/mnt", "root", "cwd"] if has_relative_path else ["ns/mnt", "root"]
    process = Process(
        pid,
        start_ticks((folder / "stat").read_bytes()),
        uid=int(status[b"Uid:"][3]),
        gid=int(status[b"Gid:"][3]),
        groups=tuple(map(int, status[b"Groups:"])),
        overrides_permissions=bool(int(status[b"CapEff:"][0], 16) & CAP_DAC_OVERRIDE),
        in_user_namespace=(folder / "ns/user").readlink() != Path("/proc/self/ns/user").readlink(),
        view=ascii([(folder / name).readlink() for name in links]),
        environment=environment,
    )
    loaded = tuple(name for name, kind in KINDS.items() if kind.library and kind.library.encode() in maps)
    return CacheUser("workload", loaded, process=process)
