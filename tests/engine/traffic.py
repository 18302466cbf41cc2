"""Requests of every style, and what must not differ between two answers to one."""

import random

from tests.tiny import generate

PLAIN = {"prefix_cache": False, "speculation": False, "threads": 1}
SCORED = {"logprobs": True, "top_logprobs": 2}
STYLES = [
    SCORED,
    SCORED | {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
    SCORED | {"logit_bias": {"70": 12, "71": 12}, "do_sample": True},  # repeats itself, so sampled drafts come true
    SCORED | {"top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
    SCORED | {"regex": r"It is [a-z]{3,30}, (yes|no)\.", "min_p": 0.02},
    SCORED | {"prompt_logprobs": True},
    {"logit_bias": {"70": 12, "71": 12}, "do_sample": True, "stop": "ghhg", "presence_penalty": 0.1},
    {"regex": r"[a-c]{4,9}( and [a-c]{4,9})+", "do_sample": True},
]


def traffic(count, words):
    rng = random.Random(0)
    preamble = " ".join(rng.choices(["river", "stone", "market", "winter"], k=words))
    return [
        {"prompt": preamble[: rng.choice([9, 60, None])] + f" {i}", "max_length": rng.randint(20, 40), "seed": i}
        | STYLES[i % len(STYLES)]
        for i in range(count)
    ]


def bits(outputs):
    assert not any(output.error for output in outputs)
    return [
        (each.token_ids, each.text, each.scores, each.prompt_scores, each.finish.usage.completion_tokens)
        for each in outputs
    ]


def one_by_one(runtime, requests):
    return [generate(runtime, [request])[0] for request in requests]


def count_steps(runtime):
    steps = []
    runtime.worker.on_step = steps.append
    return steps
