"""A session's saved recurrent states weigh no more than its keys and values, and still serve its next turn."""

import random

import pytest

from tests.engine.stand_in import engine_for, run_all, sequence
from tokenloom.kernels.cache import CacheLayout
from tokenloom.kernels.step import BLOCK

QWEN = CacheLayout(token_bytes=20_480, state_bytes=65_863_680)  # Qwen3.5-35B-A3B


def engine_of(step_tokens=256, **policy):
    sizes = {"blocks": 9000, "states": 400, "state_tokens": QWEN.state_tokens}
    engine = engine_for(max_running=1, step_tokens=step_tokens, **sizes, **policy)
    engine.model._check = lambda chunks: None  # too slow at these lengths
    return engine


def cached(engine, tokens, length=1, **fields):
    run_all(engine, each := sequence(tokens, length, **fields))
    return each.stats.cached_tokens


@pytest.mark.parametrize("step_tokens", [256, 4096])
def test_a_prompt_of_60000_tokens_keeps_states_closer_together_towards_its_end(step_tokens):
    engine, text = engine_of(step_tokens), random.Random(0).choices(range(3), k=60_000)
    cached(engine, text, 40)
    states = engine.scheduler.cache.states
    assert len(states.by_hash) * QWEN.state_bytes <= len(text) * QWEN.token_bytes
    assert states.size - states.untouched <= len(states.by_hash) + 6  # pages that were ever written stay in memory
    lost = [place - cached(engine, [*text[:place], 9, 9]) for place in (59_990, 57_000, 30_000)]
    assert lost[0] <= 2 * BLOCK and lost[1] < 4200 and lost[2] < 8200


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("rewrites_answers", [False, True])
def test_a_long_session_stays_within_the_bound_at_every_turn(overlap, rewrites_answers):
    engine, rng = engine_of(overlap=overlap), random.Random(0)
    run_all(engine, turn := sequence(rng.choices(range(3), k=14_000), 50))
    for number in range(30):
        kept = turn.prompt_length if rewrites_answers else len(turn.tokens)
        prompt = [*turn.tokens[:kept], 9, *rng.choices(range(3), k=300)]
        run_all(engine, turn := sequence(prompt, 50, after_tool=number % 5 > 0))
        assert turn.stats.cached_tokens >= kept - 2 * BLOCK
        assert len(engine.scheduler.cache.states.by_hash) * QWEN.state_bytes <= len(turn.tokens) * QWEN.token_bytes


@pytest.mark.parametrize("question", [5, 200])
def test_chats_that_grow_leave_the_state_at_the_end_of_the_system_prompt_that_they_share(question):
    engine, rng = engine_of(), random.Random(0)
    system = rng.choices(range(3), k=1000)
    chats = [sequence([*system, *[3 + i] * question], 40) for i in range(3)]
    for each in chats:
        run_all(engine, each)
    for turn in chats[1:]:
        for _ in range(6):
            read = len(turn.tokens)
            run_all(engine, turn := sequence(turn.tokens + rng.choices(range(3), k=300), 40))
            assert turn.stats.cached_tokens >= read - 2 * BLOCK
    assert cached(engine, [*system, *[9] * question]) >= len(system) - 2 * BLOCK
