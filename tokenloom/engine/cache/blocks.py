"""A pool of cache blocks or state slots: who holds them, and which can be found again by their content."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


def chain(parent: bytes, tokens: Iterable[int]) -> bytes:
    """A hash of `tokens` after whatever `parent` stands for. It is a strong one, since prompts are not trusted."""
    return hashlib.sha256(parent + array("i", tokens).tobytes()).digest()


class Entry(NamedTuple):
    """A block's stay in the prefix cache, for all of which its content is the same."""

    block: int
    serial: int


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.reserved = 0  # free blocks that admitted sequences will need for their prompts
        self.by_hash: dict[bytes, int] = {}  # the prefix cache
        self._hash_of: dict[int, bytes] = {}
        self._entries: dict[bytes, Entry] = {}
        self._serial = self._settled = 0
        self._holders: dict[int, int] = {}
        self._fresh = range(size)  # these have never been used, so their pages cost nothing yet
        self._blank: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but not held, least recently used first

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    @property
    def untouched(self) -> int:
        return self.size - self._fresh.start

    def is_held(self, key: bytes) -> bool:
        return self.by_hash.get(key) in self._holders

    def settle(self) -> None:
        """The steps that fill all cached blocks have been launched."""
        self._settled = self._serial

    def entry(self, key: bytes) -> Entry | None:
        """For any thread. If it is the same before and after a block is copied, the copy is right."""
        entry = self._entries.get(key)
        return entry if entry and entry.serial <= self._settled else None

    def take(self) -> int:
        """Hold a block to write to. One must be free."""
        if self._blank:
            block = self._blank.pop()
        elif self._fresh:
            block, self._fresh = self._fresh[0], self._fresh[1:]
        else:
            block = self._evict()
            self._uncache(block)
        self._holders[block] = 1
        return block

    def hold(self, key: bytes) -> int:
        """Hold the cached block with this hash."""
        block = self.by_hash[key]
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1
        return block

    def release(self, blocks: Sequence[int], *, keep_cached: bool = True) -> None:
        # Last first: the end of a text is the least likely to be wanted again, so it should be evicted first.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block not in self._hash_of:
                self._put_back(block)
                continue
            self._evictable[block] = None
            if not keep_cached:
                self.forget(self._hash_of[block])

    def cache(self, block: int, key: bytes) -> bool:
        """Let a held block be found by its hash, unless another held block has that hash already."""
        if block in self._hash_of or self.is_held(key):
            return False
        # An older copy would be evicted before the blocks that follow this one, and leave a hole among them.
        self.forget(key)
        self.by_hash[key] = block
        self._hash_of[block] = key
        self._serial += 1
        self._entries[key] = Entry(block, self._serial)
        return True

    def renew(self, key: bytes) -> None:
        """Count the block with this hash, if there is one, as just used."""
        if (block := self.by_hash.get(key, -1)) in self._evictable:
            self._evictable.move_to_end(block)

    def forget(self, key: bytes) -> None:
        if (block := self.by_hash.get(key)) is not None:
            self._uncache(block)
            if block in self._evictable:
                del self._evictable[block]
                self._put_back(block)

    def _put_back(self, block: int) -> None:
        self._blank.append(block)

    def _uncache(self, block: int) -> None:
        key = self._hash_of.pop(block)
        del self.by_hash[key], self._entries[key]

    def _evict(self) -> int:
        return self._evictable.popitem(last=False)[0]


class StatePool(BlockPool):
    """Evicts by GreedyDual, since one state may stand for a whole conversation and the next for a few tokens.

    A state's credit is its worth above a floor. The one with the least is evicted and the floor rises to it, so that
    a state which nobody values again goes in the end, whatever it was worth.
    """

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._credit = [0] * size
        self._floor = 0
        self.forks: set[int] = set()  # cached slots at which conversations part, so none of them owns the state
        self._light: list[int] = []  # blank slots that come after the fresh ones

    def take(self, abridged: bool = False) -> int:
        """An abridged state touches few of its slot's pages, so those keep to the last slots."""
        if abridged and self._fresh and not self._light:
            self._light, self._fresh = [self._fresh[-1]], self._fresh[:-1]
        if self._light and (abridged or not (self._blank or self._fresh)):
            self._blank.append(self._light.pop())
        return super().take()

    def value(self, key: bytes, worth: int) -> None:
        if key in self.by_hash:
            self._credit[self.by_hash[key]] = self._floor + worth

    def mark_fork(self, key: bytes) -> None:
        if key in self.by_hash:
            self.forks.add(self.by_hash[key])

    def _put_back(self, block: int) -> None:
        (self._light if block >= self._fresh.stop else self._blank).append(block)

    def _uncache(self, block: int) -> None:
        super()._uncache(block)
        self.forks.discard(block)

    def _evict(self) -> int:
        slot = min(self._evictable, key=self._credit.__getitem__)
        del self._evictable[slot]
        self._floor = max(self._floor, self._credit[slot])
        return slot
