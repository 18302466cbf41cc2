"""ggml's quantized blocks, unpacked to codes and scales with no value changed.

Each function takes bytes as [blocks, bytes in a block], and gives a matrix with a row for each block.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.weights import Factors, QuantizedWeight, Weight
from tokenloom.models.checkpoints.unpack import MXFP4_LEVELS, mxfp4_scales

Bytes = NDArray[np.uint8]

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_IQ4_LEVELS = torch.tensor([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]).float()
_SLAB = 1 << 17  # bytes unpacked at a time, so that the steps between stay in the CPU's cache


def unpack(data: Bytes, kind: str, shape: tuple[int, ...]) -> Weight:
    if kind in DENSE:
        return torch.from_numpy(data).view(DENSE[kind]).view(shape)
    weight = _QUANTIZED[kind](data.reshape(-1, GGML_QUANT_SIZES[GGMLQuantizationType[kind]][1]))
    rows = math.prod(shape[:-1])

    def by_row(factors: Factors | None) -> Factors | None:
        return factors and Factors(factors.coarse.view(rows, -1), factors.fine.view(rows, -1))

    return replace(
        weight,
        codes=weight.codes.view(rows, -1),
        scales=weight.scales.view(rows, -1),
        offsets=None if weight.offsets is None else weight.offsets.view(rows, -1),
        scale_factors=by_row(weight.scale_factors),
        offset_factors=by_row(weight.offset_factors),
    )


def _columns(blocks: Bytes, start: int, width: int) -> Bytes:
    """A contiguous copy. numpy moves one wide element many times faster than a short run of bytes."""
    return blocks[:, start : start + width].view(f"V{width}").copy().view(np.uint8)


def _half(blocks: Bytes, start: int) -> Tensor:
    """The float16 at this byte of each block, as a column."""
    return torch.from_numpy(blocks[:, start : start + 2].view(np.float16).copy())


def _fields(blocks: Bytes, start: int, width: int, *, bits: int, run: int) -> Bytes:
    """Each run of bytes holds as many values in its lowest bits, the next values in the bits above, and so on."""
    count, mask = 8 // bits, np.uint64(0x0101010101010101 * (2**bits - 1))
    codes = np.empty((len(blocks), width // run, count), f"V{run}")
    step = _SLAB // width
    for first in range(0, len(blocks), step):
        words = _columns(blocks[first : first + step], start, width).view(np.uint64)
        for field in range(count):
            codes[first : first + step, :, field] = (words & mask).view(f"V{run}")
            words >>= np.uint64(bits)
    return codes.reshape(len(blocks), -1).view(np.uint8)


def _nibbles(blocks: Bytes, start: int) -> Bytes:
    return _fields(blocks, start, 16, bits=4, run=16)


def _with_high_bits(low: Bytes, high: Bytes) -> Tensor:
    words = high.view(np.uint64)
    words <<= np.uint64(4)
    low |= high
    return torch.from_numpy(low)


def _five_bits(blocks: Bytes, start: int) -> Tensor:
    return _with_high_bits(_nibbles(blocks, start + 4), np.unpackbits(_columns(blocks, start, 4), 1, bitorder="little"))


def _q4_0(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(torch.from_numpy(_nibbles(blocks, 2)), 4, 32, _half(blocks, 0), zero=8)


def _q4_1(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(torch.from_numpy(_nibbles(blocks, 4)), 4, 32, _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(_five_bits(blocks, 2), 5, 32, _half(blocks, 0), zero=16)


def _q5_1(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(_five_bits(blocks, 4), 5, 32, _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(
        torch.from_numpy(_columns(blocks, 2, 32)).bitwise_xor_(128), 8, 32, _half(blocks, 0), zero=128
    )


def _with_k_scales(blocks: Bytes, codes: Tensor, bits: int) -> QuantizedWeight:
    """Eight scales and eight minimums of six bits in twelve bytes, each a multiple of one of the block's two halves.

    The first four of each fill the low bits of a word. The other four have their low bits in the third word, and
    their top two bits above the first four.
    """
    scales, minimums, rest = _columns(blocks, 4, 12).view(np.uint32).T

    def eight(word: NDArray[np.uint32], low: NDArray[np.uint32]) -> Tensor:
        both = np.stack([word & 0x3F3F3F3F, low & 0x0F0F0F0F | word >> 2 & 0x30303030], 1)
        return torch.from_numpy(both.view(np.int8))

    scale, offset = (
        Factors(_half(blocks, 0), eight(scales, rest)),
        Factors(-_half(blocks, 2), eight(minimums, rest >> 4)),
    )
    return QuantizedWeight(
        codes, bits, 32, _product(scale), _product(offset), scale_factors=scale, offset_factors=offset
    )


def _product(factors: Factors) -> Tensor:
    return factors.fine.float().mul_(factors.coarse)


def _q4_k(blocks: Bytes) -> QuantizedWeight:
    return _with_k_scales(blocks, torch.from_numpy(_fields(blocks, 16, 128, bits=4, run=32)), 4)


def _q5_k(blocks: Bytes) -> QuantizedWeight:
    codes = _with_high_bits(_fields(blocks, 48, 128, bits=4, run=32), _fields(blocks, 16, 32, bits=1, run=32))
    return _with_k_scales(blocks, codes, 5)


def _q6_k(blocks: Bytes) -> QuantizedWeight:
    codes = _with_high_bits(_fields(blocks, 0, 128, bits=4, run=64), _fields(blocks, 128, 64, bits=2, run=32))
    scale = Factors(_half(blocks, 208), torch.from_numpy(_columns(blocks, 192, 16).view(np.int8)))
    return QuantizedWeight(codes, 6, 16, _product(scale), zero=32, scale_factors=scale)


def _iq4_nl(blocks: Bytes) -> QuantizedWeight:
    return QuantizedWeight(torch.from_numpy(_nibbles(blocks, 2)), 4, 32, _half(blocks, 0), levels=_IQ4_LEVELS)


def _mxfp4(blocks: Bytes) -> QuantizedWeight:
    scales = mxfp4_scales(torch.from_numpy(_columns(blocks, 0, 1)))
    return QuantizedWeight(torch.from_numpy(_nibbles(blocks, 1)), 4, 32, scales, levels=MXFP4_LEVELS)


_QUANTIZED: dict[str, Callable[[Bytes], QuantizedWeight]] = {
    "Q8_0": _q8_0,
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "MXFP4": _mxfp4,
}
TYPES = (*DENSE, *_QUANTIZED)
