"""The C threads, which the models of a process share."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.placement import cores_to_pin


class ThreadPool:
    """Threads and their scratch memory. Callers take turns: two sets of spinning threads would fight over the cores."""

    def __init__(self, instruction_set: str, threads: int, pin: bool | None = None) -> None:
        self._context = native.library().tl_open(native.instruction_sets()[instruction_set], threads)
        if not self._context:
            raise MemoryError("The kernels could not start.")
        weakref.finalize(self, native.library().tl_close, self._context).atexit = False  # a step may be running then
        self._turn, self._next_turn = threading.Lock(), threading.Lock()
        self._cores = cores_to_pin(threads, pin)
        for thread, core in enumerate(self._cores[1:], 1):
            native.library().tl_pin(self._context, thread, *native.integers(core.cpus))

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Run a function of the C library whose first parameter is the context."""
        # A lock is not fair. Whoever waits holds the next turn, so a busy model cannot take two in a row.
        with self._next_turn:
            self._turn.acquire()
        try:
            return self._call_pinned(function, *arguments) if self._cores else function(self._context, *arguments)
        finally:
            self._turn.release()

    def _call_pinned(self, function: Callable[..., Any], *arguments: object) -> Any:
        """The caller is the first thread. It is pinned only meanwhile, as threads that it starts inherit its mask."""
        before = os.sched_getaffinity(0)
        _run_on(self._cores[0].cpus)
        try:
            return function(self._context, *arguments)
        finally:
            _run_on(before)


def _run_on(cpus: Iterable[int]) -> None:
    with contextlib.suppress(OSError):  # a container's cpuset may change while it runs
        os.sched_setaffinity(0, cpus)


_pools: weakref.WeakValueDictionary[tuple[str, int, bool | None], ThreadPool] = weakref.WeakValueDictionary()
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a child has none of the threads


def shared_pool(instruction_set: str, threads: int, pin: bool | None = None) -> ThreadPool:
    """One pool serves all models with the same settings for it, and ends with the last of them."""
    with _lock:
        if (pool := _pools.get((instruction_set, threads, pin))) is None:
            pool = _pools[instruction_set, threads, pin] = ThreadPool(instruction_set, threads, pin)
        return pool
