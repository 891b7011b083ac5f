"""Checks the CPU's extensions, the CUDA driver, and the GPUs' compute capability."""

from collections.abc import Iterator

from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.cufft.checks import CUDA_FIXES
from exporter.doctor.cuda_state import cuda_state
from exporter.doctor.readings import CudaStart, Host
from exporter.gpus.checks import KERNEL_LOG
from exporter.gpus.chips import chip_of

NEEDED_EXTENSIONS = ("avx2", "neon")
FIX_THE_ENVIRONMENT = "Give the exporter the driver's own libcuda, access to /dev/nvidia*, and the limits of a job."


@check("cpu_extensions")
def cpu_extensions(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The CPU has AVX2, or NEON on Arm, which the usual wheels expect."""
    if (host := snapshot.find(Host)) is None:
        return
    present = ", ".join(name.upper() for name, has in host.cpu_extensions.items() if has) or "no vector extension"
    lacking = [name.upper() for name in NEEDED_EXTENSIONS if host.cpu_extensions.get(name) is False]
    if not host.cpu_extensions:
        yield CheckResult.of("unknown", "The CPU's extensions are not listed in cpuinfo", "Check --path.procfs.")
    elif lacking:
        suggestion = (
            "In a virtual machine, pass the host's CPU model through. Otherwise build the packages on this node."
        )
        yield CheckResult.of("warn", f"The CPU lacks {lacking[0]}, and has {present}", suggestion)
    else:
        yield CheckResult.of("ok", f"The CPU has {present}")


@check("cuda_driver")
def cuda_driver(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """CUDA starts: `cuInit` succeeds. It can fail even while `nvidia-smi` works.

    It is not tested on a node with no libcuda, on a vGPU host, or with MIG on and no instance.
    """
    if (start := snapshot.find(CudaStart)) is None:
        return
    state = cuda_state(start, snapshot)
    has_mig = any(gpu.reading.mig_enabled for gpu in snapshot.gpus if gpu.reading)
    if start.failure is None:
        major, minor = start.cuda_version or ("?", "?")
        yield CheckResult.of("ok", f"CUDA {major}.{minor} starts, and sees {len(start.devices)} GPUs")
    elif state.outcome == "absent":
        yield CheckResult.of("ok", f"CUDA is not tested: {state.why}")
    elif state.outcome == "unknown" and start.failure.reason == "timeout":
        yield CheckResult.of("unknown", f"Whether CUDA starts is not known: {start.failure.detail}", KERNEL_LOG)
    elif state.status == "no_device" and has_mig:
        yield CheckResult.of("unknown", state.why, "Let the exporter's user open /dev/nvidia-caps/*.")
    else:
        usual_fix = KERNEL_LOG if state.outcome == "fails" else FIX_THE_ENVIRONMENT
        yield CheckResult.of("error", f"CUDA does not start: {state.why}", CUDA_FIXES.get(state.status, usual_fix))


@check("compute_capability")
def compute_capability(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each NVIDIA GPU is at `doctor.min_compute_capability` or above."""
    least = config.doctor.min_compute_capability
    for gpu in snapshot.gpus:
        if gpu.identity.compute_capability:
            message = f"{gpu.identity.model} has compute capability {chip_of(gpu.identity)}"
            if float(chip_of(gpu.identity)) < least:
                suggestion = "Use builds that still support it, or lower doctor.min_compute_capability."
                yield CheckResult.of("warn", f"{message}, below {least}", suggestion, gpu.address)
            else:
                yield CheckResult.of("ok", message, target=gpu.address)


CHECKS = (cpu_extensions, cuda_driver, compute_capability)
