"""Reads what occupies an NVIDIA GPU: its memory use, its processes and its MIG instances."""

import os
import re
from ctypes import byref, c_uint
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pynvml

from exporter.base import units
from exporter.base.records import SourceError
from exporter.core.gpu import GpuProcess, Memory, Occupancy, Partition
from exporter.gpus.kept import KeptAnswers
from exporter.gpus.nvidia.nvml import BUFFER_TOO_SMALL, call, call_library, status_error
from exporter.gpus.source import Parts, checked_memory, first_supported

PROCESS_GETTERS = ("Compute", "Graphics", "MPSCompute")
USUAL_PROCESSES = 12
MOST_PROCESSES = 100_000
ATTEMPTS_AT_A_GROWING_LIST = 3
MEMORY_NOT_AVAILABLE = 2**64 - 1


class ProcessList(NamedTuple):
    """The processes that the driver lists on a GPU, and whether some of them run through MPS."""

    processes: tuple[GpuProcess, ...]
    has_mps_clients: bool


def read_memory(handle: object) -> Memory:
    def with_reserved() -> Memory:
        info = call("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
        return checked_memory(info.total, info.free, info.used, info.reserved)

    def before_driver_510() -> Memory:
        # Here `used` includes what is reserved, as that driver's nvidia-smi shows it.
        info = call("nvmlDeviceGetMemoryInfo", handle)
        return checked_memory(info.total, info.free, info.used)

    return first_supported(with_reserved, before_driver_510)


def read_card_memory(handle: object, *, mig: bool) -> Memory:
    """Returns the card's memory. Under MIG this needs privilege, and a refusal is reported as "unsupported"."""
    try:
        return read_memory(handle)
    except SourceError as error:
        if mig and error.failure.reason == "no_permission":
            raise SourceError("unsupported", error.failure.detail, "exporter") from None
        raise


def running_processes(handle: object, kind: str) -> list[Any]:
    """Returns NVML's entries for the GPU's processes of this kind: Compute, Graphics or MPSCompute.

    It bypasses the binding, which first asks for the list's size and so takes the driver-wide lock twice.
    """
    getter, room = f"nvmlDeviceGet{kind}RunningProcesses_v3", USUAL_PROCESSES
    for _ in range(ATTEMPTS_AT_A_GROWING_LIST):
        count, entries = c_uint(room), (pynvml.c_nvmlProcessInfo_v3_t * room)()
        status = call_library(getter, handle, byref(count), entries)
        if status != BUFFER_TOO_SMALL:
            break
        room = 2 * units.within(count.value, 0, MOST_PROCESSES) + USUAL_PROCESSES
    if not status:
        return list(entries[: count.value])
    error = status_error(status, getter)
    if error.failure.reason == "unsupported" and kind != "Compute":
        return []
    raise error


def read_processes(handle: object, kept: KeptAnswers, memory: Memory | None, *, mig: bool) -> ProcessList:
    """Returns the GPU's processes. The graphics and MPS lists are seldom used, and are cached while they are empty."""
    compute = running_processes(handle, "Compute")
    # The cached lists are read again when this changes. A first MPS client adds its server to the compute list. If
    # memory use changes with no compute process, another kind of process is using it, and it is not a leak.
    stamp = {process.pid for process in compute} or memory

    def seldom_used(kind: str) -> list[Any]:
        return kept.get(kind, lambda: running_processes(handle, kind), stamp=stamp, keep_if=lambda found: not found)

    graphics, mps_clients = seldom_used("Graphics"), seldom_used("MPSCompute")
    found = (_process(entry, mig=mig) for entry in chain(compute, graphics, mps_clients))
    # A process that both computes and draws is in two lists, with the same memory.
    return ProcessList(tuple(dict.fromkeys(found)), has_mps_clients=bool(mps_clients))


def _process(entry: Any, *, mig: bool) -> GpuProcess:
    used_bytes = None if entry.usedGpuMemory == MEMORY_NOT_AVAILABLE else entry.usedGpuMemory
    return GpuProcess(entry.pid, used_bytes, entry.gpuInstanceId if mig else None)


def read_occupancy(handle: object) -> Occupancy:
    """Returns what is using the GPU. Raises SourceError if that is unknown, so that no GPU is assumed to be free."""
    mig = first_supported(lambda: call("nvmlDeviceGetMigMode", handle)[0] == 1, lambda: False)
    processes = {kind: [] if mig else running_processes(handle, kind) for kind in PROCESS_GETTERS}
    mps_control = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", "control")
    return Occupancy(
        processes=sum(map(len, processes.values())),
        busy=not mig and call("nvmlDeviceGetUtilizationRates", handle).gpu > 0,
        memory=None if mig else first_supported(lambda: read_memory(handle), lambda: None),
        exclusive=call("nvmlDeviceGetComputeMode", handle) != 0,
        mig=mig,
        mps=bool(processes["MPSCompute"]) or os.path.lexists(mps_control),
    )


def is_mig_enabled(parts: Parts, handle: object) -> bool | None:
    return parts.one("partitions", lambda: units.flag(call("nvmlDeviceGetMigMode", handle)[0]))


def read_mig_instances(parts: Parts, handle: object) -> tuple[Partition, ...]:
    """Returns the GPU's MIG instances. They are not cached, because handles are reused when a GPU is repartitioned."""
    slots = parts.one("partitions", lambda: units.within(call("nvmlDeviceGetMaxMigDeviceCount", handle), 0, 64))
    found = parts.each("partitions", range(slots or 0), lambda slot: _mig_instance(parts, handle, slot))
    # Memory belongs to the GPU instance, and each compute instance inside it reports all of it.
    instances: dict[int, Partition] = {}
    for instance in filter(None, found.values()):
        instances.setdefault(instance.id, instance)
    return tuple(instance for _, instance in sorted(instances.items()))


def _mig_instance(parts: Parts, parent: object, slot: int) -> Partition | None:
    try:
        handle = call("nvmlDeviceGetMigDeviceHandleByIndex", parent, slot)
    except SourceError as error:
        if error.failure.reason == "not_found":
            return None
        raise
    memory = parts.one("partition_memory", lambda: _mig_memory(call("nvmlDeviceGetMemoryInfo", handle)))
    name = units.text(call("nvmlDeviceGetName", handle))
    return Partition(
        id=call("nvmlDeviceGetGpuInstanceId", handle),
        # In "1c.4g.40gb", the first part describes the compute instance.
        profile=re.sub(r"^\d+c\.", "", name.rpartition("MIG ")[2]),
        uuid=units.text(call("nvmlDeviceGetUUID", handle)),
        memory_total_bytes=memory[0] if memory else None,
        memory_used_bytes=memory[1] if memory else None,
    )


def _mig_memory(info: Any) -> tuple[int, int]:
    return checked_memory(info.total, info.free, info.used).total_bytes, info.used
