"""Choose the layout of matrix.h that holds a quantized weight's own values, and have C write it."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.block_format import Bits, BlockFormat, BlockScales, moves, padded
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.weights import SUPERBLOCK, BlockWeight

_CODES = {2: native.CODES2, 3: native.CODES3, 4: native.CODES4, 5: native.CODES5, 6: native.CODES6, 8: native.CODES8}
_FP8 = {torch.float8_e4m3fn: native.FP8_E4M3, torch.float8_e5m2: native.FP8_E5M2}
NUMBER_FORMATS = {
    torch.float32: native.F32,
    torch.float16: native.F16,
    torch.bfloat16: native.BF16,
    torch.float8_e4m3fn: native.FP8_E4M3,
    torch.float8_e8m0fnu: native.E8M0,
}
_BATCH = 32 << 20  # bytes of blocks that wait for one job; until then they stay mapped from their file


class Repacker:
    """Gathers weights, so that C's threads get enough work at once even from small experts."""

    def __init__(self, isa: Any, pool: ThreadPool, allocate: Callable[[int], Tensor]) -> None:
        self._int8_offset, self._pool, self._allocate = isa.int8_offset, pool, allocate
        self._waiting: list[tuple[Any, BlockWeight]] = []
        self._bytes = 0

    def add(self, weight: BlockWeight, longest_span: int) -> tuple[Any, Tensor]:
        """A native.Part, and the memory that it points to, which is filled by the time that `finish` returns.

        At most `longest_span` inputs of a row share a scale when they are quantized to meet it.
        """
        layout, data = _layout(weight.format, self._int8_offset, longest_span), weight.data
        part = native.Part.from_buffer_copy(layout.part)
        part.outputs, part.inputs = weight.shape
        part.scales.unit *= weight.scale_unit
        row_size = -(-part.inputs // weight.format.inputs) * weight.format.size
        if data.shape[1] != row_size or data.strides[1] != 1 or data.strides[0] < 0:  # C trusts these
            raise StartupError(f"The blocks of {weight.name} do not fit its shape {weight.shape}.")
        memory = self._allocate(native.library().tl_packed_size(part))
        part.data = memory.data_ptr()
        pointers = ctypes.pointer(part), ctypes.pointer(layout.recipe), data.ctypes.data
        self._waiting.append((native.Repacking(*pointers, row_size, data.strides[0]), weight))
        self._bytes += data.nbytes
        if self._bytes >= _BATCH:
            self.finish()
        return part, memory

    def finish(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        if not waiting:
            return
        jobs = (native.Repacking * len(waiting))(*(job for job, _ in waiting))
        self._pool.call(native.library().tl_pack, jobs, len(jobs))
        for job, (_, weight) in zip(jobs, waiting, strict=True):
            if job.damaged:
                raise weight.not_finite()


@dataclass(frozen=True)
class _Layout:
    part: Any  # all that a native.Part says about its format
    recipe: Any
    arrays: list[object]  # that the recipe points to


@cache
def _layout(blocks: BlockFormat, int8_offset: int, longest_span: int) -> _Layout:
    form, part = blocks.times(SUPERBLOCK // blocks.inputs), native.Part()
    bits, level_unit = _choose_codes(part, form, int8_offset)
    # Longer sums of six-bit codes could overflow 16 bits. Those of two and three bits have scales for 16 anyway.
    part.span = 16 if bits in (2, 3, 6) else min(form.group, longest_span)
    # As in llama.cpp, rows keep a scale of their own for every 32 inputs unless the weights' scales come in two levels.
    part.powers = part.span == 16 or form.scales.fine is not None
    if form.levels is None:
        # Four-bit codes with `powers` have a loop that spends nothing on a center. Theirs is in the offsets.
        uncentered = part.format == native.CODES4 and part.span == 32 and part.powers
        part.center = 0 if uncentered else form.zero if bits < 4 else 2 ** (bits - 1)
        part.zero = form.zero - part.center

    part.scales, header = _scales(form.scales, part.span, level_unit)
    if form.offsets:
        part.offsets, offsets = _scales(form.offsets, part.span, 1)
        header += offsets
    codes = padded(form.codes, bits)
    if part.format == native.CODES8 and not int8_offset:
        codes = np.hstack([codes[:, :7], ~codes[:, 7:]])
    if part.format not in _FP8.values():
        codes = _in_units(codes)
    return _recipe(part, form, np.concatenate([each.ravel() for each in (*header, codes)]))


def _choose_codes(part: Any, form: BlockFormat, int8_offset: int) -> tuple[int, float]:
    """Set the part's format and levels. Returns the bits of a code there, and what a step of those levels is worth."""
    own_bits = form.codes.shape[1]
    if form.levels is None:
        bits = min(each for each in _CODES if each >= own_bits and (each, form.group) != (5, 16))
        part.format = _CODES[bits]
        return bits, 1
    levels = torch.tensor(form.levels, dtype=torch.float32)
    for unit in (1, 0.5) if len(levels) == 16 else ():
        if (whole := (levels / unit).to(torch.int8)).float().equal(levels / unit):
            part.format = native.TABLE3 if own_bits <= 3 else native.TABLE4
            part.levels[:] = [(level + int8_offset) % 256 for level in whole.tolist()]
            return max(own_bits, 3), unit
    for dtype, stored in _FP8.items():
        values = torch.arange(256).to(torch.uint8).view(dtype).float()
        if len(levels) == 256 and (values == levels)[values.isfinite()].all():
            part.format, part.widened = stored, True
            return 8, 1
    raise StartupError(f"The CPU kernels have no layout for this table of {len(levels)} quantization levels.")


def _scales(scales: BlockScales, span: int, times: float) -> tuple[Any, list[Bits]]:
    """A native.Scales, and the bits that it describes."""
    described = native.Scales(NUMBER_FORMATS[scales.dtype], len(scales.coarse), unit=scales.unit * times)
    if scales.fine is None:
        return described, [scales.coarse]
    described.fine_zero = scales.fine_zero
    described.fine_bits = min(bits for bits in (4, 6, 8) if bits >= scales.fine.shape[1])
    fine = padded(scales.fine, described.fine_bits).repeat(SUPERBLOCK // span // len(scales.fine), 0)
    return described, [scales.coarse, *map(_in_pairs, _planes(fine))]


def _planes(numbers: Bits) -> list[Bits]:
    """The low 2, 4 or 8 bits, and any above them."""
    return np.hsplit(numbers, [1 << numbers.shape[1].bit_length() - 1])


def _in_pairs(plane: Bits) -> Bits:
    """Even spans share their bytes, and so do odd ones."""
    bits = plane.shape[1]
    return plane.reshape(-1, 8 // bits, 2, bits).swapaxes(1, 2) if bits else plane


def _in_units(codes: Bits) -> Bits:
    """[units, words, bytes, bits]. Byte i of each word serves input i of several steps."""
    units = SUPERBLOCK // native.UNIT
    words = [
        plane.reshape(units, bits, 8 // bits, 4, bits).swapaxes(2, 3).reshape(units, bits, 4, 8)
        for plane in _planes(codes)
        if (bits := plane.shape[1])
    ]
    return np.concatenate(words, 1)


def _recipe(part: Any, form: BlockFormat, packed: Bits) -> _Layout:
    arrays: list[object] = []

    def kept(array: Any) -> int | None:
        arrays.append(array)
        return native.address(array)

    def described(bits: Bits) -> Any:
        table, constants = moves(bits)
        return native.Moves(kept(table), kept(constants), len(table), len(constants))

    recipe = native.Recipe(packed=described(packed), size=form.size)
    if lookups := form.lookups:
        starts = np.cumsum([0, *(len(each.table) for each in lookups[:-1])], dtype=np.int32)
        recipe.indexes = described(np.vstack([padded(each.indexes, 16) for each in lookups]))
        recipe.tables = kept(np.concatenate([each.table for each in lookups]))
        recipe.table_starts = kept(starts.repeat([len(each.indexes) for each in lookups]))
    return _Layout(part, recipe, arrays)
