"""The KV cache in eight bits, as torch and Triton hold it. `KeysAndValues` has the arithmetic.

Such a cache is int8 [tensors, slots, bytes]. A slot has the codes of all its parts, and then a float32 scale for each.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

TINY = 1e-30  # a part with no larger value is stored as zeros


def spread_stages(size: int) -> int:
    """`spread` mixes groups of 2 ** this many dimensions, the largest that divide a head."""
    return (size & -size).bit_length() - 1


def spread(x: Tensor) -> Tensor:
    """The Hadamard transform of the last axis, in float32. It keeps dot products, and is its own inverse."""
    stages = spread_stages(x.shape[-1])
    y = x.float().unflatten(-1, (-1, 2**stages))
    for _ in range(stages):
        y = torch.cat([y[..., 0::2] + y[..., 1::2], y[..., 0::2] - y[..., 1::2]], -1)
    return (y * (2**stages) ** -0.5).flatten(-2)  # type: ignore[no-any-return]


def scales_of(slots: Tensor, codes: int) -> Tensor:
    """A view of the scales in slots that have so many codes."""
    return slots.view(torch.float32)[..., -(-codes // 4) :]


def encode(parts: Sequence[Tensor], slot_bytes: int) -> Tensor:
    """Slots for float32 parts [..., size]. A part that is not finite gets such a scale."""
    slots, start = parts[0].new_zeros((*parts[0].shape[:-1], slot_bytes), dtype=torch.int8), 0
    scales = scales_of(slots, sum(part.shape[-1] for part in parts))
    for index, part in enumerate(parts):
        top = part.abs().amax(-1, keepdim=True)
        codes = (part * torch.where(top > TINY, torch.div(torch.full_like(top, 127), top), 0)).nan_to_num(0).round()
        slots[..., start : (start := start + part.shape[-1])], scales[..., index, None] = (
            codes.to(torch.int8),
            top / 127,
        )
    return slots


def decode(slots: Tensor, sizes: Sequence[int]) -> Tensor:
    """The parts of these sizes again, side by side in float32."""
    scales, parts = scales_of(slots, sum(sizes)), slots[..., : sum(sizes)].split(list(sizes), -1)
    return torch.cat([part * scales[..., index, None] for index, part in enumerate(parts)], -1)
