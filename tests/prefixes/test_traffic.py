"""The disk beside the scheduler, over a model that checks all that it reads. Its threads run at their own pace."""

import random
import threading
from contextlib import closing

import pytest

from tests.engine.stand_in import engine_for, run_all, run_step, sequence
from tests.engine.test_scheduler import expected_tokens
from tests.server.watching import until
from tokenloom.engine.cache.disk import background
from tokenloom.engine.cache.disk.runs import RunFiles
from tokenloom.engine.cache.disk.tier import DiskSettings
from tokenloom.errors import GenerationError
from tokenloom.kernels.step import BLOCK

KINDS = {
    "full": {},
    "window": {"window": 20, "window_blocks": 30},
    "states": {"states": 20, "state_tokens": 50},
    "all": {"window": 5, "window_blocks": 30, "states": 40},
}
TEXT = random.Random(0).choices(range(3), k=9000)


def on_disk(folder, limit=1e9, checked=True, **policy):
    engine = engine_for(**{"blocks": 999, "max_running": 4, "step_tokens": 256} | policy)
    engine.keep_on_disk(DiskSettings(folder, limit, "a model"))
    if not checked:
        engine.model._check = lambda chunks: None  # too slow at a great length
    return closing(engine)


def cached(engine, tokens, length=1):
    run_all(engine, each := sequence(tokens, length))
    return each.stats.cached_tokens


def files(folder, pool="*"):
    return sorted(folder.glob(f"prefixes/*.{pool}"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_over_random_arrivals_aborts_faults_and_restarts_nothing_is_misread_or_leaks(tmp_path, monkeypatch, seed, kind):
    monkeypatch.setattr(background, "_SHARE", 1.0)  # so that writing overlaps with eviction
    rng = random.Random(f"{seed} {kind}")
    texts = [TEXT[:fork] + rng.choices(range(3), k=150 - fork) for fork in (0, 40, 90, 90)]
    for _ in range(2):
        sizes = {"blocks": rng.randint(11, 30), "step_tokens": rng.choice([23, 64]), "overlap": rng.random() < 0.5}
        with on_disk(tmp_path, rng.choice([60e3, 1e9]), draft_rows=4, **sizes, **KINDS[kind]) as engine:
            engine.model.failing = lambda chunks: len(chunks) > 1 and rng.random() < 0.05
            live, step = {}, 0
            while (step := step + 1) < 80 or not engine.idle:
                if step < 80 and rng.random() < 0.15:
                    prompt, length = rng.choice(texts)[: rng.choice([70, 97, 150])], rng.randint(1, 20)
                    engine.add(new := sequence(prompt, length, adapter=rng.choice([0, 0, 0, 1])))
                    live[new] = expected_tokens(prompt, length, False)
                if live and rng.random() < 0.03:
                    engine.abort((gone := rng.choice(list(live))).id)
                    del live[gone]
                for done in run_step(engine):
                    assert done.tokens == live.pop(done)
            assert not live
            for pool in engine.scheduler.cache.pools.values():
                assert (pool.held, pool.reserved) == (0, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_equal_prompts_that_arrive_together_are_read_once(tmp_path, monkeypatch, kind):
    with on_disk(tmp_path, **KINDS[kind]) as engine:
        cached(engine, TEXT[:200])
    read, runs = RunFiles.read, []
    monkeypatch.setattr(RunFiles, "read", lambda self, run, *rest: runs.append(run.path) or read(self, run, *rest))
    with on_disk(tmp_path, **KINDS[kind]) as engine:
        run_all(engine, *(together := [sequence(TEXT[:200]) for _ in range(4)]))
        assert [each.stats.cached_tokens for each in together] == [192] * 4
        assert engine.stats().disk_hits == 192 and len(runs) == len(set(runs))


def test_a_block_that_is_evicted_while_it_is_written_leaves_no_file(tmp_path):
    with on_disk(tmp_path, blocks=8) as engine:
        read, reading, evicted = engine.model.read_cache, threading.Event(), threading.Event()
        engine.model.read_cache = lambda *where: (reading.set(), evicted.wait(60), read(*where))[-1]
        cached(engine, TEXT[:120])
        assert reading.wait(60)
        cached(engine, TEXT[1000:1120])
        evicted.set()
    with on_disk(tmp_path) as engine:
        assert [cached(engine, text) for text in (TEXT[:120], TEXT[1000:1120])] == [0, 112]


def test_a_hung_disk_holds_up_no_stream_and_a_prompt_only_for_a_while(tmp_path, monkeypatch, caplog):
    with on_disk(tmp_path) as engine:
        cached(engine, TEXT[:200])
    read, answers = RunFiles.read, threading.Event()
    monkeypatch.setattr(RunFiles, "read", lambda *given: answers.wait(60) and read(*given))
    with on_disk(tmp_path) as engine:
        engine.add(waiting := sequence(TEXT[:200]))
        until(lambda: run_step(engine) or engine.scheduler.cache.blocks.held)
        engine.add(stream := sequence([0], 30))
        while not stream.done:
            run_step(engine)
        assert not waiting.done
        monkeypatch.setattr(background, "PATIENCE", 0.0)
        run_all(engine)
        assert (waiting.done, waiting.stats.cached_tokens, "does not answer" in caplog.text) == (True, 0, True)
        engine.model.write_cache = lambda *given: pytest.fail("Its blocks have other uses now.")
        answers.set()
    assert "failed" not in caplog.text


def test_the_least_recently_used_prompt_goes_first_and_from_its_end(tmp_path):
    def restarted(text):
        with on_disk(tmp_path, limit, checked=False) as engine:
            found = cached(engine, text)
        assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) <= limit
        return found

    limit, (one, two, three) = 140e3, (TEXT[start : start + 3000] for start in (0, 3000, 6000))
    limit = 2.8 * (restarted(one) or sum(-(-path.stat().st_size // 4096) * 4096 for path in files(tmp_path)))
    assert [restarted(text) for text in (two, one, three, one, three)] == [0, 2992, 0, 2992, 2992]
    assert 0 < restarted(two) < 2992


def test_a_prompt_that_outgrows_the_folder_keeps_its_start(tmp_path):
    for expected in (range(1), range(1000, 9000)):
        with on_disk(tmp_path, 50e3, checked=False) as engine:
            assert cached(engine, TEXT) in expected


def test_the_disk_keeps_no_more_states_of_a_session_than_the_memory(tmp_path):
    with on_disk(tmp_path, checked=False, states=40, state_tokens=1000) as engine:
        for length in range(4000, 9000, 500):
            cached(engine, TEXT[:length], 20)
            until(lambda: not engine.scheduler.disk._writer._jobs)
    assert 3 <= len(files(tmp_path, "states")) <= 8
    with on_disk(tmp_path, checked=False, states=40, state_tokens=1000) as engine:
        assert cached(engine, TEXT[:8500]) >= 8500 - 2 * BLOCK


def test_where_a_prompt_parts_from_one_on_disk_a_state_is_kept_for_the_next(tmp_path):
    found = []
    for ending in range(3):
        with on_disk(tmp_path, states=20) as engine:
            found.append(cached(engine, [*TEXT[:500], *[3 + ending] * 60]))
    assert found == [0, 256, 496]


def test_a_prompt_that_ends_in_a_fault_is_taken_off_the_disk(tmp_path):
    with on_disk(tmp_path) as engine:
        cached(engine, TEXT[:200])
    with on_disk(tmp_path) as engine:
        engine.add(faulty := sequence(TEXT[:200]))

        def fail(*_):
            raise GenerationError("The logits are not finite.")

        faulty.advance = fail
        while not engine.idle:
            engine.step()
    assert not files(tmp_path)


def test_a_writer_rests_for_most_of_its_time_only_while_steps_run(monkeypatch):
    clock = {"thread": 0.0, "wall": 0.0}
    fake = type("Time", (), {"thread_time": lambda: clock["thread"], "monotonic": lambda: clock["wall"]})
    fake.sleep = lambda seconds: clock.update(wall=clock["wall"] + max(seconds, 1e-9))
    monkeypatch.setattr(background, "time", fake)

    def rested(busy):
        clock.update(thread=0.0, wall=0.0)
        pace = background.Pace(lambda: busy)
        for _ in range(1000):
            clock["thread"] += 1e-4
            pace.rest()
        return clock["wall"]

    assert rested(False) == 0 and 0.1 / rested(True) < 0.02
