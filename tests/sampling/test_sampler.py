"""Sampled frequencies, against the distribution that transformers' own processors give."""

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

from tests.kernels.on_tensors import OnTensors
from tests.tiny import byte_tokenizer
from tokenloom.engine.intake import Intake
from tokenloom.engine.request import Request
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.reference import ReferenceKernels
from tokenloom.sampling.sampler import SamplingBuilder, uniforms
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

WIDTH, PROMPT, ANSWER, DRAWS = 30, [0, 1], [2, 2, 3], 3000


def openai_penalties(presence, frequency):
    counts = torch.bincount(torch.tensor(ANSWER), minlength=WIDTH)
    return lambda ids, scores: scores - presence * (counts > 0) - frequency * counts


CASES = [
    ({"do_sample": True}, []),
    ({"temperature": 0.6}, [transformers.TemperatureLogitsWarper(0.6)]),
    ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
    ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
    ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
    ({"filter_thres": 0.75}, [transformers.TopKLogitsWarper(7)]),
    ({"do_sample": True, "repetition_penalty": 1.8}, [transformers.RepetitionPenaltyLogitsProcessor(1.8)]),
    ({"do_sample": True, "presence_penalty": -0.5, "frequency_penalty": 0.9}, [openai_penalties(-0.5, 0.9)]),
    (
        {"logit_bias": {1: 2.5}, "repetition_penalty": 1.5, "temperature": 2, "top_k": 12, "top_p": 0.8, "min_p": 0.4},
        [
            transformers.SequenceBiasLogitsProcessor([[[1], 2.5]]),
            transformers.RepetitionPenaltyLogitsProcessor(1.5),
            transformers.TemperatureLogitsWarper(2.0),
            transformers.TopKLogitsWarper(12),
            transformers.TopPLogitsWarper(0.8),
            transformers.MinPLogitsWarper(0.4),
        ],
    ),
]


@pytest.mark.parametrize("name", ["reference", *instruction_sets()])
@pytest.mark.parametrize(("fields", "processors"), CASES, ids=["+".join(fields) for fields, _ in CASES])
def test_sampled_frequencies_fit_the_expected_distribution(name, fields, processors):
    cpu = torch.device("cpu")
    kernels = ReferenceKernels(cpu, torch.float32) if name == "reference" else OnTensors(name, torch.float32, 2)
    torch.manual_seed(0)
    scores = logits = torch.cat([torch.tensor([2, -1, 1.5, 1]), torch.randn(WIDTH - 4)])[None]
    for processor in processors:
        scores = processor(torch.tensor([PROMPT + ANSWER]), scores)
    expected = scores[0].double().softmax(-1).numpy() * DRAWS

    intake = Intake(Vocabulary(adopt(byte_tokenizer()), WIDTH), 99, bidirectional=False)
    samplers = [intake.prepare(Request(prompt=PROMPT, seed=seed, **fields)).sampler for seed in range(DRAWS)]
    draws = SamplingBuilder()
    for sampler in samplers:
        draws.sample(sampler, PROMPT + ANSWER[:1], len(PROMPT), draft=ANSWER[1:])
    counts = np.bincount(kernels.sample(logits.repeat(DRAWS, 1), WIDTH, draws.build())().tokens, minlength=WIDTH)
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 0.001


def test_random_numbers_are_uniform_and_unrelated_across_neighbouring_seeds_and_positions():
    numbers = np.array([uniforms(seed, 0, 100) for seed in range(100)])
    assert len(np.unique(numbers)) == numbers.size
    assert stats.kstest(numbers.ravel(), "uniform").pvalue > 0.001
    for lines in (numbers, numbers.T):
        assert stats.pearsonr(lines[1:].ravel(), lines[:-1].ravel()).pvalue > 0.001
