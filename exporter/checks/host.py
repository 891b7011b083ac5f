"""The CPU, the CUDA driver, and the GPUs' age."""

from collections.abc import Iterator

from exporter.checks.cufft import CUDA_FIXES
from exporter.checks.model import Opinion, check
from exporter.checks.reach import KERNEL_LOG, explain
from exporter.config import Config
from exporter.readings.features import chip_of
from exporter.readings.snapshot import Snapshot

NEEDED_EXTENSIONS = ("avx2", "neon")


@check("cpu_extensions")
def cpu_extensions(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The CPU has AVX2, or NEON on Arm, which the usual wheels expect."""
    if (host := snapshot.surveys.host) is None:
        return
    present = ", ".join(name.upper() for name, has in host.cpu_extensions.items() if has) or "no vector extension"
    lacking = [name.upper() for name in NEEDED_EXTENSIONS if host.cpu_extensions.get(name) is False]
    if not host.cpu_extensions:
        yield Opinion("unknown", "The CPU's extensions are not listed in cpuinfo", "Check --path.procfs.")
    elif lacking:
        suggestion = (
            "In a virtual machine, pass the host's CPU model through. Otherwise build the packages on this node."
        )
        yield Opinion("warn", f"The CPU lacks {lacking[0]}, and has {present}", suggestion)
    else:
        yield Opinion("ok", f"The CPU has {present}")


@check("cuda_driver")
def cuda_driver(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """`cuInit` succeeds, which NVML does not show. It makes no context. Having no libcuda is not a fault."""
    if (start := snapshot.surveys.cuda) is None:
        return
    if (failure := start.failure) is None:
        yield Opinion(
            "ok", "CUDA {}.{} starts, and sees {} GPUs".format(*start.cuda_version or "??", len(start.devices))
        )
        return
    cause = failure.detail.partition(":")[0]
    all_in_mig = all(gpu.reading.mig_enabled for gpu in snapshot.gpus if gpu.reading and gpu.vendor == "nvidia")
    if failure.reason == "no_library":
        yield Opinion("ok", "There is no libcuda here, as in a utility-only container, so CUDA is not tried")
    elif failure.reason == "timeout":
        yield Opinion("unknown", f"Whether CUDA starts is not known: {failure.detail}", KERNEL_LOG)
    elif cause == "no_device" and all_in_mig:
        yield Opinion(
            "unknown", "CUDA sees no MIG instance", "Create an instance, and let the exporter's user open it."
        )
    else:
        yield Opinion("error", f"CUDA does not start: {explain(failure)}", CUDA_FIXES.get(cause, KERNEL_LOG))


@check("compute_capability")
def compute_capability(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Each NVIDIA GPU is at `doctor.min_compute_capability` or above."""
    least = config.doctor.min_compute_capability
    for gpu in snapshot.gpus:
        if gpu.identity.compute_capability:
            message = f"{gpu.identity.model} has compute capability {chip_of(gpu.identity)}"
            if float(chip_of(gpu.identity)) < least:
                suggestion = "Use builds that still support it, or lower doctor.min_compute_capability."
                yield Opinion("warn", f"{message}, below {least}", suggestion, gpu.address)
            else:
                yield Opinion("ok", message, target=gpu.address)


@check("survey_finished")
def survey_finished(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Appears, as unknown, only for a slow source that gave nothing, so that its checks could not run."""
    for status in snapshot.sources:
        if status.is_survey and status.failure:
            message = f"The checks of {status.source} could not run: {explain(status.failure)}"
            yield Opinion("unknown", message, "Look for a hung mount or GPU, or raise doctor.deadline.", status.source)


CHECKS = (cpu_extensions, cuda_driver, compute_capability, survey_finished)
