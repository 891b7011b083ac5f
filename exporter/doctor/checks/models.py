"""Whether a model will run on this node."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from exporter.base.records import explain
from exporter.base.units import size_in_words
from exporter.config import Config
from exporter.core.check import CheckResult, check
from exporter.core.snapshot import GpuStatus, Snapshot, gpu_kinds
from exporter.doctor.model_memory import UsableMemory, usable_memory
from exporter.doctor.readings import Model, Models
from exporter.gpus.chips import native_features

ALWAYS_NATIVE = {"fp16": True, "fp32": True}
FEED_FORWARD = {
    "dense": "dense layers",
    "routed_experts": "routed experts",
    "shared_and_routed_experts": "shared and routed experts",
}


class Fit(NamedTuple):
    """How one model suits one kind of GPU. Only GPUs that are not partitioned count as present."""

    gpu_model: str
    emulated: list[str]
    native: bool | None
    gpus_needed: int | None
    gpus_present: int
    tensor_parallel_size: int | None  # the least that is valid and holds the weights
    memory: UsableMemory  # of each GPU


def fits(model: Model, snapshot: Snapshot) -> Iterator[Fit]:
    for gpu in gpu_kinds(snapshot):
        if features := native_features(gpu.identity):
            features = features | ALWAYS_NATIVE
        answers = {name: features.get(name) for name in model.formats}
        emulated = [name for name, native in answers.items() if native is False]
        is_known = emulated or (answers and all(answers.values()))
        alike = [other for other in snapshot.gpus if other.identity.model == gpu.identity.model]
        whole = [other for other in alike if not _is_partitioned(other)]
        memory = usable_memory(whole, snapshot)
        needed = None
        if model.weight_bytes and memory.size_bytes > 0:
            needed = math.ceil(model.weight_bytes / memory.size_bytes)
        yield Fit(
            gpu.identity.model,
            emulated,
            native=not emulated if is_known else None,
            gpus_needed=needed,
            gpus_present=len(whole),
            tensor_parallel_size=next(
                (size for size in model.tensor_parallel_sizes if needed and size >= needed), None
            ),
            memory=memory,
        )


def _is_partitioned(gpu: GpuStatus) -> bool:
    return bool(gpu.partitions or (gpu.reading and (gpu.reading.mig_enabled or gpu.reading.partitions)))


def _needs_pipeline(model: Model, fit: Fit) -> bool:
    """Returns True if the node has enough GPUs for the weights, but too few for any valid tensor-parallel size."""
    if not (model.tensor_parallel_sizes and _has_room(fit)):
        return False
    return fit.tensor_parallel_size is None or fit.tensor_parallel_size > fit.gpus_present


def _has_room(fit: Fit) -> bool:
    return fit.gpus_needed is not None and fit.gpus_needed <= fit.gpus_present


def _fit_in_words(model: Model, fit: Fit) -> str:
    sentences = [f"The weights alone need {fit.gpus_needed} x {fit.gpu_model}; the node has {fit.gpus_present}."]
    if fit.memory.is_host_memory:
        sentences.append(f"Each can use {size_in_words(fit.memory.size_bytes)} of the host's memory.")
    if fit.tensor_parallel_size not in (None, fit.gpus_needed):
        sentences.append(f"The smallest valid tensor-parallel size is {fit.tensor_parallel_size}.")
    if _needs_pipeline(model, fit):
        sentences.append("Its heads do not divide among enough of these GPUs, so it needs pipeline parallelism.")
    return " ".join(sentences)


def describe(model: Model) -> str:
    traits = [FEED_FORWARD.get(model.feed_forward), model.attention and f"{model.attention} attention"]
    if model.formats:
        size = f"{size_in_words(model.weight_bytes)} of " if model.weight_bytes else ""
        traits.append(f"{size}{' and '.join(model.formats).upper()} weights")
    sentence = f"{model.architecture or 'It'} is {'an' if model.task[:1] == 'e' else 'a'} {model.task} model"
    sentence = " ".join(sentence.split()) + (f" with {', '.join(filter(None, traits))}." if any(traits) else ".")
    if model.kv_bytes_per_token:
        sentence += f" A 16-bit KV cache grows by {size_in_words(model.kv_bytes_per_token)} a token."
    elif model.kv_unknown_key:
        sentence += f" The size of its KV cache is unknown, since the effect of {model.kv_unknown_key} is not known."
    elif model.task == "generation":
        sentence += " The size of its KV cache is unknown, since the config does not say what each layer keeps."
    return sentence


@check("model_files")
def model_files(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """Each folder in `models.paths` or `--model` holds a config and all of its weights. The message describes it."""
    for model in snapshot.find(Models) or ():
        problems = "; ".join(model.file_problems)
        if failure := model.failure:
            unseen = failure.reason in ("timeout", "no_permission")
            suggestion = (
                "Check its mount and permissions." if unseen else "Name the folder with config.json, or fetch it again."
            )
            result = CheckResult.of(
                "unknown" if unseen else "error", f"{model.path} cannot be read: {explain(failure)}", suggestion
            )
        elif model.complete is False:
            result = CheckResult.of(
                "warn", f"The files are not complete: {problems}. {describe(model)}", "Fetch the model again."
            )
        elif problems:
            result = CheckResult.of(
                "unknown", f"The weights cannot be read: {problems}. {describe(model)}", "Check their permissions."
            )
        elif model.not_judged:
            # `doctor` prints an advisory without its target, and adds the full stop.
            message = f"The model {model.name} was not checked for size or fit: {model.not_judged}"
            if model.architecture:
                message += f". By its config, {describe(model).removesuffix('.')}"
            suggestion = "Name a folder with config.json and one complete set of safetensors weights."
            result = CheckResult.of("unknown", message, suggestion, advisory=True)
        else:
            result = CheckResult.of("ok", describe(model))
        yield replace(result, target=model.name)


@check("model_format")
def model_format(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The GPUs support the number format of the model's weights in hardware. Other formats run more slowly."""
    for model in snapshot.find(Models) or ():
        known = [fit for fit in fits(model, snapshot) if fit.native is not None]
        sentences = [
            f"{' and '.join(fit.emulated or model.formats).upper()} weights "
            f"{'will be emulated' if fit.emulated else 'run natively'} on {fit.gpu_model}."
            for fit in known
        ]
        if any(fit.emulated for fit in known):
            suggestion = (
                "For full speed, use a checkpoint in a format that gpunode_gpu_feature_native lists for this GPU."
            )
            yield CheckResult.of("warn", " ".join(sentences), suggestion, model.name)
        elif known:
            yield CheckResult.of("ok", " ".join(sentences), target=model.name)


@check("model_fits")
def model_fits(snapshot: Snapshot, config: Config) -> Iterator[CheckResult]:
    """The node's GPUs can hold the model's weights. The KV cache and activations need room on top of that."""
    for model in snapshot.find(Models) or ():
        every_fit = list(fits(model, snapshot))
        known = [fit for fit in every_fit if fit.gpus_needed]
        message = " ".join(_fit_in_words(model, fit) for fit in known)
        if any(_has_room(fit) and not _needs_pipeline(model, fit) for fit in known):
            yield CheckResult.of("ok", message, target=model.name)
        elif any(map(_has_room, known)):
            suggestion = "Split it by layers, as with vLLM's --pipeline-parallel-size, or use a smaller format."
            yield CheckResult.of("warn", message, suggestion, model.name)
        elif known:
            suggestion = "Spread it over several nodes, or use a smaller format."
            if any(fit.memory.is_host_memory for fit in known):
                suggestion += " Or free some of the host's memory, and on AMD check the limit ttm.pages_limit."
            yield CheckResult.of("warn", message, suggestion, model.name)
        elif model.weight_bytes and any(fit.gpus_present == 0 for fit in every_fit):
            message = f"The GPUs are partitioned, and the fit of {model.name} on a partition is not checked"
            suggestion = "Compare the size of the weights with the memory of one partition."
            yield CheckResult.of("unknown", message, suggestion, model.name, advisory=True)


CHECKS = (model_files, model_format, model_fits)
