# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""A step's sampling, with one pass over the logits and no sort.

`_survey` is spread over the card. It applies biases, penalties and masks, and keeps the peak and the weight of every
group of 32 tokens. `_draw` then has a program for each row. The peaks tell it which few groups can hold a token that
the filters keep, or an alternative, and it reads only those again. A token's weight is its probability over the best's.
"""

from collections.abc import Callable

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.sampling import COLUMNS, SampledBatch, SamplingBatch

SPAN = 4096  # logits that a program reads at a time
GROUP = tl.constexpr(32)  # as many as a word of a mask covers
LOWEST = tl.constexpr(-3e38)  # stands in for -inf where a difference is taken

SETTINGS = tl.constexpr(len(COLUMNS))
TOKEN, BIASES, BIAS_COUNT, HISTORY, LENGTH, PROMPT_LENGTH, MASK, LOGPROBS = (
    tl.constexpr(COLUMNS.index(name))
    for name in ("token", "biases", "bias_count", "history", "length", "prompt_length", "mask", "logprobs")
)
REPETITION, PRESENCE, FREQUENCY = (
    tl.constexpr(COLUMNS.index(f"{name}_penalty")) for name in ("repetition", "presence", "frequency")
)
TEMPERATURE, TOP_K, TOP_P, MIN_P, UNIFORM = (
    tl.constexpr(COLUMNS.index(name)) for name in ("temperature", "top_k", "top_p", "min_p", "uniform")
)
# What is noted about each group: the peak and the weight of its edited logits, the peak and the log-sum-exp of its raw
# ones, and a list of the groups that are read again.
PEAKS, MASSES, RAW_PEAKS, RAW_SUMS, LISTED, NOTES = map(tl.constexpr, range(6))


def sample(card: Card, logits: Tensor, size: int, sampling: SamplingBatch) -> tuple[Tensor, Callable[[], SampledBatch]]:
    """Launch it. Returns a tensor whose first column will hold the tokens, and a function that waits for all."""
    (rows, width), table = logits.shape, sampling.table
    groups = triton.next_power_of_2(triton.cdiv(width, GROUP.value))
    span = min(SPAN, groups * GROUP.value)
    tallied = np.maximum(table["length"], table["bias_count"])
    edited = np.flatnonzero((tallied > 0) | (table["mask"] >= 0)).astype(np.int32)
    places = np.full(rows, -1, np.int32)
    places[edited] = np.arange(len(edited))
    arrays = [table, edited, places, sampling.history, sampling.bias_ids, sampling.bias_values, sampling.masks]
    settings, edited_rows, edit_places, history, bias_ids, bias_values, masks = card.upload(arrays)
    settings = settings.view(torch.float64)
    # For each edited row: its biases, which its edited logits then replace, and its tokens' counts.
    edits = logits.new_empty(max(1, len(edited)), 2, width)
    if len(edited):
        edits.zero_()
    if tallied.any():
        _tally[(triton.cdiv(int(tallied.max()), span), len(edited))](
            settings, edited_rows, history, bias_ids, bias_values.view(torch.float32), edits, width, span
        )
    notes = logits.new_empty(rows, NOTES.value, groups)
    _survey[(rows, triton.cdiv(width, span))](
        logits,
        settings,
        edit_places,
        masks,
        edits,
        notes,
        size,
        sampling.masks.shape[1],
        width,
        groups,
        span,
        num_warps=8,
    )
    most = max(0, sampling.alternatives(size))
    out = logits.new_empty((rows, 2 + 2 * most), dtype=torch.int32)
    warps = 16 if groups <= 4096 else 8  # with 16, a thread has 128 registers, too few for a larger vocabulary
    _draw[(rows,)](
        logits, settings, edit_places, edits, notes, out, size, most, width, groups, span,
        num_warps=warps, maxnreg=min(255, 2048 // warps),  # or Triton 3.6's assembler spills to stay at 64
    )  # fmt: skip
    download = card.download(out)

    def collect() -> SampledBatch:
        words = download()
        scores = words.view(np.float32)
        return SampledBatch(words[:, 0], scores[:, 1], words[:, 2::2], scores[:, 3::2])

    return out, collect


def fill_placeholders(tokens: Tensor, sampled: Tensor) -> None:
    """Replace each placeholder with the token that was picked in the row that it names."""
    _fill[(triton.cdiv(len(tokens), 512),)](tokens, sampled, len(tokens), sampled.stride(0), 512)


@triton.jit(do_not_specialize=["rows", "stride"])
def _fill(tokens, sampled, rows, stride, SIZE: tl.constexpr):
    row = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    token = tl.load(tokens + row, row < rows, 0)
    tl.store(tokens + row, tl.maximum(tl.load(sampled + (-1 - token) * stride, token < 0, 0), 0), token < 0)


@triton.jit
def _integer(setting, COLUMN: tl.constexpr):
    return tl.load(setting + COLUMN).to(tl.int32)


@triton.jit
def _real(setting, COLUMN: tl.constexpr):
    return tl.load(setting + COLUMN).to(tl.float32)


@triton.jit
def _tally(settings, rows, history, bias_ids, bias_values, edits, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """Spread a row's biases over the vocabulary, and count its tokens: 2 for each in the answer, 1 if in the prompt.

    Sums of integers are the same in any order.
    """
    setting = settings + tl.load(rows + tl.program_id(1)) * SETTINGS
    biases = edits + tl.program_id(1).to(tl.int64) * (2 * WIDTH)
    counts = (biases + WIDTH).to(tl.pointer_type(tl.int32))
    i = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    at, biased = _integer(setting, BIASES) + i, i < _integer(setting, BIAS_COUNT)
    tl.store(biases + tl.load(bias_ids + at, biased, 0), tl.load(bias_values + at, biased, 0.0), biased)
    known, answered = i < _integer(setting, LENGTH), i >= _integer(setting, PROMPT_LENGTH)
    token = tl.load(history + _integer(setting, HISTORY) + i, known, 0)
    tl.atomic_add(counts + token, 2, known & answered, sem="relaxed")
    tl.atomic_or(counts + token, 1, known & ~answered, sem="relaxed")


@triton.jit(do_not_specialize=["size", "words"])
def _survey(
    logits, settings, places, masks, edits, notes, size, words,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    setting, place = settings + row * SETTINGS, tl.load(places + row).to(tl.int64)
    group, member = tl.program_id(1) * (SPAN // GROUP) + tl.arange(0, SPAN // GROUP), tl.arange(0, GROUP)[None, :]
    i, note = group[:, None] * GROUP + member, notes + row * (NOTES * GROUPS) + group
    x = tl.load(logits + row * WIDTH + i, i < WIDTH, -float("inf"))
    if _integer(setting, LOGPROBS) >= 0:
        shift = tl.maximum(tl.max(x, 1), LOWEST)
        tl.store(note + RAW_SUMS * GROUPS, shift + tl.log(tl.sum(tl.exp(x - shift[:, None]), 1)))
    x = tl.where(i < size, tl.where(x == x, x, float("inf")), -float("inf"))  # a maximum would swallow NaN
    tl.store(note + RAW_PEAKS * GROUPS, tl.max(x, 1))
    if place >= 0:
        scores = edits + place * (2 * WIDTH) + i
        x += tl.load(scores, i < WIDTH, 0.0)
        counts, penalty = tl.load(scores + WIDTH, i < WIDTH, 0.0).to(tl.int32, bitcast=True), _real(setting, REPETITION)
        x = tl.where(counts == 0, x, tl.where(x < 0, x * penalty, tl.div_rn(x, penalty)))
        cost = tl.load(setting + PRESENCE) + tl.load(setting + FREQUENCY) * (counts >> 1).to(tl.float64)
        x = tl.where(counts > 1, x - cost.to(tl.float32), x)
        mask = _integer(setting, MASK)
        allowed = tl.load(masks + mask * words + group, (mask >= 0) & (group < words), -1)[:, None] >> member & 1
        x = tl.where(allowed == 1, x, -float("inf"))
        tl.debug_barrier()  # a small tile is held by several threads, which must all have read it
        tl.store(scores, x, i < WIDTH)
    peak, temperature = tl.max(x, 1), _real(setting, TEMPERATURE)
    tl.store(note + PEAKS * GROUPS, peak)
    if temperature > 0:
        tl.store(note + MASSES * GROUPS, tl.sum(tl.exp((x - tl.maximum(peak, LOWEST)[:, None]) / temperature), 1))


@triton.jit
def _between(low, high):
    """A value above `low`, and at most `high`."""
    middle = tl.maximum(low, LOWEST) / 2 + high / 2
    return tl.where((middle > low) & (middle < high), middle, high)


@triton.jit
def _peak_floor(peaks, masses, best, temperature, goal, counts):
    """A floor such that the groups that reach it surely hold the best `goal` tokens, or that much weight."""
    low, high, tops = tl.full((), -float("inf"), tl.float32), best, tl.exp((peaks - best) / temperature)
    while low < high:
        trial = _between(low, high)
        # Of a group's weight, all but its peak could lie under the trial, but no more than this much.
        under = tl.exp((trial - best) / temperature) * (GROUP - 1)
        sure = tl.where(counts, 1.0, tl.maximum(tops, masses - under))
        if tl.sum(tl.where(peaks >= trial, sure, 0.0)) >= goal:
            low = tl.min(tl.where(peaks >= trial, peaks, float("inf")))
        else:
            high = tl.max(tl.where(peaks < trial, peaks, -float("inf")))
    return low


@triton.jit
def _listed(scores, listed, start, count, size, SPAN: tl.constexpr):
    """Some of the listed groups, and their scores."""
    place = start + tl.arange(0, SPAN // GROUP)
    group = tl.load(listed + place, place < count, 0)
    i = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return group, place < count, tl.load(scores + i, (place < count)[:, None] & (i < size), -float("inf"))


@triton.jit
def _cutoff(scores, listed, count, size, best, temperature, goal, COUNTS: tl.constexpr, SPAN: tl.constexpr):
    """The highest score that leaves `goal` tokens, or that much weight, at or above it.

    It bisects, and moves each bound on to the nearest score. So it ends once it has told two scores apart.
    """
    low, high = tl.full((), -float("inf"), tl.float32), best
    while low < high:
        trial = _between(low, high)
        kept = tl.zeros((SPAN // GROUP, GROUP), tl.float32)
        above, below = kept + float("inf"), kept - float("inf")
        for start in range(0, count, SPAN // GROUP):
            _group, _inside, x = _listed(scores, listed, start, count, size, SPAN)
            kept += tl.where(x >= trial, 1.0 if COUNTS else tl.exp((x - best) / temperature), 0.0)
            above = tl.where(x >= trial, tl.minimum(above, x), above)
            below = tl.where(x >= trial, below, tl.maximum(below, x))
        if tl.sum(kept) >= goal:
            low = tl.min(above)
        else:
            high = tl.max(below)
    return low


@triton.jit
def _weights(x, best, temperature, lowest, least):
    """0 for scores under `lowest`, and for weights under `least`."""
    weights = tl.exp((x - best) / temperature)
    return tl.where((x >= lowest) & (weights >= least), weights, 0.0)


@triton.jit
def _weigh_listed(scores, listed, count, size, best, temperature, lowest, least, out, SPAN: tl.constexpr):
    """Write the weight that each listed group keeps, and return their sum."""
    total = tl.zeros((SPAN // GROUP,), tl.float32)
    for start in range(0, count, SPAN // GROUP):
        group, inside, x = _listed(scores, listed, start, count, size, SPAN)
        masses = tl.sum(_weights(x, best, temperature, lowest, least), 1)
        tl.store(out + group, masses, inside)
        total += masses
    return tl.sum(total)


@triton.jit
def _cut(weights, left):
    """The first place where the cumulative weight passes `left`, and what is left of it there."""
    place, wide = tl.arange(0, weights.shape[0]), weights.to(tl.float64)
    passed = tl.min(tl.where((weights > 0) & (tl.cumsum(wide, 0) > left), place, weights.shape[0]))
    passed = tl.minimum(passed, tl.max(tl.where(weights > 0, place, 0)))  # rounding may put the cut past the end
    return passed, left - tl.sum(tl.where(place < passed, wide, 0.0))


@triton.jit
def _chance(scores, note, setting, peaks, best, size, surveyed, SPAN: tl.constexpr):
    GROUPS: tl.constexpr = peaks.shape[0]
    temperature, top_k = _real(setting, TEMPERATURE), _real(setting, TOP_K)
    top_p, min_p, group = _real(setting, TOP_P), _real(setting, MIN_P), tl.arange(0, GROUPS)
    tops = tl.exp((peaks - best) / temperature)
    masses = tl.load(note + MASSES * GROUPS + group, surveyed, 0.0) * tops
    lowest, total = tl.full((), -float("inf"), tl.float32), tl.sum(masses)
    if (top_k > 0) | (top_p < 1) | (min_p > 0):
        again = tops >= min_p
        if (top_k > 0) | (top_p < 1):
            goal = tl.where(top_k > 0, top_k, top_p * total * 1.0001)  # with room for rounding
            again = peaks >= _peak_floor(peaks, masses, best, temperature, goal, top_k > 0)
        again &= peaks > -float("inf")
        listed, count = (note + LISTED * GROUPS).to(tl.pointer_type(tl.int32)), tl.sum(again.to(tl.int32))
        tl.store(listed + tl.cumsum(again.to(tl.int32), 0) - 1, group, again)
        tl.debug_barrier()  # other threads of this program read what was just stored
        kept = note + MASSES * GROUPS
        if top_k > 0:
            lowest = _cutoff(scores, listed, count, size, best, temperature, top_k, True, SPAN)
            total = _weigh_listed(scores, listed, count, size, best, temperature, lowest, 0.0, kept, SPAN)
        if top_p < 1:
            share = tl.maximum(top_p * total, 0.5)  # the best token weighs 1, and is always kept
            lowest = tl.maximum(lowest, _cutoff(scores, listed, count, size, best, temperature, share, False, SPAN))
        tl.debug_barrier()
        _weigh_listed(scores, listed, count, size, best, temperature, lowest, min_p, kept, SPAN)
        tl.debug_barrier()
        masses = tl.load(kept + group, again, 0.0)
    chosen, left = _cut(masses, tl.load(setting + UNIFORM) * tl.sum(masses.to(tl.float64)))
    member, _left = _cut(_weights(_members(scores, chosen, size), best, temperature, lowest, min_p), left)
    return chosen * GROUP + member


@triton.jit
def _members(scores, group, size):
    i = group * GROUP + tl.arange(0, GROUP)
    return tl.load(scores + i, i < size, -float("inf"))


@triton.jit
def _first(matches):
    return tl.min(tl.where(matches, tl.arange(0, matches.shape[0]), matches.shape[0] - 1))


@triton.jit(do_not_specialize=["size", "most"])
def _draw(
    logits, settings, places, edits, notes, out, size, most,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, GROUPS)
    setting, place = settings + row * SETTINGS, tl.load(places + row).to(tl.int64)
    raw, note, result = logits + row * WIDTH, notes + row * (NOTES * GROUPS), out + row * (2 + 2 * most)
    token, surveyed = _integer(setting, TOKEN), group * GROUP < WIDTH
    sound = tl.abs(tl.max(tl.load(note + RAW_PEAKS * GROUPS + group, surveyed, -float("inf")))) < float("inf")

    if sound & (token < 0):
        scores = raw
        if place >= 0:
            scores = edits + place * (2 * WIDTH)
        peaks = tl.load(note + PEAKS * GROUPS + group, surveyed, -float("inf"))
        best = tl.max(peaks)
        sound = tl.abs(best) < float("inf")
        if sound & (_real(setting, TEMPERATURE) > 0):
            token = _chance(scores, note, setting, peaks, best, size, surveyed, SPAN)
        else:
            leader = _first(peaks == best)
            token = leader * GROUP + _first(_members(scores, leader, size) == best)
    tl.store(result, tl.where(sound, token, -1))

    if sound & (_integer(setting, LOGPROBS) >= 0):
        sums = tl.load(note + RAW_SUMS * GROUPS + group, surveyed, -float("inf"))
        peak = tl.max(sums)
        rest = tl.log(tl.sum(tl.exp(sums - peak)))
        tl.store(result + 1, (tl.load(raw + token) - peak - rest).to(tl.int32, bitcast=True))
        rivals, member = tl.load(note + RAW_PEAKS * GROUPS + group, surveyed, -float("inf")), tl.arange(0, GROUP)
        # The next alternative is the highest peak, and the next best of its group takes its place.
        last, last_id = tl.full((), float("inf"), tl.float32), tl.full((), -1, tl.int32)
        for rank in range(tl.minimum(most, _integer(setting, LOGPROBS))):
            score = tl.max(rivals)
            holder = _first(rivals == score)
            x = _members(raw, holder, size)
            winner = _first((x == score) & ((x < last) | (holder * GROUP + member > last_id)))
            follower = tl.max(tl.where((x < score) | ((x == score) & (member > winner)), x, -float("inf")))
            rivals = tl.where(group == holder, follower, rivals)
            last, last_id = score, tl.minimum(holder * GROUP + winner, size - 1)
            tl.store(result + 2 + 2 * rank, last_id)
            tl.store(result + 3 + 2 * rank, (score - peak - rest).to(tl.int32, bitcast=True))
