"""bitsandbytes, whose four-bit copies of models are the bases of QLoRA adapters."""

import json
import logging
import math
import re
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokenloom.kernels.weights import QuantizedWeight
from tokenloom.models.checkpoints import unpack
from tokenloom.models.checkpoints.quantized.parts import (
    Settings,
    Tensors,
    join,
    modules,
)
from tokenloom.models.checkpoints.stored import UnreadSchemeError

logger = logging.getLogger(__name__)

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")


def bitsandbytes(tensors: Tensors, settings: Settings) -> None:
    for module in modules(tensors, ".SCB"):
        if (layout := tensors.pop(f"{module}.weight_format", None)) and layout.dense().any():
            raise UnreadSchemeError("bitsandbytes with int8 weights in a GPU's own layout")
        name = f"{module}.weight"
        join(tensors, name, tensors[name].shape, [name, f"{module}.SCB"], _eight_bits)
    states = [found for name in tensors if (found := _STATE.fullmatch(name))]
    for found in states:
        _widen(tensors, found[1], json.loads(bytes(tensors.pop(found[0]).dense().tolist())))
    if states:
        logger.warning("bitsandbytes' four-bit weights are widened in memory. --quantize int8 halves them.")


def _eight_bits(values: Tensor, largest: Tensor) -> QuantizedWeight:
    return unpack.eight_bits(values, largest / 127, block=None)


def _widen(tensors: Tensors, name: str, state: Settings) -> None:
    """Its levels are no multiples of one step, as integer products need. bitsandbytes widens them to multiply too."""
    suffixes = ["absmax", "quant_map", *(("nested_absmax", "nested_quant_map") if "nested_offset" in state else ())]
    parts: list[str | None] = [name, *(f"{name}.{suffix}" for suffix in suffixes)]
    join(tensors, name, tuple(state["shape"]), parts, partial(_four_bits, state))
    tensors[name] = replace(tensors[name], dtype=getattr(torch, state["dtype"]))


def _four_bits(state: Settings, packed: Tensor, scales: Tensor, levels: Tensor, *nested: Tensor) -> Tensor:
    """Blocks run on from one row to the next, and the scales may be quantized in their turn."""
    if nested:
        scales = _by_blocks(nested[1][scales.int()], nested[0], state["nested_blocksize"]) + state["nested_offset"]
    pairs = torch.cartesian_prod(levels, levels)  # of each byte, the high four bits first
    values = pairs[packed.flatten().view(torch.uint8).int()].flatten()[: math.prod(state["shape"])]
    return _by_blocks(values, scales, state["blocksize"]).view(state["shape"]).to(getattr(torch, state["dtype"]))


def _by_blocks(values: Tensor, scales: Tensor, block: int) -> Tensor:
    if len(scales) != -(-len(values) // block):
        raise ValueError(f"it has {len(scales):,} scales for {len(values):,} values in blocks of {block}")
    return values.mul_(scales.repeat_interleave(block)[: len(values)])
