"""One entry of the weight cache on disk: its arrays, and then a manifest. Every byte is under a checksum."""

import ctypes
import mmap
import os
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from tokenloom import host
from tokenloom.disk.manifest import DamagedError, ending, read_manifest
from tokenloom.kernels.cpu.memory import HUGE_PAGE, Bytes, interleaved_nodes, pages, round_up

_MAGIC = b"tokenloom weights"
_SPAN = 32 * HUGE_PAGE  # under one checksum
_PIECE = 2 * HUGE_PAGE  # written or read at once. The page cache makes huge pages only of whole, aligned writes.
_PROBES = 16
_MADV_POPULATE_READ = 22


class Layout:
    """Where arrays go in a file. Each keeps its alignment, which the kernels may rely on."""

    def __init__(self, arrays: list[NDArray[Any]], content: dict[str, Any]) -> None:
        self._arrays = [each if each.flags.c_contiguous else each.copy() for each in arrays]
        self._starts, end = [], 0
        for array in self._arrays:
            self._starts.append(end + (array.ctypes.data - end) % (mmap.PAGESIZE if array.nbytes > HUGE_PAGE else 64))
            end = self._starts[-1] + array.nbytes
        self.size = round_up(end + 1, mmap.PAGESIZE)
        places = [(start, each.dtype.str, each.shape) for start, each in zip(self._starts, self._arrays, strict=True)]
        self._manifest = {"size": self.size, "arrays": places, "content": content}
        self.most_bytes = self.size + len(self._ending([2**64] * -(-self.size // _SPAN)))  # of the file

    def write(self, file: BinaryIO, advance: Callable[[int], object]) -> None:
        checksums, hasher = [], xxh3_64()
        file.seek(0)
        for piece in self._pieces():
            hasher.update(piece)
            file.write(piece)
            advance(len(piece))
            if file.tell() % _SPAN == 0 or file.tell() == self.size:
                checksums.append(hasher.intdigest())
                hasher.reset()
        file.write(self._ending(checksums))
        file.flush()
        file.truncate()

    def _ending(self, checksums: list[int]) -> bytes:
        return ending(self._manifest | {"checksums": checksums}, _MAGIC)

    def _pieces(self) -> Iterator[memoryview]:
        piece, first = np.empty(_PIECE, np.uint8), 0
        for start in range(0, self.size, _PIECE):
            piece[:] = 0
            for index in range(first, len(self._arrays)):
                if (offset := self._starts[index] - start) >= _PIECE:
                    break
                part = self._arrays[index].reshape(-1).view(np.uint8)[max(0, -offset) : _PIECE - offset]
                piece[max(0, offset) :][: len(part)], first = part, index
            yield piece[: self.size - start].data


class Entry:
    """It reads the manifest at once, and the arrays when asked."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._manifest = read_manifest(file, _MAGIC)
        self.size: int = self._manifest["size"]
        self.content: dict[str, Any] = self._manifest["content"]

    def arrays(self, threads: int) -> list[NDArray[Any]]:
        """Mapped if the system gives a file huge pages. Otherwise copied, as decoding is slower without them."""
        data = self._mapped()
        checksum_of = self._copy if data is None else _map_in
        data = pages((self.size,)) if data is None else data
        with ThreadPoolExecutor(threads, "tokenloom-weights") as pool:
            checksums = list(pool.map(partial(checksum_of, data), range(0, self.size, _SPAN)))
        if checksums != self._manifest["checksums"]:
            raise DamagedError("its weights fail their checksums")
        data.flags.writeable = False
        return [np.ndarray(shape, dtype, data, start) for start, dtype, shape in self._manifest["arrays"]]

    def _mapped(self) -> Bytes | None:
        if sys.platform != "linux" or self.size < _PROBES * HUGE_PAGE:
            return None
        if interleaved_nodes():  # the page cache lies on the node of whoever read it first
            return None
        if not os.major(os.fstat(self._file.fileno()).st_dev):  # no local disk, so another host may delete it under us
            return None
        try:
            mapping = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)
            mapping.madvise(mmap.MADV_HUGEPAGE)
            data = np.frombuffer(mapping, np.uint8)
            for probe in range(_PROBES):
                _populate(data[probe * (self.size // HUGE_PAGE) // _PROBES * HUGE_PAGE :][:1])
            if _on_huge_pages(data) < 0.85 * _PROBES * HUGE_PAGE:
                return None
        except OSError:
            return None
        host.MAPPINGS.add(mapping)
        return data

    def _copy(self, data: Bytes, start: int) -> int:
        hasher = xxh3_64()
        for offset in range(start, min(start + _SPAN, self.size), _PIECE):
            piece = data[offset : offset + _PIECE].data
            os.preadv(self._file.fileno(), [piece], offset)
            hasher.update(piece)
        return hasher.intdigest()


def _map_in(data: Bytes, start: int) -> int:
    span, hasher = data[start : start + _SPAN], xxh3_64()
    _populate(span)
    hasher.update(span.data)
    return hasher.intdigest()


def _populate(data: Bytes) -> None:
    """A bad disk is an error here, where a page fault would be a signal. Python's own madvise holds the interpreter."""
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    if madvise(ctypes.c_void_p(data.ctypes.data), ctypes.c_size_t(len(data)), _MADV_POPULATE_READ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _on_huge_pages(data: Bytes) -> int:
    """The bytes of a file's mapping that are."""
    maps = Path("/proc/self/smaps").read_bytes()
    found = re.search(rb"FilePmdMapped: *(\d+)", maps.partition(b"\n%08x-" % data.ctypes.data)[2])
    return 1024 * int(found[1]) if found else 0
