"""Fair shares of one device among the models on it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary


class Turns:
    """One model steps at a time, and the one that has had the least time goes next.

    Taking turns by steps would give a small model one token for each long prefill of a large one. So a member keeps
    its claim between its steps, until it leaves.
    """

    def __init__(self) -> None:
        self._seconds: dict[object, float] = {}  # by member
        self._had: WeakKeyDictionary[object, float] = WeakKeyDictionary()  # by those that have left
        self._holder: object | None = None
        self._since = 0.0
        self._level = 0.0  # the holder's seconds when its turn began
        self._changed = threading.Condition()

    def held_by(self, member: object) -> bool:
        return self._holder is member

    def wait(self, member: object, timeout: float | None = None) -> None:
        """Join if need be, and wait for the turn. A quiet spell earns no credit, and clears no debt."""
        with self._changed:
            self._seconds.setdefault(member, max(self._level, self._had.get(member, 0)))
            if self._holder is None:
                self._choose()
            self._changed.wait_for(lambda: self._holder is member, timeout)

    def pass_on(self) -> None:
        """The holder has made a step. It may be the next too."""
        with self._changed:
            # Put back at the end, so that it loses a tie.
            self._seconds[self._holder] = self._seconds.pop(self._holder) + time.monotonic() - self._since
            self._choose()

    def leave(self, member: object) -> None:
        with self._changed:
            if member in self._seconds:
                self._had[member] = self._seconds.pop(member)
            if self._holder is member:
                self._choose()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """No model steps during the block."""
        self.wait(member := threading.current_thread())
        try:
            yield
        finally:
            self.leave(member)

    def _choose(self) -> None:
        before, self._holder = self._holder, min(self._seconds, key=self._seconds.__getitem__, default=None)
        self._since, self._level = time.monotonic(), self._seconds.get(self._holder, self._level)
        if self._holder is not before:
            self._changed.notify_all()
