"""The cache's blocks: who holds them, and which of them can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence


def chain(parent: bytes, tokens: Iterable[int]) -> bytes:
    """A key for `tokens` after whatever `parent` stands for. It is a strong hash, since prompts are not trusted."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._untouched = 0  # blocks from here on have never been used, so their pages cost nothing yet
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed but not held, least recently used first
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.held

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest run of keys that the pool has."""
        found = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            found.append(block)
        return found

    def acquire(self, found: Sequence[int], fresh: int) -> list[int] | None:
        """Hold the `found` blocks and `fresh` others, or hold nothing if there are too few."""
        if fresh + sum(block in self._idle for block in found) > self.free:
            return None
        for block in found:
            self._idle.pop(block, None)
        # In ascending order, neighbours in a sequence are mostly neighbours in memory.
        blocks = [*found, *sorted(self._take() for _ in range(fresh))]
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: the end of a text is the least likely to be wanted again, so it should be evicted first.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def share(self, block: int, key: bytes) -> None:
        if key not in self._by_key and block not in self._key_of:
            self._by_key[key] = block
            self._key_of[block] = key

    def unshare(self, block: int) -> None:
        if (key := self._key_of.pop(block, None)) is not None:
            del self._by_key[key]

    def _take(self) -> int:
        if self._blank:
            return self._blank.pop()
        if self._untouched < self.size:
            self._untouched += 1
            return self._untouched - 1
        block, _ = self._idle.popitem(last=False)
        self.unshare(block)
        return block
