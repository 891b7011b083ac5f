"""Decides which failed checks only repeat what an incident already says."""

from exporter.core.check import CheckResult
from exporter.core.snapshot import GpuStatus, Snapshot
from exporter.doctor.cuda_state import cuda_state
from exporter.doctor.readings import CudaStart
from exporter.health.causes import INDEPENDENT_PREFIXES, LINK_FINDINGS, Group, has_lost_a_gpu
from exporter.health.history import REPEAT_OFFENDER

# What each of these checks says of a GPU, when it is listed among an incident's effects.
GPU_CHECKS = {"gpu_readable": "cannot be read in full", "cufft_plan": "the cuFFT probe did not run"}
# No hardware fault causes these failures, so they need their own fix.
SETUP_FAILURES = ("no_permission", "no_library", "unknown_table")
CUDA_FINDINGS = ("cuda_unusable", "fabric_not_joined", "fabric_unhealthy", "recovery_action")


def repeats(result: CheckResult, group: Group, snapshot: Snapshot) -> bool:
    """Returns True if this incident explains the check's problem, so that its next step will fix that too."""
    if result.name == "cuda_driver":
        start = snapshot.find(CudaStart)
        if start is None or cuda_state(start, snapshot).outcome != "fails":
            return False
        return has_lost_a_gpu(group) or any(finding.name in CUDA_FINDINGS for finding in group.findings)
    if result.name == "amd_library":
        failures = [source.failure for source in snapshot.sources if source.source == "amdsmi" and source.failure]
        return has_lost_a_gpu(group) and any(failure.reason == "timeout" for failure in failures)
    if result.name in GPU_CHECKS:
        gpu = next((gpu for gpu in snapshot.gpus if gpu.address == result.target), None)
        if gpu is None or (result.name == "cufft_plan" and gpu.reading):
            return False
        return _explains_failed_reading(group, gpu)
    return False


def _explains_failed_reading(group: Group, gpu: GpuStatus) -> bool:
    failures = [gpu.failure] if gpu.failure else []
    if gpu.reading:
        failures += gpu.reading.gaps.values()
    if any(failure.origin == "exporter" or failure.reason in SETUP_FAILURES for failure in failures):
        return False
    for finding in group.findings:
        if finding.gpu != gpu.address or finding.name.startswith((*INDEPENDENT_PREFIXES, REPEAT_OFFENDER)):
            continue
        if finding.name == "gpu_slow" or (finding.drains and finding.name not in LINK_FINDINGS):
            return True
    # A GPU that is lost can hold the driver's lock for all, and its peers may fail to read their links to it.
    is_blocked = gpu.failure is not None and gpu.failure.reason == "timeout"
    is_peer = any(finding.gpu == gpu.address for finding in group.findings)
    return has_lost_a_gpu(group) and (is_blocked or is_peer)
