# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that treat each row alone: norms, activations and a matrix product in a fixed order.

No tile's shape depends on the number of rows. So a row's result does not either, and no step waits for a compiler.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.ops import Activation, Norm
from tokenloom.kernels.reference import Dense


def normalize(total: Tensor, addend: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Add `addend` to `total` in place, and return the norm of the sum."""
    rows, width = total.shape
    out = torch.empty_like(total, dtype=dtype)
    columns = triton.next_power_of_2(width)
    height = max(1, 2048 // columns)
    _normalize[(triton.cdiv(rows, height),)](
        total, addend, norm.weight, norm.bias, out, rows, norm.eps, norm.centered, width, height, columns, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _normalize(
    total, addend, weight, bias, out, rows, eps,
    CENTERED: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    x = tl.load(total + at, inside, 0.0)
    if addend is not None:
        x += tl.load(addend + at, inside, 0.0).to(tl.float32)
        tl.store(total + at, x, inside)
    if CENTERED:
        x = tl.where(inside, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * tl.load(weight + column, column < WIDTH, 0.0)
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH, 0.0)
    tl.store(out + at, x, inside)


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    rows, width = len(x), x.shape[1] // (1 + gated)
    out = x.new_empty(rows, width)
    _activate[(triton.cdiv(rows * width, 1024),)](x, out, rows, activation, gated, width, 1024)
    return out


@triton.jit(do_not_specialize=["rows"])
def _activate(x, out, rows, KIND: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    inside = at < rows.to(tl.int64) * WIDTH
    source = x + at
    if GATED:
        source += at // WIDTH * WIDTH
    y = tl.load(source, inside, 0.0).to(tl.float32)
    if KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh z) / 2 is sigmoid(2 z)
    else:
        tl.static_assert(KIND == "relu")
        y = tl.where(y < 0, 0.0, y)  # a maximum would swallow NaN
    if GATED:
        y *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + at, y, inside)


def multiply(x: Tensor, matrix: Dense) -> Tensor:
    """x @ weight.T + bias. Unlike cuBLAS, it sums in the same order for any number of rows."""
    rows, (outputs, inputs) = len(x), matrix.weight.shape
    out = x.new_empty(rows, outputs)
    depth = 32 if x.dtype == torch.float32 else 128
    _multiply[(triton.cdiv(rows, 64), triton.cdiv(outputs, 64))](
        x, matrix.weight, matrix.bias, out, rows, outputs, inputs, 64, depth, num_stages=3
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, weight, bias, out, rows, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    column = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(x + row * INPUTS + k[None, :], (row < rows) & (k[None, :] < INPUTS), 0.0)
        right = tl.load(weight + column * INPUTS + k[:, None], (column < OUTPUTS) & (k[:, None] < INPUTS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))
