"""Writing what a sequence has left in the pools to the disk. All of this runs on the writer's thread."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from tokenloom.disk.folder import BoundedFolder, cause
from tokenloom.engine.cache.blocks import BlockPool, Entry
from tokenloom.engine.cache.disk.background import Pace
from tokenloom.engine.cache.disk.runs import RunFiles
from tokenloom.kernels.cache import POOLS, PoolName

logger = logging.getLogger(__name__)

_MOST_OF_FOLDER = 0.8  # for one sequence, whose end would otherwise evict its own start


@dataclass(frozen=True)
class Snapshot:
    """It holds no block. Those that are evicted before their turn comes are not written."""

    hashes: list[bytes]
    wanted: dict[PoolName, list[range]]  # indices into `hashes`
    useless: list[tuple[PoolName, bytes]]  # to be removed, once the rest is written


class _Stretch(NamedTuple):
    """Consecutive blocks that one file has, or that none has."""

    pool: PoolName
    blocks: range
    path: Path | None

    @property
    def depth(self) -> int:
        """How far into the sequence it starts to be of use. The deepest is evicted first."""
        return self.blocks.start if self.pool == "blocks" else self.blocks.stop


class _EvictedError(Exception):
    pass


class Saver:
    def __init__(
        self,
        folder: BoundedFolder,
        files: Mapping[PoolName, RunFiles],
        pools: Mapping[PoolName, BlockPool],
        pace: Pace,
    ) -> None:
        self._folder, self._files, self._pools, self._pace = folder, files, pools, pace
        self._failing = False

    def save(self, snapshot: Snapshot) -> None:
        now, stretches = time.time_ns(), self._within_bound(self._stretches(snapshot))
        for each in stretches:
            if each.path:
                self._folder.renew(each.path, now - 1000 * each.depth)
                self._pace.rest()
        # Nothing resumes without the blocks. Of the rest, the next turn needs the last.
        missing = [each for each in stretches if not each.path]
        missing.sort(key=lambda each: (POOLS.index(each.pool), each.depth if each.pool == "blocks" else -each.depth))
        try:
            for each in missing:
                if not self._write(each, snapshot.hashes, now - 1000 * each.depth) and each.pool == "blocks":
                    return
        except OSError as error:
            if not self._failing:
                logger.warning("Cannot keep prefixes in %s for now: %s.", self._folder.path, cause(error))
            self._failing = True
            return
        kept = {(each.pool, snapshot.hashes[each.blocks.start]) for each in stretches}
        for pool, key in snapshot.useless:
            if (pool, key) not in kept:
                self._files[pool].remove(key)
                self._pace.rest()

    def _stretches(self, snapshot: Snapshot) -> Iterator[_Stretch]:
        for pool, ranges in snapshot.wanted.items():
            files = self._files[pool]
            for wanted in ranges:
                for run, found in groupby(files.walk(snapshot.hashes, wanted.start, wanted.stop), lambda pair: pair[1]):
                    indices = []
                    for index, _ in found:
                        indices.append(index)
                        self._pace.rest()
                    blocks = range(indices[0], indices[-1] + 1)
                    if run:
                        yield _Stretch(pool, blocks, run.path)
                    else:
                        cuts = range(0, len(blocks), files.longest)
                        yield from (_Stretch(pool, blocks[cut : cut + files.longest], None) for cut in cuts)

    def _within_bound(self, stretches: Iterable[_Stretch]) -> list[_Stretch]:
        ordered = sorted(stretches, key=lambda each: each.depth)
        totals = accumulate(self._files[each.pool].file_bytes(len(each.blocks)) for each in ordered)
        most = _MOST_OF_FOLDER * self._folder.limit
        return [each for each, total in zip(ordered, totals, strict=True) if total <= most]

    def _write(self, stretch: _Stretch, hashes: list[bytes], used: int) -> bool:
        """Each part of it that the pool still has becomes a run. Says whether that was all."""
        pool, written = self._pools[stretch.pool], 0
        entries = [(hashes[index], pool.entry(hashes[index])) for index in stretch.blocks]
        for _, part in groupby(entries, lambda pair: pair[1] is None):
            if cached := {key: entry for key, entry in part if entry}:
                with suppress(_EvictedError):
                    self._folder.renew(self._write_run(stretch.pool, cached), used)
                    written, self._failing = written + len(cached), False
        return written == len(entries)

    def _write_run(self, pool: PoolName, cached: dict[bytes, Entry]) -> Path:
        def check() -> None:
            if any(self._pools[pool].entry(key) != entry for key, entry in cached.items()):
                raise _EvictedError

        return self._files[pool].write(list(cached), [entry.block for entry in cached.values()], check, self._pace.rest)
