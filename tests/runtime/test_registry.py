"""Which models are loaded, and who waits for them. The runtimes here are stand-ins that only take up room."""

import asyncio
import random
import threading
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.server.watching import until
from tokenloom.config import EngineConfig
from tokenloom.engine.turns import Turns
from tokenloom.errors import LoadError, StartupError, UnavailableError
from tokenloom.runtime.memory import CrowdedError
from tokenloom.runtime.offer import Offer
from tokenloom.runtime.registry import Registry

GB = 10**9


class Machine:
    """Has 10 GB, of which models may take 9. `events` has +NAME for each load, and -NAME for each unload."""

    def __init__(self, sizes, **options):
        self.events, self.held, self.taken_by_others, self.broken = [], {}, 0, set()
        self.underestimated = {}
        self.may_load = threading.Event()
        self.may_load.set()
        self.registry = Registry([self._offer(name, size * GB) for name, size in sizes.items()], **options)

    def free(self, *_):
        return 10 * GB - sum(self.held.values()) - self.taken_by_others

    def _offer(self, name, size):
        def unload():
            assert not runtimes[-1].users, "unloaded under a borrower"
            runtimes[-1].closed = True
            del self.held[name]
            self.events.append(f"-{name}")

        def make():
            self.events.append(f"+{name}")
            self.may_load.wait(30)
            if name in self.broken:
                raise StartupError("The disk is away.")
            if size + self.underestimated.get(name, 0) > self.free() and name in self.underestimated:
                raise CrowdedError
            self.held[name] = size
            runtime = mock.Mock(unload=unload, users=0, closed=False, info=dict)
            runtime.worker.engine.untouched_bytes = 0
            runtime.worker.engine.stats.return_value = mock.Mock(
                preemptions=1, cache_queries=0, cache_hits=0, disk_hits=0, drafted=0, accepted=0
            )
            runtimes.append(runtime)
            return runtime

        runtimes = []
        survey = SimpleNamespace(
            task="generate", device="cpu", context=16, weight_bytes=size, token_bytes=1, sequence_bytes=16
        )
        return Offer(name, EngineConfig(model=name), make, survey)

    async def use(self, name, seconds=0):
        async with self.registry.acquire(name) as runtime:
            runtime.users += 1
            try:
                await asyncio.sleep(seconds)
                assert not runtime.closed
            finally:
                runtime.users -= 1
            return runtime

    async def hold(self, name):
        stack = AsyncExitStack()
        await stack.enter_async_context(self.registry.acquire(name))
        return stack

    async def until(self, condition):
        await asyncio.to_thread(until, condition)

    def run(self, names):
        for name in names:
            asyncio.run(self.use(name))
        return " ".join(self.events)


@pytest.fixture
def machine(monkeypatch):
    made = []
    monkeypatch.setattr("tokenloom.runtime.registry.return_freed_memory", mock.Mock())
    monkeypatch.setattr("tokenloom.runtime.registry.gc", mock.Mock())  # this process has far more to walk

    def make(sizes, **options):
        made.append(Machine(sizes, **options))
        monkeypatch.setattr("tokenloom.runtime.plan.unpromised_memory", made[-1].free)
        made[-1].registry.start()
        return made[-1]

    yield make
    for each in made:
        each.registry.close()
        assert each.registry.join(30)


def test_the_least_recently_used_model_makes_room_whether_the_count_or_the_memory_is_the_bound(machine):
    assert machine(dict.fromkeys("abc", 1), max_loaded=2).run("abacab") == "+a +b -b +c -c +b"
    assert machine(dict.fromkeys("abc", 4)).run("abacab") == "+a +b -b +c -c +b"
    assert machine(dict.fromkeys("abc", 2)).run("abacab") == "+a +b +c"


def test_no_more_models_are_unloaded_than_it_takes(machine):
    assert machine({"s": 1, "m": 5, "l": 6}).run("sml") == "+s +m -m +l"
    assert machine({"s": 1, "m": 5, "l": 9.5}).run("sml") == "+s +m -s -m +l"


def test_memory_that_other_programs_have_taken_since_the_start_counts(machine):
    it = machine({"a": 3, "b": 3, "c": 8})
    it.run("a")
    it.taken_by_others = 5 * GB
    assert it.run("b") == "+a -a +b"
    with pytest.raises(LoadError, match=r"need 8\.0 GB, and the cpu has 5\.0 GB"):
        it.run("c")
    assert list(it.held) == ["b"]


def test_a_model_that_proves_larger_than_its_estimate_gets_more_room_and_not_a_smaller_cache(machine):
    it = machine({"a": 2, "b": 2, "c": 2, "d": 2})
    it.underestimated["d"] = 5 * GB
    assert it.run("abcd") == "+a +b +c +d -a +d -b +d"


def test_a_model_that_can_never_fit_is_refused_with_both_sizes_and_unloads_nothing(machine, caplog):
    it = machine({"a": 1, "huge": 12})
    assert "Requests for huge will fail" in caplog.text
    with pytest.raises(LoadError, match=r"need 12\.0 GB, and the cpu has 10\.0 GB"):
        it.run(["a", "huge"])
    assert it.events == ["+a"]
    with pytest.raises(StartupError, match="None of the models"):
        machine({"huge": 12, "vast": 20})


def test_waiters_share_one_load_even_if_the_first_leaves(machine):
    it = machine({"a": 1, "b": 1})
    it.may_load.clear()

    async def main():
        first, *others = [asyncio.create_task(it.use("a")) for _ in range(3)]
        await it.until(lambda: it.events)
        first.cancel()
        await asyncio.wait([first])
        it.may_load.set()
        return await asyncio.gather(*others)

    second, third = asyncio.run(main())
    assert second is third and it.events == ["+a"] and it.registry.offers["a"].borrowers == 0


def test_a_load_that_all_have_left_goes_on_and_serves_the_next_request(machine):
    it = machine({"a": 1, "b": 1})
    it.may_load.clear()

    async def main():
        task = asyncio.create_task(it.use("a"))
        await it.until(lambda: it.events)
        task.cancel()

    asyncio.run(main())
    it.may_load.set()
    assert it.run("a") == "+a"


def test_an_idle_model_goes_before_a_busy_one_that_is_older(machine):
    it = machine(dict.fromkeys("abc", 1), max_loaded=2)

    async def main():
        async with await it.hold("a"):
            await it.use("b")
            await it.use("c")

    asyncio.run(main())
    assert it.events == ["+a", "+b", "-b", "+c"]


def test_a_model_that_is_never_idle_is_drained_and_its_own_newcomers_come_next(machine):
    it = machine({"a": 1, "b": 1}, max_loaded=1)

    async def main():
        async with await it.hold("a"):
            other = asyncio.create_task(it.use("b"))
            await it.until(lambda: it.registry.offers["a"].leaving)
            newcomer = asyncio.create_task(it.use("a"))
            assert not (await asyncio.wait([other, newcomer], timeout=0.02))[0]
        await asyncio.gather(other, newcomer)

    asyncio.run(main())
    assert it.events == ["+a", "-a", "+b", "-b", "+a"]


def test_a_drained_model_is_lent_again_if_nobody_waits_for_its_room_any_more(machine):
    it = machine({"a": 1, "b": 1}, max_loaded=1)

    async def main():
        async with await it.hold("a"):
            other = asyncio.create_task(it.use("b"))
            await it.until(lambda: it.registry.offers["a"].leaving)
            newcomer = asyncio.create_task(it.use("a"))
            await asyncio.sleep(0)
            other.cancel()
            await asyncio.wait_for(newcomer, 30)

    asyncio.run(main())
    assert it.events == ["+a"]


def test_an_endless_answer_holds_up_no_load_that_another_busy_model_can_make_room_for(machine, monkeypatch):
    monkeypatch.setattr("tokenloom.runtime.registry.PATIENCE_SECONDS", 0.02)
    it = machine(dict.fromkeys("abc", 1), max_loaded=2)

    async def main():
        async with await it.hold("a"):
            async with await it.hold("b"):
                third = asyncio.create_task(it.use("c"))
                await it.until(lambda: it.registry.offers["b"].leaving)
            await asyncio.wait_for(asyncio.gather(third, it.use("a")), 30)

    asyncio.run(main())
    assert it.events == ["+a", "+b", "-b", "+c"]


def test_a_load_that_fails_fails_its_own_waiters_and_does_not_unload_others_again_and_again(machine, monkeypatch):
    it = machine({"a": 1, "b": 1}, max_loaded=1)
    it.broken.add("b")
    for _ in range(3):
        it.run("a")
        with pytest.raises(LoadError, match=r"'b' could not be loaded\. The disk is away"):
            it.run("b")
    assert it.events == ["+a", "-a", "+b", "+a"]
    it.broken.clear()
    monkeypatch.setattr("tokenloom.runtime.registry.RETRY_SECONDS", 0)
    assert it.run("b").endswith("+a -a +b")


@pytest.mark.parametrize("sizes", [{"a": 1}, {"a": 1, "b": 1}])
def test_an_idle_model_is_unloaded_after_its_time_and_its_counts_stay(machine, sizes):
    it = machine(sizes, idle_seconds=0.02)
    until(lambda: not it.held)
    asyncio.run(it.use("a", 0.06))
    until(lambda: not it.held)
    loads = it.events.count("+a")
    assert loads == 3 - len(sizes)
    assert +it.registry.counts(it.registry.offers["a"]) == {"loads": loads, "unloads": loads, "preemptions": loads}


def test_closing_refuses_those_who_wait(machine):
    it = machine({"a": 1, "b": 1})
    it.may_load.clear()

    async def main():
        tasks = [asyncio.create_task(it.use(name)) for name in "ab"]
        await it.until(lambda: it.events)
        it.registry.end()
        return await asyncio.gather(*tasks, return_exceptions=True)

    assert list(map(type, asyncio.run(main()))) == [UnavailableError] * 2
    assert not it.registry.join(0)
    it.may_load.set()


@pytest.mark.parametrize("seed", range(3))
def test_in_any_traffic_every_request_ends_no_borrower_is_cut_and_the_bounds_hold(machine, seed, caplog):
    choose = random.Random(seed)
    it = machine({name: choose.choice([1, 3, 5, 8]) for name in "abcde"}, max_loaded=3, idle_seconds=0.002)
    it.broken.add("e")

    async def client():
        for _ in range(40):
            name, patience = choose.choice("aaabbcde"), choose.choice([30, 30, 0.001])
            try:
                await asyncio.wait_for(it.use(name, choose.choice([0, 0.002])), patience)
            except TimeoutError:
                assert patience < 30
            except LoadError:
                assert name == "e"
            held = list(it.held.values())
            assert len(held) <= 3 and sum(held) <= 9 * GB

    async def main():
        await asyncio.gather(*(client() for _ in range(8)))

    asyncio.run(main())
    until(lambda: not it.held)
    assert len(it.events) > 20 and "bug" not in caplog.text
    assert not any(offer.borrowers or offer.waiters or offer.leaving for offer in it.registry.offers.values())


def test_models_get_equal_time_however_long_their_steps_are_and_a_quiet_spell_earns_nothing(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("tokenloom.engine.turns.time", SimpleNamespace(**vars(time) | {"monotonic": lambda: clock.now}))
    turns, large, small = Turns(), mock.Mock(), mock.Mock()
    steps = {large: 50, small: 1}

    def run(seconds, after_a_step=lambda holder: None):
        used, limit = dict.fromkeys(steps, 0), clock.now + seconds
        while clock.now < limit:
            (holder,) = filter(turns.held_by, steps)
            clock.now += steps[holder]
            used[holder] += steps[holder]
            turns.pass_on()
            after_a_step(holder)
        return list(used.values())

    def leave_and_come_back(holder):
        if holder is large:
            turns.leave(large)
            turns.wait(large, 0)

    turns.wait(large)
    assert run(1000) == [1000, 0]
    turns.wait(small, 0)
    assert run(1000) == pytest.approx([500, 500], abs=50)
    assert run(1000, leave_and_come_back) == pytest.approx([500, 500], abs=50)
    turns.leave(large)
    assert run(100) == [0, 100]
