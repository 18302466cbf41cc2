import math

import numpy as np
import pytest
import torch

from tests.gpu.cards import DEVICE, make_card
from tokenloom.kernels import reference_sampler
from tokenloom.kernels.cuda import sampler
from tokenloom.kernels.step import Draw

WIDTH, SIZE = 700, 650


@pytest.fixture(autouse=True)
def several_spans_in_a_row(monkeypatch):
    monkeypatch.setattr(sampler, "SPAN", 256)


def sample(logits, draws):
    return sampler.sample(make_card(), logits.to(DEVICE), SIZE, draws)


def only(*tokens):
    bits = np.zeros(32 * math.ceil(WIDTH / 32), np.uint8)
    bits[list(tokens)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def random_case(seed, count):
    random = np.random.default_rng(seed)
    logits = torch.tensor(random.normal(size=(count, WIDTH)) * 3, dtype=torch.float32)
    logits[::3] -= 100  # as GPT-2's are
    draws = []
    for _ in range(count):
        fields = {"uniform": random.random(), "logprobs": int(random.choice([-1, 0, 3]))}
        edited = int(random.choice([1, 20, 400]))
        options = [
            {"mask": only(*random.permutation(SIZE)[: random.choice([2, 300])])},
            {
                "edit_ids": random.permutation(SIZE)[:edited].astype(np.int32),
                "edits": random.uniform(0.5, 2, (edited, 3)).astype(np.float32),
            },
            {"top_k": int(random.choice([1, 5, 100]))},
            {"top_p": float(random.choice([0, 0.3, 0.9]))},
            {"min_p": float(random.choice([0.02, 1]))},
        ]
        for option in options:
            fields |= option if random.random() < 0.4 else {}
        draw = Draw(temperature=float(random.choice([0, 0.6, 1, 3])), **fields)
        draws.append(draw if random.random() < 0.9 else Draw(int(random.integers(SIZE)), logprobs=2))
    return logits, draws


def test_any_mix_of_draws_matches_the_reference():
    logits, draws = random_case(0, 48)
    on_card = logits.to(DEVICE, copy=True)
    for got, expected in zip(sample(on_card, draws), reference_sampler.sample(logits, SIZE, draws), strict=True):
        assert got.token == expected.token
        assert got.logprob == pytest.approx(expected.logprob, abs=1e-4)
        assert list(dict(got.top)) == list(dict(expected.top))
        assert dict(got.top) == pytest.approx(dict(expected.top), abs=1e-4)
    assert on_card.cpu().equal(logits)


def test_a_draw_is_bit_equal_alone_and_among_others():
    logits, draws = random_case(1, 8)
    assert sample(logits, draws) == [sample(row[None], [draw])[0] for row, draw in zip(logits, draws, strict=True)]


def test_ties_go_to_the_lowest_id_and_filters_keep_them_all():
    logits = torch.full((4, WIDTH), -9.0)
    logits[:, [5, 261, 600]] = torch.tensor([0.0, -0.0, 0.0])
    logits[:, SIZE] = 1  # padding, which has no text
    last = 1 - 2**-53
    draws = [Draw(logprobs=4), Draw(temperature=1, top_k=1, uniform=last)]
    draws += [Draw(temperature=1, top_p=0.1, uniform=0.5), Draw(temperature=1, top_k=2, uniform=0)]
    picks = sample(logits, draws)
    assert [pick.token for pick in picks] == [5, 600, 261, 5]
    assert list(dict(picks[0].top)) == [5, 261, 600, 0]


def test_a_row_that_is_not_finite_or_allows_nothing_fails_alone():
    logits = torch.zeros(6, WIDTH)
    logits[0, 300], logits[1, 7], logits[2], logits[3, 2] = math.nan, math.inf, -math.inf, math.nan
    draws = [Draw(mask=only(1)), Draw(temperature=1), Draw(), Draw(4, logprobs=1), Draw(mask=only(SIZE))]
    picks = sample(logits, [*draws, Draw(mask=only(31, 649), temperature=1, top_k=9, uniform=0.9)])
    assert [pick.token for pick in picks] == [-1, -1, -1, -1, -1, 649]
