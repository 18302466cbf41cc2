# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Choosing each row's experts, and summing their results. The host never learns the choice, so a graph can hold it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.ops import Routing


def route(logits: Tensor, routing: Routing, adapters: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, [rows, top_k], best first. Padding rows choose -1, and so read nothing."""
    rows, padded = len(logits), triton.next_power_of_2(routing.experts)
    choices = logits.new_empty((rows, routing.top_k), dtype=torch.int32)
    weights = logits.new_empty((rows, routing.top_k), dtype=torch.float32)
    height = max(1, 256 // padded)
    _route[(triton.cdiv(rows, height),)](
        logits, routing.bias, routing.scales, adapters, choices, weights, rows, logits.stride(0), routing.experts,
        padded, routing.top_k, triton.next_power_of_2(routing.top_k), routing.scores == "softmax", routing.normalize,
        routing.groups, routing.top_groups, height, num_warps=1,
    )  # fmt: skip
    return choices, weights


@triton.jit
def _best(ranking, free, expert):
    """Of each row's free experts, the one that ranks highest, and the lowest number among equals."""
    top = tl.max(tl.where(free, ranking, -float("inf")), 1)[:, None]
    return top, tl.min(tl.where(free & (ranking == top), expert, ranking.shape[1]), 1)[:, None]


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits, bias, scales, adapters, choices, weights, rows, STRIDE: tl.constexpr, EXPERTS: tl.constexpr,
    PADDED: tl.constexpr, TOP_K: tl.constexpr, PLACES: tl.constexpr, SOFTMAX: tl.constexpr, NORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, HEIGHT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    expert, place = tl.arange(0, PADDED)[None, :], tl.arange(0, PLACES)[None, :]
    real = tl.load(adapters + row, row < rows, -1) >= 0
    free = tl.broadcast_to(expert < EXPERTS, (HEIGHT, PADDED))
    x = tl.where(free, tl.load(logits + row * STRIDE + expert, real & free, 0.0).to(tl.float32), -float("inf"))
    if SOFTMAX:
        scores = tl.exp(x - tl.max(x, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    else:
        scores = tl.sigmoid(x)
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, expert < EXPERTS, 0.0)
    ranking = tl.where(ranking == ranking, ranking, 1e30)  # NaN is chosen, and spoils its row through the weight

    if TOP_GROUPS < GROUPS:
        group, group_scores = expert // (EXPERTS // GROUPS), tl.zeros((HEIGHT, PADDED), tl.float32)
        for each in range(GROUPS):
            members = free & (group == each)
            first, winner = _best(ranking, members, expert)
            second, _ = _best(ranking, members & (expert != winner), expert)
            group_scores = tl.where(members, first + second, group_scores)
        losing = free
        for _each in range(TOP_GROUPS):
            _, leader = _best(group_scores, losing, expert)
            losing &= group != leader // (EXPERTS // GROUPS)
        ranking = tl.where(losing, -float("inf"), ranking)

    chosen, shares = tl.zeros((HEIGHT, PLACES), tl.int32), tl.zeros((HEIGHT, PLACES), tl.float32)
    for rank in range(TOP_K):
        _top, best = _best(ranking, free, expert)
        chosen = tl.where(place == rank, best, chosen)
        shares = tl.where(place == rank, tl.sum(tl.where(expert == best, scores, 0.0), 1)[:, None], shares)
        free &= expert != best
    if NORMALIZE:
        shares /= tl.sum(shares, 1)[:, None] + 1e-20
    if scales is not None:
        shares *= tl.load(scales + chosen)
    at, inside = row * TOP_K + place, (row < rows) & (place < TOP_K)
    tl.store(choices + at, tl.where(real, chosen, -1), inside)
    tl.store(weights + at, shares, inside)


def mix(results: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum of each row's results, [rows * top_k, width], best expert first."""
    (rows, top_k), width = weights.shape, results.shape[1]
    out = weights.new_empty(rows, width)
    columns = min(1024, triton.next_power_of_2(width))
    height = 1024 // columns
    _mix[(triton.cdiv(rows, height), triton.cdiv(width, columns))](
        results, weights, out, rows, top_k, width, height, columns
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def _mix(
    results, weights, out, rows, TOP_K: tl.constexpr, WIDTH: tl.constexpr, HEIGHT: tl.constexpr, COLUMNS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, total = (row < rows) & (column < WIDTH), tl.zeros((HEIGHT, COLUMNS), tl.float32)
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + rank) * WIDTH + column, inside, 0.0).to(tl.float32)
        total += tl.load(weights + row * TOP_K + rank, row < rows, 0.0) * result
    tl.store(out + row * WIDTH + column, total, inside)
