"""Sampling in plain torch, for all rows at once and with one transfer to the host."""

import math

import numpy as np
import torch
from torch import Tensor

from tokenloom.kernels.sampling import COLUMNS, SampledBatch, SamplingBatch


def sample(logits: Tensor, size: int, sampling: SamplingBatch) -> SampledBatch:
    # Pythia pads its output layer to 50,304 rows; those past the tokenizer have no text.
    scores = logits[:, :size].to(torch.float32, copy=True)
    table = sampling.table
    matrix = torch.tensor(table.view(np.float64).reshape(len(table), -1), device=logits.device)
    column = dict(zip(COLUMNS, matrix.T, strict=True))
    _bias(scores, sampling)
    _penalize(scores, sampling, column)
    _mask(scores, sampling)
    best, tokens = scores.max(-1)
    if table["temperature"].any():
        temperature, top_k = column["temperature"], column["top_k"].where(column["top_k"] > 0, size)
        weights = ((scores - best[:, None]) / temperature.where(temperature > 0, 1).float()[:, None]).exp()
        if len(filtered := table["top_k"][(table["top_k"] > 0) | (table["top_p"] < 1)]):
            count = min(size, int(filtered.max())) if filtered.all() else size
            weights = weights * (scores >= _cutoff(scores, weights, count, top_k, column["top_p"]))
        cumulative = (weights * (weights >= column["min_p"][:, None])).cumsum(-1, dtype=torch.float64)
        drawn = (cumulative <= (column["uniform"] * cumulative[:, -1])[:, None]).sum(-1).clamp(max=size - 1)
        tokens = drawn.where(temperature > 0, tokens)
    tokens = tokens.where(column["token"] < 0, column["token"].long())
    sound = (logits[:, :size].amax(-1) < math.inf) & best.isfinite()
    columns = [tokens.where(sound, -1)[:, None], torch.zeros_like(tokens)[:, None]]
    if (most := sampling.alternatives(size)) >= 0:
        logprobs = logits.float().log_softmax(-1)
        columns[1:] = [logprobs.gather(1, tokens[:, None]), *logprobs[:, :size].topk(most)]
    result, ids = torch.cat([each.double() for each in columns], 1).cpu().numpy(), 2 + max(0, most)
    return SampledBatch(
        result[:, 0].astype(np.int32),
        result[:, 1].astype(np.float32),
        result[:, ids:].astype(np.int32),
        result[:, 2:ids].astype(np.float32),
    )


def _spread(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each entry of the rows' runs in a flat array: its row, its place in the run, and its place in the array."""
    counts = counts.astype(np.int64)
    rows = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return rows, within, starts.astype(np.int64)[rows] + within


def _bias(scores: Tensor, sampling: SamplingBatch) -> None:
    rows, _, at = _spread(sampling.table["biases"], sampling.table["bias_count"])
    if len(rows):
        places = torch.from_numpy(rows * scores.shape[1] + sampling.bias_ids[at]).to(scores.device)
        scores.view(-1)[places] += torch.from_numpy(sampling.bias_values[at]).to(scores.device)


def _penalize(scores: Tensor, sampling: SamplingBatch, column: dict[str, Tensor]) -> None:
    """transformers' repetition penalty counts the prompt; OpenAI's two penalties count only the answer."""
    rows, position, at = _spread(sampling.table["history"], sampling.table["length"])
    if not len(rows):
        return
    seen = torch.from_numpy(rows * scores.shape[1] + sampling.history[at]).to(scores.device)
    in_answer = torch.from_numpy(position >= sampling.table["prompt_length"][rows]).to(scores.device)
    places, inverse = seen.unique(return_inverse=True)
    counts, row = torch.bincount(inverse[in_answer], minlength=len(places)), places // scores.shape[1]
    repetition, x = column["repetition_penalty"][row].float(), scores.view(-1)[places]
    shift = (-column["presence_penalty"][row] - column["frequency_penalty"][row] * counts).where(counts > 0, 0)
    scores.view(-1)[places] = torch.where(x < 0, x * repetition, x / repetition) + shift.float()


def _mask(scores: Tensor, sampling: SamplingBatch) -> None:
    rows = np.flatnonzero(sampling.table["mask"] >= 0).tolist()
    if not rows:
        return
    words = torch.from_numpy(sampling.masks[sampling.table["mask"][rows].astype(np.int64)]).to(scores.device)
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
