"""Weights in the layout that the C kernels stream, on huge pages where the system has them."""

import contextlib
import mmap
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.native import GROUP

FORMATS = {torch.float32: native.F32, torch.float16: native.F16, torch.bfloat16: native.BF16}

_HUGE_PAGE = 2 << 20
_ARENA = 256 << 20
_SLAB = 1 << 20  # values converted at a time, which bounds the memory that packing borrows


def pages(size: int, huge: bool = True) -> Tensor:
    """Zeroed bytes that cost nothing until they are touched."""
    region = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge else mmap.MADV_NORMAL)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    return memory[-memory.data_ptr() % _HUGE_PAGE :][:size]


def round_up(size: int, unit: int = GROUP) -> int:
    return -(-size // unit) * unit


@dataclass(frozen=True)
class Packed:
    matrix: Any  # a native.Matrix, which points into the tensors below
    outputs: int
    data: Tensor
    bias: Tensor | None


class Packer:
    def __init__(self, isa: Any, dtype: torch.dtype) -> None:
        self.isa = isa
        self.dtype = dtype
        self._arena = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: Tensor, bias: Tensor | None, gated: bool, quantize: bool) -> Packed:
        outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
        if gated:
            weight, bias = _interleave(weight), None if bias is None else _interleave(bias[:, None])[:, 0]
        columns, height = round_up(len(weight)), round_up(inputs)
        column_bytes = height + 4 * height // GROUP if quantize else height * self.dtype.itemsize
        data = self._allocate(columns * column_bytes)
        step = round_up(_SLAB // height + 1)
        for start in range(0, columns, step):
            slab = weight[start : start + step]
            slab = pad(slab, (0, height - inputs, 0, -len(slab) % GROUP))
            panels = (self._int8_panels if quantize else self._panels)(slab).view(torch.uint8).flatten()
            data[start * column_bytes :][: len(panels)] = panels
        if bias is not None:
            bias = pad(bias.float(), (0, columns - len(bias))).clone()
        form = native.INT8 if quantize else FORMATS[self.dtype]
        matrix = native.Matrix(data.data_ptr(), None if bias is None else bias.data_ptr(), inputs, columns, form, gated)
        return Packed(matrix, outputs, data, bias)

    def _allocate(self, size: int) -> Tensor:
        """Matrices lie end to end in the order of their use, so that prefetching runs on into the next."""
        if size > len(self._arena):
            self._arena = pages(max(size, _ARENA))
        data, self._arena = self._arena[:size], self._arena[size:]
        return data

    def _panels(self, slab: Tensor) -> Tensor:
        depth = self.isa.bf16_depth if self.dtype == torch.bfloat16 else 1
        values = slab.to(self.dtype).contiguous()
        lanes = values.view(torch.int32) if depth == 2 else values
        return lanes.view(-1, self.isa.columns, lanes.shape[1]).transpose(1, 2).contiguous()

    def _int8_panels(self, slab: Tensor) -> Tensor:
        groups = slab.float().contiguous().view(-1, self.isa.columns, slab.shape[1] // GROUP, GROUP)
        scales = groups.abs().amax(-1, keepdim=True) / 127
        values = ((groups / scales.clamp(min=1e-30)).round().to(torch.int16) + self.isa.int8_offset).to(torch.uint8)
        lanes = torch.cat([values.view(torch.int32), scales.view(torch.int32)], -1)  # [panels, columns, groups, 17]
        return lanes.permute(0, 2, 3, 1).contiguous()


def _interleave(rows: Tensor) -> Tensor:
    """Half a group of gate rows, then the same rows of up, so that a tile ends with both in hand."""
    halves: Tensor = rows.unflatten(0, (2, -1))
    halves = pad(halves, (0, 0, 0, -halves.shape[1] % (GROUP // 2)))
    return halves.reshape(2, -1, GROUP // 2, rows.shape[1]).transpose(0, 1).flatten(0, 2)
