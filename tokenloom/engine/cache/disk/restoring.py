"""Bringing one prompt's blocks, window and state back from the disk."""

import threading
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

from tokenloom.engine.cache.allocation import Allocation
from tokenloom.engine.cache.disk.background import AbandonedError, Background
from tokenloom.engine.cache.disk.runs import Run, RunFiles
from tokenloom.engine.cache.manager import CacheManager
from tokenloom.kernels.cache import POOLS, PoolName
from tokenloom.kernels.step import BLOCK

FEWEST_BLOCKS = 4  # neither a shorter sequence nor a smaller gain is worth a file


class Restoration:
    """Its four stages alternate: `find` on a thread, `claim` on the worker, `read` on a thread, `end` on the worker.

    Only the worker changes the pools. The reader writes to blocks that are held for it, and that no step uses.
    """

    def __init__(
        self, allocation: Allocation, blocks: int, cache: CacheManager, files: Mapping[PoolName, RunFiles]
    ) -> None:
        """At most the first `blocks` of the sequence are wanted."""
        self._allocation, self._cache, self._files = allocation, cache, files
        self._hashes, self._first = allocation.hash_blocks(blocks)[:blocks], allocation.position // BLOCK
        self._on_disk: dict[PoolName, dict[bytes, Run]] = {pool: {} for pool in POOLS}
        self._held: dict[PoolName, list[int]] = defaultdict(list)
        self._blank: dict[tuple[PoolName, Run], dict[bytes, int]] = defaultdict(
            dict
        )  # held blocks for each run to fill
        self.filled: list[tuple[PoolName, Run]] = []
        self._lock, self._ended = threading.Lock(), False
        self.found = self._first  # blocks that the memory and the disk have between them

    def find(self, thread: Background) -> None:
        blocks = takewhile(
            lambda pair: pair[1], self._files["blocks"].walk(self._hashes, self._first, len(self._hashes))
        )
        stop = self._first + self._note("blocks", blocks, thread)
        if stop - self._first < FEWEST_BLOCKS:
            return
        for pool in self._files.keys() - {"blocks"}:
            self._note(pool, self._files[pool].walk(self._hashes, self._first, stop), thread)
        self.found = stop

    def _note(self, pool: PoolName, walk: Iterable[tuple[int, Run | None]], thread: Background) -> int:
        for index, run in walk:
            if self._ended:
                raise AbandonedError
            thread.progress()
            if run:
                self._on_disk[pool][self._hashes[index]] = run
        return len(self._on_disk[pool])

    @property
    def promising(self) -> bool:
        return self.found > self._first

    def claim(self) -> bool:
        """Hold all that the furthest place to resume at needs. Says whether there is something to read."""
        cache, pools, first = self._cache, self._cache.pools, self._allocation.position // BLOCK
        either = {pool: ChainMap[bytes, Any](pools[pool].by_hash, self._on_disk[pool]) for pool in POOLS}
        count = cache.resumable(self._allocation, first, self.found, either)
        if count - first < FEWEST_BLOCKS:
            return False
        needed: dict[PoolName, list[bytes]] = {
            "blocks": self._hashes[first:count],
            "window_blocks": self._hashes[max(first, cache.first_visible(count * BLOCK)) : count],
            "states": self._hashes[count - 1 : count],
        }
        needed = {pool: [key for key in keys if key in either[pool]] for pool, keys in needed.items()}
        if any(sum(not pools[pool].is_held(key) for key in keys) > pools[pool].free for pool, keys in needed.items()):
            return False
        for pool, keys in needed.items():
            missing = [key for key in keys if key not in pools[pool].by_hash]
            self._held[pool] += [pools[pool].hold(key) for key in keys if key in pools[pool].by_hash]
            for key, block in zip(missing, sorted([pools[pool].take() for _ in missing]), strict=True):
                self._blank[pool, self._on_disk[pool][key]][key] = block
                self._held[pool].append(block)
        return bool(self._blank)

    def read(self, thread: Background) -> None:
        """It goes on past a damaged run. The sequence computes that one, and then skips ahead again."""

        def store(copy: Callable[[], None]) -> None:
            with self._lock:
                if self._ended:
                    raise AbandonedError
                copy()
            thread.progress()

        for (pool, run), places in self._blank.items():
            if self._files[pool].read(run, places, store):
                self.filled.append((pool, run))

    def end(self) -> None:
        """At any stage. What has arrived enters the prefix cache, and no block is written to after this."""
        with self._lock:
            self._ended = True
        pools = self._cache.pools
        for pool, run in list(self.filled):
            for key, block in self._blank[pool, run].items():
                pools[pool].cache(block, key)
        for pool, blocks in self._held.items():
            pools[pool].release(blocks)
