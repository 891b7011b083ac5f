"""Puts a model's description together."""

import os
import re
from pathlib import Path
from typing import Any

from exporter.config import Config
from exporter.readings.software import Model
from exporter.sources import units
from exporter.sources.models import structure
from exporter.sources.models.formats import formats_of
from exporter.sources.models.weights import read_weights
from exporter.sources.user_files import parse_json, read_small, require_folder, require_listable

OTHER_WEIGHTS = ("pytorch_model*.bin", "*.gguf", "consolidated*.pt*", "*.onnx")
MAX_PROBLEMS = 5


def model_name(path: str) -> str:
    """The Hub's name for a folder of its cache, and otherwise the folder's own."""
    cached = re.search(r"(?:^|/)models--([^/]+)", path)
    return units.printable(cached[1].replace("--", "/") if cached else Path(os.path.normpath(path)).name or path)


class ModelSource:
    def __init__(self, config: Config) -> None:
        self._paths = config.models.paths

    def describe(self, number: str) -> Model:
        given = self._paths[int(number)]
        folder = _snapshot(Path(given))
        require_listable(folder)
        config = parse_json(folder / "config.json", read_small(folder / "config.json"))
        text = next((it for it in map(config.get, ("text_config", "llm_config")) if isinstance(it, dict)), config)
        architectures = config.get("architectures")
        architecture = units.text(str(architectures[0])) if architectures and isinstance(architectures, list) else ""
        has_pooling = "Pooling" in str(_optional(folder / "modules.json", list))
        task = structure.task_of(architecture, config, has_pooling=has_pooling)
        attention = structure.attention_of(text)

        weights = read_weights(folder)
        problems = [error.failure.detail for error in weights.problems]
        complete: bool | None = bool(weights.bytes_by_dtype) and not problems
        if not (weights.bytes_by_dtype or problems):
            has_other_weights = any(it.is_file() for pattern in OTHER_WEIGHTS for it in folder.glob(pattern))
            complete, problems = (None, []) if has_other_weights else (False, ["it has no weights"])
        elif problems and all(error.failure.reason == "no_permission" for error in weights.problems):
            complete = None
        if len(problems) > MAX_PROBLEMS:
            problems[MAX_PROBLEMS:] = [f"and {len(problems) - MAX_PROBLEMS} more"]
        return Model(
            model_name(given),
            units.printable(given),
            architecture=architecture,
            task=task,
            feed_forward=structure.feed_forward_of(text),
            attention=attention.kind,
            formats=formats_of(config, text, _optional(folder / "hf_quant_config.json", dict), weights),
            kv_bytes_per_token=attention.kv_bytes_per_token if task == "generation" else None,
            weight_bytes=sum(weights.bytes_by_dtype.values()) if complete else None,
            complete=complete,
            file_problems=tuple(problems),
        )


def _snapshot(folder: Path) -> Path:
    """A repository's folder in the Hub's cache stands for its main snapshot."""
    require_folder(folder)
    if (folder / "snapshots").is_dir() and not os.path.lexists(folder / "config.json"):
        snapshots = sorted((folder / "snapshots").iterdir())
        if len(snapshots) == 1:
            return snapshots[0]
        return folder / "snapshots" / Path(read_small(folder / "refs/main").decode(errors="replace").strip()).name
    return folder


def _optional(path: Path, expected: type) -> Any:
    return parse_json(path, read_small(path), expected) if os.path.lexists(path) else expected()
