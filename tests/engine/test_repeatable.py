"""On the C kernels, nothing but a request itself changes a bit of its answer."""

import random

import pytest

from tests.tiny import SMOLLM2, generate
from tokenloom.kernels.cpu import instruction_sets

PLAIN = {"prefix_cache": False, "speculation": False, "threads": 1}


def traffic(count, words):
    rng = random.Random(0)
    preamble = " ".join(rng.choices(["river", "stone", "market", "winter"], k=words))
    styles = [
        {},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
        {"logit_bias": {"70": 12, "71": 12}, "do_sample": True},  # repeats itself, so sampled drafts come true
        {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"regex": r"It is [a-z]{3,30}, (yes|no)\.", "min_p": 0.02},
        {"prompt_logprobs": True},
    ]
    shared = {"logprobs": True, "top_logprobs": 2}
    return [
        {"prompt": preamble[: rng.choice([9, 60, None])] + f" {i}", "max_length": rng.randint(20, 40), "seed": i}
        | shared
        | styles[i % len(styles)]
        for i in range(count)
    ]


def bits(outputs):
    assert not any(output.error for output in outputs)
    return [(output.token_ids, output.text, output.scores, output.prompt_scores) for output in outputs]


def one_by_one(runtime, requests):
    return [generate(runtime, [request])[0] for request in requests]


def count_steps(runtime):
    steps = []
    runtime.worker.on_step = steps.append
    return steps


@pytest.mark.parametrize("kernels", instruction_sets() or ["the extension is missing"])
@pytest.mark.parametrize(
    "precision", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str
)
def test_an_answer_is_bit_equal_alone_crowded_cached_preempted_and_speculated(load, tiny_llama, kernels, precision):
    def runtime(**settings):
        return load(tiny_llama, kernels=kernels, **precision, **settings)

    requests, plain = traffic(16, 90), runtime(**PLAIN)
    plain_steps = count_steps(plain)
    alone = bits(one_by_one(plain, requests))

    crowded = runtime(threads=3, step_tokens=37)
    assert bits(generate(crowded, requests)) == alone
    again = generate(crowded, requests)
    assert bits(again) == alone
    assert max(output.finish.usage.cached_tokens for output in again) > 512

    cramped = runtime(threads=2, cache_tokens=700, prefix_cache=False)
    assert bits(generate(cramped, requests)) == alone
    assert cramped.worker.engine.preemptions

    speculating = runtime(threads=2, prefix_cache=False)
    steps = count_steps(speculating)
    assert bits(one_by_one(speculating, requests)) == alone
    assert len(steps) < len(plain_steps)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_real_model_is_bit_equal_alone_and_in_a_full_batch(load, quantize):
    requests = traffic(16, 40)
    alone = bits(one_by_one(load(SMOLLM2, quantize=quantize, **PLAIN), requests[:6]))
    assert bits(generate(load(SMOLLM2, quantize=quantize, threads=2), requests))[:6] == alone
