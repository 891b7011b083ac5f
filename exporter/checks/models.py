"""Whether a model will run on this node."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from exporter.checks.model import Opinion, check, gpu_kinds, size_in_words
from exporter.checks.reach import explain
from exporter.config import Config
from exporter.readings.features import native_features
from exporter.readings.snapshot import Snapshot
from exporter.readings.software import Model

ALWAYS_NATIVE = {"fp16": True, "fp32": True}
FEED_FORWARD = {
    "dense": "dense layers",
    "routed_experts": "routed experts",
    "shared_and_routed_experts": "shared and routed experts",
}


class Fit(NamedTuple):
    """One model on one kind of GPU."""

    gpu_model: str
    emulated: list[str]
    native: bool | None
    gpus_needed: int | None
    gpus_present: int


def fits(model: Model, snapshot: Snapshot) -> Iterator[Fit]:
    for gpu in gpu_kinds(snapshot):
        features = native_features(gpu.identity)
        answers = {name: (features and features | ALWAYS_NATIVE).get(name) for name in model.formats}
        emulated = [name for name, native in answers.items() if native is False]
        memory = gpu.reading.memory if gpu.reading and not gpu.reading.mig_enabled else None
        yield Fit(
            gpu.identity.model,
            emulated,
            native=False if emulated else True if answers and all(answers.values()) else None,
            gpus_needed=math.ceil(model.weight_bytes / memory.total_bytes) if model.weight_bytes and memory else None,
            gpus_present=sum(
                not (it.reading and it.reading.mig_enabled)
                for it in snapshot.gpus
                if it.identity.model == gpu.identity.model
            ),
        )


def describe(model: Model) -> str:
    traits = [FEED_FORWARD.get(model.feed_forward), model.attention and f"{model.attention} attention"]
    if model.formats:
        size = f"{size_in_words(model.weight_bytes)} of " if model.weight_bytes else ""
        traits.append(f"{size}{' and '.join(model.formats).upper()} weights")
    sentence = f"{model.architecture or 'It'} is {'an' if model.task[:1] == 'e' else 'a'} {model.task} model"
    sentence = " ".join(sentence.split()) + (f" with {', '.join(filter(None, traits))}." if any(traits) else ".")
    if model.kv_bytes_per_token:
        sentence += f" A 16-bit KV cache grows by {size_in_words(model.kv_bytes_per_token)} a token."
    return sentence


@check("model_files")
def model_files(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """Each folder in `models.paths` or `--model` holds a config and all of its weights. The message describes it."""
    for model in snapshot.surveys.models or ():
        problems = "; ".join(model.file_problems)
        if failure := model.failure:
            unseen = failure.reason in ("timeout", "no_permission")
            suggestion = (
                "Check its mount and rights." if unseen else "Name the folder with config.json, or fetch it again."
            )
            opinion = Opinion(
                "unknown" if unseen else "error", f"{model.path} cannot be read: {explain(failure)}", suggestion
            )
        elif model.complete is False:
            opinion = Opinion(
                "warn", f"The files are not complete: {problems}. {describe(model)}", "Fetch the model again."
            )
        elif problems:
            opinion = Opinion(
                "unknown", f"The weights cannot be read: {problems}. {describe(model)}", "Check their rights."
            )
        elif model.complete is None:
            message = f"Its weights are not safetensors, and were not checked. {describe(model)}"
            opinion = Opinion("unknown", message, "Convert them to safetensors.", advisory=True)
        else:
            opinion = Opinion("ok", describe(model))
        yield opinion._replace(target=model.name)


@check("model_format")
def model_format(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The GPUs compute in the format of the model's weights. An emulated format runs, without its gain in speed."""
    for model in snapshot.surveys.models or ():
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
            yield Opinion("warn", " ".join(sentences), suggestion, model.name)
        elif known:
            yield Opinion("ok", " ".join(sentences), target=model.name)


@check("model_fits")
def model_fits(snapshot: Snapshot, config: Config) -> Iterator[Opinion]:
    """The node's GPUs can hold the model's weights. The KV cache and activations need room on top of that."""
    for model in snapshot.surveys.models or ():
        known = [fit for fit in fits(model, snapshot) if fit.gpus_needed]
        message = " ".join(
            f"The weights alone need {fit.gpus_needed} x {fit.gpu_model}; the node has {fit.gpus_present}."
            for fit in known
        )
        if any((fit.gpus_needed or 0) <= fit.gpus_present for fit in known):
            yield Opinion("ok", message, target=model.name)
        elif known:
            yield Opinion("warn", message, "Spread it over several nodes, or use a smaller format.", model.name)


CHECKS = (model_files, model_format, model_fits)
