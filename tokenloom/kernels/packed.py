"""Weights as torch tensors on a device. The torch reference and the Triton kernels read the same ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.errors import StartupError
from tokenloom.kernels.weights import BlockWeight, Linear, Weight

RUN = 128  # a row's codes are padded to whole runs of this many inputs
SLAB = 2**24  # weights that are dequantized at a time, which bounds the float32 copies
LEAST_RANK = 16  # adapters' ranks are padded to a multiple of this, which a matrix unit can sum over


@dataclass(frozen=True)
class Format:
    """How codes become numbers, as in `QuantizedWeight`."""

    inputs: int
    nibbles: bool  # a byte holds two codes, the first in its low four bits
    group: int  # a divisor or a multiple of RUN
    zero: int
    levels: tuple[float, ...] | None


@dataclass(frozen=True)
class Codes:
    """A quantized weight [outputs, inputs], or one for each expert [experts, outputs, inputs]."""

    format: Format
    codes: Tensor  # uint8 [..., outputs, bytes]
    scales: Tensor  # [..., outputs, groups]; in 16 bits where the groups are small and that is exact
    offsets: Tensor | None
    levels: Tensor | None
    order: Tensor | None  # int64 [..., inputs]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.format.inputs)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (self.codes, self.scales, self.offsets, self.order) if each is not None)

    def __getitem__(self, index: int | slice | Tensor) -> "Codes":
        """One expert of a stack, or some rows of a table."""
        offsets = None if self.offsets is None else self.offsets[index]
        order = self.order if self.order is None or self.order.dim() == 1 else self.order[index]
        return replace(self, codes=self.codes[index], scales=self.scales[index], offsets=offsets, order=order)

    def to(self, dtype: torch.dtype) -> Tensor:
        """Dequantize, with the inputs in their true order."""
        rows, slab = len(self.codes), max(1, SLAB // self.format.inputs)
        if rows > slab:
            out = self.codes.new_empty(self.shape, dtype=dtype)
            for start in range(0, rows, slab):
                out[start : start + slab] = self[start : start + slab].to(dtype)
            return out
        codes, form = self.codes, self.format
        if form.nibbles:
            codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
        weight = codes.float() - form.zero if self.levels is None else self.levels[codes.int()]
        weight = functional.pad(weight, (0, -weight.shape[-1] % form.group)).unflatten(-1, (-1, form.group))
        weight = weight * self.scales[..., None]
        if self.offsets is not None:
            weight += self.offsets[..., None]
        weight = weight.flatten(-2)[..., : form.inputs].to(dtype)
        return weight if self.order is None else torch.empty_like(weight).index_copy_(-1, self.order, weight)


Stored = Tensor | Codes  # both have `shape`, `nbytes`, `[index]` and `to(dtype)`


@dataclass(frozen=True)
class Matrix:
    """Projections of one input. For experts, the weights and the bias have one more dimension in front."""

    weights: Sequence[Stored]  # with their outputs side by side; several only where the parts' formats differ
    bias: Tensor | None
    gated: bool
    # Adapter n adds x @ lora_a[n - 1].T @ lora_b[n - 1].T. Each part has ranks of its own, and zeros in the others'.
    lora_a: Tensor | None = None  # [adapters, rank, inputs], or [adapters, experts, rank, inputs]
    lora_b: Tensor | None = None  # [adapters, outputs, rank], likewise

    @property
    def outputs(self) -> int:
        return sum(weight.shape[-2] for weight in self.weights)


def pack(parts: Sequence[Linear], device: torch.device, dtype: torch.dtype, *, gated: bool = False) -> Matrix:
    stored = [_store(part.weight, device, dtype) for part in parts]
    weights = [_join(list(alike), torch.cat) for _, alike in groupby(stored, _kind)]
    bias = None
    if any(part.bias is not None for part in parts):
        biases = [torch.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = torch.cat([each.to(device, dtype) for each in biases])
    return Matrix(weights, bias, gated, *(each.to(device, dtype) for each in _adapters(parts)))


def pack_experts(
    experts: Iterable[Sequence[Linear]], device: torch.device, dtype: torch.dtype, *, gated: bool = False
) -> Matrix:
    matrices = [pack(parts, device, dtype, gated=gated) for parts in experts]
    if len({tuple((weight.shape, _kind(weight)[:2]) for weight in matrix.weights) for matrix in matrices}) > 1:
        raise StartupError("The experts of one layer are stored in different formats, which is not supported.")
    weights = [_join(each, torch.stack) for each in zip(*(matrix.weights for matrix in matrices), strict=True)]
    bias = _join_optional([matrix.bias for matrix in matrices], torch.stack)
    lora_a, lora_b = [matrix.lora_a for matrix in matrices], [matrix.lora_b for matrix in matrices]
    return Matrix(weights, bias, gated, _stack_adapters(lora_a), _stack_adapters(lora_b))


def _stack_adapters(experts: Sequence[Tensor | None]) -> Tensor | None:
    """Experts may differ in their adapters and ranks, and zeros make up for that."""
    given = {index: each for index, each in enumerate(experts) if each is not None}
    if not given:
        return None
    adapters, rows, columns = (max(each.shape[axis] for each in given.values()) for axis in range(3))
    stack = next(iter(given.values())).new_zeros(adapters, len(experts), rows, columns)
    for index, each in given.items():
        stack[: len(each), index, : each.shape[1], : each.shape[2]] = each
    return stack


def _store(weight: Weight, device: torch.device, dtype: torch.dtype) -> Stored:
    if isinstance(weight, Tensor):
        return weight.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
    if isinstance(weight, BlockWeight):
        weight = weight.unpack(device)
    inputs = weight.shape[1]
    padded = inputs + -inputs % RUN
    codes = functional.pad(weight.codes.to(device), (0, padded - inputs))
    if weight.bits <= 4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    if weight.group >= inputs:
        group = padded
    else:
        group = weight.group if weight.group % RUN == 0 else math.gcd(weight.group, RUN)
    source = torch.arange(0, padded, group, device=device).clamp(max=inputs - 1) // weight.group
    scales = _narrowest(weight.scales.to(device)[:, source], group)
    offsets = None if weight.offsets is None else _narrowest(weight.offsets.to(device)[:, source], group)
    # FP8 has codes for NaN, which no weight uses. As zeros, they leave formats comparable.
    levels = None if weight.levels is None else weight.levels.float().nan_to_num(0, 0, 0)
    form = Format(inputs, weight.bits <= 4, group, weight.zero, None if levels is None else tuple(levels.tolist()))
    order = None if weight.order is None else weight.order.to(device, torch.long)
    return Codes(form, codes.contiguous(), scales, offsets, None if levels is None else levels.to(device), order)


def _narrowest(values: Tensor, group: int) -> Tensor:
    """Triton prefetches only what gives each thread four bytes, which the 16-bit scales of larger groups would not."""
    narrow = (torch.float16, torch.bfloat16) if group <= 32 else ()
    exact = (dtype for dtype in narrow if values.to(dtype).float().equal(values.float()))
    return values.to(next(exact, torch.float32)).contiguous()


def _kind(weight: Stored) -> tuple[object, ...]:
    """Weights of one kind can be joined into one."""
    if isinstance(weight, Tensor):
        return ()
    return (weight.format, weight.order is None, None if weight.order is None else weight.order.tolist())


def _join(weights: Sequence[Stored], join: Callable[[list[Tensor]], Tensor]) -> Stored:
    coded = [weight for weight in weights if isinstance(weight, Codes)]
    if len(weights) == 1 and join is torch.cat:
        return weights[0]
    if not coded:
        return join([weight for weight in weights if isinstance(weight, Tensor)])
    return replace(
        coded[0],
        codes=join([each.codes for each in coded]),
        scales=join([each.scales for each in coded]),
        offsets=_join_optional([each.offsets for each in coded], join, [each.scales for each in coded]),
        order=coded[0].order if join is torch.cat else _join_optional([each.order for each in coded], join),
    )


def _join_optional(
    tensors: Sequence[Tensor | None], join: Callable[[list[Tensor]], Tensor], like: Sequence[Tensor] = ()
) -> Tensor | None:
    """Zeros stand in for those that are missing, unless all are."""
    given = [each for each in tensors if each is not None]
    if not given:
        return None
    return join([torch.zeros_like(like[i] if like else given[0]) if t is None else t for i, t in enumerate(tensors)])


def _adapters(parts: Sequence[Linear]) -> tuple[Tensor, ...]:
    """`Matrix.lora_a` and `lora_b`, or nothing."""
    numbers = {number for part in parts for number in part.adapters}
    if not numbers:
        return ()
    rank = max(sum(len(part.adapters[n].a) for part in parts if n in part.adapters) for n in numbers)
    rank += -rank % LEAST_RANK
    a = torch.zeros(max(numbers), rank, parts[0].weight.shape[1])
    b = torch.zeros(max(numbers), sum(part.weight.shape[0] for part in parts), rank)
    for number in numbers:
        first = 0
        for part, columns in zip(parts, b[number - 1].split([part.weight.shape[0] for part in parts]), strict=True):
            if term := part.adapters.get(number):
                ranks = slice(first, first + len(term.a))
                a[number - 1, ranks], columns[:, ranks], first = term.a, term.b, ranks.stop
    return a, b
