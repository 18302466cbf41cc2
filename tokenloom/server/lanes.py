"""The threads that parse, render, tokenize and compile, away from the event loop and the worker.

That work grows with a request's size, so requests are sorted into lanes by the size of their body, and a small one
never waits behind a large one. The largest take turns, which also bounds their memory. Keys share each lane fairly.
"""

import asyncio
import os
import sys
import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from tokenloom.errors import UnavailableError
from tokenloom.server.access import Key

T = TypeVar("T")

_SIZES = (2**14, 2**17, 2**20)  # the most bytes of a small, a medium and a large body
_FEW_PIXELS = 2**24  # or bytes of their files. Most phones' photographs are within it.
_BULK_NICENESS = 10
_BULK_REST = 3  # times the processor time of its last piece of work
_LONGEST_REST = 0.5


@dataclass(eq=False)
class _Share:
    """What one key has of a lane."""

    waiting: deque[tuple[Callable[[], Any], Future[Any]]] = field(default_factory=deque)
    running: int = 0
    seconds: float = 0.0  # of processor time


class Lane:
    """The key that runs the least, and then the one that has used the least, goes next. Its own work keeps its order.

    Work that has begun cannot be paused, so `spare` more threads are kept for keys that have nothing running.
    """

    def __init__(self, name: str, threads: int, spare: int = 3) -> None:
        self._threads, self._most = threads, threads + spare
        self._pool = ThreadPoolExecutor(self._most, f"tokenloom-{name}", self._start_thread)
        self._shares: defaultdict[Key | None, _Share] = defaultdict(_Share)
        self._backlogged: dict[_Share, None] = {}
        self._running = 0
        self._level = 0.0  # the most seconds that a key had when its turn came
        self._lock = threading.Lock()
        self._closed = False

    @property
    def idle(self) -> bool:
        return not self._running

    def run(self, key: Key | None, work: Callable[[], T]) -> asyncio.Future[T]:
        """The work sees its request's context. Cancelling the future drops work that has not begun."""
        result: Future[T] = Future()
        with self._lock:
            share = self._shares[key]
            if not (share.waiting or share.running):
                share.seconds = max(share.seconds, self._level)  # a quiet spell earns no credit
            share.waiting.append((partial(copy_context().run, work), result))
            self._backlogged[share] = None
            self._fill()
        return asyncio.wrap_future(result)

    def close(self) -> None:
        """Fail the work that is waiting. What has begun cannot be stopped."""
        self._closed = True

    def _fill(self) -> None:
        while self._backlogged:
            share = min(self._backlogged, key=lambda each: (each.running, each.seconds))
            if self._running >= (self._threads if share.running else self._most):
                return
            work, result = share.waiting.popleft()
            if not share.waiting:
                del self._backlogged[share]
            if result.set_running_or_notify_cancel():
                self._level = max(self._level, share.seconds)
                self._running += 1
                share.running += 1
                self._pool.submit(self._take_turn, share, work, result)

    def _take_turn(self, share: _Share, work: Callable[[], T], result: Future[T]) -> None:
        began = time.thread_time()
        try:
            result.set_result(self._do(work))
        except BaseException as error:  # a panic in a Rust library is no Exception
            result.set_exception(error)
        with self._lock:
            share.seconds += time.thread_time() - began
            self._running -= 1
            share.running -= 1
            self._fill()

    def _start_thread(self) -> None:
        pass

    def _do(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise UnavailableError("The server is shutting down.")
        return work()


class BulkLane(Lane):
    """One thread, and one to spare, that give way to generation.

    Their low priority leaves the cores to the model. Parsing holds the interpreter lock, which no priority can take
    back, so they also rest between pieces of work.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, 1, spare=1)
        self._rested = 0.0

    def _start_thread(self) -> None:
        if sys.platform == "linux":  # elsewhere this would lower the whole process
            os.nice(_BULK_NICENESS)

    def _do(self, work: Callable[[], T]) -> T:
        time.sleep(max(0, self._rested - time.monotonic()))
        began = time.thread_time()
        try:
            return super()._do(work)
        finally:
            self._rested = time.monotonic() + min(_BULK_REST * (time.thread_time() - began), _LONGEST_REST)


class Lanes:
    def __init__(self) -> None:
        large, huge = BulkLane("large"), BulkLane("huge")
        # A constraint of a few bytes can be slow to compile, so plain requests do not share threads with those.
        self._by_size = [
            (Lane("small", 4), Lane("small-compile", 8)),
            (Lane("medium", 1), Lane("medium-compile", 8)),
            (large, large),
            (huge, huge),
        ]
        # A small file may hold many pixels, so pictures share no threads with text.
        self._pictures = Lane("pictures", 2, spare=2), BulkLane("large-pictures")
        self._all = {lane for pair in (*self._by_size, self._pictures) for lane in pair}
        self.answers = Lane("answers", 2)  # never closed: a finished answer is written even at shutdown

    def pick(self, body_bytes: int, *, compiles: bool = False) -> Lane:
        return self._by_size[bisect_left(_SIZES, body_bytes)][compiles]

    def for_pictures(self, pixels_or_bytes: int) -> Lane:
        return self._pictures[pixels_or_bytes > _FEW_PIXELS]

    @property
    def idle(self) -> bool:
        return all(lane.idle for lane in (*self._all, self.answers))

    def close(self) -> None:
        for lane in self._all:
            lane.close()
