"""The number formats of a model's weights. `dtype` says bfloat16 even when they are quantized, so it is asked last."""

from collections.abc import Iterable, Mapping
from typing import Any

from exporter.sources.models.structure import Settings
from exporter.sources.models.weights import Weights

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "BF16": "bf16", "F16": "fp16", "F32": "fp32"}
# Looked for in this order, in the names that ModelOpt, compressed-tensors and transformers use.
MARKERS = ("nvfp4", "mxfp4", "mxfp8", "awq", "gptq", "bitsandbytes", "fp8")
UNKNOWN = "other"


def formats_of(config: Settings, text: Settings, modelopt: Settings, weights: Weights) -> tuple[str, ...]:
    """`text` is the config of the language model, and `modelopt` is hf_quant_config.json."""
    declared = (modelopt.get("quantization"), config.get("quantization_config"), text.get("quantization_config"))
    if quantization := next((it for it in declared if it and isinstance(it, dict)), None):
        found = set(_declared(quantization)) or {UNKNOWN}
        return tuple(sorted(found | {"mxfp4"} if text.get("expert_dtype") == "fp4" else found))
    if weights.hinted_formats:
        return tuple(sorted(weights.hinted_formats))
    for dtype, _ in weights.bytes_by_dtype.most_common(1):
        return ("fp8" if dtype.startswith("F8_E4") else DTYPES.get(dtype, UNKNOWN),)
    dtypes = (str(settings.get(key)) for settings in (text, config) for key in ("dtype", "torch_dtype"))
    return next(((DTYPES[dtype],) for dtype in dtypes if dtype in DTYPES), ())


def _declared(quantization: Settings) -> Iterable[str]:
    if layers := _sections(quantization.get("quantized_layers")):
        return (_marked(layer.get("quant_algo")) for layer in layers)
    quark = quantization.get("global_quant_config")
    for weight in _sections({"weight": quark.get("weight")} if isinstance(quark, Mapping) else None):
        dtype = str(weight.get("dtype"))
        return [_described({"type": "float", "num_bits": 4, **weight}) if dtype == "fp4" else _marked(dtype)]
    named = (_marked(quantization.get(key)) for key in ("quant_algo", "format", "quant_method"))
    if found := next((name for name in named if name != UNKNOWN), None):
        return [found]
    return (
        _described(weights) for group in _sections(quantization.get("config_groups")) for weights in _weights(group)
    )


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
    return {"float8": "fp8", "int8": "int8", "int4": "int4"}.get(number, UNKNOWN)
