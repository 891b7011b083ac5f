"""The checks that say whether the exporter can read the GPUs, and why not."""

from collections.abc import Iterator

from exporter.base.records import Failure, Reason, explain
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.gpu import Vendor
from exporter.core.snapshot import Snapshot
from exporter.gpus.vendors import VENDORS

KERNEL_LOG = "Look for the cause in the kernel log: journalctl -k -g 'NVRM|amdgpu'"
SUGGESTIONS: dict[Reason, str] = {
    "unknown_table": "Upgrade AMD SMI or the exporter to a version that supports this driver.",
    "not_found": "Bind the GPU to its driver and let the exporter see it, or list it in sampling.ignore_gpus.",
    "lost": f"Drain the node and reboot it. {KERNEL_LOG}",
    "reset_required": "Drain the node, then run gpunode-exporter reset with the GPU's address.",
    "crashed": "Run with --log.level=debug to see what the library prints.",
}
SLOW_START = f"If NVML is only slow to start, turn persistence mode on: sudo nvidia-smi -pm 1. {KERNEL_LOG}"


def suggest(vendor: Vendor, failure: Failure) -> str:
    """Returns the next step to suggest for a GPU or a library that has this failure."""
    if failure.stuck_call == "nvmlInit":
        return SLOW_START
    return VENDORS[vendor].suggestions.get(failure.reason) or SUGGESTIONS.get(failure.reason, KERNEL_LOG)


@check("gpus_present")
def gpus_present(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The node has at least one GPU to monitor. A node with no GPU gets only a warning."""
    if snapshot.paused_until_seconds:
        return
    if snapshot.gpus:
        readable = sum(gpu.reading is not None for gpu in snapshot.gpus)
        on_bus = sum(gpu.address in (snapshot.bus or {}) for gpu in snapshot.gpus)
        counts = f"{readable} readable" if snapshot.bus is None else f"{on_bus} on the bus, {readable} readable"
        yield CheckResult.of("ok", f"GPUs: {counts}")
        return
    reasons = [f"{source.source}: {explain(source.failure)}" for source in snapshot.sources if source.failure]
    if snapshot.bus is not None:
        left_out = f"the {len(snapshot.bus)} on the PCI bus are passed through or disabled in the config"
        reasons.insert(0, left_out if snapshot.bus else "none is on the PCI bus")
    suggestion = "If the node should have a GPU, check that lspci lists it. The exporter finds a new GPU by itself."
    yield CheckResult.of(
        "warn", f"No AMD or NVIDIA GPU was found: {'; '.join(reasons) or 'no library lists one'}", suggestion
    )


@check("gpu_readable")
def gpu_readable(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each GPU answered the latest reading. It is a warning if some values failed or were invalid."""
    for gpu in snapshot.gpus:
        if gpu.failure:
            failure, device = gpu.failure, (snapshot.bus or {}).get(gpu.address)
            if device and not device.kernel_driver and failure.reason != "no_driver":
                failure = Failure("no_driver", f"no kernel driver is bound to it; {failure.detail}")
            yield CheckResult.of(
                "error", f"It cannot be read: {explain(failure)}", suggest(gpu.vendor, failure), gpu.address
            )
        elif gpu.reading:
            gaps = {part: gap for part, gap in gpu.reading.gaps.items() if gap.reason != "unsupported"}
            # The next readings confirm or reject a suspect counter, so there is nothing for a person to do.
            gaps.pop("counters", None)
            if first := next(iter(gaps.values()), None):
                message = f"Read through {gpu.source}, without {', '.join(gaps)}: {explain(first)}"
                yield CheckResult.of("warn", message, suggest(gpu.vendor, first), gpu.address)
            else:
                message = (
                    "Suspended, and not woken for a reading" if gpu.reading.suspended else f"Read through {gpu.source}"
                )
                yield CheckResult.of("ok", message, target=gpu.address)


@check("amd_library")
def amd_library(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """AMD SMI works, if it is installed. A failure is only a warning, because the exporter then reads sysfs."""
    statuses = [status for status in snapshot.sources if status.source == "amdsmi"]
    if not statuses or config.amd.backend != "auto":
        return
    served_instead = {gpu.address for gpu in snapshot.gpus if gpu.source == "sysfs"}
    failed = [status for status in statuses if status.failure and status.target in ("", *served_instead)]
    if failed and (failure := failed[0].failure):
        # If `amd.rocm_path` is set, the user expects the library to be there.
        if failed[0].needed or (config.amd.rocm_path and failure.reason == "no_library"):
            yield CheckResult.of(
                "warn", f"Sysfs is used because AMD SMI failed: {explain(failure)}", suggest("amd", failure)
            )
        else:
            yield CheckResult.of("ok", f"Sysfs is used instead of AMD SMI: {explain(failure)}")
    elif driver := statuses[0].driver:
        yield CheckResult.of(
            "ok", f"{driver.library_path}, with binding {driver.binding_version} in {driver.binding_path}"
        )


CHECKS = (gpus_present, gpu_readable, amd_library)
