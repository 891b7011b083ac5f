"""Chooses, by their names, the files of a folder that make up one set of weights.

It takes the files of model.safetensors.index.json, else model.safetensors, else the only run of shards or the only
file. The sub-folders in modules.json count too. Adapters, other formats and training state do not.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from exporter.base.files import parse_json, problem, read_small
from exporter.base.units import text

MAX_FILES = 2000
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"(?P<stem>.*\D)(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<ending>(\.\w+)?\.safetensors)")
NEVER_THE_MODEL = re.compile(
    r"^\.|adapter|optim(?!ized|um)|scheduler|scaler|rng_state|random_states|training_args|tokenizer"
)

DIFFUSERS = "it is a diffusers model"
# What else a folder can hold, and the files that show it. The first that matches names it.
OTHER_KINDS = {
    DIFFUSERS: ("model_index.json", "modular_model_index.json", "diffusion_pytorch_model*"),
    "it holds an adapter, without the weights of its base model": (
        "adapter_config.json",
        "adapter*.safetensors",
        "pytorch_lora_weights*",
    ),
    "its weights are GGUF, not safetensors": ("*.gguf", "*/*.gguf"),
    "its weights are in the original layout of Mistral or Meta": ("consolidated*.safetensors", "consolidated*.pt*"),
    "its weights are ONNX, not safetensors": ("*.onnx", "onnx/*.onnx"),
    "its weights are OpenVINO, not safetensors": ("openvino_*.xml", "openvino/openvino_*.xml"),
    "it is a TensorRT engine": ("*.engine",),
    "it is a NeMo archive": ("*.nemo",),
    "it is a distributed training checkpoint": ("*.distcp", "*/*.distcp", "*_model_states.pt", "*/*_model_states.pt"),
}
# These may be weights too, but are not enough to call a folder with no config a model.
UNNAMED_WEIGHTS = re.compile(r".*\.(bin|pt[hel]?|ckpt|h5|keras|msgpack|npz|pdparams|tflite|mlpackage)")
NESTED_WEIGHTS = ("*/*.safetensors", "*/*.pth", "*/*.onnx", "*/pytorch_model*.bin")


class NotJudgedError(Exception):
    """Says why the size of a folder's weights cannot be given, although nothing shows that they are damaged."""

    def __init__(self, reason: str, *, config_applies: bool = False) -> None:
        super().__init__(reason)
        # A config that was copied beside converted weights, or an adapter, gives the format of the original.
        self.config_applies = config_applies


class WeightFiles(NamedTuple):
    """The names of the safetensors files of one set of weights. Some of the files may be missing."""

    names: list[str]
    weight_map: Mapping[str, str] = {}  # the file of each tensor, if there is an index
    has_usual_name: bool = True  # transformers and vLLM save a model under these names


def other_kind(folder: Path) -> str:
    """Returns what the folder contains if that is not a supported model, or else an empty string."""
    return next((kind for kind, patterns in OTHER_KINDS.items() if _holds(folder, *patterns)), "")


def choose(folder: Path, config: Mapping[str, Any], modules: list[Any]) -> WeightFiles:
    """Returns the files of one set of weights, or raises NotJudgedError. `modules` is modules.json."""
    if _holds(folder, *OTHER_KINDS[DIFFUSERS]):
        raise NotJudgedError(DIFFUSERS)
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise NotJudgedError("its weights are quantized for MLX")
    if config.get("transformers_weights") not in (None, SINGLE, INDEX):
        raise NotJudgedError("its config names other weight files, in transformers_weights")

    present = {path.name for path in folder.glob("*.safetensors")}
    if os.path.lexists(folder / INDEX):
        files = _by_index(folder, present)
    elif SINGLE in present and not any(_is_usual_shard(name) for name in present):
        files = WeightFiles([SINGLE])
    else:
        files = _by_name({name for name in present if not NEVER_THE_MODEL.search(name)})
    if len(files.names) > MAX_FILES:
        raise problem(folder, f"has more than the limit of {MAX_FILES} weight files")
    if not any(os.path.lexists(folder / name) for name in files.names):
        _require_no_other_weights(folder, has_index=bool(files.weight_map))
    return files._replace(names=files.names + _module_files(folder, modules))


def _by_index(folder: Path, present: set[str]) -> WeightFiles:
    index = parse_json(folder / INDEX, read_small(folder / INDEX)).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise problem(folder / INDEX, "has no valid weight_map")
    names = set(index.values())
    if not all(map(_is_inside, names)):
        raise problem(folder / INDEX, "names a file outside the folder")
    if SINGLE in present and SINGLE not in names:
        if names & present:
            # transformers would load the one, and vLLM the other.
            raise NotJudgedError(f"it holds two sets of weights, {SINGLE} and the shards of its index")
        return WeightFiles([SINGLE])
    return WeightFiles(sorted(names), index)


def _by_name(present: set[str]) -> WeightFiles:
    """Picks the weight files of a model that has no index.

    There must be just one file or one run of shards. Those with the usual name come first.
    """
    usual = {name for name in present if name == SINGLE or _is_usual_shard(name)}
    candidates = sorted(usual or present)
    if not candidates:
        return WeightFiles([])
    first = candidates[0]
    names = _shards_like(first) or [first]
    if strays := sorted(set(candidates) - set(names)):
        raise NotJudgedError(f"no index says whether {text(first)} and {text(strays[0])} belong together")
    return WeightFiles(names, has_usual_name=bool(usual))


def _shards_like(name: str) -> list[str]:
    shard = SHARD.fullmatch(name)
    if not shard:
        return []
    count, digits = int(shard["count"]), len(shard["number"])
    # gpt-oss numbers its shards from 0 to the count, and others stop one short. Only an index shows if all are present.
    if int(shard["number"]) == 0:
        raise NotJudgedError("its shards count from 0, and no index says how many there are")
    numbers = range(1, min(count, MAX_FILES + 1) + 1)
    return [f"{shard['stem']}{number:0{digits}}-of-{shard['count']}{shard['ending']}" for number in numbers]


def _is_usual_shard(name: str) -> bool:
    return bool(re.fullmatch(r"model-\d+-of-\d+\.safetensors", name))


def _require_no_other_weights(folder: Path, *, has_index: bool) -> None:
    """Raises NotJudgedError if a model with no safetensors has other weights: its download is not broken."""
    if _holds(folder, "pytorch_model*.bin"):
        raise NotJudgedError("its weights are pickles, not safetensors", config_applies=True)
    if kind := other_kind(folder):
        raise NotJudgedError(kind)
    if any(UNNAMED_WEIGHTS.fullmatch(path.name) and not NEVER_THE_MODEL.search(path.name) for path in folder.iterdir()):
        raise NotJudgedError("its weights are not safetensors")
    if not has_index and _holds(folder, *NESTED_WEIGHTS):
        raise NotJudgedError("only its sub-folders hold weights")


def _module_files(folder: Path, modules: list[Any]) -> list[str]:
    """Returns the weight files in the sub-folders where Sentence Transformers keeps its extra layers."""
    paths = sorted({str(module.get("path") or "") for module in modules[:MAX_FILES] if isinstance(module, dict)})
    names = []
    for path in filter(_is_inside, paths):
        if os.path.lexists(folder / path / SINGLE):
            names.append(f"{path}/{SINGLE}")
        elif os.path.lexists(folder / path / "pytorch_model.bin"):
            raise NotJudgedError(f"the weights of {text(path)} are pickles, not safetensors", config_applies=True)
    return names


def _is_inside(name: str) -> bool:
    return bool(Path(name).parts) and not name.startswith("/") and ".." not in name.split("/") and name.isprintable()


def _holds(folder: Path, *patterns: str) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)
