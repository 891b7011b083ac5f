"""Reads the memory of NVIDIA's chips that have none of their own, and use the host's."""

from exporter.base.meminfo import total_memory_bytes
from exporter.base.records import SourceError
from exporter.core.gpu import GpuProcess, HostMemory

# The compute capabilities of Orin, Thor and GB10. GH200 and GB200 can reach the host's memory, but have their own HBM.
UNIFIED_CHIPS = ((8, 7), (11, 0), (12, 1))


def read_unified_memory(procfs: str, all_processes: tuple[GpuProcess, ...] | None) -> HostMemory:
    """Returns the host's memory, and how much of it the GPU's processes hold.

    NVML gives such a GPU no total of its use. So the use is unknown without a complete list of its processes.
    """
    total = total_memory_bytes(procfs)
    if total is None:
        raise SourceError("error", f"{procfs}/meminfo cannot be read, or has no MemTotal", "exporter")
    return HostMemory(total, _held_bytes(all_processes), is_primary=True)


def _held_bytes(processes: tuple[GpuProcess, ...] | None) -> int | None:
    if processes is None:
        return None
    held = 0
    for process in processes:
        if process.memory_bytes is None:
            return None
        held += process.memory_bytes
    return held
