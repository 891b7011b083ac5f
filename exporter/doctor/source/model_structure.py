"""Works out a model's task, layers and KV cache from the keys of its config, and never from its name.

For each token, a 16-bit KV cache grows by 2 x layers x KV heads x head size x 2 bytes. With MLA it grows by layers x
(latent rank + rotary size) x 2 bytes. Only layers with full attention count.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from exporter.doctor.source.model_keys import FIXED_HEAD_SIZE, first_unknown_key, first_unknown_outer_key

Settings = Mapping[str, Any]

GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
ENCODER_FAMILIES = ("bert", "electra", "mpnet")
EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
SHARED_EXPERT_KEYS = (
    "n_shared_experts",
    "num_shared_experts",
    "moe_num_shared_experts",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "shared_intermediate_size",
    "share_expert_dim",
    # Gemma 4 and Llama 4 run a dense block beside the experts.
    "enable_moe_block",
    "intermediate_size_mlp",
)
HEAD_KEYS = ("num_attention_heads", "n_head", "n_heads")
GROWING_LAYERS = ("full_attention", "attention", "*")
FIXED_LAYERS = {
    "sliding": ("sliding_attention",),
    "linear": ("linear_attention",),
    "state_space": ("mamba", "M"),
    "convolution": ("conv",),
    "": ("moe", "mlp", "E", "-"),
}
# Where no list gives the kind of each layer, keys like these still show that a kind is there.
LAYER_HINTS = {
    "linear_attention": re.compile(r"linear_(attn|conv|num|key|value|head)|kda_|layer_group_size"),
    "mamba": re.compile(r"mamba_|ssm_"),
    "conv": re.compile(r"conv_L_cache"),
    "sliding_attention": re.compile(r"attention_window_size|sliding_window_size"),
}
KV_ELEMENT_BYTES = 2
MAX_TENSOR_PARALLEL_SIZE = 1024


class Attention(NamedTuple):
    """Names a model's kind of attention, and says how fast its KV cache grows."""

    kind: str
    kv_bytes_per_token: int | None = None
    unknown_key: str = ""  # the key that leaves it with no size, if one does


def positive(settings: Settings, *keys: str) -> int:
    """Returns the value of the first of these keys that has a plausible count, or 0."""
    return next((value for value in map(settings.get, keys) if type(value) is int and 0 < value < 1 << 24), 0)


def text_settings(config: Settings) -> Settings:
    """Returns the language model's config, which a multimodal model nests in its own."""
    nested = map(config.get, ("text_config", "llm_config", "language_config"))
    return next((it for it in nested if it and isinstance(it, dict)), config)


def task_of(architecture: str, settings: Settings, *, has_pooling: bool) -> str:
    # Some embedding models keep a causal architecture's name, so the pooling module is asked first.
    if has_pooling:
        return "embedding"
    if architecture.endswith(GENERATING) or "AutoModelForCausalLM" in str(settings.get("auto_map")):
        return "generation"
    is_encoder = any(family in str(settings.get("model_type")) for family in ENCODER_FAMILIES)
    return "encoder" if is_encoder or architecture.endswith("ForMaskedLM") else ""


def feed_forward_of(settings: Settings) -> str:
    if positive(settings, *EXPERT_KEYS) > 1:
        return "shared_and_routed_experts" if any(map(settings.get, SHARED_EXPERT_KEYS)) else "routed_experts"
    hints_of_experts = any(
        ("expert" in key or "moe" in key or key == "ffn_config") and settings[key] for key in settings
    )
    return "dense" if layer_count(settings) and not hints_of_experts else ""


def attention_of(config: Settings) -> Attention:
    settings = text_settings(config)
    kind = _head_kind(config)
    if not kind:
        return Attention("")
    layers = _layer_kinds(settings)
    others = [name for name, marks in FIXED_LAYERS.items() if name and any(mark in layers for mark in marks)]
    label = "+".join([kind, *others])

    unknown_key = first_unknown_key(settings, has_state_layers=bool(set(others) - {"sliding"}))
    if not unknown_key and settings is not config:
        unknown_key = first_unknown_outer_key(config)
    if unknown_key:
        return Attention(label, unknown_key=unknown_key)
    all_known = all(layer in GROWING_LAYERS or any(layer in it for it in FIXED_LAYERS.values()) for layer in layers)
    # Nemotron-H may give its list of layers in place of their count.
    if not all_known or layer_count(settings) not in (0, len(layers)):
        return Attention(label)
    growing = sum(layer in GROWING_LAYERS for layer in layers)
    return Attention(label, growing * _elements_per_layer(settings) * KV_ELEMENT_BYTES or None)


def tensor_parallel_sizes(config: Settings) -> tuple[int, ...]:
    """Returns the numbers of GPUs over which vLLM 0.35 can split the heads. It copies KV heads if there are too few."""
    settings, kind = text_settings(config), _head_kind(config)
    if not kind:
        return ()
    split, copied = [], []
    for key, value in settings.items():
        is_count = re.search(r"(^|_)(n|num)_(\w+_)?heads?(_per_layer)?$", key)
        if not is_count or re.search("index|mtp|medusa|vision|audio|encoder", key):
            continue
        counts = [it for it in (value if isinstance(value, list) else [value]) if type(it) is int and it > 0]
        if not re.search("key_value|kv", key):
            split += counts
        elif kind != "mla":
            copied += counts
    if isinstance(linear := settings.get("linear_attn_config"), dict):
        split.append(positive(linear, "num_heads"))
    return tuple(
        size
        for size in range(1, min(positive(settings, *HEAD_KEYS), MAX_TENSOR_PARALLEL_SIZE) + 1)
        if all(heads % size == 0 for heads in set(split))
        and all(heads % size == 0 or size % heads == 0 for heads in set(copied))
    )


def layer_count(settings: Settings) -> int:
    return min(positive(settings, "num_hidden_layers", "n_layer", "n_layers", "num_layers"), 10_000)


def hidden_size(settings: Settings) -> int:
    return positive(settings, "hidden_size", "n_embd", "d_model")


def _head_kind(config: Settings) -> str:
    settings = text_settings(config)
    heads = positive(settings, *HEAD_KEYS)
    if not heads:
        return ""
    if positive(settings, "kv_lora_rank"):
        return "mla"
    kv_heads = positive(settings, "num_key_value_heads")
    if not kv_heads:
        # They equal the heads only if no key seems to say otherwise. A nested config leaves out its family's defaults.
        pattern = "kv_|_kv|key_value|query|groups|attn_config|block_configs"
        says_otherwise = any(re.search(pattern, key) and value for key, value in settings.items())
        return "" if says_otherwise or settings is not config else "mha"
    if kv_heads == heads:
        return "mha"
    return "mqa" if kv_heads == 1 else "gqa"


def _elements_per_layer(settings: Settings) -> int:
    """Returns how many numbers a layer of full attention keeps for each token, or 0 if that is not known."""
    if latent := positive(settings, "kv_lora_rank"):
        rope = positive(settings, "qk_rope_head_dim")
        return latent + rope if rope else 0
    heads, head_size = positive(settings, *HEAD_KEYS), positive(settings, "head_dim", "attention_head_dim")
    if not head_size and str(settings.get("model_type")) not in FIXED_HEAD_SIZE:
        head_size = hidden_size(settings) // heads
    if positive(settings, "qk_nope_head_dim") or any(
        positive(settings, key) not in (0, head_size) for key in ("v_head_dim", "qk_head_dim")
    ):
        return 0
    return 2 * (positive(settings, "num_key_value_heads") or heads) * head_size


def _layer_kinds(settings: Settings) -> list[str]:
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if kinds := settings.get(key):
            return list(map(str, kinds)) if isinstance(kinds, list | str) else ["unknown"]
    layers = range(1, layer_count(settings) + 1)
    if linear := settings.get("linear_attn_config"):
        return _kimi_layer_kinds(linear, layers)
    if marks := settings.get("attn_type_list"):  # MiniMax
        names = {"0": "linear_attention", "1": "full_attention"}
        return [names.get(str(mark), "unknown") for mark in marks] if isinstance(marks, list) else ["unknown"]
    if interval := positive(settings, "full_attention_interval"):
        return ["linear_attention" if layer % interval else "full_attention" for layer in layers]

    hinted = [kind for kind, hint in LAYER_HINTS.items() if any(hint.match(key) and settings[key] for key in settings)]
    window = 0 if settings.get("use_sliding_window") is False else positive(settings, "sliding_window")
    if 0 < window < (positive(settings, "max_position_embeddings") or window + 1):
        hinted.append("sliding_attention")
    # Some or all layers are of these kinds, and the config does not say which.
    return [*hinted, "unknown"] if hinted else ["full_attention" for _ in layers]


def _kimi_layer_kinds(linear: object, layers: range) -> list[str]:
    """Returns the kind of each layer of a Kimi model, whose config lists the layers of each kind from 1."""
    if isinstance(linear, dict):
        full, kda = linear.get("full_attn_layers"), linear.get("kda_layers")
        if (
            isinstance(full, list)
            and isinstance(kda, list)
            and sorted(map(str, full + kda)) == sorted(map(str, layers))
        ):
            return ["full_attention" for _ in full] + ["linear_attention" for _ in kda]
    return ["linear_attention", "unknown"]
