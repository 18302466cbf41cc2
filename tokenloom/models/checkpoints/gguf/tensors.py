"""From llama.cpp's tensors to transformers': its names, and the inverse of each change that its converter makes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tokenloom.kernels.weights import BlockWeight, Weight
from tokenloom.models.checkpoints.gguf.architectures import ARCHITECTURES
from tokenloom.models.checkpoints.gguf.conversion import LLAMA_NAMES, PREDICTION_NAMES, Names, Tensors, matching
from tokenloom.models.checkpoints.gguf.file import GgufTensor
from tokenloom.models.checkpoints.stored import StoredTensor, check_finite

_IN_CONFIG = ("rope_factors_long.weight", "rope_factors_short.weight")


def rename_tensors(tensors: Mapping[str, GgufTensor], metadata: Mapping[str, Any], config: Any) -> Tensors:
    """A tensor that is not known keeps its name, so that it is refused as unread."""
    architecture = metadata["general.architecture"]
    conversion = ARCHITECTURES[architecture]
    names, in_config = LLAMA_NAMES | PREDICTION_NAMES | dict(conversion.names), {*_IN_CONFIG}
    if architecture == "gemma4" or hasattr(config, "rope_frequency_divisors"):
        in_config.add("rope_freqs.weight")
    prediction_layers = range(config.num_hidden_layers, metadata[f"{architecture}.block_count"])
    of_prediction = tuple(f"blk.{layer}." for layer in prediction_layers)
    dropped = of_prediction[conversion.predicts :]
    renamed = {
        new: stored
        for name, tensor in tensors.items()
        if name not in in_config and not name.startswith(dropped)
        for new, stored in _rename(name, tensor, names, conversion.layers, config)
        if not new.startswith(of_prediction)
    }
    if any(tensor.type == "NVFP4" for tensor in tensors.values()):
        _join_overall_scales(renamed)
    for undo in conversion.undo:
        undo(renamed, config)
    return renamed


def _join_overall_scales(tensors: Tensors) -> None:
    """An NVFP4 matrix has one more scale in a tensor beside it. That for its inputs is of no use to our kernels."""
    for name, stored in matching(tensors, r"\.weight$"):
        module = name.removesuffix(".weight")
        tensors.pop(f"{module}.input_scale", None)
        if scale := tensors.pop(f"{module}.scale", None):
            tensors[name] = replace(stored, read=partial(_scaled, stored, scale))


def _scaled(stored: StoredTensor, scale: StoredTensor) -> Weight:
    weight, factor = stored.read(), scale.dense()
    check_finite(factor)
    if not isinstance(weight, BlockWeight):
        raise ValueError("it has a scale beside it, and is not quantized")
    return replace(weight, scale_unit=weight.scale_unit * factor.item())


def _rename(
    name: str, tensor: GgufTensor, names: Names, layers: str, config: Any
) -> Iterator[tuple[str, StoredTensor]]:
    layer = re.fullmatch(r"blk\.(\d+)\.(.+)", name)
    prefix, key = (f"{layers}.{layer[1]}.", layer[2]) if layer else ("", name)
    module, _, suffix = key.rpartition(".")
    if key == "ffn_gate_up_exps.weight":
        for number in range(tensor.shape[0]):
            both = tensor.expert(number).stored()
            for part, rows in zip(("gate", "up"), torch.arange(both.shape[0]).chunk(2), strict=True):
                yield f"{prefix}{names[f'ffn_{part}_exps'].format(number)}.weight", both.rows(rows)
    elif module == "attn_qkv" and module not in names:
        keys = config.num_key_value_heads * config.head_dim
        sizes = [tensor.shape[0] - 2 * keys, keys, keys]
        for part, rows in zip("qkv", torch.arange(tensor.shape[0]).split(sizes), strict=True):
            yield f"{prefix}{names[f'attn_{part}']}.{suffix}", tensor.stored().rows(rows)
    elif single := re.fullmatch(r"(ffn_\w+)\.(\d+)", module):  # early Mixtral files do not stack their experts
        yield f"{prefix}{names[f'{single[1]}_exps'].format(single[2])}.{suffix}", tensor.stored()
    elif key in names:
        yield prefix + names[key], tensor.stored()
    elif module not in names:
        yield name, tensor.stored()
    elif "{}" in names[module]:
        for number in range(tensor.shape[0]):
            yield f"{prefix}{names[module].format(number)}.{suffix}", tensor.expert(number).stored()
    elif len(tensor.shape) == 3:  # a matrix for each head
        heads, rows_each, inputs = tensor.shape
        yield f"{prefix}{names[module]}.{suffix}", replace(tensor, shape=(heads * rows_each, inputs)).stored()
    else:
        yield f"{prefix}{names[module]}.{suffix}", tensor.stored()
