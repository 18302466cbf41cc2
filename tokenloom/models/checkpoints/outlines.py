"""Stand-ins for files of weights that have yet to be downloaded: sparse files of their size, with only the headers.

Every format then reads its metadata as it always does. A small tensor that it asks for is fetched on the spot.
"""

import os
import re
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import NoReturn

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.faults import one_line

# From an offset and a length to those bytes and the file's size. None if there is no such file.
Fetch = Callable[[int, int], tuple[bytes, int] | None]

_WEIGHTS = re.compile(r".*\.gguf|(?!adapter_)[^/]*\.(safetensors|bin)")  # adapters and pooling heads are small
_SHARD = re.compile(r"-(\d+)-of-(\d+)(?=\.\w+$)")
_WINDOW = 1 << 18  # the least that is fetched at once
_MOST_BYTES = 100 << 20  # of one file, which is as long as safetensors lets a header be
_LARGEST_TENSOR = 16 << 20
_GGUF_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}  # of the scalar types
_GGUF_STRING, _GGUF_ARRAY = 8, 9

current: ContextVar["Outlines | None"] = ContextVar("outlines", default=None)


class UndecidedError(StartupError):
    """The metadata was not enough to tell whether a model will run."""


def holds_weights(name: str) -> bool:
    return bool(_WEIGHTS.fullmatch(name))


class Outline:
    def __init__(self, path: Path, fetch: Fetch, first: bytes, size: int) -> None:
        self.path, self.size, self._fetch = path, size, fetch
        self._start = bytearray(first)
        self._windows: set[int] = set()  # those that are there, beyond the start
        self._position = 0
        if path.suffix == ".gguf":
            self._pass_gguf_header()
        else:
            self._skip(self._number("<Q"))
        with path.open("wb") as file:
            file.write(self._start)
            file.truncate(size)

    def fill(self, start: int, end: int) -> None:
        wanted = [each for each in range(start // _WINDOW, -(-end // _WINDOW)) if each not in self._windows]
        if wanted and end > len(self._start):
            if end - start > _LARGEST_TENSOR or len(self._windows) * _WINDOW > _MOST_BYTES:
                raise ValueError("more than its metadata must be read")
            with self.path.open("r+b") as file:
                file.seek(wanted[0] * _WINDOW)
                file.write(self._read(wanted[0] * _WINDOW, (wanted[-1] + 1 - wanted[0]) * _WINDOW))
            self._windows.update(wanted)

    def _read(self, start: int, length: int) -> bytes:
        found = self._fetch(start, length)
        if not found or found[1] != self.size or len(found[0]) != min(length, self.size - start):
            raise ValueError("it changed while it was read")
        return found[0]

    def _skip(self, length: int) -> None:
        self._position += length
        if self._position > len(self._start):
            if self._position > min(self.size, _MOST_BYTES):
                raise ValueError("its header has no end")
            self._start += self._read(len(self._start), max(self._position - len(self._start), 2 * len(self._start)))

    def _number(self, form: str) -> int:
        at = self._position
        self._skip(struct.calcsize(form))
        return int(struct.unpack_from(form, self._start, at)[0])

    def _pass_gguf_header(self) -> None:
        self._skip(8)  # the magic and the version
        tensors, keys = self._number("<Q"), self._number("<Q")
        for _ in range(keys):
            self._pass_values(_GGUF_STRING)
            self._pass_values(self._number("<I"))
        for _ in range(tensors):
            self._pass_values(_GGUF_STRING)
            self._skip(8 * self._number("<I") + 12)  # the shape, the type and the offset

    def _pass_values(self, kind: int, count: int = 1) -> None:
        if kind not in (_GGUF_STRING, _GGUF_ARRAY):
            return self._skip(_GGUF_SIZES[kind] * count)
        for _ in range(count):
            if kind == _GGUF_STRING:
                self._skip(self._number("<Q"))
            else:
                self._pass_values(self._number("<I"), self._number("<Q"))
        return None


class Outlines:
    def __init__(self, folder: str, pool: ThreadPoolExecutor) -> None:
        self.made: dict[Path, Outline] = {}
        self.obstacle = ""  # once something was wanted and could not be had, no later fault proves anything
        self._folder, self._pool = folder, pool
        self._asked: dict[tuple[str, str], Future[Outline | None]] = {}

    def file(self, repository: str, name: str, fetcher: Callable[[str], Fetch]) -> Path | None:
        """None if there is no such file. Its fellow shards are fetched along with it."""
        names = [name]
        if shard := _SHARD.search(name):
            numbers = range(1, min(int(shard[2]), 1000) + 1)
            names += [_SHARD.sub(f"-{number:0{len(shard[1])}}-of-{shard[2]}", name) for number in numbers]
        for each in names:
            if (repository, each) not in self._asked:
                self._asked[repository, each] = self._pool.submit(self._outline, each, fetcher(each))
        try:
            outline = self._asked[repository, name].result()
        except Exception as error:  # the HTTP client's exceptions differ between versions of huggingface_hub
            self.give_up(f"{name} of {repository}", error)
        if outline:
            self.made[outline.path] = outline
        return outline.path if outline else None

    def give_up(self, what: str, error: Exception) -> NoReturn:
        self.obstacle = f"Cannot check {what} without downloading it: {one_line(error).rstrip('.')}."
        raise UndecidedError(self.obstacle) from error

    def _outline(self, name: str, fetch: Fetch) -> Outline | None:
        if (first := fetch(0, _WINDOW)) is None:
            return None
        if name.endswith(".bin"):
            raise ValueError("it is a pickle, which has no header")
        return Outline(Path(mkdtemp(dir=self._folder), os.path.basename(name)), fetch, *first)


@contextmanager
def without_weights() -> Iterator[Outlines]:
    """In the block, a Source downloads no weights. Raises UndecidedError if that was why the block failed."""
    with TemporaryDirectory(prefix="tokenloom-") as folder, ThreadPoolExecutor(8) as pool:
        token = current.set(outlines := Outlines(folder, pool))
        try:
            yield outlines
        except StartupError as error:
            if outlines.obstacle:
                raise UndecidedError(outlines.obstacle) from error
            raise StartupError(re.sub(rf"{re.escape(folder)}/\w+/", "", str(error))) from error
        finally:
            current.reset(token)
            pool.shutdown(cancel_futures=True)


@contextmanager
def dispensable() -> Iterator[None]:
    """What the block cannot get is no obstacle: a later fault is still the model's."""
    outlines = current.get()
    obstacle = outlines.obstacle if outlines else ""
    try:
        yield
    finally:
        if outlines:
            outlines.obstacle = obstacle


def stands_in(path: Path) -> bool:
    return bool((outlines := current.get()) and path in outlines.made)


def fill(path: Path, start: int, end: int) -> None:
    """Call it before reading these bytes of a file that may be a stand-in."""
    if (outlines := current.get()) and (outline := outlines.made.get(path)):
        try:
            outline.fill(start, end)
        except Exception as error:
            outlines.give_up(path.name, error)
