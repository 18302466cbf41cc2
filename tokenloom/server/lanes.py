"""The threads that parse, render, tokenize and compile, away from the event loop and the worker.

That work grows with a request's size, so requests are sorted into lanes by the size of their body, and a small one
never waits behind a large one. The largest take turns on one thread, which also bounds their memory.
"""

import asyncio
import os
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenloom.errors import UnavailableError

T = TypeVar("T")

_SIZES = (2**14, 2**17, 2**20)  # the most bytes of a small, a medium and a large body
_BULK_NICENESS = 10
_BULK_REST = 3  # times the processor time of its last piece of work
_LONGEST_REST = 0.5


class Lane:
    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"tokenloom-{name}", self._start_thread)
        self._busy: set[int] = set()  # threads that are inside some work
        self._closed = False

    @property
    def idle(self) -> bool:
        return not self._busy

    def run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the future drops work that has not begun."""
        return asyncio.get_running_loop().run_in_executor(self._pool, self._do, work)

    def close(self) -> None:
        """Fail the work that is waiting. What has begun cannot be stopped."""
        self._closed = True

    def _start_thread(self) -> None:
        pass

    def _do(self, work: Callable[[], T]) -> T:
        if self._closed:
            raise UnavailableError("The server is shutting down.")
        self._busy.add(thread := threading.get_ident())
        try:
            return work()
        finally:
            self._busy.remove(thread)


class BulkLane(Lane):
    """One thread that gives way to generation.

    Its low priority leaves the cores to the model. Parsing holds the interpreter lock, which no priority can take
    back, so the thread also rests between pieces of work.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name, 1)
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
        self._all = {lane for pair in self._by_size for lane in pair}

    def pick(self, body_bytes: int, *, compiles: bool = False) -> Lane:
        return self._by_size[bisect_left(_SIZES, body_bytes)][compiles]

    @property
    def idle(self) -> bool:
        return all(lane.idle for lane in self._all)

    def close(self) -> None:
        for lane in self._all:
            lane.close()
