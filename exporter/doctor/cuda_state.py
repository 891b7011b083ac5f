"""Decides what the result of `cuInit` says about the node. The check, the verdict and the retries all use this."""

from typing import Literal, NamedTuple

from exporter.base.records import explain
from exporter.core.gpu import Gpu
from exporter.core.snapshot import Snapshot
from exporter.doctor.readings import CudaStart

# Only the toolkit's stub and a forward-compatibility libcuda give these, and neither is the node's own library.
OTHER_LIBRARY_STATUSES = ("stub_library", "compat_not_supported")


class CudaState(NamedTuple):
    """Whether CUDA starts. It is `absent` if the node has no CUDA by design, and `fails` if the node is at fault."""

    outcome: Literal["starts", "absent", "unknown", "fails"]
    why: str = ""
    status: str = ""  # the name of the error that CUDA returned, if it returned one


def cuda_state(start: CudaStart, snapshot: Snapshot) -> CudaState:
    """Returns what this result of `cuInit` means on a node with the snapshot's GPUs."""
    if (failure := start.failure) is None:
        return CudaState("starts")
    gpus = [gpu.reading for gpu in snapshot.gpus if gpu.reading and gpu.vendor == "nvidia"]
    status = failure.detail.partition(":")[0] if failure.reason == "error" else ""
    if failure.reason == "no_library":
        return CudaState("absent", "there is no libcuda here, as in a utility-only container")
    if any(gpu.hosts_vgpus for gpu in gpus):
        return CudaState("absent", "this is a vGPU host")
    if gpus and all(map(_has_mig_and_no_instance, gpus)):
        return CudaState("absent", "MIG is on, and there is no instance")
    if failure.origin != "target" or status in OTHER_LIBRARY_STATUSES:
        return CudaState("unknown", explain(failure), status)
    # Each MIG instance has device files and rights of its own.
    if status == "no_device" and any(gpu.mig_enabled for gpu in gpus):
        return CudaState("unknown", "CUDA sees no MIG instance that the exporter may open", status)
    return CudaState("fails", explain(failure), status)


def _has_mig_and_no_instance(gpu: Gpu) -> bool:
    return bool(gpu.mig_enabled) and not gpu.partitions and "partitions" not in gpu.gaps
