"""The C threads, which the models of a process share."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tokenloom.kernels.cpu import native


class ThreadPool:
    """Threads and their scratch memory. Callers take turns: two sets of spinning threads would fight over the cores."""

    def __init__(self, instruction_set: str, threads: int) -> None:
        self._context = native.library().tl_open(native.instruction_sets()[instruction_set], threads)
        if not self._context:
            raise MemoryError("The kernels could not start.")
        weakref.finalize(self, native.library().tl_close, self._context).atexit = False  # a step may be running then
        self._turn, self._next_turn = threading.Lock(), threading.Lock()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a function of the C library whose first parameter is the context."""
        # A lock is not fair. Whoever waits holds the next turn, so a busy model cannot take two in a row.
        with self._next_turn:
            self._turn.acquire()
        try:
            return function(self._context, *arguments)
        finally:
            self._turn.release()


_pools: weakref.WeakValueDictionary[tuple[str, int], ThreadPool] = weakref.WeakValueDictionary()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a child has none of the threads


def shared_pool(instruction_set: str, threads: int) -> ThreadPool:
    """One pool serves all models with the same --kernels and --threads, and ends with the last of them."""
    with _lock:
        if (pool := _pools.get((instruction_set, threads))) is None:
            pool = _pools[instruction_set, threads] = ThreadPool(instruction_set, threads)
        return pool
