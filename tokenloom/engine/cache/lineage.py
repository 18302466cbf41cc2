"""Which earlier sequence a long prompt goes on from. It says why the prompt missed the cache, and what to keep."""

from array import array
from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from tokenloom.engine.cache.allocation import Allocation

LONG = 256  # tokens; neither a shorter prompt nor a smaller miss is worth following
_MOST_BYTES = 2**24


@dataclass(frozen=True, order=True)
class Ancestor:
    """What is remembered of a sequence that has left."""

    key: bytes  # the root of its hashes, and then its tokens
    prompt_length: int = field(compare=False)
    resume_points: dict[int, bytes] = field(compare=False)  # the hash at each, in order
    user_turn: int = field(compare=False)
    shared: int = field(compare=False)  # tokens in common with its own ancestor


class Lineage:
    """The latest long sequences. In the order of their keys, the closest to a prompt is one of its two neighbours."""

    def __init__(self) -> None:
        self._sorted: list[Ancestor] = []
        self._by_age: deque[Ancestor] = deque()
        self._bytes = 0

    def add(self, allocation: Allocation, resume_points: tuple[int, ...]) -> None:
        read, points = allocation.computed, {position: allocation.hash_at(position) for position in resume_points}
        prompt_length = min(allocation.prompt_length, read)
        new = Ancestor(_key(allocation, read), prompt_length, points, allocation.user_turn, allocation.shared)
        insort(self._sorted, new)
        self._by_age.append(new)
        self._bytes += len(new.key)
        while self._bytes > _MOST_BYTES:
            oldest = self._by_age.popleft()
            del self._sorted[bisect_left(self._sorted, oldest)]
            self._bytes -= len(oldest.key)

    def closest(self, allocation: Allocation) -> tuple[int, Ancestor] | None:
        """The one of the same cache scope that has the most tokens in common with this prompt, and how many."""
        key, root = _key(allocation, allocation.prompt_length), allocation.root()
        at = bisect_left(self._sorted, key, key=lambda each: each.key)
        neighbours = (each for each in self._sorted[max(0, at - 1) : at + 1] if each.key.startswith(root))
        found = ((_common_tokens(key, each.key, len(root)), each) for each in neighbours)
        return max(found, key=lambda pair: pair[0], default=None)


def _key(allocation: Allocation, length: int) -> bytes:
    return allocation.root() + array("i", allocation.tokens[:length]).tobytes()


def _common_tokens(one: bytes, other: bytes, start: int) -> int:
    length = min(len(one), len(other))
    differs = np.frombuffer(one[start:length], np.intc) != np.frombuffer(other[start:length], np.intc)
    return int(differs.argmax()) if differs.any() else len(differs)
