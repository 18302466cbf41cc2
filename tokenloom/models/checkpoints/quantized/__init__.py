"""Quantized safetensors.

Each scheme stores a matrix as several tensors. Here they become one entry, `<module>.weight`, with the file's values.
"""

import re
from collections.abc import Callable
from typing import Any

from tokenloom.errors import StartupError as StartupError
from tokenloom.kernels.weights import QuantizedWeight as QuantizedWeight
from tokenloom.models.checkpoints import unpack as unpack
from tokenloom.models.checkpoints.quantized.auto_round import auto_round
from tokenloom.models.checkpoints.quantized.bitsandbytes import bitsandbytes
from tokenloom.models.checkpoints.quantized.compressed import compressed_tensors
from tokenloom.models.checkpoints.quantized.floats import fp8, modelopt, mxfp4
from tokenloom.models.checkpoints.quantized.integers import awq, gptq
from tokenloom.models.checkpoints.quantized.parts import EIGHT_BITS as EIGHT_BITS
from tokenloom.models.checkpoints.quantized.parts import (
    Settings,
    Tensors,
)
from tokenloom.models.checkpoints.quantized.parts import join as join
from tokenloom.models.checkpoints.quantized.parts import modules as modules
from tokenloom.models.checkpoints.quantized.parts import optional as optional
from tokenloom.models.checkpoints.quantized.parts import require as require
from tokenloom.models.checkpoints.quantized.parts import unstack as unstack
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.checkpoints.stored import StoredTensor as StoredTensor
from tokenloom.models.checkpoints.stored import UnreadSchemeError, reading

_METHODS: dict[str, Callable[[Tensors, Settings], None]] = {
    "auto-round": auto_round,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "intel/auto-round": auto_round,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
# How the makers' kernels would round activations and the KV cache. Ours keep more precision, so they need none of it.
_ACTIVATION_SCALES = re.compile(
    r"[._]((input|output)_((global_)?scale|zero_point)|activation_scale|input_scale_ub)$"
    r"|\.(q|k|v|kv|prob)_(scale|zero_point)$"
)


def read_quantized(tensors: Tensors, settings: Settings, config: Any, model: str) -> Tensors:
    """The tensors with the parts of each quantized matrix joined. The config loses its `quantization_config`."""
    if not settings:
        return tensors
    method = str(settings.get("quant_method")).lower()
    if method not in _METHODS:
        raise UnreadSchemeError(f"quant_method {method}")
    joined = {name: stored for name, stored in tensors.items() if not _ACTIVATION_SCALES.search(name)}
    with reading(f"the {method} quantization of {model}"):
        _METHODS[method](joined, settings)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return joined


def stated_quantization(config: Any) -> Settings:
    stated = (getattr(each, "quantization_config", None) for each in (config, config.get_text_config()))
    return dict(next(filter(None, stated), {}))


def quantization_aside(tensors: Tensors, source: Source) -> Settings:
    """The settings that older tools write to a file of their own, and not to config.json."""
    if any(name.endswith(".weight_scale") for name in tensors) and (own := source.json("hf_quant_config.json")):
        return {"quant_method": "modelopt", **own}
    if any(name.endswith(".qweight") for name in tensors):
        if own := source.json("quantize_config.json"):
            return {"quant_method": "gptq", **own}
        if own := source.json("quant_config.json"):
            return {"quant_method": "awq", "bits": own.get("w_bit"), "group_size": own.get("q_group_size"), **own}
    return {}
