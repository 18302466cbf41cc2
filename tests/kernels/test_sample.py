"""Every implementation of a draw, against the definitions written out with a sort."""

import math
import random

import numpy as np
import pytest
import torch

from tests.kernels.on_tensors import OnTensors
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.sampling import SamplingBatch, SamplingRow


@pytest.fixture(params=["reference", *instruction_sets()])
def sample(request):
    reference = request.param == "reference"
    kernels = (
        ReferenceKernels(torch.device("cpu"), torch.float32)
        if reference
        else OnTensors(request.param, torch.float32, 2)
    )
    return lambda logits, size, rows, **arrays: kernels.sample(logits, size, SamplingBatch.of(rows, **arrays))()


def bitmask(allowed):
    return np.packbits(np.pad(allowed, (0, -len(allowed) % 32)), bitorder="little").view(np.int32)


def probabilities(row, draw, allowed, biases, history):
    x = row.double().numpy().copy()
    for token, bias in biases.items():
        x[token] += bias
    for token in set(history):
        x[token] *= draw.repetition_penalty if x[token] < 0 else 1 / draw.repetition_penalty
        if count := history[draw.prompt_length :].count(token):
            x[token] -= draw.presence_penalty + count * draw.frequency_penalty
    x[~allowed] = -math.inf
    if not draw.temperature:
        return np.arange(len(x)) == x.argmax()
    p = np.exp((x - x.max()) / draw.temperature)
    order = np.argsort(-p)
    p[order[draw.top_k or len(p) :]] = 0
    before = np.cumsum(p[order]) - p[order]
    p[order[1:][before[1:] >= draw.top_p * p.sum()]] = 0
    p[p < draw.min_p * p.max()] = 0
    return p / p.sum()


@pytest.mark.parametrize(("width", "size"), [(5, 3), (300, 257), (5003, 5003)])
def test_a_draw_lands_where_its_random_number_falls(sample, width, size):
    rng = random.Random(0)
    torch.manual_seed(0)
    logits = 3 * torch.randn(200, width)
    logits[:, size:] = 50  # padding that would win if it could
    draws, expected = [], []
    arrays = {"history": [], "bias_ids": [], "bias_values": [], "masks": []}
    for row in logits:
        allowed = np.array([i == 1 or rng.random() < 0.3 for i in range(size)]) | (rng.random() < 0.6)
        biases = {token: rng.uniform(-9, 9) for token in rng.sample(range(size), rng.choice([0, 3]))}
        history = rng.choices(row[:size].topk(3).indices.tolist() + list(biases), k=rng.choice([0, 6]))
        draw = SamplingRow(
            biases=len(arrays["bias_ids"]),
            bias_count=len(biases),
            history=len(arrays["history"]),
            length=len(history),
            prompt_length=rng.randint(0, len(history)),
            repetition_penalty=rng.uniform(0.5, 2),
            presence_penalty=rng.uniform(-2, 2),
            frequency_penalty=rng.uniform(-2, 2),
            mask=-1 if allowed.all() else len(arrays["masks"]),
            temperature=rng.choice([0, 0.01, 0.7, 1, 3]),
            top_k=rng.choice([0, 0, 1, 2, min(40, size - 1), size - 1]),
            top_p=rng.choice([1, 1, 0, 0.5, 0.95]),
            min_p=rng.choice([0, 0, 0.05, 1]),
            uniform=rng.choice([0, 1 - 2**-53, *(rng.random() for _ in range(8))]),
        )
        draws.append(draw)
        expected.append(probabilities(row[:size], draw, allowed, biases, history))
        for name, values in zip(arrays, (history, biases, biases.values(), [bitmask(allowed)]), strict=True):
            arrays[name] += values
    before = logits.clone()
    for draw, p, token in zip(draws, expected, sample(logits, size, draws, **arrays).tokens, strict=True):
        assert p[token] > 0
        assert p[:token].sum() - 1e-4 <= draw.uniform <= p[: token + 1].sum() + 1e-4
    assert logits.equal(before)


def test_log_probabilities_are_those_of_the_unedited_row(sample):
    torch.manual_seed(0)
    logits = 3 * torch.randn(3, 1000)
    only_seven = bitmask(np.arange(1000) == 7)
    draws = [
        SamplingRow(token=5, logprobs=0),
        SamplingRow(mask=0, temperature=0.5, logprobs=20),
        SamplingRow(logprobs=3),
    ]
    result = sample(logits, 990, draws, masks=[only_seven])
    picks = [result.token(row, draw.logprobs) for row, draw in enumerate(draws)]
    assert [pick.token for pick in picks] == [5, 7, logits[2, :990].argmax()]
    for draw, pick, row in zip(draws, picks, logits.double().log_softmax(-1), strict=True):
        best = row[:990].topk(draw.logprobs)
        assert pick.logprob == pytest.approx(row[pick.token].item(), abs=1e-5)
        assert [token for token, _ in pick.top] == best.indices.tolist()
        assert [logprob for _, logprob in pick.top] == pytest.approx(best.values.tolist(), abs=1e-5)
    assert picks[2].top[0] == (picks[2].token, picks[2].logprob)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_or_allows_nothing_fails_alone(sample, temperature):
    logits = torch.zeros(5, 100)
    logits[:, 3] = 90
    logits[0, 98], logits[1, 50], logits[2, 9], logits[4, 60] = math.nan, math.inf, math.nan, -math.inf
    masks = [bitmask(np.arange(100) == 3), bitmask(np.zeros(100, bool))]
    draws = [
        SamplingRow(mask=mask, temperature=temperature, top_p=0.9, uniform=0.5, logprobs=2)
        for mask in (-1, -1, 0, 1, -1)
    ]
    assert sample(logits, 100, draws, masks=masks).tokens.tolist() == [-1, -1, -1, -1, 3]
