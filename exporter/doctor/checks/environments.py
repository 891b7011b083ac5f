"""Whether a Python environment's build of torch suits this node's GPUs."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from exporter.base.records import explain
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.gpu import Identity, Vendor
from exporter.core.snapshot import Snapshot, gpu_kinds
from exporter.doctor.readings import CudaStart, Environment, Environments, TorchBuild
from exporter.gpus.chips import chip_of, native_features
from exporter.gpus.vendors import VENDORS

FIRST_DRIVER_FOR_CUDA = {11: 450, 12: 525, 13: 580}
FLASH_ATTENTION_FIXES = {
    2: "pip install flash-attn --no-build-isolation",
    3: "Build FlashAttention 3 from the hopper folder of the flash-attention repository.",
}


def _builds(snapshot: Snapshot) -> Iterator[tuple[Environment, TorchBuild, Vendor | None]]:
    """Yields each environment that has PyTorch, with its build and the GPU vendor that it was built for."""
    for environment in snapshot.find(Environments) or ():
        if torch := environment.torch:
            if torch.hip_version:
                yield environment, torch, "amd"
            else:
                yield environment, torch, "nvidia" if torch.cuda_version else None


@check("python_environment")
def python_environment(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each path in `doctor.python` or `--python` is an environment that can be read."""
    for environment in snapshot.find(Environments) or ():
        if failure := environment.failure:
            unseen = failure.reason in ("timeout", "no_permission")
            suggestion = (
                "Check its mount and permissions." if unseen else "Name an interpreter, or its environment's folder."
            )
            yield CheckResult.of(
                "unknown" if unseen else "error", f"It cannot be read: {explain(failure)}", suggestion, environment.path
            )
        else:
            message = f"It has torch {environment.torch.version}" if environment.torch else "It has no torch to check"
            yield CheckResult.of("ok", message, target=environment.path)


@check("torch_build")
def torch_build(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """torch is built for the vendor of the node's GPUs, and not for the CPU alone."""
    vendors = sorted({gpu.vendor for gpu in snapshot.gpus})
    for environment, torch, vendor in _builds(snapshot):
        platform = "the CPU alone"
        if vendor:
            platform = f"{VENDORS[vendor].compute_platform} {torch.hip_version or torch.cuda_version}"
        message = f"torch {torch.version} is built for {platform}"
        if vendors and vendor not in vendors:
            suggestion = f"Install the {VENDORS[vendors[0]].compute_platform} build of torch in this environment."
            yield CheckResult.of(
                "error", f"{message}, and this node has {vendors[0].upper()} GPUs", suggestion, environment.path
            )
        else:
            yield CheckResult.of("ok", message, target=environment.path)


def kernels_for(gpu: Identity, torch: TorchBuild) -> str:
    """Returns `binary` if PyTorch has compiled kernels for this GPU, `ptx` if it can compile them, or else `none`."""
    if gpu.compute_capability is None:
        return "binary" if gpu.architecture in torch.targets else "none"
    found = set()
    for form, major, minor, suffix in re.findall(r"(sm|compute)_(\d+)(\d)([a-z]?)", " ".join(torch.targets)):
        built_for = int(major), int(minor)
        same_family = built_for[0] == gpu.compute_capability[0]
        runs_on_later = (same_family or (form == "compute" and not suffix)) and suffix != "a"
        if built_for == gpu.compute_capability or (built_for < gpu.compute_capability and runs_on_later):
            found.add("binary" if form == "sm" else "ptx")
    return min(found, default="none")


@check("torch_kernels")
def torch_kernels(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """torch has compiled kernels for every kind of GPU on the node."""
    for environment, torch, vendor in _builds(snapshot):
        kinds = [gpu.identity for gpu in gpu_kinds(snapshot) if gpu.vendor == vendor and chip_of(gpu.identity)]
        if not kinds:
            continue
        by_outcome = {kernels_for(gpu, torch): f"{gpu.model} ({chip_of(gpu)})" for gpu in kinds}
        built_for = f"It is built for {' '.join(torch.targets)}"
        newer = "Install a build of torch that lists this GPU."
        if not torch.targets:
            result = CheckResult.of(
                "unknown", "Its list of targets was not found", "Print torch.cuda.get_arch_list() in it."
            )
        elif gpu := by_outcome.get("none"):
            # HSA_OVERRIDE_GFX_VERSION can make a near relative's kernels serve.
            result = CheckResult.of(
                "warn" if vendor == "amd" else "error", f"torch has no kernels for {gpu}. {built_for}", newer
            )
        elif gpu := by_outcome.get("ptx"):
            result = CheckResult.of(
                "warn", f"torch will compile every kernel for {gpu} when first used. {built_for}", newer
            )
        else:
            result = CheckResult.of("ok", f"torch has kernels for {', '.join(gpu.model for gpu in kinds)}")
        yield replace(result, target=environment.path)


@check("torch_cuda_version")
def torch_cuda_version(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The driver supports the major version of CUDA that PyTorch was built for. A newer minor version still runs."""
    versions = [_numbers(status.driver.cuda_version) for status in snapshot.sources if status.driver]
    # With cuda-compat, libcuda is newer than the driver that NVML reports.
    if cuda := snapshot.find(CudaStart):
        versions.append(cuda.cuda_version or ())
    if not (supported := max(versions, default=())):
        return
    for environment, torch, vendor in _builds(snapshot):
        if vendor == "nvidia" and (needed := _numbers(torch.cuda_version)):
            message = "torch is built for CUDA {}, and the driver supports {}.{}".format(torch.cuda_version, *supported)
            if needed[0] > supported[0]:
                first = FIRST_DRIVER_FOR_CUDA.get(needed[0])
                driver = f"{first} or later" if first else "a newer one"
                suggestion = (
                    f"Upgrade the driver to {driver}, or install torch for CUDA {supported[0]}, or use cuda-compat."
                )
                yield CheckResult.of("error", message, suggestion, environment.path)
            else:
                note = "; that runs, but cannot compile its own PTX" if needed > supported else ""
                yield CheckResult.of("ok", message + note, target=environment.path)


@check("flash_attention")
def flash_attention(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The environment has each FlashAttention version in `doctor.require_flash_attention` that the GPUs support."""
    for environment, _, vendor in _builds(snapshot):
        features = [native_features(gpu.identity) for gpu in gpu_kinds(snapshot) if gpu.vendor == vendor]
        supported = [n for n in FLASH_ATTENTION_FIXES if any(it.get(f"flash_attention_{n}") for it in features)]
        if not supported:
            continue
        has = [
            f"It has FlashAttention {n}, from {package}." for n, package in sorted(environment.flash_attention.items())
        ]
        lacking = [n for n in supported if n not in environment.flash_attention]
        notes = [f"The GPU supports FlashAttention {n}, which is not installed." for n in lacking]
        required = [n for n in lacking if n in config.doctor.require_flash_attention]
        suggestion = " ".join(FLASH_ATTENTION_FIXES[n] for n in required)
        yield CheckResult.of("error" if required else "ok", " ".join(has + notes), suggestion, environment.path)


def _numbers(version: str) -> tuple[int, ...]:
    match = re.match(r"([0-9]{1,3})\.([0-9]{1,3})", version)
    return tuple(map(int, match.groups())) if match else ()


CHECKS = (python_environment, torch_build, torch_kernels, torch_cuda_version, flash_attention)
