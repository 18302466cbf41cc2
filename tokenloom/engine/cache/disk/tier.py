"""What the scheduler sees of the disk: prompts that wait for it, and moments at which a sequence is worth saving."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tokenloom.engine.cache.allocation import Allocation
from tokenloom.engine.cache.disk.background import CLOSING_SECONDS, Background, Pace
from tokenloom.engine.cache.disk.folder import PrefixFolder
from tokenloom.engine.cache.disk.restoring import FEWEST_BLOCKS, Restoration
from tokenloom.engine.cache.disk.runs import LONGEST_RUN, RunFiles
from tokenloom.engine.cache.disk.saving import Saver, Snapshot
from tokenloom.engine.cache.manager import WINDOW_REUSE, CacheManager
from tokenloom.kernels.cache import POOLS, LayerCache, PoolName
from tokenloom.kernels.ops import AnyKernels
from tokenloom.kernels.step import BLOCK

logger = logging.getLogger(__name__)

_MOST_SNAPSHOTS = 256
_NAP = 0.02  # the longest that a worker with nothing to compute goes without looking for commands


@dataclass(frozen=True)
class DiskSettings:
    path: Path
    limit: float  # bytes
    identity: str  # of all that decides the bits in the cache, beside the hashes


@dataclass(eq=False)
class _Follower:
    """A running sequence, as far as the disk goes."""

    saved: int  # its position at the latest snapshot
    asked: bool = False
    restoration: Restoration | None = None
    thread: Background | None = None  # that has the restoration, or is about to


class DiskTier:
    """Only the worker calls it. It never touches the disk itself, and waits for it only with nothing else to do."""

    def __init__(
        self,
        settings: DiskSettings,
        cache: CacheManager,
        kernels: AnyKernels,
        caches: Sequence[LayerCache],
        busy: Callable[[], bool],
    ) -> None:
        """`busy` says, on any thread, whether steps are running that writing would slow."""
        self._cache, self._pace = cache, Pace(busy)
        folder = PrefixFolder(settings.path, settings.limit, self._pace.rest)
        used = [pool for pool in POOLS if cache.pools[pool].size]
        self._files = {pool: RunFiles(folder, settings.identity, pool, kernels, caches) for pool in used}
        self._saver = Saver(folder, self._files, cache.pools, self._pace)
        # A long read for one prompt must not keep the next from learning that the disk has nothing for it.
        self._finder, self._reader = Background("prefix-finder"), Background("prefix-reader")
        self._writer = Background("prefix-writer", _MOST_SNAPSHOTS)
        self._writer.submit(folder.trim)
        self._followers: dict[Allocation, _Follower] = {}
        self._reading: Restoration | None = None  # one at a time, so that equal prompts are read once
        self._snapshots: list[Snapshot] = []
        self._news = threading.Event()
        self._waiting = self._gave_up = False
        self._interval = BLOCK * LONGEST_RUN * max(1, cache.state_tokens // (BLOCK * LONGEST_RUN))

    @property
    def settled(self) -> bool:
        return not self._snapshots

    def enter(self, allocation: Allocation) -> None:
        self._followers[allocation] = _Follower(allocation.computed)

    def leave(self, allocation: Allocation) -> None:
        """Before the cache manager frees it."""
        self._end_restoration(self._followers.pop(allocation))
        self._take_snapshot(allocation, windows=True)

    def holds_back(self, allocation: Allocation, reusable: int, reuse: Callable[[], None]) -> bool:
        """Whether a prefill should wait for the disk. If it has waited, `reuse` takes what has entered the cache."""
        follower = self._followers[allocation]
        if not follower.asked:
            follower.asked = True
            if reusable // BLOCK - allocation.position // BLOCK >= FEWEST_BLOCKS and not self._finder.stuck:
                follower.restoration = Restoration(allocation, reusable // BLOCK, self._cache, self._files)
                self._hand_over(follower, self._finder, follower.restoration.find)
        if not (restoration := follower.restoration):
            return False
        if self._advance(follower, restoration):
            self._waiting = True
            return True
        self._end_restoration(follower)
        if restoration.filled:
            reuse()
        self._cache.resume(allocation, restoration.found)
        follower.saved = allocation.computed
        return False

    def after_step(self, *, idle: bool) -> None:
        """Every cached block has now been launched, so others may read it. If the step was `idle`, wait for news."""
        for allocation, follower in self._followers.items():
            saved, computed = follower.saved, allocation.computed
            has_read_prompt = saved < allocation.prompt_length <= computed
            if has_read_prompt or saved // self._interval < computed // self._interval:
                follower.saved = computed
                self._take_snapshot(allocation, windows=has_read_prompt)
        for pool in self._cache.pools.values():
            pool.settle()
        self._submit_snapshots()
        if idle and self._waiting:
            self._news.wait(_NAP)
            self._news.clear()
        self._waiting = False

    def close(self) -> None:
        for allocation in list(self._followers):
            self.leave(allocation)
        self._submit_snapshots()
        self._pace.hurried, deadline = True, time.monotonic() + CLOSING_SECONDS
        if not self._writer.close(deadline):
            logger.warning("Some prefixes were not on disk after %g s, and are left out.", CLOSING_SECONDS)
        self._pace.abandoned = True
        for thread in (self._finder, self._reader):
            thread.close(0 if thread.stuck else deadline)

    def _advance(self, follower: _Follower, restoration: Restoration) -> bool:
        """Says whether the restoration is still under way."""
        if thread := follower.thread:
            return self._is_working(thread)
        if restoration is self._reading or not restoration.promising or not self._is_working(self._reader):
            return False
        if not self._reading:
            if not restoration.claim():
                return False
            self._reading = restoration
            self._hand_over(follower, self._reader, restoration.read)
        return True

    def _is_working(self, thread: Background) -> bool:
        if (stuck := thread.stuck) and not self._gave_up:
            logger.warning("The disk of --prefix-cache-dir does not answer, so prompts are computed until it does.")
        self._gave_up = self._finder.stuck or self._reader.stuck
        return not stuck

    def _hand_over(self, follower: _Follower, thread: Background, stage: Callable[[Background], None]) -> None:
        follower.thread = thread
        thread.submit(partial(_run_stage, follower, thread, stage, self._news))

    def _end_restoration(self, follower: _Follower) -> None:
        if restoration := follower.restoration:
            restoration.end()
            follower.restoration = None
            if restoration is self._reading:
                self._reading = None
                self._news.set()  # for the next in line

    def _take_snapshot(self, allocation: Allocation, *, windows: bool) -> None:
        count, useless = allocation.computed // BLOCK, allocation.useless
        wanted: dict[PoolName, list[range]] = {}
        if count >= FEWEST_BLOCKS:
            wanted["blocks"] = [range(count)]
            if windows and "window_blocks" in self._files:
                wanted["window_blocks"] = _kept_windows(allocation, self._cache.first_visible)
            if "states" in self._files:
                indices = (position // BLOCK - 1 for position in self._cache.saved_states(allocation))
                wanted["states"] = [range(index, index + 1) for index in indices]
        if wanted or useless:
            own = [(pool, key) for pool, key in useless if pool in self._files]
            self._snapshots.append(Snapshot(allocation.hash_blocks(count)[:count], wanted, own))
            useless.clear()

    def _submit_snapshots(self) -> None:
        while self._snapshots:
            self._writer.submit(partial(self._saver.save, self._snapshots.pop(0)))


def _kept_windows(allocation: Allocation, first_visible: Callable[[int], int]) -> list[range]:
    """The window blocks that a later prompt is likely to resume after, in order."""
    count = allocation.computed // BLOCK
    near_end = range(first_visible(allocation.prompt_length - WINDOW_REUSE), allocation.prompt_length // BLOCK)
    points = {*allocation.inherited, allocation.user_turn, allocation.fork * BLOCK, count * BLOCK}
    windows = [near_end, *(range(first_visible(position), position // BLOCK) for position in points)]
    joined: list[range] = []
    for each in sorted((each for each in windows if each and each.stop <= count), key=lambda each: each.start):
        if joined and each.start <= joined[-1].stop:
            joined[-1] = range(joined[-1].start, max(each.stop, joined[-1].stop))
        else:
            joined.append(each)
    return joined


def _run_stage(
    follower: _Follower, thread: Background, stage: Callable[[Background], None], news: threading.Event
) -> None:
    try:
        stage(thread)
    finally:
        follower.thread = None
        news.set()
