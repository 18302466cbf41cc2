# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""The short convolution, the gated delta rule and Mamba-2's selective scan.

Prefill and decoding run the same code for each position, and states are float32 in registers and in their slots. So a
state has the same bits however its sequence was cut into chunks. Positions follow one another in a warp, which
therefore loads each row while it computes the one before.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.batch import Batch
from tokenloom.kernels.cuda.rows import activate, normalize
from tokenloom.kernels.ops import Convolution, DeltaRule, StateSpace

STATE_TILE = 1024  # values of a state that one warp holds, so that its sums need no shared memory


def convolve(batch: Batch, x: Tensor, convolution: Convolution, cache: Tensor, dtype: torch.dtype) -> Tensor:
    (taps, channels), rows = convolution.weight.shape, len(x)
    # A chunk may save to the slot that it reads, and its rows run side by side, so they read a copy.
    before = cache.index_select(0, batch.states.clamp(min=0))
    out = x.new_empty(x.shape, dtype=dtype)
    columns = min(512, triton.next_power_of_2(channels))
    height = 512 // columns
    _convolve[(triton.cdiv(rows, height), triton.cdiv(channels, columns))](
        x, convolution.weight, convolution.bias, before, cache, out, batch.chunks, batch.bounds, batch.states,
        batch.saves, rows, convolution.activation or "none", x.stride(0), taps, channels, height, columns,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    x, weight, bias, before, cache, out, chunks, bounds, states, saves, rows, KIND: tl.constexpr,
    STRIDE: tl.constexpr, TAPS: tl.constexpr, CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows) & (channel < CHANNELS)
    chunk, slot = tl.load(chunks + row, row < rows, 0).to(tl.int64), tl.load(saves + row, row < rows, -1).to(tl.int64)
    first, resumes = tl.load(bounds + chunk), tl.load(states + chunk) >= 0
    total = tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        source = row + tap - (TAPS - 1)
        fresh = tl.load(x + source * STRIDE + channel, inside & (source >= first), 0.0).to(tl.float32)
        kept = before + ((chunk + 1) * (TAPS - 1) + source - first) * CHANNELS + channel
        value = tl.where(source >= first, fresh, tl.load(kept, inside & (source < first) & resumes, 0.0))
        total += value * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
        if tap > 0:
            tl.store(cache + (slot * (TAPS - 1) + tap - 1) * CHANNELS + channel, value, inside & (slot >= 0))
    if bias is not None:
        total += tl.load(bias + channel, channel < CHANNELS, 0.0)
    tl.store(out + row * CHANNELS + channel, activate(total, KIND), inside)


def _state_tile(height: int, width: int) -> tuple[int, int]:
    """All rows of a head's state, and as many of its columns as a warp holds."""
    rows = triton.next_power_of_2(height)
    return rows, min(max(1, STATE_TILE // rows), triton.next_power_of_2(width))


@triton.jit
def _softplus(x):
    """The logarithm of 1 + small loses small's low bits, so its series takes over. Trained steps go down to 1e-4."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.04, series, tl.log(1 + small))


def delta_rule(batch: Batch, qkv: Tensor, gates: Tensor, rule: DeltaRule, cache: Tensor, dtype: torch.dtype) -> Tensor:
    out = cache.new_empty(len(qkv), rule.value_heads * rule.value_size)
    keys, values = _state_tile(rule.key_size, rule.value_size)
    _delta_rule[(triton.cdiv(rule.value_size, values), rule.value_heads, batch.capacity.sequences)](
        qkv, gates, rule.decay_rate, rule.decay_bias, cache, out, batch.bounds, batch.states, batch.saves,
        qkv.stride(0), gates.stride(0), rule.key_heads, rule.value_heads, rule.key_size, rule.value_size, keys, values,
        num_warps=1,
    )  # fmt: skip
    return normalize(out, rule.norm, dtype)[1]


@triton.jit
def _unit(x):
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)


@triton.jit
def _delta_inputs(
    source, gate, save, key_columns, value_columns, in_key, in_value, KEY_WIDTH: tl.constexpr, HEADS: tl.constexpr
):
    q, k = tl.load(source + key_columns, in_key, 0.0), tl.load(source + KEY_WIDTH + key_columns, in_key, 0.0)
    v = tl.load(source + 2 * KEY_WIDTH + value_columns, in_value, 0.0)
    return q, k, v, tl.load(gate), tl.load(gate + HEADS), tl.load(save)


@triton.jit
def _delta_rule(
    qkv, gates, decay_rate, decay_bias, cache, out, bounds, states, saves, STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr, KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, through one chunk's positions. Columns do not depend on each other."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    first, stop = tl.load(bounds + chunk), tl.load(bounds + chunk + 1)
    if first == stop:
        return
    i, j = tl.arange(0, KEYS), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    SLOT: tl.constexpr = VALUE_HEADS * KEY_SIZE * VALUE_SIZE
    cells = (head * KEY_SIZE + i[:, None]) * VALUE_SIZE + j[None, :]
    inside = (i[:, None] < KEY_SIZE) & (j[None, :] < VALUE_SIZE)
    slot = tl.load(states + chunk).to(tl.int64)
    state = tl.load(cache + slot * SLOT + cells, inside & (slot >= 0), 0.0)
    tl.debug_barrier()  # the slot may be saved to
    rate, bias = tl.load(decay_rate + head), tl.load(decay_bias + head)
    key_columns, value_columns = head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE + i, head * VALUE_SIZE + j
    row = first.to(tl.int64)
    coming = _delta_inputs(
        qkv + row * STRIDE, gates + row * GATE_STRIDE + head, saves + row, key_columns, value_columns, i < KEY_SIZE,
        j < VALUE_SIZE, KEY_HEADS * KEY_SIZE, VALUE_HEADS,
    )  # fmt: skip
    for index in range(first, stop):
        q, k, v, b, a, saved = coming
        row = tl.minimum(index + 1, stop - 1).to(tl.int64)
        coming = _delta_inputs(
            qkv + row * STRIDE, gates + row * GATE_STRIDE + head, saves + row, key_columns, value_columns, i < KEY_SIZE,
            j < VALUE_SIZE, KEY_HEADS * KEY_SIZE, VALUE_HEADS,
        )  # fmt: skip
        q, k = _unit(q) * KEY_SIZE**-0.5, _unit(k)
        state *= tl.exp(-rate * _softplus(a.to(tl.float32) + bias))
        delta = tl.sigmoid(b.to(tl.float32)) * (v.to(tl.float32) - tl.sum(k[:, None] * state, 0))
        state += k[:, None] * delta[None, :]
        result = out + tl.cast(index, tl.int64) * (VALUE_HEADS * VALUE_SIZE)
        tl.store(result + value_columns, tl.sum(q[:, None] * state, 0), j < VALUE_SIZE)
        if saved >= 0:
            tl.store(cache + saved.to(tl.int64) * SLOT + cells, state, inside)


def scan(batch: Batch, xbc: Tensor, gates: Tensor, space: StateSpace, cache: Tensor, dtype: torch.dtype) -> Tensor:
    out = cache.new_empty(len(xbc), space.heads * space.head_size)
    height, columns = _state_tile(space.state_size, space.head_size)
    _scan[(triton.cdiv(space.head_size, columns), space.heads, batch.capacity.sequences)](
        xbc, gates, space.decay_rate, space.step_bias, space.skip, cache, out, batch.bounds, batch.states, batch.saves,
        *map(float, space.step_limits), xbc.stride(0), gates.stride(0), space.heads, space.head_size, space.groups,
        space.state_size, height, columns, num_warps=1,
    )  # fmt: skip
    return normalize(out, space.norm, dtype, groups=space.groups)[1]


@triton.jit
def _scan_inputs(
    source, gate, save, head, columns, b_columns, in_head, in_state, WIDTH: tl.constexpr, B_WIDTH: tl.constexpr
):
    x, z = tl.load(source + columns, in_head, 0.0), tl.load(gate + columns, in_head, 0.0)
    b, c = tl.load(source + b_columns, in_state, 0.0), tl.load(source + B_WIDTH + b_columns, in_state, 0.0)
    return x, z, b, c, tl.load(gate + WIDTH + head), tl.load(save)


@triton.jit
def _scan(
    xbc, gates, decay_rate, step_bias, skip, cache, out, bounds, states, saves, least_step, most_step,
    STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr,
    GROUPS: tl.constexpr, STATE_SIZE: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one head's state, through one chunk's positions. Columns do not depend on each other."""
    head, chunk = tl.program_id(1), tl.program_id(2)
    first, stop = tl.load(bounds + chunk), tl.load(bounds + chunk + 1)
    if first == stop:
        return
    i, j = tl.arange(0, HEIGHT), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    WIDTH: tl.constexpr = HEADS * HEAD_SIZE
    cells = (head * STATE_SIZE + i[:, None]) * HEAD_SIZE + j[None, :]
    inside = (i[:, None] < STATE_SIZE) & (j[None, :] < HEAD_SIZE)
    slot = tl.load(states + chunk).to(tl.int64)
    state = tl.load(cache + slot * (WIDTH * STATE_SIZE) + cells, inside & (slot >= 0), 0.0)
    tl.debug_barrier()  # the slot may be saved to
    rate, bias, skipped = tl.load(decay_rate + head), tl.load(step_bias + head), tl.load(skip + head)
    b_columns, columns = WIDTH + head // (HEADS // GROUPS) * STATE_SIZE + i, head * HEAD_SIZE + j
    row = first.to(tl.int64)
    coming = _scan_inputs(
        xbc + row * STRIDE, gates + row * GATE_STRIDE, saves + row, head, columns, b_columns, j < HEAD_SIZE,
        i < STATE_SIZE, WIDTH, GROUPS * STATE_SIZE,
    )  # fmt: skip
    for index in range(first, stop):
        x, z, b, c, dt, saved = coming
        row = tl.minimum(index + 1, stop - 1).to(tl.int64)
        coming = _scan_inputs(
            xbc + row * STRIDE, gates + row * GATE_STRIDE, saves + row, head, columns, b_columns, j < HEAD_SIZE,
            i < STATE_SIZE, WIDTH, GROUPS * STATE_SIZE,
        )  # fmt: skip
        x, z, b, c = x.to(tl.float32), z.to(tl.float32), b.to(tl.float32), c.to(tl.float32)
        step = _softplus(dt.to(tl.float32) + bias)
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
        state = state * tl.exp(-rate * step) + b[:, None] * (step * x)[None, :]
        y = tl.sum(c[:, None] * state, 0) + skipped * x
        tl.store(out + tl.cast(index, tl.int64) * WIDTH + columns, y * activate(z, "silu"), j < HEAD_SIZE)
        if saved >= 0:
            tl.store(cache + saved.to(tl.int64) * (WIDTH * STATE_SIZE) + cells, state, inside)
