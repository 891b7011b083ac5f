"""Whether the exporter can see the GPUs, and if not, why."""

from collections.abc import Iterator

from exporter.checks.model import Opinion, check
from exporter.config import Config
from exporter.readings.base import Failure, Reason, Vendor
from exporter.readings.snapshot import Snapshot

KERNEL_LOG = "Look for the cause in the kernel log: journalctl -k -g 'NVRM|amdgpu'"
SUGGESTIONS: dict[tuple[Vendor | None, Reason], str] = {
    ("nvidia", "no_library"): "Install the NVIDIA driver's libnvidia-ml.so.1. In a container, set "
    "NVIDIA_DRIVER_CAPABILITIES=utility and use the NVIDIA runtime.",
    ("amd", "no_library"): "Install AMD SMI or set amd.rocm_path, or set amd.backend to auto, which needs neither.",
    ("nvidia", "no_driver"): "Load the driver: sudo modprobe nvidia",
    ("amd", "no_driver"): "Load the driver: sudo modprobe amdgpu",
    ("nvidia", "version_mismatch"): "After a driver upgrade, reload the kernel module or reboot. If the message names "
    "pynvml: pip uninstall pynvml nvidia-ml-py3 && pip install --force-reinstall nvidia-ml-py",
    ("amd", "version_mismatch"): "Set amd.rocm_path to one whole ROCm installation, or amd.backend to sysfs.",
    ("nvidia", "no_permission"): "Give the exporter's user, or its container, access to /dev/nvidia*.",
    ("amd", "no_permission"): "Add the exporter's user to the render and video groups.",
    (None, "unknown_table"): "Upgrade AMD SMI or the exporter to one that knows this driver.",
    (None, "not_found"): "Bind the GPU to its driver and let the exporter see it, or list it in sampling.ignore_gpus.",
    (None, "lost"): f"Drain the node and reboot it. {KERNEL_LOG}",
    (None, "reset_required"): "Drain the GPU and reset it.",
    (None, "crashed"): "Run with --log.level=debug to see what the library prints.",
}


def explain(failure: Failure) -> str:
    if failure.reason in ("error", "garbage", "not_found") and failure.detail:
        return failure.detail
    reason = failure.reason.replace("_", " ")
    return f"{reason} ({failure.detail})" if failure.detail else reason


def suggest(vendor: Vendor | None, failure: Failure) -> str:
    return SUGGESTIONS.get((vendor, failure.reason)) or SUGGESTIONS.get((None, failure.reason), KERNEL_LOG)


@check("gpus_present")
def gpus_present(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The node has at least one GPU to watch. Having none is a warning, and no more."""
    if snapshot.paused_until_seconds:
        return
    if snapshot.gpus:
        readable = sum(gpu.reading is not None for gpu in snapshot.gpus)
        on_bus = (
            "" if snapshot.bus is None else f"{sum(gpu.address in snapshot.bus for gpu in snapshot.gpus)} on the bus, "
        )
        yield Opinion("ok", f"GPUs: {on_bus}{readable} readable")
        return
    reasons = [f"{source.source}: {explain(source.failure)}" for source in snapshot.sources if source.failure]
    if snapshot.bus is not None:
        left_out = f"the {len(snapshot.bus)} on the PCI bus are passed through or switched off in the config"
        reasons.insert(0, left_out if snapshot.bus else "none is on the PCI bus")
    suggestion = "If the node should have one, check that lspci lists it. It is picked up as soon as it appears."
    yield Opinion("warn", f"No AMD or NVIDIA GPU was found: {'; '.join(reasons) or 'no library lists one'}", suggestion)


@check("gpu_readable")
def gpu_readable(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Each GPU answered this reading. It is a warning if part of the answer was an error or garbage."""
    for gpu in snapshot.gpus:
        if gpu.failure:
            failure, device = gpu.failure, (snapshot.bus or {}).get(gpu.address)
            if device and not device.kernel_driver and failure.reason != "no_driver":
                failure = Failure("no_driver", f"no kernel driver is bound to it; {failure.detail}")
            yield Opinion("error", f"It cannot be read: {explain(failure)}", suggest(gpu.vendor, failure), gpu.address)
        elif gpu.reading:
            gaps = {part: gap for part, gap in gpu.reading.gaps.items() if gap.reason != "unsupported"}
            # Counters in doubt are settled by the next reading, and are nothing for a person to act on.
            gaps.pop("counters", None)
            if first := next(iter(gaps.values()), None):
                message = f"Read through {gpu.source}, without {', '.join(gaps)}: {explain(first)}"
                yield Opinion("warn", message, suggest(gpu.vendor, first), gpu.address)
            else:
                message = "Asleep, and left so" if gpu.reading.suspended else f"Read through {gpu.source}"
                yield Opinion("ok", message, target=gpu.address)


@check("amd_library")
def amd_library(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """AMD SMI works, where it is installed. Sysfs stands in for it, so a failure is a warning."""
    statuses = [status for status in snapshot.sources if status.source == "amdsmi"]
    if not statuses or config.amd.backend != "auto":
        return
    served_instead = {gpu.address for gpu in snapshot.gpus if gpu.source == "sysfs"}
    failed = [status for status in statuses if status.failure and status.target in ("", *served_instead)]
    if failed and (failure := failed[0].failure):
        # A path in the config says that the library is wanted.
        if failed[0].needed or (config.amd.rocm_path and failure.reason == "no_library"):
            yield Opinion("warn", f"Sysfs stands in for AMD SMI: {explain(failure)}", suggest("amd", failure))
        else:
            yield Opinion("ok", f"Sysfs is used, and not AMD SMI: {explain(failure)}")
    elif driver := statuses[0].driver:
        yield Opinion("ok", f"{driver.library_path}, with binding {driver.binding_version} in {driver.binding_path}")


@check("config_reload")
def config_reload(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The last reload of the config file succeeded."""
    if snapshot.reload_error:
        suggestion = "Correct the file, try it with gpunode-exporter check-config, and reload again."
        yield Opinion("warn", f"The old config stays in effect: {snapshot.reload_error}", suggestion)
    else:
        yield Opinion("ok", "The config is valid")


CHECKS = (gpus_present, gpu_readable, amd_library, config_reload)
