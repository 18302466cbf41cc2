"""What --quantize makes of a matrix. This is plain torch, for any device, and needs no calibration data."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom.kernels.weights import SUPERBLOCK, Factors, QuantizedWeight

GROUP = 32  # inputs that share a scale

# The first guess cuts a group's range into this many steps. Past 15, the ends are clipped a little, and the rest gains.
_FIRST_STEPS = 15.6
_SMALLEST_SCALE = 2.0**-24  # that float16 holds


def quantize_int4(weight: Tensor) -> QuantizedWeight:
    """Four bits a weight, with a scale and an offset for each group, fitted by least squares.

    Scales and offsets are int8 multiples of a power of two, so float16 and bfloat16 hold them exactly.
    """
    codes, scales, offsets = _empty_codes(weight), [], []
    for rows, x in _groups(weight):
        low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
        step = ((high - low) / _FIRST_STEPS).clamp_(min=_SMALLEST_SCALE)
        levels = torch.sub(x, (low + high + step) / 2).div_(step).round_().clamp_(-8, 7)
        mean, mean_level = x.mean(-1), levels.mean(-1)
        levels -= mean_level[..., None]
        slope = torch.linalg.vecdot(levels, x) / torch.linalg.vecdot(levels, levels).clamp_(min=1e-6)
        scales.append(_factor(slope, least=1))
        scale = scales[-1].product(GROUP)
        offsets.append(_factor(mean - scale * mean_level, least=-127))
        bottom = offsets[-1].product(GROUP) - 8.5 * scale  # the half step makes the cast to uint8 round
        codes[rows] = x.sub_(bottom[..., None]).div_(scale[..., None]).clamp_(0, 15).flatten(1).to(torch.int16)
    scale_factors, offset_factors = _concatenate(scales), _concatenate(offsets)
    return QuantizedWeight(
        codes[:, : weight.shape[1]],
        bits=4,
        group=GROUP,
        scales=scale_factors.product(GROUP),
        offsets=offset_factors.product(GROUP),
        zero=8,
        scale_factors=scale_factors,
        offset_factors=offset_factors,
    )


def quantize_int8(weight: Tensor) -> QuantizedWeight:
    """Eight bits a weight, symmetric, with a float16 scale for each group."""
    codes, scales = _empty_codes(weight), []
    for rows, x in _groups(weight):
        scales.append((x.abs().amax(-1) / 127).clamp_(min=_SMALLEST_SCALE).half().float())
        codes[rows] = x.div_(scales[-1][..., None]).add_(128.5).clamp_(1, 255).flatten(1).to(torch.int16)
    return QuantizedWeight(codes[:, : weight.shape[1]], bits=8, group=GROUP, scales=torch.cat(scales), zero=128)


def quantize_int8_wide(weight: Tensor, group: int) -> QuantizedWeight:
    """The same with a float32 scale for a longer group, which a CPU multiplies faster."""
    codes, scales = _empty_codes(weight, group), []
    for rows, x in _groups(weight, group):
        scales.append(x.abs().amax(-1) / 127)
        codes[rows] = x.div_(scales[-1].clamp(min=1e-30)[..., None]).round_().add_(128).flatten(1).to(torch.int16)
    return QuantizedWeight(codes[:, : weight.shape[1]], bits=8, group=group, scales=torch.cat(scales), zero=128)


def _empty_codes(weight: Tensor, group: int = GROUP) -> Tensor:
    outputs, inputs = weight.shape
    return torch.empty(outputs, inputs + -inputs % group, dtype=torch.uint8, device=weight.device)


def _groups(weight: Tensor, group: int = GROUP) -> Iterator[tuple[slice, Tensor]]:
    """Float32 copies of a few rows at a time, [rows, groups, group]. On a CPU they are few enough to stay in cache."""
    outputs, inputs = weight.shape
    step = 1 + (1 << 19 if weight.is_cpu else 1 << 24) // inputs
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        x = weight[rows].to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        yield rows, (pad(x, (0, -inputs % group)) if inputs % group else x).unflatten(1, (-1, group))


def _factor(values: Tensor, least: int) -> Factors:
    """Round one value for each group to an int8 multiple of a power of two for each superblock."""
    count, per_superblock = values.shape[1], SUPERBLOCK // GROUP
    superblocks = pad(values, (0, -count % per_superblock)).unflatten(1, (-1, per_superblock))
    needed = (superblocks.abs().amax(-1) / 127).clamp_(min=_SMALLEST_SCALE)
    coarse = needed / torch.frexp(needed).mantissa  # the next power of two; NaN stays NaN
    fine = (superblocks / coarse[..., None]).round_().clamp_(least, 127).flatten(1)[:, :count]
    return Factors(coarse, fine.to(torch.int8))


def _concatenate(slabs: list[Factors]) -> Factors:
    return Factors(torch.cat([each.coarse for each in slabs]), torch.cat([each.fine for each in slabs]))
