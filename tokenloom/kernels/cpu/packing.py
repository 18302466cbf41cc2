"""Weights in the layouts of matrix.h."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom.errors import StartupError
from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.memory import pages, round_up
from tokenloom.kernels.cpu.native import GROUP, Packed
from tokenloom.kernels.cpu.plain_blocks import as_blocks
from tokenloom.kernels.cpu.superblocks import NUMBER_FORMATS, Repacker
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.precision import Precision
from tokenloom.kernels.quantize import quantize_int4, quantize_int8, quantize_int8_wide
from tokenloom.kernels.weights import Linear, LowRank, QuantizedWeight

_ARENA = 256 << 20
_SLAB = 1 << 20  # values converted at a time, which bounds the memory that packing borrows


class Arena:
    """Zeroed memory. Matrices lie end to end in the order of their use, so that prefetching runs into the next."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = torch.from_numpy(pages((max(size, _ARENA),)))
        data, self._free = self._free[:size], self._free[size:]
        return data

    def store(self, values: Tensor) -> Tensor:
        return self.take(values.nbytes).copy_(values.contiguous().view(torch.uint8).flatten())


class Packer:
    def __init__(
        self, isa: Any, pool: ThreadPool, precision: Precision, quantize: str | None, keep_float32: bool
    ) -> None:
        self._isa = isa
        self._pool = pool
        self._dtype: torch.dtype = getattr(torch, precision.name)
        self._quantize = quantize
        self._keep_float32 = keep_float32
        self._weights = Arena()
        self._adapters: dict[tuple[int, str], Arena] = defaultdict(Arena)  # a step reads only some of them

    def pack(self, matrices: Iterable[Sequence[Linear]], *, gated: bool, table: bool, precise: bool) -> Packed:
        """One matrix, or one for each expert."""
        memory: list[object] = []
        parts, shapes, repacker = [], set(), Repacker(self._isa, self._pool, self._weights.take)
        for linears in matrices:
            packed = [self._part(linear, repacker, memory, table, precise) for linear in linears]
            _share_staging(packed, linears)
            parts += packed
            shapes.add(tuple((part.outputs, part.inputs) for part in packed))
        repacker.finish()
        outputs, inputs = zip(*shapes.pop(), strict=True)
        if shapes or len(set(inputs)) > 1 or (gated and outputs != (outputs[0], outputs[0])):
            raise StartupError("The parts of a matrix, or its experts, have shapes that do not go together.")
        array = (native.Part * len(parts))(*parts)
        matrix = native.Matrix(array, len(outputs), gated)
        return Packed(matrix, inputs[0], outputs[0] if gated else sum(outputs), [*memory, array])

    def _part(self, linear: Linear, repacker: Repacker, memory: list[object], table: bool, precise: bool) -> Any:
        def keep(tensor: Tensor) -> int:
            memory.append(tensor)
            return tensor.data_ptr()

        weight, quantize = linear.weight, None if precise else self._quantize
        span = 32
        if isinstance(weight, Tensor) and quantize == "int4":
            weight = quantize_int8(weight) if table else quantize_int4(weight)
        elif isinstance(weight, Tensor) and quantize and not table:
            weight, span = quantize_int8_wide(weight, GROUP), GROUP
        if not isinstance(weight, Tensor):
            part, data = repacker.add(as_blocks(weight) if isinstance(weight, QuantizedWeight) else weight, span)
            memory.append(data)
            part.widened |= self._dtype == torch.float32 and not self._quantize
            if weight.order is not None:
                part.order_in_runs = _moves_in_runs(weight.order, part.inputs)
                part.order = keep(weight.order.to(torch.int32, copy=True))
        else:
            part = native.Part(outputs=weight.shape[0], inputs=weight.shape[1])
            dtype = self._stored_type(weight)
            part.format, part.data = NUMBER_FORMATS[dtype], keep(self._plain(weight, dtype))
        if linear.bias is not None:
            part.bias = keep(pad(linear.bias.float(), (0, round_up(part.outputs) - len(linear.bias))).clone())
        if linear.adapters:
            adapters = (native.LowRank * max(linear.adapters))()
            for number, adapter in linear.adapters.items():
                a, b, rank = self._low_rank(number, adapter, part)
                adapters[number - 1] = native.LowRank(keep(a), keep(b), rank)
            memory.append(adapters)
            part.adapters, part.adapter_count = adapters, len(adapters)
            part.adapter_format, part.max_rank = NUMBER_FORMATS[self._dtype], max(each.rank for each in adapters)
        return part

    def _stored_type(self, weight: Tensor) -> torch.dtype:
        if not (self._keep_float32 and weight.dtype == torch.float32):
            return self._dtype
        # GGUF widens a router. Where bfloat16 is multiplied as float32, it gives the same bits from half the bytes.
        was_widened = (
            self._dtype != torch.float32 and self._isa.bf16_depth == 1 and weight.bfloat16().float().equal(weight)
        )
        return torch.bfloat16 if was_widened else torch.float32

    def _low_rank(self, number: int, adapter: LowRank, part: Any) -> tuple[Tensor, Tensor, int]:
        rank = round_up(len(adapter.a), native.RANK_STEP)
        if adapter.a.shape[1] != part.inputs or adapter.b.shape != (part.outputs, len(adapter.a)):
            raise StartupError(f"An adapter does not fit its weight of shape {(part.outputs, part.inputs)}.")
        a = _pad_to(adapter.a, rank, round_up(part.inputs)).to(self._dtype)
        b = self._panels(_pad_to(adapter.b, round_up(part.outputs), rank), self._dtype)
        return self._adapters[number, "a"].store(a), self._adapters[number, "b"].store(b), rank

    def _plain(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        columns, height = round_up(len(weight)), round_up(weight.shape[1])
        column_bytes = height * dtype.itemsize
        data = self._weights.take(columns * column_bytes)
        step = round_up(_SLAB // height + 1)
        for start in range(0, columns, step):
            slab = _pad_to(weight[start : start + step], min(step, columns - start), height)
            panels = self._panels(slab, dtype)
            data[start * column_bytes :][: panels.nbytes].view(panels.dtype).view(panels.shape).copy_(panels)
        return data

    def _panels(self, slab: Tensor, dtype: torch.dtype) -> Tensor:
        depth = self._isa.bf16_depth if dtype == torch.bfloat16 else 1
        values = slab.to(dtype).contiguous()
        lanes = values.view(torch.int32) if depth == 2 else values
        return lanes.view(-1, self._isa.columns, lanes.shape[1]).transpose(1, 2)


def _pad_to(matrix: Tensor, rows: int, columns: int) -> Tensor:
    missing = (0, columns - matrix.shape[1], 0, rows - len(matrix))
    return pad(matrix, missing) if any(missing) else matrix


def _moves_in_runs(order: Tensor, inputs: int) -> bool:
    if not order.sort().values.long().equal(torch.arange(inputs)):  # C follows it without looking
        raise StartupError("The reordered groups of a quantized weight do not name each input once.")
    return inputs % native.ORDER_RUN == 0 and bool((order.reshape(-1, native.ORDER_RUN).diff() == 1).all())


def _share_staging(parts: Sequence[Any], linears: Sequence[Linear]) -> None:
    """Parts that take their inputs in the same form share one copy of them."""
    forms = []
    for part, linear in zip(parts, linears, strict=True):
        order = None if isinstance(linear.weight, Tensor) else linear.weight.order
        form = part.format, part.span, part.center, part.powers, part.widened
        forms.append((*form, None if order is None else order.tolist()))
        part.staged_by = forms.index(forms[-1])
