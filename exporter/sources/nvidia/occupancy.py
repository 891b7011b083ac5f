"""What is on a GPU: its memory and its processes."""

import os
from pathlib import Path
from typing import Any

import pynvml

from exporter.readings.gpu import GpuProcess, Memory, Occupancy
from exporter.sources import units
from exporter.sources.base import SourceError, first_supported
from exporter.sources.nvidia.nvml import call

PROCESS_GETTERS = ("Compute", "Graphics", "MPSCompute")


def read_memory(handle: object) -> Memory:
    def with_reserved() -> Memory:
        info = call("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
        return units.memory(info.total, info.free, info.used, info.reserved)

    def before_driver_510() -> Memory:
        # Here `used` includes what is reserved, as that driver's nvidia-smi shows it.
        info = call("nvmlDeviceGetMemoryInfo", handle)
        return units.memory(info.total, info.free, info.used)

    return first_supported(with_reserved, before_driver_510)


def running_processes(handle: object, kind: str) -> list[Any]:
    # The names without `_v3` raise an error that is no NVMLError when the driver lacks them.
    getter = f"nvmlDeviceGet{kind}RunningProcesses_v3"
    try:
        return list(call(getter, handle))
    except SourceError as error:
        if error.failure.reason == "unsupported" and kind != "Compute":
            return []
        if error.failure.reason != "error":
            raise
    # The list can outgrow its buffer between the binding's two calls.
    return list(call(getter, handle))


def read_processes(handle: object, *, mig: bool) -> tuple[GpuProcess, ...]:
    """A process that both computes and draws is in two lists, with the same memory."""
    found = (process for kind in PROCESS_GETTERS for process in running_processes(handle, kind))
    return tuple({GpuProcess(it.pid, it.usedGpuMemory, it.gpuInstanceId if mig else None): None for it in found})


def read_occupancy(handle: object) -> Occupancy:
    """Raises unless it can tell, because a GPU is never taken to be free on a guess."""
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
