"""The number formats of a model's weights. `dtype` says bfloat16 even when they are quantized, so it is asked last."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from exporter.doctor.source.model_structure import Settings
from exporter.doctor.source.model_weights import Weights

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "BF16": "bf16", "F16": "fp16", "F32": "fp32"}
# Looked for in this order, in the names that ModelOpt, compressed-tensors and transformers use.
MARKERS = ("nvfp4", "mxfp4", "mxfp8", "awq", "gptq", "bitsandbytes", "fp8")
UNKNOWN = "other"


def formats_of(config: Settings, text: Settings, modelopt: Settings, weights: Weights) -> tuple[str, ...]:
    """Returns the number formats of a model's weights.

    `text` is the config of the language model, and `modelopt` is hf_quant_config.json.
    """
    declared = (modelopt.get("quantization"), config.get("quantization_config"), text.get("quantization_config"))
    if sections := [it for it in declared if it and isinstance(it, dict)]:
        all_were_read = weights.bytes_by_dtype and not weights.problems
        if all_were_read and all(dtype in DTYPES for dtype in weights.bytes_by_dtype):
            # No tensor is quantized: either the config is stale, or they are converted as they load.
            return (UNKNOWN,)
        return tuple(sorted(_quantized(sections, text)))
    stored = {"fp8"} if any(dtype.startswith("F8_E4") for dtype in weights.bytes_by_dtype) else set()
    if found := weights.hinted_formats or stored:
        return tuple(sorted(found))
    for dtype, _ in weights.bytes_by_dtype.most_common(1):
        return (DTYPES.get(dtype, UNKNOWN),)
    dtypes = (str(settings.get(key)) for settings in (text, config) for key in ("dtype", "torch_dtype"))
    return next(((DTYPES[dtype],) for dtype in dtypes if dtype in DTYPES), ())


def _quantized(sections: Sequence[Settings], text: Settings) -> set[str]:
    found = set(_declared(sections[0])) or {UNKNOWN}
    # Where only the experts of an FP8 model were converted, the method is still that of the other layers.
    for section in sections:
        if section.get("quant_method") == "fp8":
            found.add("fp8")
        if algorithm := section.get("moe_quant_algo"):
            found.add(_marked(algorithm))
    # DeepSeek-V4's `fp4` means MXFP4, and stays in the config when the experts are converted to NVFP4.
    if text.get("expert_dtype") == "fp4" and "nvfp4" not in found:
        found.add("mxfp4")
    return found


def _declared(quantization: Settings) -> Iterable[str]:
    if layers := _sections(quantization.get("quantized_layers")):
        return (_marked(layer.get("quant_algo")) for layer in layers)
    if isinstance(quark := quantization.get("global_quant_config"), Mapping):
        schemes = [quark, *_sections(quantization.get("layer_quant_config"))]
        return (_quark(weight) for scheme in schemes for weight in _sections({"weight": scheme.get("weight")}))
    groups = _sections(quantization.get("config_groups"))
    described = {_described(weights) for group in groups for weights in _weights(group)}
    named = (_marked(quantization.get(key)) for key in ("quant_algo", "format", "quant_method"))
    found = next((name for name in named if name != UNKNOWN), None)
    # One name cannot stand for groups of several formats.
    return [found] if found and len(described) < 2 else described


def _quark(weight: Settings) -> str:
    dtype = str(weight.get("dtype"))
    return _described({"type": "float", "num_bits": 4, **weight}) if dtype == "fp4" else _marked(dtype)


def _sections(value: Any) -> list[Settings]:
    return [item for item in value.values() if isinstance(item, Mapping)] if isinstance(value, Mapping) else []


def _weights(group: Settings) -> list[Settings]:
    return _sections({"weights": group.get("weights")})


def _marked(name: object) -> str:
    return next((marker for marker in MARKERS if marker in str(name).lower()), UNKNOWN)


def _described(weights: Settings) -> str:
    number = f"{weights.get('type')}{weights.get('num_bits')}"
    if number == "float4":
        return {"16": "nvfp4", "32": "mxfp4"}.get(str(weights.get("group_size")), UNKNOWN)
    if number == "float8" and weights.get("group_size") == 32:
        return "mxfp8"
    return {"float8": "fp8", "int8": "int8", "int4": "int4"}.get(number, UNKNOWN)
