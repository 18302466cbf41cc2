import math

import numpy as np
import pytest
import torch

from tests.gpu.cards import DEVICE, make_card
from tokenloom.kernels.cuda import sampler
from tokenloom.kernels.cuda.tuned import Tuned
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.kernels.sampling import SamplingBatch, SamplingRow, placeholder
from tokenloom.kernels.step import Chunk, Step

WIDTH, SIZE = 700, 650


@pytest.fixture(autouse=True)
def several_spans_in_a_row(monkeypatch):
    monkeypatch.setattr(sampler, "SPAN", 256)


def sample(logits, rows, kernels=None, **arrays):
    """Each row's pick, with only what the row asked for."""
    kernels = kernels or Tuned(make_card(), torch.float32, False)
    picks = kernels.sample(logits.to(DEVICE), SIZE, SamplingBatch.of(rows, **arrays))()
    scored = [draw.logprobs >= 0 and token >= 0 for draw, token in zip(rows, picks.tokens, strict=True)]
    return [picks.token(i, rows[i].logprobs) if scored[i] else (picks.tokens[i], 0, []) for i in range(len(rows))]


def only(*tokens):
    bits = np.zeros(32 * math.ceil(WIDTH / 32), np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def random_case(seed, count):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(size=(count, WIDTH)) * 3, dtype=torch.float32)
    logits[::3] -= 100  # as GPT-2's are
    logits[::4, 32:44] += 7  # likely tokens are often neighbours
    logits[::5] = logits[::5].round()
    arrays = {
        "history": random.integers(SIZE, size=400),
        "bias_ids": random.permutation(SIZE)[:400],
        "bias_values": random.normal(size=400) * 3,
        "masks": [only(*random.permutation(SIZE)[:allowed]) for allowed in (2, 300)],
    }
    rows = []
    for _ in range(count):
        fields = {"uniform": random.random(), "logprobs": int(random.choice([-1, 0, 3]))}
        length = int(random.choice([1, 20, 390]))
        penalties = dict(zip(("repetition", "presence", "frequency"), random.uniform(0.5, 2, 3), strict=True))
        options = [
            {"mask": random.integers(2)},
            {"biases": 7, "bias_count": random.choice([1, 300])},
            {"history": 3, "length": length, "prompt_length": length // 3}
            | {f"{name}_penalty": value for name, value in penalties.items()},
            {"top_k": random.choice([1, 5, 100])},
            {"top_p": random.choice([0, 0.3, 0.9])},
            {"min_p": random.choice([0.02, 1])},
        ]
        for option in options:
            fields |= option if random.random() < 0.4 else {}
        draw = SamplingRow(temperature=random.choice([0, 0.6, 1, 3]), **fields)
        rows.append(draw if random.random() < 0.9 else SamplingRow(random.integers(SIZE), logprobs=2))
    return logits, rows, arrays


def assert_same_picks(ours, theirs):
    for (token, logprob, top), expected in zip(ours, theirs, strict=True):
        assert token == expected[0]
        assert logprob == pytest.approx(expected[1], abs=1e-4)
        assert [score for _, score in top] == pytest.approx([score for _, score in expected[2]], abs=1e-4)


def test_any_mix_of_draws_matches_the_reference():
    logits, rows, arrays = random_case(0, 60)
    on_card = logits.to(DEVICE, copy=True)
    picks = sample(on_card, rows, **arrays)
    assert_same_picks(picks, sample(logits, rows, ReferenceKernels(DEVICE, torch.float32), **arrays))
    for row, (_, _, top) in zip(logits, picks, strict=True):
        assert list(dict(top)) == row[:SIZE].argsort(descending=True, stable=True)[: len(top)].tolist()
    assert on_card.cpu().equal(logits)


def test_a_draw_is_bit_equal_alone_and_among_others():
    logits, rows, arrays = random_case(1, 6)
    alone = [sample(row[None], [draw], **arrays)[0] for row, draw in zip(logits, rows, strict=True)]
    assert sample(logits, rows, **arrays) == alone


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all():
    logits = torch.full((4, WIDTH), -9.0)
    logits[:, [5, 261, 600]] = torch.tensor([0.0, -0.0, 0.0])
    logits[:, SIZE] = 1  # padding, which has no text
    last = 1 - 2**-53
    rows = [SamplingRow(logprobs=6), SamplingRow(temperature=1, top_k=1, uniform=last)]
    rows += [SamplingRow(temperature=1, top_p=0.1, uniform=0.5), SamplingRow(temperature=1, top_k=2, uniform=0)]
    picks = sample(logits, rows)
    assert [pick[0] for pick in picks] == [5, 600, 261, 5]
    assert list(dict(picks[0].top)) == [5, 261, 600, 0, 1, 2]


def test_a_row_that_is_not_finite_or_allows_nothing_fails_alone():
    logits = torch.zeros(6, WIDTH)
    logits[0, 300], logits[1, 7], logits[2], logits[3, 2] = math.nan, math.inf, -math.inf, math.nan
    rows = [
        SamplingRow(mask=0),
        SamplingRow(temperature=1),
        SamplingRow(),
        SamplingRow(4, logprobs=1),
        SamplingRow(mask=1),
    ]
    rows += [SamplingRow(mask=2, temperature=1, top_k=9, uniform=0.9)]
    picks = sample(logits, rows, masks=[only(1), only(SIZE), only(31, 649)])
    assert [pick[0] for pick in picks] == [-1, -1, -1, -1, -1, 649]


def test_a_placeholder_becomes_the_token_that_the_latest_draw_picked_or_0():
    ops, logits = Tuned(make_card(), torch.float32, False), torch.eye(3, WIDTH).roll(40, 1)
    logits[1] = math.nan
    sample(logits, [SamplingRow(logprobs=2)] * 3, ops)
    tokens = [placeholder(2), 7, placeholder(1), placeholder(0)]
    assert ops.upload(Step([Chunk(0, tokens, 0, 4, [0])])).tokens.tolist() == [42, 7, 0, 40]
