"""The cuFFT probe."""

from collections.abc import Iterator

from exporter.checks.model import Opinion, check
from exporter.config import Config
from exporter.readings.caches import Probe
from exporter.readings.snapshot import Snapshot

WAIT = "It runs only on an idle GPU, so try again when one is free."
SKIPS = {
    "busy": ("every GPU of this model is in use", WAIT),
    "low_memory": ("less than 2 GiB of GPU memory is free", WAIT),
    "mig": ("MIG is on", "It never runs in a MIG instance. Rely on the cache checks."),
    "mps": ("MPS is running", "It never runs beside MPS. Rely on the cache checks."),
    "exclusive_mode": ("the GPU is not in the default compute mode", "Rely on the cache checks."),
    "memory_unknown": ("this GPU does not say how much memory is free", "Rely on the cache checks."),
    "use_unknown": ("NVML could not say whether the GPU is in use", "See the check gpu_readable."),
    "cache_hung": ("the CUDA cache hangs", "Fix the cache first."),
    "no_library": (
        "a library is missing",
        "pip install nvidia-cufft (nvidia-cufft-cu12 for CUDA 12), or set cufft.library.",
    ),
}
CUDA_FIXES = {
    "system_not_ready": "Start the fabric manager: sudo systemctl start nvidia-fabricmanager",
    "driver_mismatch": "libcuda and the kernel module differ. Reload the module or reboot.",
    "stub_library": "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "no_device": "Give the exporter's user, or its container, access to /dev/nvidia*, nvidia-uvm included.",
}


def is_sensitive(probe: Probe, config: Config) -> bool | None:
    """Whether a broken cache would make this plan slow."""
    return None if probe.disabled_seconds is None else probe.disabled_seconds > config.cufft.slow_above


@check("cufft_plan")
def cufft_plan(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """A cuFFT plan with a primed cache is no slower than `cufft.slow_above`. With no recent time it is unknown."""
    for probe in snapshot.surveys.probes or ():
        yield _judge(probe, config)._replace(target=probe.gpu)


def _judge(probe: Probe, config: Config) -> Opinion:
    if probe.outcome == "failed":
        suggestion = CUDA_FIXES.get(
            probe.reason, "Check that a CUDA program runs on this GPU, and read the kernel log."
        )
        return Opinion("warn", f"The cuFFT probe failed at the stage {probe.stage}: {probe.detail}", suggestion)
    if probe.warm_seconds is None:
        why, suggestion = SKIPS[probe.reason]
        return Opinion(
            "unknown", f"The cuFFT probe was skipped: {why}{probe.detail and ': '}{probe.detail}", suggestion
        )
    message = f"A cuFFT plan took {probe.warm_seconds * 1000:.1f} ms"
    if probe.disabled_seconds is not None:
        message += f", against {probe.disabled_seconds * 1000:.1f} ms with the cache off"
    if probe.warm_seconds > config.cufft.slow_above:
        message += f". Over {config.cufft.slow_above * 1000:g} ms is slow: the JIT cache is not doing its job"
        return Opinion(
            "warn", message, "Run gpunode-exporter jit-cache as the same user, to find what is wrong with it."
        )
    if is_sensitive(probe, config) is False:
        return Opinion("unknown", f"{message}, so this shape tests nothing", "Choose another cufft.shape.")
    return Opinion("ok", message)


CHECKS = (cufft_plan,)
