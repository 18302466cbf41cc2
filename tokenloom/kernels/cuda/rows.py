# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Kernels that treat each row alone: norms, activations, gates and sums.

No tile's shape depends on the number of rows. So a row's result does not either, and no step waits for a compiler.
An input may be a range of columns of a wider tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.ops import SWIGLU_ALPHA, SWIGLU_LIMIT, Activation, Norm

TILE = 2048  # values that a program handles
ALPHA, LIMIT = tl.constexpr(SWIGLU_ALPHA), tl.constexpr(SWIGLU_LIMIT)


def _stride(x: Tensor | None) -> int:
    return 0 if x is None else x.stride(0)


def normalize(
    x: Tensor,
    norm: Norm,
    dtype: torch.dtype,
    *,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    residual: Tensor | None = None,
    scale: float = 1.0,
    groups: int = 1,
) -> tuple[Tensor, Tensor]:
    """total = x + addend_scale * addend, and scale * (residual + norm(total)), over runs as long as the weight.

    With groups, the weight holds that many runs' own weights.
    """
    size = len(norm.weight) // groups
    total = x if addend is None else x.new_empty(x.shape, dtype=torch.float32)
    out = x.new_empty(x.shape, dtype=dtype)
    runs, columns = x.numel() // size, triton.next_power_of_2(size)
    height = max(1, TILE // columns)
    _normalize[(triton.cdiv(runs, height),)](
        x, addend, total, norm.weight, norm.bias, residual, out, runs, float(addend_scale), norm.eps, float(scale),
        _stride(x), _stride(addend), _stride(residual), norm.centered, size, x.shape[1] // size, groups, height,
        columns, num_warps=8,
    )  # fmt: skip
    return total, out


@triton.jit(do_not_specialize=["runs"])
def _normalize(
    x, addend, total, weight, bias, residual, out, runs, addend_scale, eps, scale,
    X_STRIDE: tl.constexpr, ADDEND_STRIDE: tl.constexpr, RESIDUAL_STRIDE: tl.constexpr, CENTERED: tl.constexpr,
    SIZE: tl.constexpr, ROW_RUNS: tl.constexpr, GROUPS: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    run = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    d = tl.arange(0, COLUMNS)[None, :]
    row, column, inside = run // ROW_RUNS, run % ROW_RUNS * SIZE + d, (run < runs) & (d < SIZE)
    y = tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32)
    if addend is not None:
        y += addend_scale * tl.load(addend + row * ADDEND_STRIDE + column, inside, 0.0).to(tl.float32)
        tl.store(total + run * SIZE + d, y, inside)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / SIZE, 0.0)
    if GROUPS > 1:
        weight += run % GROUPS * SIZE
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / SIZE + eps) * tl.load(weight + d, d < SIZE, 0.0)
    if bias is not None:
        y += tl.load(bias + d, d < SIZE, 0.0)
    if residual is not None:
        y += tl.load(residual + row * RESIDUAL_STRIDE + column, inside, 0.0).to(tl.float32)
    tl.store(out + run * SIZE + d, scale * y, inside)


def combine(
    x: Tensor,
    dtype: torch.dtype,
    *,
    activation: Activation | None = None,
    gate: Tensor | None = None,
    addend: Tensor | None = None,
    addend_scale: float = 1.0,
    scale: float = 1.0,
) -> Tensor:
    """scale * (activation(x) * gate + addend_scale * addend). A gate of width 1 multiplies the whole row."""
    rows, width = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    columns = min(TILE // 2, triton.next_power_of_2(width))
    height = TILE // 2 // columns
    _combine[(triton.cdiv(rows, height), triton.cdiv(width, columns))](
        x, gate, addend, out, rows, float(addend_scale), float(scale), activation or "none",
        _stride(x), _stride(gate), _stride(addend), int(gate is None or gate.shape[1] > 1), width, height, columns,
    )  # fmt: skip
    return out


@triton.jit
def tanh(x):
    """Near 0, where the exponential form cancels, its series is exact to float32."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.02, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def activate(y, KIND: tl.constexpr):
    """Comparisons stand for minima and maxima, which would swallow NaN."""
    if KIND == "silu":
        y *= tl.sigmoid(y)
    elif KIND == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif KIND == "gelu_tanh":
        y *= tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))  # (1 + tanh z) / 2 is sigmoid(2 z)
    elif KIND == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif KIND == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif KIND == "sigmoid":
        y = tl.sigmoid(y)
    elif KIND == "tanh":
        y = tanh(y)
    elif KIND == "clamped_swiglu":
        y = tl.where(y > LIMIT, LIMIT, y)
        y *= tl.sigmoid(y * ALPHA)
    else:
        tl.static_assert(KIND == "none")
    return y


@triton.jit(do_not_specialize=["rows"])
def _combine(
    x, gate, addend, out, rows, addend_scale, scale, KIND: tl.constexpr,
    X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, ADDEND_STRIDE: tl.constexpr, GATE_STEP: tl.constexpr,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (column < WIDTH)
    y = activate(tl.load(x + row * X_STRIDE + column, inside, 0.0).to(tl.float32), KIND)
    if gate is not None:
        factor = tl.load(gate + row * GATE_STRIDE + column * GATE_STEP, inside, 0.0).to(tl.float32)
        if KIND == "clamped_swiglu":
            factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor)) + 1
        y *= factor
    if addend is not None:
        y += addend_scale * tl.load(addend + row * ADDEND_STRIDE + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, scale * y, inside)
