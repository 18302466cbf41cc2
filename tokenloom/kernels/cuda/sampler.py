# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""Every draw of a step in one launch, with one transfer each way. Each row has its own program, and no sort."""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.step import Draw, Pick

SPAN = 4096  # logits that a program reads at a time


def sample(card: Card, logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
    words = triton.cdiv(size, 32)
    masks, ids, edits = [np.zeros(words, np.int32)], [np.zeros(1, np.int32)], [np.zeros((1, 3), np.float32)]
    settings, drawn, edited = [], 0, 1
    for draw in draws:
        first = edited
        if draw.edit_ids is not None:
            ids.append(draw.edit_ids)
            edits.append(draw.edits)
            edited += len(draw.edit_ids)
        if draw.mask is not None:
            masks.append(draw.mask[:words])
        mask = 0 if draw.mask is None else (len(masks) - 1) * words
        filters = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.uniform)
        settings.append((draw.token, min(size, draw.logprobs), drawn, mask, first, edited, *filters))
        drawn += draw.token < 0
    table, *rest = card.upload([np.array(settings, np.float64), *map(np.concatenate, (masks, ids, edits))])
    most = max(0, *(setting[1] for setting in settings))
    scores = logits.new_empty(max(1, drawn), logits.shape[1])
    out = logits.new_empty((len(draws), 2 + 2 * most), dtype=torch.float64)
    _sample[(len(draws),)](
        logits, scores, out, table.view(torch.float64), rest[0], rest[1], rest[2].view(torch.float32),
        size, out.shape[1], logits.shape[1], min(SPAN, triton.next_power_of_2(logits.shape[1])), num_warps=16,
    )  # fmt: skip
    picks = []
    for (_, count, *_), (token, logprob, *top) in zip(settings, out.tolist(), strict=True):
        if count < 0 or token < 0:
            picks.append(Pick(int(token)))
        else:
            picks.append(Pick(int(token), logprob, [(int(top[2 * i]), top[2 * i + 1]) for i in range(count)]))
    return picks


@triton.jit
def _next_best(row, size, last, last_id, SPAN: tl.constexpr):
    """The score and id that rank next after the given ones. Among equals, lower ids rank first."""
    best, ids = tl.full((SPAN,), -float("inf"), tl.float32), tl.zeros((SPAN,), tl.int32) + size
    for start in range(0, size, SPAN):
        i = start + tl.arange(0, SPAN)
        x = tl.load(row + i, i < size, 0.0)
        better = (i < size) & ((x < last) | ((x == last) & (i > last_id))) & ((x > best) | (ids == size))
        best, ids = tl.where(better, x, best), tl.where(better, i, ids)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, ids, size))


@triton.jit
def _weights(row, i, size, best, temperature, lowest, least):
    """Probabilities relative to the best token's, and 0 for scores under `lowest` and weights under `least`."""
    x = tl.load(row + i, i < size, -float("inf"))
    weights = tl.exp((x - best) / temperature)
    return tl.where((x >= lowest) & (weights >= least), weights, 0.0)


@triton.jit
def _mass(row, size, best, temperature, lowest, least, SPAN: tl.constexpr):
    total = tl.zeros((SPAN,), tl.float64)
    for start in range(0, size, SPAN):
        total += _weights(row, start + tl.arange(0, SPAN), size, best, temperature, lowest, least).to(tl.float64)
    return tl.sum(total)


@triton.jit
def _ranked(rank):
    """The float32 of this rank among all 2**32, with -inf for the NaNs below it."""
    bits = tl.where(rank >> 31 == 1, rank & 0x7FFFFFFF, -1 - tl.maximum(rank, 0x7FFFFF))
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _cutoff(row, size, best, temperature, goal, COUNT: tl.constexpr, SPAN: tl.constexpr):
    """The highest score that leaves `goal` tokens, or that much weight, at or above it. A pass finds two bits."""
    rank = tl.full((), 0, tl.int64)
    for done in range(16):
        trials = rank + (tl.arange(0, 4).to(tl.int64) << (30 - 2 * done))
        lowest = _ranked(trials)[:, None]
        kept = tl.zeros((4, SPAN), tl.float32)
        for start in range(0, size, SPAN):
            i = start + tl.arange(0, SPAN)[None, :]
            x = tl.load(row + i, i < size, -float("inf"))
            kept += tl.where(x >= lowest, 1.0 if COUNT else tl.exp((x - best) / temperature), 0.0)
        rank = tl.max(tl.where(tl.sum(kept, 1) >= goal, trials, rank))
    return _ranked(rank)


@triton.jit
def _draw(row, size, best, setting, SPAN: tl.constexpr):
    temperature, top_k = tl.load(setting + 6).to(tl.float32), tl.load(setting + 7).to(tl.float32)
    top_p, min_p = tl.load(setting + 8), tl.load(setting + 9).to(tl.float32)
    lowest = tl.full((), -float("inf"), tl.float32)
    if top_k > 0:
        lowest = _cutoff(row, size, best, temperature, top_k, True, SPAN)
    if top_p < 1:
        goal = (top_p * _mass(row, size, best, temperature, lowest, 0.0, SPAN)).to(tl.float32)
        # The best token weighs 1, and is always kept.
        lowest = tl.maximum(lowest, _cutoff(row, size, best, temperature, tl.maximum(goal, 0.5), False, SPAN))
    left = tl.load(setting + 10) * _mass(row, size, best, temperature, lowest, min_p, SPAN)
    past, last = tl.zeros((SPAN,), tl.int32) + size, tl.zeros((SPAN,), tl.int32)
    for start in range(0, size, SPAN):
        i = start + tl.arange(0, SPAN)
        weights = _weights(row, i, size, best, temperature, lowest, min_p).to(tl.float64)
        past = tl.minimum(past, tl.where((weights > 0) & (tl.cumsum(weights, 0) > left), i, size))
        last = tl.where(weights > 0, i, last)
        left -= tl.sum(weights)
    return tl.minimum(tl.min(past), tl.max(last))  # rounding may leave the cut just beyond the last kept token


@triton.jit
def _edit(raw, row, size, setting, masks, ids, edits, SPAN: tl.constexpr):
    mask = tl.load(setting + 3).to(tl.int32)
    for start in range(0, size, SPAN):
        i = start + tl.arange(0, SPAN)
        allowed = (tl.load(masks + mask + i // 32, (i < size) & (mask > 0), -1) >> (i % 32)) & 1
        tl.store(row + i, tl.where(allowed == 1, tl.load(raw + i, i < size, 0.0), -float("inf")), i < size)
    tl.debug_barrier()  # other threads of this program read what was just stored
    stop = tl.load(setting + 5).to(tl.int32)
    for start in range(tl.load(setting + 4).to(tl.int32), stop, SPAN):
        e = start + tl.arange(0, SPAN)
        token = tl.load(ids + e, e < stop, 0)
        x = tl.load(row + token) + tl.load(edits + 3 * e, e < stop, 0.0)
        penalty = tl.load(edits + 3 * e + 1, e < stop, 1.0)
        x = tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)) + tl.load(edits + 3 * e + 2, e < stop, 0.0)
        tl.debug_barrier()
        tl.store(row + token, x, e < stop)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["size", "columns"])
def _sample(logits, scores, out, settings, masks, ids, edits, size, columns, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    index = tl.program_id(0).to(tl.int64)
    raw, result, setting = logits + index * WIDTH, out + index * columns, settings + index * 11
    token, count = tl.load(setting).to(tl.int32), tl.load(setting + 1).to(tl.int32)
    infinity, none = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)

    peaks, faults = tl.full((SPAN,), -float("inf"), tl.float32), tl.zeros((SPAN,), tl.int32)
    for start in range(0, WIDTH, SPAN):
        i = start + tl.arange(0, SPAN)
        x = tl.load(raw + i, i < WIDTH, -float("inf"))
        peaks, faults = tl.maximum(peaks, x), tl.where((x < infinity) | (i >= size), faults, 1)
    peak = tl.max(peaks)
    sound = (tl.max(faults) == 0) & (peak > -infinity)

    if sound & (token < 0):
        row = scores + tl.load(setting + 2).to(tl.int64) * WIDTH
        _edit(raw, row, size, setting, masks, ids, edits, SPAN)
        best, token = _next_best(row, size, infinity, none, SPAN)
        sound = tl.abs(best) < infinity
        if sound & (tl.load(setting + 6) > 0):
            token = _draw(row, size, best, setting, SPAN)
    tl.store(result, tl.where(sound, token, -1))

    if sound & (count >= 0):
        shift = tl.log(_mass(raw, WIDTH, peak, 1.0, -infinity, 0.0, SPAN).to(tl.float32))
        tl.store(result + 1, tl.load(raw + token) - peak - shift)
        score, rival = infinity, none
        for place in range(count):
            score, rival = _next_best(raw, size, score, rival, SPAN)
            tl.store(result + 2 + 2 * place, rival)
            tl.store(result + 3 + 2 * place, score - peak - shift)
