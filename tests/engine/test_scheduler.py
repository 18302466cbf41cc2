"""The scheduler under random traffic, over a stand-in cache whose every slot records what it was computed from."""

import random

import pytest

from tokenloom.engine.scheduler import Policy, Scheduler
from tokenloom.engine.sequence import Sequence
from tokenloom.kernels.step import BLOCK, Pick

PIECES = [b"a", b"b", b"c"]


def sequence(tokens, max_length=1, **fields):
    return Sequence(tokens=list(tokens), max_length=max_length, pieces=PIECES, **fields)


def next_token(tokens):
    return (tokens[-1] + (len(tokens) % 23 == 0)) % 3  # long runs, so that drafts are mostly right


def run_step(scheduler, cache, failing=None):
    """Returns the sequences that finished."""

    def slot(chunk, position):
        return chunk.blocks[position // BLOCK], position % BLOCK

    def content(sequence, chunk, position):
        return sequence.salt, chunk.prefix, tuple(chunk.tokens[: max(position + 1, chunk.prefix)])

    finished = []
    for each, chunk in scheduler.next_batch():
        if not each.blocks:
            continue
        if failing and failing():
            scheduler.retract(each)
            continue
        assert chunk.start < chunk.stop >= chunk.prefix
        cache |= {slot(chunk, p): content(each, chunk, p) for p in range(chunk.start, chunk.stop)}
        assert all(cache[slot(chunk, p)] == content(each, chunk, p) for p in range(chunk.stop))
        ends = range(chunk.stop - chunk.outputs + 1, chunk.stop + 1)
        each.advance(chunk, [Pick(next_token(chunk.tokens[:end])) for end in ends])
        if each.done:
            scheduler.remove(each)
            finished.append(each)
    return finished


@pytest.mark.parametrize("seed", range(24))
def test_over_random_arrivals_and_aborts_no_block_leaks_and_no_request_starves(seed):
    rng = random.Random(seed)
    bidirectional = seed % 4 == 0
    policy = Policy(
        blocks=rng.randint(7, 20),
        max_running=rng.randint(1, 8),
        step_tokens=rng.choice([1, 7, 64]),
        draft_rows=rng.choice([0, 7]),
        prefix_cache=seed % 3 > 0,
        chunkable=not bidirectional,
    )
    scheduler, cache, live = Scheduler(policy), {}, {}
    texts = [rng.choices(range(3), k=70) for _ in range(3)]
    for step in range(20_000):
        if step < 300 and rng.random() < 0.2:
            prompt, salt = rng.choice(texts)[: rng.choice([1, 16, 33, 48, 70])], rng.choice(["", "x"])
            new = sequence(prompt, rng.randint(1, 40), salt=salt, bidirectional=bidirectional)
            scheduler.waiting.append(new)
            live[new] = prompt
        if live and step < 300 and rng.random() < 0.04:
            scheduler.remove(gone := rng.choice(list(live)))
            del live[gone]
        for done in run_step(scheduler, cache, lambda: seed % 2 and rng.random() < 0.01):
            expected = live.pop(done)
            for _ in range(done.max_length):
                expected.append(next_token(expected))
            assert done.tokens == expected
        assert len(scheduler.running) <= policy.max_running
        assert scheduler.pool.held == len({block for each in scheduler.running for block in each.blocks})
        if step >= 300 and not live:
            break
    assert not live
    assert sorted(scheduler.pool.acquire((), policy.blocks)) == list(range(policy.blocks))


def test_a_long_prompt_is_chunked_while_a_stream_gets_a_token_each_step():
    scheduler, cache = Scheduler(Policy(blocks=99, max_running=4, step_tokens=32)), {}
    stream, long = sequence([0], 50), sequence([1] * 310)
    scheduler.waiting += [stream, long]
    for step in range(1, 11):
        run_step(scheduler, cache)
        assert len(stream.tokens) == 1 + step
        assert long.done if step == 10 else long.computed == 31 * step


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    scheduler = Scheduler(Policy(blocks=99, max_running=4, step_tokens=256))
    together = [sequence([1] * 48 + [0]), sequence([1] * 48 + [2]), sequence([1] * 48 + [0], salt="other")]
    scheduler.waiting += together
    assert run_step(scheduler, {}) == together
    assert [each.cached_tokens for each in together] == [0, 48, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    scheduler, cache = Scheduler(Policy(blocks=5, max_running=1, step_tokens=256)), {}

    def cached(token):
        scheduler.waiting.append(sequence([token] * 33))
        return run_step(scheduler, cache)[0].cached_tokens

    assert [cached(token) for token in (0, 1, 0, 2, 0, 1)] == [0, 0, 32, 0, 32, 0]


@pytest.mark.parametrize(("users", "drafting"), [(1, True), (8, False)])
def test_drafts_fade_under_load(users, drafting):
    scheduler, cache = Scheduler(Policy(blocks=99, max_running=8, step_tokens=256, draft_rows=8)), {}
    scheduler.waiting += [sequence([1] * 30, 12) for _ in range(users)]
    steps = next(step for step in range(1, 99) if run_step(scheduler, cache))
    assert steps < 6 if drafting else steps == 12
