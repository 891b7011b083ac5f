"""Says whether the cuFFT probe ran and whether its plan was slow, and holds all the advice for both."""

from collections.abc import Iterator

from msgspec.structs import replace

from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import Snapshot
from exporter.cufft.readings import Probe, Probes
from exporter.jit_cache.checks import PROBLEMS
from exporter.jit_cache.fixes import suggestion as suggestion_for_a_person
from exporter.jit_cache.fixes import suggestion_for_the_daemon
from exporter.jit_cache.readings import Cache, Caches, CacheStatus

WAIT = "It runs only on an idle GPU, so try again when one is free."
SKIPS = {
    "allocated": (
        "a job or a pod may be about to use the GPU",
        "Try again when the node is free, or run gpunode-exporter jit-cache --probe inside a job of your own.",
    ),
    "allocation_unknown": (
        "it is not known whether the GPU is allocated",
        "Check owners.kubelet_socket and owners.prolog_dir, or set cufft.enabled to false.",
    ),
    "busy": ("every GPU of this model is in use", WAIT),
    "low_memory": ("less than 2 GiB of GPU memory is free", WAIT),
    "mig": ("MIG is on", "It never runs in a MIG instance. Rely on the cache checks."),
    "mps": ("MPS is running", "It never runs beside MPS. Rely on the cache checks."),
    "exclusive_mode": ("the GPU is not in the default compute mode", "Rely on the cache checks."),
    "memory_unknown": ("this GPU does not say how much memory is free", "Rely on the cache checks."),
    "use_unknown": ("NVML could not say whether the GPU is in use", "See the check gpu_readable."),
    "no_library": (
        "a library is missing",
        "pip install nvidia-cufft (nvidia-cufft-cu12 for CUDA 12), or set cufft.library.",
    ),
}
# Skips in which nothing is wrong: the node is at work, or is set up in a way that rules out the probe.
BUSY_SKIPS = ("allocated", "busy", "low_memory")
PERMANENT_SKIPS = ("mig", "mps", "exclusive_mode", "memory_unknown")
# The cache is taken to work if a plan takes this many times longer without it. The figure is model-labelled.
WORKING_CACHE_SPEEDUP = 2
CUDA_FIXES = {
    "system_not_ready": "Start the fabric manager: sudo systemctl start nvidia-fabricmanager",
    "driver_mismatch": "libcuda and the kernel module differ. Reload the module or reboot.",
    "stub_library": "Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.",
    "no_device": "Give the exporter's user, or its container, access to /dev/nvidia*, nvidia-uvm included.",
}


def is_sensitive(probe: Probe, config: Config) -> bool | None:
    """Returns True if a broken cache would make this plan slow, or None if it was not timed with the cache off."""
    return None if probe.disabled_seconds is None else probe.disabled_seconds > config.cufft.slow_above


@check("cufft_plan")
def cufft_plan(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """A cuFFT plan whose kernels are already cached takes no longer than `cufft.slow_above`.

    The result is unknown if no plan was timed recently. If that is because the node is busy, it does not affect the
    daemon's overall status.
    """
    for probe in snapshot.find(Probes) or ():
        if probe.outcome == "failed":
            result = _failed(probe)
        elif probe.warm_seconds is None:
            result = _skipped(probe, snapshot)
        else:
            result = _timed(probe, probe.warm_seconds, snapshot, config)
        yield replace(result, target=probe.gpu)


def _failed(probe: Probe) -> CheckResult:
    suggestion = CUDA_FIXES.get(probe.reason, "Check that a CUDA program runs on this GPU, and read the kernel log.")
    return CheckResult.of("warn", f"The cuFFT probe failed at the stage {probe.stage}: {probe.detail}", suggestion)


def _skipped(probe: Probe, snapshot: Snapshot) -> CheckResult:
    """Returns an unknown result. It is not an advisory for a person, who asked for a time and did not get one."""
    if probe.reason == "cache_hung":
        message = f"The cuFFT probe was skipped: {probe.detail}. It would use {probe.cache}. {_cache_state(probe)}"
        return CheckResult.of("unknown", message, _cache_fix(probe, snapshot))
    why, suggestion = SKIPS[probe.reason]
    message = f"The cuFFT probe was skipped: {why}"
    if probe.detail:
        message += f": {probe.detail}"
    if snapshot.for_a_person:
        return CheckResult.of("unknown", message, suggestion)
    if probe.reason in BUSY_SKIPS:
        suggestion = "Nothing needs fixing. The daemon tries again every cufft.interval."
    return CheckResult.of("unknown", message, suggestion, advisory=probe.reason in BUSY_SKIPS + PERMANENT_SKIPS)


def _timed(probe: Probe, seconds: float, snapshot: Snapshot, config: Config) -> CheckResult:
    message = f"A cuFFT plan took {seconds * 1000:.1f} ms"
    if probe.cache:
        message += f" with {probe.cache}"
    if probe.disabled_seconds is not None:
        message += f", against {probe.disabled_seconds * 1000:.1f} ms with the cache off"
    if seconds > config.cufft.slow_above:
        return _slow(probe, seconds, f"{message}. Over {config.cufft.slow_above * 1000:g} ms is slow", snapshot)
    if is_sensitive(probe, config) is False:
        suggestion = "Nothing needs fixing. A cufft.shape that is slow only with the cache off would test the cache."
        return CheckResult.of(
            "unknown", f"{message}, so this shape cannot reveal a broken cache", suggestion, advisory=True
        )
    return CheckResult.of("ok", message)


def _slow(probe: Probe, seconds: float, timing: str, snapshot: Snapshot) -> CheckResult:
    """Returns a warning with the fix for the cache that was timed or, if it has no problem, with the steps left."""
    message = f"{timing}. {_cache_state(probe)}"
    if probe.cache_problems:
        lines = [_cache_fix(probe, snapshot)]
    else:
        control = probe.disabled_seconds
        cache_works = control is not None and control >= WORKING_CACHE_SPEEDUP * seconds
        if cache_works:
            message += ", and it saves most of the time"
        elif control is not None:
            message += ", but it saves little or no time"
        where = "" if snapshot.for_a_person else ", in the exporter's own environment and config"
        lines = [f"Try these in order{where}:", *_steps_left(cache_works=cache_works)]
    if not snapshot.for_a_person:
        message += ". No job's cache was timed"
        lines.append("The daemon times the plan again when it restarts, and every cufft.interval, if a GPU is free.")
    if probe.outcome == "skipped":
        message += ". The latest attempt was skipped, so this time is from an earlier one"
    return CheckResult.of("warn", message, "\n".join(lines))


def _steps_left(*, cache_works: bool) -> list[str]:
    """Returns the numbered steps for a slow plan whose cache has no known problem. The last one ends the warning."""
    steps = ["Look at the load on the CPUs, which make the plan."]
    if not cache_works:
        steps.append("Set CUDA_CACHE_PATH once to an empty local folder, to rule out a quota or a damaged CUDA entry.")
    steps += [
        "Try the cuFFT of another CUDA version, with cufft.library.",
        "If it stays slow, have programs keep their plans and reuse them, and raise cufft.slow_above over this time.",
    ]
    return [f"{number}. {step}" for number, step in enumerate(steps, start=1)]


def _cache_state(probe: Probe) -> str:
    """Returns a sentence, without its full stop, that says whether the probe's cache has a problem."""
    if probe.cache_problems is None:
        return "That cache could not be checked"
    if not probe.cache_problems:
        return "That cache is healthy"
    return "That cache " + ". It also ".join(PROBLEMS[problem].cause for problem in probe.cache_problems)


def _cache_fix(probe: Probe, snapshot: Snapshot) -> str:
    """Refers to the result in the same report that has the fix for each problem, or else gives that fix itself.

    There is no such result if `jit_cache.enabled` is off, or for a lock that only the probe would have waited for.
    """
    own = Cache(CacheStatus("cuda"), "self")
    reported = []
    for cache in snapshot.find(Caches) or ():
        if cache.name == own.name:
            reported = cache.status.found
    fixes = []
    for problem in probe.cache_problems or ():
        if problem in reported:
            fixes.append(f"Apply the fix that jit_cache_{problem} gives for {own.name}, in this report.")
        elif snapshot.for_a_person:
            fixes.append(suggestion_for_a_person([own], problem))
        else:
            fixes.append(suggestion_for_the_daemon(own, problem))
    return "\n".join(dict.fromkeys(fixes))


CHECKS = (cufft_plan,)
