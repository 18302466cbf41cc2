"""The scheduler and the cache manager under random traffic, over a model that checks all that it reads."""

import random

import pytest

from tests.engine.stand_in import engine_for, next_token, run_all, run_step, sequence
from tokenloom.engine.cache.manager import STATE_INTERVAL
from tokenloom.engine.sequence import Share
from tokenloom.kernels.step import BLOCK, Span
from tokenloom.sampling.sampler import Sampler

KINDS = {
    "full": {},
    "window": {"window": 20, "window_blocks": 9},
    "states": {"states": 25},
    "abridged states": {"states": 25, "abridges": True},
    "all": {"window": 5, "window_blocks": 30, "states": 60},
}


class MeddlingGuide:
    """By the length of the answer, it forces more tokens after the picked one, or puts another in its place."""

    finished = steered = False
    warnings = ()

    def __init__(self, budget):
        self.left = budget

    def begin(self):
        return []

    def mask(self):
        return None

    def masks(self, draft):
        return [None] * min(3, 1 + len(draft))

    def draft(self, most):
        return [0, 1, 2][:most] if self.left % 5 == 0 else []

    def may_stop(self, offset):
        return True

    def advance(self, token):
        tokens = {0: [token, 1, 2], 1: [(token + 1) % 3]}.get(self.left % 7, [token])[: self.left]
        self.left -= len(tokens)
        return tokens


def expected_tokens(prompt, max_length, guided):
    tokens, guide = list(prompt), MeddlingGuide(max_length)
    while len(tokens) < len(prompt) + max_length:
        tokens += guide.advance(next_token(tokens)) if guided else [next_token(tokens)]
    return tokens


def random_spans(rng, length):
    """Few kinds, so that prompts with the same tokens often differ only in them."""
    places = [(start, stop) for start, stop in ((3, 10), (12, 33), (40, 48)) if stop <= length and rng.random() < 0.15]
    return tuple(Span(*place, rng.random() < 0.5, digest=rng.choice([b"a", b"b"])) for place in places)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(16))
def test_over_random_arrivals_aborts_and_faults_nothing_is_misread_or_leaks_and_no_request_starves(seed, kind):
    rng = random.Random(f"{seed} {kind}")
    bidirectional = seed % 4 == 0 and kind == "full"
    engine = engine_for(
        blocks=rng.randint(7, 30),
        max_running=rng.randint(1, 8),
        step_tokens=rng.choice([1, 7, 64, 64]),
        draft_rows=rng.choice([0, 7]),
        prefix_cache=seed % 3 > 0,
        overlap=rng.random() < 0.5,
        rotary_switch=None if bidirectional else rng.choice([None, 50]),
        **KINDS[kind],
    )
    if seed % 2:  # a step of one sequence would end that sequence if it failed too often
        engine.model.failing = lambda chunks: (
            (len(chunks) > 1 or chunks[0].stop > chunks[0].start + 1) and rng.random() < 0.05
        )
    scheduler, live, tenants = engine.scheduler, {}, [Share(), Share()]
    texts = [rng.choices(range(3), k=70) for _ in range(3)]
    for step in range(20_000):
        if step < 150 and rng.random() < 0.2:
            prompt, length = rng.choice(texts)[: rng.choice([1, 16, 33, 48, 70])], rng.randint(1, 40)
            guide, logprobs = rng.choice([None, MeddlingGuide(length)]), rng.choice([-1, -1, 0])
            fields = {
                "adapter": rng.choice([0, 0, 1]),
                "priority": rng.choice([0, 0, 1]),
                "spans": (Span(0, len(prompt), two_way=True),) if bidirectional else random_spans(rng, len(prompt)),
            }
            new = sequence(prompt, length, guide=guide, sampler=Sampler(logprobs=logprobs), **fields)
            new.tenant_share = rng.choice([*tenants, new.tenant_share])
            engine.add(new)
            live[new] = expected_tokens(prompt, length, guide)
        if live and step < 150 and rng.random() < 0.04:
            engine.abort((gone := rng.choice(list(live))).id)
            del live[gone]
        for done in run_step(engine):
            assert done.tokens == live.pop(done)
        assert len(scheduler.running) <= scheduler.policy.max_running
        assert scheduler.cache.blocks.held == len({b for each in scheduler.running for b in each.allocation.blocks})
        if step >= 150 and engine.idle:
            break
    assert not live
    for pool in (scheduler.cache.blocks, scheduler.cache.window_blocks, scheduler.cache.states):
        assert (pool.held, pool.reserved) == (0, 0)
        assert sorted(pool.take() for _ in range(pool.size)) == list(range(pool.size))


def test_a_long_prompt_is_chunked_while_a_stream_gets_a_token_each_step():
    engine = engine_for(max_running=4, step_tokens=32)
    stream, long = sequence([0], 50), sequence([1] * 310)
    engine.add(stream)
    engine.add(long)
    for step in range(1, 11):
        run_step(engine)
        assert len(stream.tokens) == 1 + step
        assert long.done if step == 10 else long.allocation.computed == 31 * step


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    engine = engine_for(max_running=4, step_tokens=256)
    together = [sequence([1] * 48 + [0]), sequence([1] * 48 + [2]), sequence([1] * 48 + [0], salt="other")]
    together.append(sequence([1] * 48 + [0], adapter=1))
    assert run_all(engine, *together) == 1
    assert [each.stats.cached_tokens for each in together] == [0, 48, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
def test_parties_that_take_turns_at_a_long_shared_prefix_do_not_each_compute_it(kind):
    sizes = KINDS[kind] | ({"window_blocks": 99} if "window" in KINDS[kind] else {})
    engine = engine_for(blocks=400, max_running=6, step_tokens=100, **sizes)
    prefix = random.Random(0).choices(range(3), k=800)
    run_all(engine, *(sequence([*prefix, i % 3, i // 3]) for i in range(6)))
    assert sum(chunk.stop - chunk.start for step in engine.model.steps for chunk in step) < 1.3 * len(prefix)


def test_the_least_recently_used_prefix_is_evicted_first():
    engine = engine_for(blocks=5, max_running=1, step_tokens=256)

    def cached(token):
        run_all(engine, each := sequence([token] * 33))
        return each.stats.cached_tokens

    assert [cached(token) for token in (0, 1, 0, 2, 0, 1)] == [0, 0, 32, 0, 32, 0]


def test_at_8000_positions_a_windowed_layer_holds_its_window_and_the_next_turn_still_reuses_it():
    engine = engine_for(blocks=999, window=128, window_blocks=999, max_running=1, step_tokens=256)
    engine.model._check = lambda chunks: None  # too slow at this length
    first = sequence(random.Random(0).choices(range(3), k=8000), 100)
    engine.add(first)
    while len(first.tokens) < 8050:
        run_step(engine)
    assert engine.scheduler.cache.window_blocks.held * BLOCK <= 128 + 4 * BLOCK
    run_all(engine)
    assert len({block for _, block in engine.scheduler.cache.window_blocks.by_hash.items()}) * BLOCK < 1000
    run_all(engine, second := sequence([*first.tokens, 0, 1]))
    assert second.stats.cached_tokens == 8096


def test_a_recurrent_model_resumes_within_256_positions_of_any_place_and_at_the_end_of_an_answer():
    engine, text = engine_for(max_running=2, step_tokens=999, states=12), random.Random(0).choices(range(3), k=700)
    run_all(engine, first := sequence(text, 60))
    run_all(engine, turn := sequence([*first.tokens, 0, 1]))
    assert turn.stats.cached_tokens == 752
    forks = [sequence([*text[:500], (text[500] + 1) % 3, *[i] * 40]) for i in range(2)]
    for each in forks:
        run_all(engine, each)
    assert [each.stats.cached_tokens for each in forks] == [STATE_INTERVAL, 496]


@pytest.mark.parametrize(("users", "drafting"), [(1, True), (8, False)])
def test_drafts_fade_under_load(users, drafting):
    engine = engine_for(max_running=8, step_tokens=256, draft_rows=8)
    steps = run_all(engine, *(sequence([1] * 30, 12) for _ in range(users)))
    assert steps < 6 if drafting else steps == 12


def test_a_chunk_limit_that_a_failed_step_halved_grows_back():
    engine, failures = engine_for(max_running=1, step_tokens=16), iter([True, True])
    engine.model.failing = lambda chunks: next(failures, False)
    run_all(engine, sequence([1] * 400))
    sizes = [chunk.stop - chunk.start for (chunk,) in engine.model.steps]
    assert sizes[0] == 4 and sizes[-2] == 16


def test_a_lone_prompts_longer_step_that_fails_is_halved_too():
    engine, failures = engine_for(max_running=1, step_tokens=16, lone_tokens=32), []

    def failing(chunks):
        too_long = chunks[0].stop - chunks[0].start > 16
        failures.extend(chunks[:too_long])
        return too_long and len(failures) < 20

    engine.model.failing = failing
    run_all(engine, sequence([1] * 100))
    assert len(failures) == 1


def test_with_overlap_a_step_is_launched_on_placeholders_and_no_token_past_the_end_is_shown():
    engine, ended = engine_for(max_running=1, step_tokens=64, overlap=True), sequence([0] * 20, 50, end_tokens={1})
    engine.add(ended)
    assert engine.step() == [] and len(engine.model.steps) == 1
    outputs = [output for _ in range(6) for output in engine.step()]
    assert [token for output in outputs for token in output.token_ids] == [0, 0, 0, 1]
    assert outputs[-1].finish.usage.completion_tokens == 4
    assert len(engine.model.steps) == 5 and engine.idle


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("sizes", [{"states": 8}, {"window": 128, "window_blocks": 100}], ids=["states", "window"])
def test_the_end_of_the_user_s_turn_outlasts_a_long_run_of_tools_and_side_requests(sizes, overlap):
    engine, rng = engine_for(blocks=400, max_running=1, step_tokens=256, overlap=overlap, **sizes), random.Random(0)
    engine.model._check = lambda chunks: None  # too slow at this length
    # Its last block ends within the four tokens that open the answer.
    asked = rng.choices(range(3), k=2046)
    run_all(engine, turn := sequence([*asked, 0, 0, 0, 0], 20))
    for _ in range(12):
        read = len(turn.tokens)
        run_all(engine, sequence(rng.choices(range(3), k=500), 5))
        run_all(engine, turn := sequence(turn.tokens + rng.choices(range(3), k=200), 20, after_tool=True))
        assert turn.stats.cached_tokens > read - 4 * BLOCK
    run_all(engine, rewritten := sequence([*asked, 1, *turn.tokens[2100:]]))
    assert (rewritten.stats.cached_tokens, rewritten.stats.parted_at) == (2032, 2046)


def test_the_states_of_a_conversation_that_has_ended_make_way_for_shorter_ones():
    engine, rng = engine_for(blocks=999, max_running=1, step_tokens=256, states=6), random.Random(0)
    engine.model._check = lambda chunks: None
    run_all(engine, long := sequence(rng.choices(range(3), k=1500)))
    for _ in range(25):
        run_all(engine, sequence(rng.choices(range(3), k=300)))
    run_all(engine, again := sequence(long.tokens[:1500]))
    assert (again.stats.cached_tokens, again.stats.parted_at) == (0, 1500)


def test_blocks_that_are_computed_again_are_not_evicted_before_those_that_follow_them():
    engine = engine_for(blocks=12, max_running=1, step_tokens=256, states=20)
    for tokens in ([0] * 48 + [1] * 48, [0] * 48 + [2] * 49, [1] * 112):
        run_all(engine, sequence(tokens))
    run_all(engine, again := sequence([0] * 48 + [2] * 49))
    assert again.stats.cached_tokens == 80


def test_only_a_prompt_that_holds_up_nobody_and_is_not_scored_takes_longer_steps():
    def rows_of_steps(*sequences):
        engine = engine_for(max_running=4, step_tokens=32, lone_tokens=64)
        run_all(engine, *sequences)
        return [sum(chunk.stop - chunk.start for chunk in step) for step in engine.model.steps]

    assert rows_of_steps(sequence([1] * 150)) == [64, 64, 22]
    assert rows_of_steps(sequence([0], 2), sequence([1] * 150)) == [32, 32, 64, 24]
    assert max(rows_of_steps(sequence([1] * 150, score_prompt=True, sampler=Sampler(logprobs=0)))) == 32


def test_abridged_states_keep_to_the_last_slots_so_that_whole_ones_touch_fewer():
    engine = engine_for(max_running=4, step_tokens=32, states=90, abridges=True, draft_rows=12)
    run_all(engine, *(sequence([first] * 5, 40) for first in range(3)))
    saves = [(chunk.is_abridged(n), slot) for step in engine.model.steps for chunk in step for n, slot in chunk.saves]
    whole, abridged = ({slot for is_abridged, slot in saves if is_abridged == kind} for kind in (False, True))
    assert max(whole) < 12 and min(abridged) >= 60
