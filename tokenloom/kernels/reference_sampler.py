"""Draws in plain torch, for all rows at once and with one transfer to the host."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.step import Draw, Pick


def sample(logits: Tensor, size: int, draws: Sequence[Draw]) -> list[Pick]:
    # Pythia pads its output layer to 50,304 rows; those past the tokenizer have no text.
    scores = logits[:, :size].to(torch.float32, copy=True)
    _edit(scores, draws)
    _mask(scores, draws)
    settings = [(d.token, d.temperature, d.top_k or size, d.top_p, d.min_p, d.uniform) for d in draws]
    known, temperature, top_k, top_p, min_p, uniform = torch.tensor(settings, dtype=torch.float64).to(logits.device).T
    best, tokens = scores.max(-1)
    if any(draw.temperature for draw in draws):
        weights = ((scores - best[:, None]) / temperature.where(temperature > 0, 1).float()[:, None]).exp()
        if filtered := [draw.top_k or size for draw in draws if draw.top_k or draw.top_p < 1]:
            weights = weights * (scores >= _cutoff(scores, weights, min(size, max(filtered)), top_k, top_p))
        cumulative = (weights * (weights >= min_p[:, None])).cumsum(-1, dtype=torch.float64)
        drawn = (cumulative <= (uniform * cumulative[:, -1])[:, None]).sum(-1).clamp(max=size - 1)
        tokens = drawn.where(temperature > 0, tokens)
    tokens = tokens.where(known < 0, known.long())
    sound = (logits[:, :size].amax(-1) < math.inf) & best.isfinite()
    columns = [tokens.where(sound, -1)[:, None]]
    most = min(size, max(draw.logprobs for draw in draws))
    if most >= 0:
        logprobs = logits.float().log_softmax(-1)
        columns += [logprobs.gather(1, tokens[:, None]), *logprobs[:, :size].topk(most)]
    picks = []
    for draw, row in zip(draws, torch.cat([column.double() for column in columns], 1).tolist(), strict=True):
        if draw.logprobs < 0 or row[0] < 0:
            picks.append(Pick(int(row[0])))
        else:
            top = zip(map(int, row[2 + most :]), row[2 : 2 + min(most, draw.logprobs)], strict=False)
            picks.append(Pick(int(row[0]), row[1], list(top)))
    return picks


def _edit(scores: Tensor, draws: Sequence[Draw]) -> None:
    edited = [(row, draw) for row, draw in enumerate(draws) if draw.edit_ids is not None]
    if not edited:
        return
    places = np.concatenate([draw.edit_ids + np.int64(row * scores.shape[1]) for row, draw in edited])
    index = torch.from_numpy(places).to(scores.device)
    bias, repetition, shift = torch.from_numpy(np.concatenate([d.edits for _, d in edited])).to(scores.device).T
    biased = scores.view(-1)[index] + bias
    scores.view(-1)[index] = torch.where(biased < 0, biased * repetition, biased / repetition) + shift


def _mask(scores: Tensor, draws: Sequence[Draw]) -> None:
    rows = [row for row, draw in enumerate(draws) if draw.mask is not None]
    if not rows:
        return
    words = torch.from_numpy(np.stack([draws[row].mask for row in rows])).to(scores.device)
    bits = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=scores.device)) & 1
    scores[rows] = scores[rows].masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -math.inf)


def _cutoff(scores: Tensor, weights: Tensor, count: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Each row's lowest score that both filters keep. No row that filters needs more than the best `count`."""
    ranked, order = scores.topk(count)
    lowest = ranked.gather(1, top_k.long().clamp(max=count)[:, None] - 1)
    lowest = lowest.where(top_k[:, None] <= count, -math.inf)
    mass = (weights * (scores >= lowest)).sum(-1, dtype=torch.float64)
    cumulative = weights.gather(1, order).cumsum(-1, dtype=torch.float64)
    last = (cumulative < (top_p * mass)[:, None]).sum(-1, keepdim=True).clamp(max=count - 1)
    return lowest.maximum(ranked.gather(1, last).where(top_p[:, None] < 1, -math.inf))
