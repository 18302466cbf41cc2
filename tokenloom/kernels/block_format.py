"""A kind of quantized block, as data: which of its bits make each code and each scale.

Two readers follow the same description, so neither knows any kind: torch here, and C for the CPU's own layouts.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# [numbers, bits of each, lowest first]. An entry is a place in the block, 8 * byte + bit, or ~place for its inverse.
Bits = NDArray[np.int64]
ZERO = 1 << 30  # the place of a bit that is never set
ONE = ~ZERO


def consecutive(byte: int, count: int, bits: int) -> Bits:
    """Numbers that follow one another from this byte on."""
    return 8 * byte + np.arange(count * bits).reshape(count, bits)


def joined(*fields: Bits | int) -> Bits:
    """Numbers from their lowest fields to their highest. ZERO and ONE are fields of one bit."""
    count = max(len(field) for field in fields if not isinstance(field, int))
    return np.hstack([np.full((count, 1), field) if isinstance(field, int) else field for field in fields])


def padded(numbers: Bits, bits: int) -> Bits:
    return joined(numbers, *[ZERO] * (bits - numbers.shape[1]))


def moves(numbers: Bits) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """How to make the bytes that hold these bits in order: moves as pack.c describes them, and each byte's constant."""
    bits = numbers.reshape(-1, 8)
    places = np.where(bits < 0, ~bits, bits)
    target, bit = np.nonzero(places != ZERO)
    source, source_bit = np.divmod(places[target, bit], 8)
    alike, which = np.unique((target << 16 | source) << 4 | source_bit - bit + 8, return_inverse=True)
    shift, mask = (alike & 15) - 8, np.bincount(which, 1 << bit)
    table = np.stack([alike >> 4 & 0xFFFF, alike >> 20, shift.clip(0), (-shift).clip(0), mask], 1)
    return table.astype(np.int32), np.packbits(bits < 0, axis=1, bitorder="little").ravel()


@dataclass(frozen=True, eq=False)
class BlockScales:
    """A block's scales or offsets: `unit` times a float, and perhaps times a small whole number for each group."""

    coarse: Bits  # only one if there are fine ones
    dtype: torch.dtype = torch.float16
    unit: float = 1.0
    fine: Bits | None = None  # with a sign only if they have eight bits
    fine_zero: int = 0  # taken off each

    @property
    def count(self) -> int:
        return len(self.coarse if self.fine is None else self.fine)


@dataclass(frozen=True, eq=False)
class Lookup:
    """Numbers of a block that stand for 16-bit entries of a table."""

    indexes: Bits
    table: NDArray[np.uint16]


@dataclass(frozen=True, eq=False)
class Grid:
    """All that the lowest bits of a run of codes can be. A run's number among them is narrower than those bits."""

    runs: NDArray[np.int64]  # [count, codes in a run]
    bits: int  # of each code


@dataclass(frozen=True, eq=False)
class BlockFormat:
    """Codes, scales, offsets, zero and levels mean what they do in a QuantizedWeight."""

    size: int  # in bytes
    codes: Bits  # one for each input
    scales: BlockScales
    offsets: BlockScales | None = None
    zero: int = 0
    levels: tuple[float, ...] | None = None
    lookups: tuple[Lookup, ...] = ()  # their entries count as further bytes of the block, after its own
    grid: Grid | None = None

    @property
    def inputs(self) -> int:
        return len(self.codes)

    @property
    def group(self) -> int:
        return self.inputs // self.scales.count

    def times(self, count: int) -> "BlockFormat":
        """That many blocks as one."""
        end, block = 8 * self.size, np.arange(count)[:, None, None]
        entry_bits = 16 * sum(len(lookup.indexes) for lookup in self.lookups)

        def each(bits: Bits) -> Bits:
            place = np.where(bits < 0, ~bits, bits)
            moved = place + np.where(place < end, block * end, (count - 1) * end + block * entry_bits) * (place != ZERO)
            return np.reshape(np.where(bits < 0, ~moved, moved), (-1, bits.shape[1]))

        def scales(own: BlockScales) -> BlockScales:
            return replace(own, coarse=each(own.coarse), fine=None if own.fine is None else each(own.fine))

        indexes = [(np.split(each(lookup.indexes), count), lookup.table) for lookup in self.lookups]
        return replace(
            self,
            size=count * self.size,
            codes=each(self.codes),
            scales=scales(self.scales),
            offsets=self.offsets and scales(self.offsets),
            lookups=tuple(Lookup(of_blocks[i], table) for i in range(count) for of_blocks, table in indexes),
        )

    def read(self, blocks: Tensor) -> list[Tensor | None]:
        """From bytes [blocks, size] to the codes, and the coarse and fine factors of the scales and of the offsets.

        Each has a row for each block, or is None if the format lacks it.
        """
        lines = blocks.T.contiguous()
        for lookup in self.lookups:
            indexes = _read(lines, lookup.indexes, torch.int16).long()
            entries = torch.from_numpy(lookup.table.view(np.int16)).to(blocks.device)[indexes]
            lines = torch.cat([lines, entries.view(torch.uint8).T])

        def factors(own: BlockScales | None) -> list[Tensor | None]:
            if own is None:
                return [None, None]
            coarse = _read(lines, own.coarse, own.dtype).float() * own.unit
            return [coarse, None if own.fine is None else _read(lines, own.fine, torch.int8) - own.fine_zero]

        return [_read(lines, self.codes, torch.uint8), *factors(self.scales), *factors(self.offsets)]


def _read(lines: Tensor, numbers: Bits, dtype: torch.dtype) -> Tensor:
    """From [bytes, blocks] to [blocks, numbers]."""
    table, constants = (torch.from_numpy(each).to(lines.device) for each in moves(padded(numbers, 8 * dtype.itemsize)))
    source, target = table[:, :2].T.long()
    right, left, mask = table[:, 2:].T.to(torch.uint8)[..., None]
    made = lines.new_zeros(len(constants), lines.shape[1]).index_add_(0, target, lines[source] >> right << left & mask)
    return lines.new_empty(made.T.shape).copy_((made ^ constants[:, None]).T).view(dtype)
