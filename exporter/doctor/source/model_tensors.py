"""Checks that a set of tensors is the complete model that a config describes. File names do not prove that."""

import re
from collections import defaultdict
from collections.abc import Iterable

from exporter.doctor.source.model_files import NotJudgedError, WeightFiles
from exporter.doctor.source.model_structure import Settings, hidden_size, layer_count
from exporter.doctor.source.model_weights import Weights

LAYER = re.compile(r"(?P<stack>(?:^|\.)(?:layers?|h|blocks?))\.(?P<number>\d{1,6})\.\w+\.")
# A complete model may also contain these tensors, but they do not replace its layers.
ADDITIONS = re.compile(r"lora_|ia3_|adapter|prompt_embeddings|medusa|(^|\.)(mtp|v_head)\.")
OTHER_MODALITIES = re.compile(r"vision|visual|audio|projector")
OPTIMIZER_STATE = re.compile(r"exp_avg|momentum_buffer|(^|\.)optimizer\.")


def require_whole_model(weights: Weights, files: WeightFiles, settings: Settings, *, generates: bool) -> None:
    """Raises NotJudgedError if the tensors are something else than the model, or more than one copy of it."""
    names = weights.tensor_names
    if any(map(OPTIMIZER_STATE.search, names)):
        raise NotJudgedError("its files hold an optimizer's state")
    # Modules in sub-folders name their tensors alike.
    if not files.weight_map and max(names.values()) > 1 and not any("/" in name for name in files.names):
        raise NotJudgedError("its shards repeat a tensor, and no index says which to take")
    own = [name for name in names if not (ADDITIONS.search(name) or (generates and OTHER_MODALITIES.search(name)))]
    if not own:
        raise NotJudgedError("its files hold only an adapter or another addition to the model")

    # Layers that `block_configs` switches off have no tensors.
    expected = 0 if settings.get("block_configs") else layer_count(settings)
    held = _layers_held(own, expected)
    if held < expected and (len(own) < len(names) or any(map(LAYER.search, own))):
        raise NotJudgedError(f"its files hold {held} of the {expected} layers in its config")
    # A layer has some 12 x hidden size^2 weights, so this is under one bit for each.
    is_large_enough = weights.bytes_by_dtype.total() >= expected * hidden_size(settings) ** 2
    if not files.has_usual_name and not (held and is_large_enough):
        raise NotJudgedError("its safetensors have an unusual name, and nothing shows that they are the whole model")
    if not is_large_enough and any(name.endswith((".weight", ".bias")) for name in own):
        raise NotJudgedError("its tensors are far too small for the model in its config")


def _layers_held(names: Iterable[str], expected: int) -> int:
    """Returns how many of the expected layers are in the fullest stack, such as the encoder or the decoder."""
    stacks = defaultdict(set)
    for name in names:
        if (layer := LAYER.search(name)) and int(layer["number"]) < expected:
            stacks[name[: layer.end("stack")]].add(int(layer["number"]))
    return max(map(len, stacks.values()), default=0)
