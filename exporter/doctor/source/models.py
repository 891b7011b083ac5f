"""Puts a model's description together."""

import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from exporter.base import units
from exporter.base.files import parse_json, read_small, require_folder, require_listable
from exporter.base.records import SourceError
from exporter.doctor.readings import Model
from exporter.doctor.source import model_files as files
from exporter.doctor.source import model_structure as structure
from exporter.doctor.source.model_formats import formats_of
from exporter.doctor.source.model_tensors import require_whole_model
from exporter.doctor.source.model_weights import Weights, read_weights

MAX_PROBLEMS = 5


def model_name(path: str) -> str:
    """Returns the Hub's name for a model in the Hugging Face cache, and otherwise the folder's name."""
    cached = re.search(r"(?:^|/)models--([^/]+)", path)
    return units.printable(cached[1].replace("--", "/") if cached else Path(os.path.normpath(path)).name or path)


class ModelSource:
    """Describes a model folder in a worker, from its config and the headers of its weights."""

    def describe(self, given: str) -> Model:
        folder = _snapshot(Path(given))
        require_listable(folder)
        model = Model(model_name(given), units.printable(given))
        if not os.path.lexists(folder / "config.json") and (kind := files.other_kind(folder)):
            return replace(model, not_judged=kind)
        config = parse_json(folder / "config.json", read_small(folder / "config.json"))
        modules = _optional(folder / "modules.json", list)
        model = _with_structure(model, config, has_pooling="Pooling" in str(modules))
        try:
            weights = _own_weights(folder, config, modules, generates=model.task == "generation")
        except files.NotJudgedError as error:
            if not error.config_applies:
                return replace(model, not_judged=str(error))
            model, weights = replace(model, not_judged=str(error)), Weights()
        else:
            model = _with_size(model, weights)
        modelopt = _optional(folder / "hf_quant_config.json", dict)
        return replace(model, formats=formats_of(config, structure.text_settings(config), modelopt, weights))


def _with_structure(model: Model, config: structure.Settings, *, has_pooling: bool) -> Model:
    architectures = config.get("architectures")
    architecture = units.text(str(architectures[0])) if architectures and isinstance(architectures, list) else ""
    task = structure.task_of(architecture, config, has_pooling=has_pooling)
    attention = structure.attention_of(config)
    model = replace(
        model,
        architecture=architecture,
        task=task,
        feed_forward=structure.feed_forward_of(structure.text_settings(config)),
        attention=attention.kind,
        tensor_parallel_sizes=structure.tensor_parallel_sizes(config),
    )
    if task != "generation":
        return model
    return replace(
        model, kv_bytes_per_token=attention.kv_bytes_per_token, kv_unknown_key=units.text(attention.unknown_key)
    )


def _own_weights(folder: Path, config: structure.Settings, modules: list[Any], *, generates: bool) -> Weights:
    """Reads the one set of weights that belongs to the config, or raises NotJudgedError."""
    try:
        chosen = files.choose(folder, config, modules)
    except SourceError as error:
        return Weights(problems=[error])
    weights = read_weights(folder, chosen)
    if weights.bytes_by_dtype and not weights.problems:
        require_whole_model(weights, chosen, structure.text_settings(config), generates=generates)
    return weights


def _with_size(model: Model, weights: Weights) -> Model:
    problems = [error.failure.detail for error in weights.problems]
    if not problems:
        if size := weights.bytes_by_dtype.total():
            return replace(model, complete=True, weight_bytes=size)
        return replace(model, complete=False, file_problems=("it has no weights",))
    is_closed = all(error.failure.reason == "no_permission" for error in weights.problems)
    if len(problems) > MAX_PROBLEMS:
        problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
    return replace(model, complete=None if is_closed else False, file_problems=tuple(problems))


def _snapshot(folder: Path) -> Path:
    """Returns the main snapshot of a `models--*` folder of the Hugging Face cache, or else the folder itself."""
    require_folder(folder)
    if (folder / "snapshots").is_dir() and not os.path.lexists(folder / "config.json"):
        snapshots = sorted((folder / "snapshots").iterdir())
        if len(snapshots) == 1:
            return snapshots[0]
        return folder / "snapshots" / Path(read_small(folder / "refs/main").decode(errors="replace").strip()).name
    return folder


def _optional(path: Path, expected: type) -> Any:
    return parse_json(path, read_small(path), expected) if os.path.lexists(path) else expected()
