"""Lists the keys of a model's config that are known not to change the size of its KV cache.

New kinds of cache come with new keys, so a list of unsafe keys would never be complete.
"""

import re
from collections.abc import Mapping
from typing import Any


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The rule reads these. Any other value than a number, such as a list with one for each layer, is another rule.
COUNTS = _words("""
    num_hidden_layers n_layer n_layers num_layers num_attention_heads n_head n_heads num_key_value_heads hidden_size
    n_embd head_dim attention_head_dim v_head_dim kv_lora_rank qk_rope_head_dim sliding_window full_attention_interval
""")
# Either the rule reads these, or they were found in the source of transformers 5.27 to leave the cache's size alone.
KNOWN = _words("""
    layer_types layers_block_type hybrid_override_pattern attn_type_list linear_attn_config use_sliding_window
    max_window_layers sliding_window_pattern _sliding_window_pattern global_attn_every_n_layers
    q_lora_rank qk_head_dim qk_nope_head_dim mla_use_nope mla_use_output_gate attn_output_gate attn_res_block_size
    attention_bias attention_dropout attn_pdrop attention_multiplier attn_logit_softcapping query_pre_attn_scalar
    scale_attn_weights attn_implementation _attn_implementation _attn_implementation_autoset use_flash_attn
    output_attentions use_cache cache_implementation no_rope_layers no_rope_layer_interval
    attention_probs_dropout_prob layer_norm_elementwise_affine ignore_index
    layer_norm_eps layer_norm_epsilon do_layer_norm_before num_nextn_predict_layers num_dense_layers
    first_k_dense_replace decoder_sparse_step n_group ep_size scoring_func seq_aux gating
    architectures auto_map model_type _name_or_path name_or_path is_llama_config is_decoder return_dict
    quantization_config pretraining_tp gradient_checkpointing id2label label2id _num_labels task_specific_params
    n_ctx n_positions n_inner max_length model_max_length initial_context_length num_logits_to_keep
    do_sample top_k num_beams num_beam_groups num_return_sequences word_embed_proj_dim _remove_final_layer_norm
""")
# These describe layers with a fixed state, and are safe once the config has said which layers those are.
STATE_KEYS = re.compile(r"(use_)?(mamba|ssm|linear|conv|time_step)_|(chunk_size|expand|n_groups)$")
# With no `head_dim`, transformers 5.27 gives these families a fixed one, and not the hidden size over the heads.
FIXED_HEAD_SIZE = _words("""
    afmoe beam cohere2_moe cosmos3_edge_text cwm ernie4_5 flint gemma gemma2 gemma3_text glm glm4 gpt_oss helium hy_v3
    internlm3 iquestcoder kolibri1 laguna llama4_text mellum minicpm5_moe minimax_m2 ministral3 molmo2_text molmo3_text
    nemotron_h paddleocr_vl_text param2moe qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl_text sarvam_moe
    seed_oss solar_open vaultgemma
""")

# The other keys are judged by their words, in the order of these sets.
CACHE_WORDS = _words("kv cache cross")
OTHER_MODELS = _words("mtp vision visual image img video audio mm projector projection adapter")
ATTENTION_WORDS = _words("attn attention window swa sliding indexer compress compression mla loop loops recurrent")
OTHER_PARTS = _words("moe expert experts router routed routing mlp ffn token")
SHAPE_WORDS = _words("k v key value head heads layer layers block blocks local global chunk index sparse latent")
HARMLESS_WORDS = _words("""
    rope rotary position norm layernorm bias act activation swiglu dropout dtype fp32 bfloat16 vocab embeddings
    tokenizer intermediate topk gate residual summary version transformers unsloth init initializer
""")


def first_unknown_key(settings: Mapping[str, Any], *, has_state_layers: bool) -> str:
    """Returns the first key of a language model's config that is on and may change its KV cache, or an empty string."""
    for key, value in settings.items():
        if not value or key in KNOWN or (has_state_layers and STATE_KEYS.match(key)):
            continue
        if key in COUNTS:
            is_safe = type(value) is int and 0 < value < 1 << 24
        elif _names_the_cache(key) or key.startswith("zero_expert"):
            # Only its zero experts mark LongCat, which has two attention blocks in each layer.
            is_safe = False
        else:
            # A fraction scales numbers, and does not count them.
            is_safe = isinstance(value, float) or not _words_of(key).isdisjoint(
                OTHER_MODELS | OTHER_PARTS | HARMLESS_WORDS
            )
        if not is_safe:
            return key
    return ""


def first_unknown_outer_key(config: Mapping[str, Any]) -> str:
    """Returns the first key of a multimodal model's outer config that may change its KV cache, or an empty string."""
    unread = (key for key, value in config.items() if value and key not in KNOWN and key not in COUNTS)
    return next((key for key in unread if key == "is_encoder_decoder" or _names_the_cache(key)), "")


def _names_the_cache(key: str) -> bool:
    words = _words_of(key)
    if words & CACHE_WORDS:
        return True
    if words & OTHER_MODELS:
        return False
    return bool(words & ATTENTION_WORDS or (words & SHAPE_WORDS and not words & OTHER_PARTS))


def _words_of(key: str) -> set[str]:
    return set(re.split(r"[_.]", key.lower()))
