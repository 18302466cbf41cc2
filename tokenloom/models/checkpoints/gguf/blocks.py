"""ggml's types of quantized block: where each keeps its codes and scales. No value is changed."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch
from gguf import quants
from numpy.typing import NDArray

from tokenloom.kernels.block_format import ONE, ZERO, Bits, BlockFormat, BlockScales, Grid, Lookup, consecutive, joined
from tokenloom.kernels.weights import BlockWeight, Weight

DENSE = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# The CPU kernels have no layout as small as these types' own. This is the bytes of 256 weights there.
WIDENED = {
    **dict.fromkeys(("IQ1_S", "IQ1_M"), 106),
    **dict.fromkeys(("IQ2_XXS", "IQ2_XS", "IQ2_S"), 110),
    **dict.fromkeys(("IQ3_XXS", "IQ3_S"), 136),
    "TQ1_0": 66,
    "Q1_0": 68,
}
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled


def weight(data: NDArray[np.uint8], kind: str, shape: tuple[int, ...]) -> Weight:
    if kind in DENSE:
        return torch.from_numpy(data).view(DENSE[kind]).view(shape)
    return BlockWeight(data.reshape(math.prod(shape[:-1]), -1), format_of(kind), shape[-1])


@cache
def format_of(kind: str) -> BlockFormat:
    return _QUANTIZED[kind]()


def _fields(byte: int, count: int, *, bits: int, run: int) -> Bits:
    """Each run of bytes holds as many numbers in its lowest bits, the next numbers in the bits above, and so on."""
    return consecutive(byte, count, bits).reshape(-1, run, 8 // bits, bits).swapaxes(1, 2).reshape(count, bits)


def _nibbles(byte: int, count: int = 32, run: int = 16) -> Bits:
    return _fields(byte, count, bits=4, run=run)


def _half(byte: int, **more: Any) -> BlockScales:
    return BlockScales(consecutive(byte, 1, 16), **more)


def _five_bits(byte: int) -> Bits:
    return joined(_nibbles(byte + 4), consecutive(byte, 32, 1))


def _q8_0() -> BlockFormat:
    signed = consecutive(2, 32, 8)
    return BlockFormat(34, joined(signed[:, :7], ~signed[:, 7:]), _half(0), zero=128)


def _q2_k() -> BlockFormat:
    both = consecutive(0, 16, 8)
    scales, minimums = _half(80, fine=both[:, :4]), _half(82, unit=-1, fine=both[:, 4:])
    return BlockFormat(84, _fields(16, 256, bits=2, run=32), scales, minimums)


def _q3_k() -> BlockFormat:
    codes = joined(_fields(32, 256, bits=2, run=32), _fields(0, 256, bits=1, run=32))
    fine = joined(_nibbles(96, 16, run=8), _fields(104, 16, bits=2, run=4))
    return BlockFormat(110, codes, _half(108, fine=fine, fine_zero=32), zero=4)


def _with_k_scales(size: int, codes: Bits) -> BlockFormat:
    """Eight scales and eight minimums of six bits in three words, each a multiple of one of the block's two halves.

    The first four of each fill the low bits of a word. The other four have their low bits in the third word, and
    their top two bits above the first four.
    """
    scales, minimums, rest = consecutive(4, 12, 8).reshape(3, 4, 8)

    def eight(word: Bits, low: Bits) -> Bits:
        return np.vstack([word[:, :6], joined(low, word[:, 6:])])

    return BlockFormat(
        size, codes, _half(0, fine=eight(scales, rest[:, :4])), _half(2, unit=-1, fine=eight(minimums, rest[:, 4:]))
    )


def _q6_k() -> BlockFormat:
    codes = joined(_nibbles(0, 256, run=64), _fields(128, 256, bits=2, run=32))
    return BlockFormat(210, codes, _half(208, fine=consecutive(192, 16, 8)), zero=32)


def _iq4_xs() -> BlockFormat:
    fine = joined(consecutive(4, 8, 4), consecutive(2, 8, 2))
    return BlockFormat(136, _nibbles(8, 256), _half(0, fine=fine, fine_zero=32), levels=_IQ4_LEVELS)


def _mxfp4() -> BlockFormat:
    scales = BlockScales(consecutive(0, 1, 8), torch.float8_e8m0fnu, unit=0.5)
    return BlockFormat(17, _nibbles(1), scales, levels=_FP4_LEVELS)


def _nvfp4() -> BlockFormat:
    """Its FP8 scales have no sign, and the byte that would be NaN counts as zero."""
    table = np.where(np.arange(256) == 0x7F, 0, np.arange(256) & 0x7F).astype(np.uint16)
    scales = BlockScales(consecutive(36, 4, 16)[:, :8], torch.float8_e4m3fn, unit=0.5)
    lookups = (Lookup(consecutive(0, 4, 8), table),)
    return BlockFormat(36, _nibbles(4, 64, run=8), scales, levels=_FP4_LEVELS, lookups=lookups)


def _entries(digits: NDArray[Any], bits: int) -> NDArray[np.uint16]:
    """Each row's small numbers side by side."""
    return np.asarray((digits << bits * np.arange(digits.shape[1])).sum(1), np.uint16)


def _every_run(codes: tuple[int, ...]) -> Grid:
    """Of eight codes in two bits, where only these occur."""
    return Grid(np.array(list(product(codes, repeat=8))), bits=2)


def _tq1_0() -> BlockFormat:
    """A byte is a fraction of 256, and its first five digits in base three are codes. The last four bytes have four."""
    table = _entries((np.arange(256)[:, None] * 3 ** np.arange(5) % 256 * 3) >> 8, bits=2)
    digits = consecutive(54, 52 * 8, 2).reshape(52, 8, 2)
    runs = digits[:32, :5], digits[32:48, :5], digits[48:, :4]
    codes = np.vstack([run.swapaxes(0, 1).reshape(-1, 2) for run in runs])
    lookups = (Lookup(consecutive(0, 52, 8), table),)
    return BlockFormat(54, codes, _half(52), zero=1, lookups=lookups, grid=_every_run((0, 1, 2)))


def _on_grid(kind: Any, size: int, indexes: Bits, signs: Bits, scales: BlockScales) -> BlockFormat:
    """An index picks four or eight magnitudes from a grid, which the `gguf` package holds.

    `signs` has eight for each eight inputs; or seven, and the eighth makes the count of minus signs even.
    """
    kind.init_grid()
    magnitudes = np.array(kind.grid_map)
    bits, width = (len(magnitudes) - 1).bit_length(), kind.grid_shape[1]
    grid = Grid(np.searchsorted(magnitudes, kind.grid.reshape(-1, width)), bits)
    lookups = [Lookup(indexes, _entries(grid.runs, bits))]
    picked = consecutive(size, len(indexes), 16)[:, : width * bits].reshape(256, bits)
    if signs.shape[1] == 7:
        lookups.append(Lookup(signs, np.array([seven.bit_count() % 2 for seven in range(128)], np.uint16)))
        signs = joined(signs, consecutive(size + 2 * len(indexes), 32, 16)[:, :1])
    levels = np.zeros(16)
    levels[: len(magnitudes)], levels[2**bits :][: len(magnitudes)] = magnitudes, -magnitudes
    codes = joined(picked, signs.reshape(256, 1))
    return BlockFormat(size, codes, scales, levels=tuple(levels.tolist()), lookups=tuple(lookups), grid=grid)


def _odd(fine: Bits, unit: float) -> BlockScales:
    """The half at the block's start, times twice each number plus one."""
    return _half(0, unit=unit, fine=joined(ONE, fine))


def _iq2_xxs() -> BlockFormat:
    groups = consecutive(2, 8, 64)
    indexes, signs = groups[:, :32].reshape(32, 8), groups[:, 32:60].reshape(32, 7)
    return _on_grid(quants.IQ2_XXS, 66, indexes, signs, _odd(groups[:, 60:], 1 / 8))


def _iq2_xs() -> BlockFormat:
    eights = consecutive(2, 32, 16)
    return _on_grid(quants.IQ2_XS, 74, eights[:, :9], eights[:, 9:], _odd(consecutive(66, 16, 4), 1 / 8))


def _iq2_s() -> BlockFormat:
    indexes = joined(consecutive(2, 32, 8), consecutive(66, 32, 2))
    return _on_grid(quants.IQ2_S, 82, indexes, consecutive(34, 32, 8), _odd(consecutive(74, 16, 4), 1 / 8))


def _iq3_xxs() -> BlockFormat:
    groups = consecutive(66, 8, 32)
    signs = groups[:, :28].reshape(32, 7)
    return _on_grid(quants.IQ3_XXS, 98, consecutive(2, 64, 8), signs, _odd(groups[:, 28:], 1 / 4))


def _iq3_s() -> BlockFormat:
    indexes = joined(consecutive(2, 64, 8), consecutive(66, 64, 1))
    return _on_grid(quants.IQ3_S, 110, indexes, consecutive(74, 32, 8), _odd(consecutive(106, 8, 4), 1))


def _ternary_on_grid(size: int, indexes: Bits, lowered: Bits, scales: BlockScales) -> BlockFormat:
    """The grid has -1, 0 and 1, which a bit for each group raises or lowers by an eighth. Levels count in eighths."""
    form = _on_grid(quants.IQ1_S, size, indexes, lowered.repeat(256 // len(lowered), 0), scales)
    assert form.grid
    both = Grid(np.vstack([form.grid.runs, form.grid.runs + 4]), bits=3)
    return replace(form, levels=(-7, 1, 9, 0, -9, -1, 7, 0, *[0] * 8), grid=both)


def _iq1_s() -> BlockFormat:
    groups = consecutive(34, 8, 16)
    indexes = joined(consecutive(2, 32, 8), groups[:, :12].reshape(32, 3))
    return _ternary_on_grid(50, indexes, groups[:, 15:], _odd(groups[:, 12:15], 1 / 8))


def _iq1_m() -> BlockFormat:
    eights, words = consecutive(32, 32, 4), consecutive(48, 4, 16)
    scales = replace(_odd(words[:, :12].reshape(16, 3), 1 / 8), coarse=words[:, 12:].reshape(1, 16))
    return _ternary_on_grid(56, joined(consecutive(0, 32, 8), eights[:, :3]), eights[:, 3:], scales)


_QUANTIZED: dict[str, Callable[[], BlockFormat]] = {
    "Q8_0": _q8_0,
    "Q4_0": lambda: BlockFormat(18, _nibbles(2), _half(0), zero=8),
    "Q4_1": lambda: BlockFormat(20, _nibbles(4), _half(0), _half(2)),
    "Q5_0": lambda: BlockFormat(22, _five_bits(2), _half(0), zero=16),
    "Q5_1": lambda: BlockFormat(24, _five_bits(4), _half(0), _half(2)),
    "Q4_K": lambda: _with_k_scales(144, _nibbles(16, 256, run=32)),
    "Q5_K": lambda: _with_k_scales(176, joined(_nibbles(48, 256, run=32), _fields(16, 256, bits=1, run=32))),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda: BlockFormat(18, _nibbles(2), _half(0), levels=_IQ4_LEVELS),
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "IQ4_XS": _iq4_xs,
    "IQ3_S": _iq3_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ2_S": _iq2_s,
    "IQ2_XS": _iq2_xs,
    "IQ2_XXS": _iq2_xxs,
    "IQ1_M": _iq1_m,
    "IQ1_S": _iq1_s,
    "TQ2_0": lambda: BlockFormat(66, _fields(0, 256, bits=2, run=32), _half(64), zero=1),
    "TQ1_0": _tq1_0,
    "Q1_0": lambda: BlockFormat(18, joined(ZERO, consecutive(2, 128, 1)), _half(0), zero=1, grid=_every_run((0, 2))),
}
TYPES = (*DENSE, *_QUANTIZED)
