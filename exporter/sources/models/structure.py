"""A model's task, layers and KV cache, from the keys of its config and never from its name."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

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
# Each of these marks a cache whose size follows a rule that is not written here.
OTHER_RULES = (
    "attention_chunk_size",
    "attn_layer_indices",
    "attn_layer_period",
    "attn_type_list",
    "block_configs",
    "compress_ratios",
    "cross_attention_layers",
    "_block_types",
    "attention_window_size",
    "block_types",
    "full_attn_idxs",
    "global_head_dim",
    "hybrid_layer_pattern",
    "index_head_dim",
    "is_encoder_decoder",
    "linear_attn_config",
    "multi_query",
    "multi_query_attention",
    "new_decoder_architecture",
    "num_global_key_value_heads",
    "num_kv_shared_layers",
    "zero_expert_num",
)
GROWING_LAYERS = ("full_attention", "attention", "*")
FIXED_LAYERS = {
    "sliding": ("sliding_attention",),
    "linear": ("linear_attention",),
    "state_space": ("mamba", "M"),
    "convolution": ("conv",),
    "": ("moe", "mlp", "E", "-"),
}
KV_ELEMENT_BYTES = 2


class Attention(NamedTuple):
    kind: str
    kv_bytes_per_token: int | None


def positive(settings: Settings, *keys: str) -> int:
    """The first of these keys that holds a plausible count, or 0."""
    return next((value for value in map(settings.get, keys) if type(value) is int and 0 < value < 1 << 24), 0)


def task_of(architecture: str, settings: Settings, *, has_pooling: bool) -> str:
    is_encoder = any(family in str(settings.get("model_type")) for family in ENCODER_FAMILIES)
    tasks = {
        # Some embedding models keep a causal architecture's name, so the pooling module is asked first.
        "embedding": has_pooling,
        "generation": architecture.endswith(GENERATING) or "AutoModelForCausalLM" in str(settings.get("auto_map")),
        "encoder": is_encoder or architecture.endswith("ForMaskedLM"),
    }
    return next((task for task, applies in tasks.items() if applies), "")


def feed_forward_of(settings: Settings) -> str:
    if positive(settings, *EXPERT_KEYS) > 1:
        return "shared_and_routed_experts" if any(map(settings.get, SHARED_EXPERT_KEYS)) else "routed_experts"
    hints_of_experts = any(
        ("expert" in key or "moe" in key or key == "ffn_config") and settings[key] for key in settings
    )
    return "dense" if _layer_count(settings) and not hints_of_experts else ""


def attention_of(settings: Settings) -> Attention:
    heads = positive(settings, "num_attention_heads", "n_head", "n_heads")
    if not heads:
        return Attention("", None)
    kv_heads = positive(settings, "num_key_value_heads") or heads
    # With no count of KV heads, they equal the heads only if no other key seems to say otherwise.
    says_otherwise = any(
        re.search("kv_|_kv|query|groups|attn_config|block_configs", key) and settings[key] for key in settings
    )
    if says_otherwise and not positive(settings, "num_key_value_heads", "kv_lora_rank"):
        return Attention("", None)
    if latent := positive(settings, "kv_lora_rank"):
        kind, rope = "mla", positive(settings, "qk_rope_head_dim")
        elements = latent + rope if rope else 0
    else:
        kind = "mha" if kv_heads == heads else "mqa" if kv_heads == 1 else "gqa"
        head_size = positive(settings, "head_dim") or positive(settings, "hidden_size", "n_embd") // heads
        elements = 2 * kv_heads * head_size * (positive(settings, "v_head_dim") in (0, head_size))

    layers = _layer_kinds(settings)
    others = [name for name, marks in FIXED_LAYERS.items() if name and any(mark in layers for mark in marks)]
    all_known = all(layer in GROWING_LAYERS or any(layer in it for it in FIXED_LAYERS.values()) for layer in layers)
    growing = sum(layer in GROWING_LAYERS for layer in layers)
    known = all_known and not any(map(settings.get, OTHER_RULES))
    return Attention("+".join([kind, *others]), (growing * elements * KV_ELEMENT_BYTES or None) if known else None)


def _layer_count(settings: Settings) -> int:
    return min(positive(settings, "num_hidden_layers", "n_layer", "n_layers", "num_layers"), 10_000)


def _layer_kinds(settings: Settings) -> list[str]:
    for key in ("layer_types", "layers_block_type", "hybrid_override_pattern"):
        if isinstance(settings.get(key), list | str):
            return list(map(str, settings[key]))
    layers = range(1, _layer_count(settings) + 1)
    if interval := positive(settings, "full_attention_interval"):
        return ["linear_attention" if layer % interval else "full_attention" for layer in layers]
    window = positive(settings, "sliding_window") * (settings.get("use_sliding_window") is not False)
    if 0 < window < (positive(settings, "max_position_embeddings") or window + 1):
        # Some or all layers slide, and the config does not say which.
        return ["sliding_attention"]
    if any(key.startswith(("mamba_", "ssm_", "linear_")) for key in settings):
        return ["unknown"]
    return ["full_attention" for _ in layers]
