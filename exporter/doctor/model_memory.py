"""How much memory a GPU has for a model's weights."""

from typing import NamedTuple

from exporter.core.gpu import HostMemory
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.gpus.chips import native_features


class UsableMemory(NamedTuple):
    """The memory that a job could have on one GPU if the node's GPUs were idle."""

    size_bytes: int
    is_host_memory: bool = False


def usable_memory(gpus: list[GpuStatus], snapshot: Snapshot) -> UsableMemory:
    """Returns the usable memory of the smallest of these GPUs, with a size of 0 if none was read."""
    found = []
    for gpu in gpus:
        if gpu.reading is None:
            continue
        memory = gpu.reading.primary_memory
        if isinstance(memory, HostMemory) and not _is_only_for_a_display(gpu, snapshot):
            found.append(UsableMemory(_share_of_host(gpu, memory, snapshot), is_host_memory=True))
        elif vram := gpu.reading.memory:
            found.append(UsableMemory(vram.total_bytes - (vram.reserved_bytes or 0)))
    return min(found, default=UsableMemory(0))


def _is_only_for_a_display(gpu: GpuStatus, snapshot: Snapshot) -> bool:
    """Returns True for integrated graphics beside a card, unless the chip is one that is known to run models."""
    return gpu.identity.is_integrated and snapshot.card_count > 0 and not native_features(gpu.identity)


def _share_of_host(gpu: GpuStatus, memory: HostMemory, snapshot: Snapshot) -> int:
    """Returns a GPU's even share of the host's memory, within the driver's limit and what the host has available.

    Each of a node's MI300A reports the same total. What the GPUs hold now counts as available, as it does with VRAM.
    """
    sharers = [other for other in snapshot.gpus if other.identity.model == gpu.identity.model]
    limit = memory.total_bytes // len(sharers)
    if gpu.reading and gpu.reading.memory:
        # Where a library calls the GPU's share its VRAM, that is the same memory and must not be added.
        limit = max(limit, gpu.reading.memory.total_bytes)
    if snapshot.available_memory_bytes is None:
        return limit
    available = snapshot.available_memory_bytes
    for other in sharers:
        if other.reading and other.reading.host_memory:
            available += other.reading.host_memory.used_bytes or 0
    return min(limit, available // len(sharers))
