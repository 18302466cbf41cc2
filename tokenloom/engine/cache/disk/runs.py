"""Files of cached prefixes. Each holds a run of consecutive blocks of one pool, or one state, for all layers.

A file is named after the hash of its first block, and lists the hashes of all. Where a prompt parts from a run, a new
run starts. So the files form a tree that is walked by name, and there is no index to go stale.
"""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from tokenloom.disk.folder import BoundedFolder, cause, on_disk
from tokenloom.disk.manifest import DamagedError, ending, read_manifest
from tokenloom.kernels.cache import Bytes, LayerCache, PoolName
from tokenloom.kernels.ops import AnyKernels

logger = logging.getLogger(__name__)

NAMES = r"[0-9a-f]{40}\.(blocks|window_blocks|states)"
LONGEST_RUN = 64  # blocks
_MAGIC = b"tokenloom prefixes"
_KEY_BYTES = 80  # at most, for each block in a manifest
_PIECE = 2**16  # bytes that are hashed and written between two chances to rest
_GPU_PIECE = 2**23  # each copy from a card waits for the step under way, so they are few


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    keys: list[bytes]
    checksums: list[str]  # one for each layer


class RunFiles:
    """One pool's. `identity` names all that decides the bits of a block, beside its hash."""

    def __init__(
        self, folder: BoundedFolder, identity: str, pool: PoolName, kernels: AnyKernels, caches: Sequence[LayerCache]
    ) -> None:
        self._folder, self._pool, self._kernels = folder, pool, kernels
        own = [each for each in caches if each.spec.pool == pool]
        self._layers = [(each, kernels.read_cache(each, [0]).nbytes) for each in own]
        self._scope = hashlib.sha256(repr((identity, pool, [each.spec for each in caches])).encode()).hexdigest()
        self._item_bytes = sum(width for _, width in self._layers)
        self._fixed_bytes = len(self._ending([], ["0" * 16] * len(own))) + _KEY_BYTES
        # A small folder gets short runs, so that it can be evicted by degrees.
        most = int(folder.limit / 16 / max(1, self._item_bytes))
        self.longest = 1 if pool == "states" else max(1, min(LONGEST_RUN, most))

    def walk(self, hashes: Sequence[bytes], start: int, stop: int) -> Iterator[tuple[int, Run | None]]:
        """For each of a sequence's blocks from `start` up to `stop`, its index and the run that has it, if any."""
        index = start if self._pool == "states" else max(0, start - LONGEST_RUN + 1)
        while index < stop:
            run = self._open(hashes[index])
            pairs = zip(run.keys, hashes[index : index + len(run.keys)], strict=False) if run else ()
            end = min(stop, index + max(1, sum(theirs == ours for theirs, ours in pairs)))
            yield from ((each, run) for each in range(max(start, index), end))
            index = end

    def read(self, run: Run, places: dict[bytes, int], store: Callable[[Callable[[], None]], None]) -> bool:
        """Copy the blocks with these hashes to these places, and say whether all arrived. `store` makes each copy.

        A layer is checked before it is copied, since even a block that nobody uses must hold only finite values.
        """
        rows = [row for row, key in enumerate(run.keys) if key in places]
        targets = [places[run.keys[row]] for row in rows]
        with _Discarding(run.path), self._folder.reading(run.path) as file:
            for (layer, width), checksum in zip(self._layers, run.checksums, strict=True):
                data = np.empty((len(run.keys), width), np.uint8)
                file.readinto(data.data)  # type: ignore[attr-defined]
                if xxh3_64_hexdigest(data.data) != checksum:
                    # Another process may have put another run under this name.
                    if read_manifest(file, _MAGIC)["checksums"] != run.checksums:
                        return False
                    raise DamagedError("its data fails its checksum")
                wanted = data if len(rows) == len(data) else data[rows]
                store(partial(self._kernels.write_cache, layer, targets, wanted))
            return True
        return False

    def write(self, keys: list[bytes], places: list[int], check: Callable[[], None], rest: Callable[[], None]) -> Path:
        """The blocks are read while steps go on. `check` raises at the end if one was given to another use."""
        path, checksums = self.path(keys[0]), list[str]()
        with self._folder.writing(path, self.file_bytes(len(keys))) as file:
            for layer, width in self._layers:
                hasher = xxh3_64()
                for piece in self._pieces(layer, width, places):
                    hasher.update(piece.data)
                    file.write(piece.data)
                    rest()
                checksums.append(hasher.hexdigest())
            file.write(self._ending(keys, checksums))
            file.truncate()
            check()
        return path

    def file_bytes(self, count: int) -> int:
        """What a run of so many blocks takes on the disk, at most."""
        return on_disk(count * (self._item_bytes + _KEY_BYTES) + self._fixed_bytes)

    def remove(self, key: bytes) -> None:
        """The run that starts with this block, if there is one."""
        with suppress(OSError):
            self.path(key).unlink()

    def path(self, key: bytes) -> Path:
        return self._folder.path / f"{hashlib.sha256(self._scope.encode() + key).hexdigest()[:40]}.{self._pool}"

    def _pieces(self, layer: LayerCache, width: int, places: list[int]) -> Iterator[Bytes]:
        count = max(1, (_GPU_PIECE if self._kernels.asynchronous else _PIECE) // width)
        for first in range(0, len(places), count):
            data = self._kernels.read_cache(layer, places[first : first + count]).reshape(-1)
            yield from (data[start : start + _PIECE] for start in range(0, len(data), _PIECE))

    def _ending(self, keys: list[bytes], checksums: list[str]) -> bytes:
        described = {"scope": self._scope, "keys": [key.hex() for key in keys], "checksums": checksums}
        return ending({"size": len(keys) * self._item_bytes} | described, _MAGIC)

    def _open(self, key: bytes) -> Run | None:
        with _Discarding(path := self.path(key)), self._folder.reading(path) as file:
            manifest: dict[str, Any] = read_manifest(file, _MAGIC)
            keys = [bytes.fromhex(each) for each in manifest["keys"]]
            if manifest["scope"] != self._scope or keys[0] != key:
                raise DamagedError("it has another file's name")
            return Run(path, keys, manifest["checksums"])
        return None


@dataclass(frozen=True)
class _Discarding:
    """Ends the block quietly if a file is not there. One that cannot be used is removed, so that it is written anew."""

    path: Path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, OSError | DamagedError):
            return False
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            logger.warning("%s cannot be used: %s. Its tokens are computed again.", self.path, cause(error))
            with suppress(OSError):
                self.path.unlink()
        return True
