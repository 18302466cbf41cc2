"""Weights as torch tensors on a device. The torch reference and the Triton kernels read the same ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from tokenloom.errors import StartupError
from tokenloom.kernels.codes import Codes, in_one_format, store
from tokenloom.kernels.weights import Linear, Weight

LEAST_RANK = 16  # adapters' ranks are padded to a multiple of this, which a matrix unit can sum over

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

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in (*self.weights, self.bias, self.lora_a, self.lora_b) if each is not None)


def pack(parts: Sequence[Linear], device: torch.device, dtype: torch.dtype, *, gated: bool = False) -> Matrix:
    return _joined(_side_by_side(parts, device, dtype, gated))


def _joined(matrix: Matrix) -> Matrix:
    return replace(matrix, weights=[_join(list(alike), torch.cat) for _, alike in groupby(matrix.weights, _kind)])


def _side_by_side(parts: Sequence[Linear], device: torch.device, dtype: torch.dtype, gated: bool) -> Matrix:
    weights = [_store(part.weight, device, dtype) for part in parts]
    bias = None
    if any(part.bias is not None for part in parts):
        biases = [torch.zeros(part.weight.shape[0]) if part.bias is None else part.bias for part in parts]
        bias = torch.cat([each.to(device, dtype) for each in biases])
    return Matrix(weights, bias, gated, *(each.to(device, dtype) for each in _adapters(parts)))


def pack_experts(
    experts: Iterable[Sequence[Linear]], device: torch.device, dtype: torch.dtype, *, gated: bool = False
) -> Matrix:
    matrices = _alike([_side_by_side(parts, device, dtype, gated) for parts in experts])
    matrices = [_joined(matrix) for matrix in matrices]
    if len({tuple((weight.shape, _kind(weight)[:2]) for weight in matrix.weights) for matrix in matrices}) > 1:
        raise StartupError("The experts of one layer are stored in different formats, which is not supported.")
    weights = [_join(each, torch.stack) for each in zip(*(matrix.weights for matrix in matrices), strict=True)]
    bias = _join_optional([matrix.bias for matrix in matrices], torch.stack)
    lora_a, lora_b = [matrix.lora_a for matrix in matrices], [matrix.lora_b for matrix in matrices]
    return Matrix(weights, bias, gated, _stack_adapters(lora_a), _stack_adapters(lora_b))


def _alike(experts: list[Matrix]) -> list[Matrix]:
    parts: list[Sequence[Stored]] = []
    for weights in zip(*(matrix.weights for matrix in experts), strict=True):
        coded = [weight for weight in weights if isinstance(weight, Codes)]
        parts.append(in_one_format(coded) if len(coded) == len(weights) else weights)
    return [replace(matrix, weights=own) for matrix, own in zip(experts, zip(*parts, strict=True), strict=True)]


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
    return store(weight, device)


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
        planes=join([each.planes for each in coded]),
        fields=join([each.fields for each in coded]),
        order=coded[0].order if join is torch.cat else _join_optional([each.order for each in coded], join),
    )


def _join_optional(tensors: Sequence[Tensor | None], join: Callable[[list[Tensor]], Tensor]) -> Tensor | None:
    """Zeros stand in for those that are missing, unless all are."""
    given = [each for each in tensors if each is not None]
    if not given:
        return None
    return join([torch.zeros_like(given[0]) if each is None else each for each in tensors])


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
