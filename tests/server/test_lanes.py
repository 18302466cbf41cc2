"""Keys share the threads that work before the queue."""

import asyncio
import threading
from functools import partial
from unittest import mock

import pytest

from tokenloom.server.lanes import Lane


def order_of(*rounds):
    """Each round queues work on one thread all at once, as keys with what each piece costs. Gives the last's order."""
    lane, done, clock = Lane("test", 1, spare=0), [], [0]

    def work(key, seconds):
        done.append(key)
        clock[0] += seconds

    async def main():
        for pieces in rounds:
            done.clear()
            go = threading.Event()
            futures = [lane.run(None, go.wait), *(lane.run(key, partial(work, key, cost)) for key, cost in pieces)]
            go.set()
            await asyncio.gather(*futures)

    with mock.patch("tokenloom.server.lanes.time", thread_time=lambda: clock[0]):
        asyncio.run(main())
    return "".join(done)


def test_keys_get_equal_time_and_not_equal_turns():
    assert order_of([("a", 3.5)] * 3 + [("b", 1)] * 8) == "abbbbabbbab"


def test_a_key_saves_up_nothing_while_it_is_quiet():
    assert order_of([("a", 1)] * 50, [("a", 1)] * 3 + [("b", 1)] * 3) == "bababa"


def test_work_that_is_dropped_or_fails_costs_the_lane_no_thread():
    lane, go, dropped = Lane("test", 1, spare=0), threading.Event(), mock.Mock()

    async def main():
        futures = [lane.run("a", work) for work in (go.wait, dropped, lambda: 1 / 0, lambda: 7)]
        futures[1].cancel()
        await asyncio.sleep(0)
        go.set()
        with pytest.raises(ZeroDivisionError):
            await futures[2]
        return await futures[3]

    assert asyncio.run(main()) == 7 and not dropped.called
