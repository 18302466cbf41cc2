"""Fair shares, counted in steps."""

from collections import Counter

import pytest

from tests.engine.stand_in import engine_for, run_all, run_step, sequence
from tokenloom.engine.sequence import Share
from tokenloom.engine.worker import Worker
from tokenloom.errors import OverloadedError


def request(engine, tenant, prompts, max_length=1, **fields):
    """One request with a sequence for each prompt. No tenant makes it a tenant of its own."""
    shares, sequences = (
        (tenant or Share(keyless=True), Share()),
        [sequence(prompt, max_length, **fields) for prompt in prompts],
    )
    for each in sequences:
        each.tenant_share, each.request_share = shares
        engine.add(each)
    return sequences


def distinct(number, length):
    return [number // 3**i % 3 for i in range(6)] + [1] * (length - 6)


def steps_to_first_token(engine, short):
    for step in range(1, 999):
        run_step(engine)
        if short.answer.length:
            return step
    raise AssertionError("It starved.")


HOGS = {
    "a long prompt": lambda engine, key: request(engine, key, [[1] * 1500], 5),
    "a prompt that fills the cache": lambda engine, key: request(engine, key, [[1] * 3170], 5),
    "128 choices": lambda engine, key: request(engine, key, [[1] * 40] * 128, 12),
    "128 choices of a long prompt": lambda engine, key: request(engine, key, [[1] * 900] * 128, 3),
    "long prompts": lambda engine, key: request(engine, key, [distinct(i, 400) for i in range(20)], 3),
    "a full queue": lambda engine, key: [
        each for i in range(100) for each in request(engine, key or engine.one_key, [distinct(i, 30)], 12)
    ],
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("whose", ["another key", "the same key", "no key"])
@pytest.mark.parametrize(("max_running", "step_tokens"), [(4, 64), (64, 64), (64, 256)])
@pytest.mark.parametrize("hog", HOGS)
def test_a_short_request_has_its_first_token_within_three_steps_and_the_long_work_finishes(
    hog, max_running, step_tokens, whose, overlap
):
    if (hog, whose) == ("a full queue", "the same key"):
        whose = "another key"  # among one key's equal requests, the earlier ones go first
    engine = engine_for(blocks=200, max_running=max_running, step_tokens=step_tokens, overlap=overlap)
    engine.model._check, engine.one_key = lambda chunks: None, Share()
    key = None if whose == "no key" else Share()
    long = HOGS[hog](engine, key)
    for _ in range(5):
        run_step(engine)
    (short,) = request(engine, key if whose == "the same key" else None, [[2] * 30], 2)
    assert steps_to_first_token(engine, short) <= 3
    assert all(sum(chunk.stop - chunk.start for chunk in step) <= step_tokens for step in engine.model.steps)
    run_all(engine)
    assert all(each.done for each in long)


def test_a_key_that_is_alone_gets_the_whole_machine_and_two_keys_get_half_each():
    engine, keys = engine_for(blocks=999, max_running=8, step_tokens=64), (Share(), Share())
    request(engine, keys[0], [[0]] * 20, 100)
    run_step(engine)
    assert keys[0].running == engine.step_rows == 8
    for _ in range(20):
        request(engine, keys[1], [[1]], 100)
    run_step(engine)
    assert (keys[0].running, keys[1].running) == (4, 4)
    for _ in range(50):
        run_step(engine)
    assert engine.preemptions == 4


def test_a_key_with_many_prompts_gets_no_more_of_the_steps_than_a_key_with_one():
    engine, many, one = engine_for(blocks=999, max_running=8, step_tokens=32), Share(), Share()
    owners = {each.id: many for i in range(5) for each in request(engine, many, [distinct(i, 700)])}
    owners[request(engine, one, [[2] * 700])[0].id] = one
    for _ in range(20):
        run_step(engine)
    tokens = Counter()
    for (chunk,) in engine.model.steps:
        tokens[owners[chunk.sequence]] += chunk.stop - chunk.start
    assert tokens[many] == tokens[one] == 320


def test_a_flood_of_short_requests_does_not_starve_a_long_prompt():
    engine = engine_for(blocks=999, max_running=16, step_tokens=32, prefix_cache=False)
    (long,) = request(engine, None, [[1] * 200])
    for _ in range(150):
        while len(engine.sequences) < 10:
            request(engine, None, [[2] * 16])
        run_step(engine)
    assert long.done


def test_keys_take_turns_at_a_single_place():
    engine, first, second = engine_for(max_running=1, step_tokens=32), Share(), Share()
    for key in (first, first, first, second, second):
        request(engine, key, [[0]])
    assert [run_step(engine)[0].tenant_share for _ in range(5)] == [first, second, first, second, first]


def test_priority_orders_a_keys_own_requests_and_takes_nothing_from_another_key():
    engine, key, other = engine_for(max_running=1, step_tokens=32), Share(), Share()
    (modest,) = request(engine, other, [[0]], priority=9)
    own = [request(engine, key, [[0]], priority=priority)[0] for priority in (5, -1, 2)]
    assert [run_step(engine)[0] for _ in range(4)] == [modest, own[1], own[2], own[0]]


def test_an_urgent_request_displaces_its_own_keys_background_work():
    engine, key = engine_for(max_running=2, step_tokens=32), Share()
    background = [request(engine, key, [[0]], 50, priority=1)[0] for _ in range(2)]
    run_step(engine)
    assert steps_to_first_token(engine, request(engine, key, [[1]])[0]) == 1
    run_all(engine)
    assert all(each.done for each in background)


@pytest.mark.parametrize("key", [None, Share()], ids=["no key", "one key"])
def test_a_long_queue_is_served_in_order_and_only_its_front_is_looked_at(key):
    engine = engine_for(max_running=2, step_tokens=32)
    queued = [request(engine, key, [[0]])[0] for _ in range(500)]
    assert engine.scheduler.waiting.in_order(3) == queued[:3]
    assert [each for _ in range(250) for each in run_step(engine)] == queued


def test_a_queue_that_one_key_has_filled_refuses_that_key_and_takes_others_up_to_their_share():
    worker = Worker(engine_for(max_running=2, step_tokens=32), max_waiting=10)

    def admitted(tenant):
        held = []
        with pytest.raises(OverloadedError):
            while True:
                held.append(worker.admit(1, tenant))
        return held

    hog, other = admitted("hog"), admitted("other")
    assert (len(hog), len(other), len(admitted("hog")), len(admitted(None))) == (12, 6, 0, 6)
    worker.admit(0)
    for admission in hog + other:
        admission.close()
    assert worker.admitted == 6
    worker.close()
