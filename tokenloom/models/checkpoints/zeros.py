"""Zeros where a download never arrived.

Many downloaders make the whole file first and fill it in later, so an unfinished one has the right size and header.
Sound files hold long runs of zeros too, as padding, pruned rows and untrained factors, but those follow the shape of
their tensors. A run that is missing data begins or ends wherever the download stopped.
"""

import math
import mmap
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import outlines

_PROBES = 256  # in a file of any size, so a hole is found if it is a 256th of the file or reaches the end
_CHUNK = 1 << 16
_CHANCE = 8  # bytes; so many zeros do not end a row of trained values by chance
_NORM = re.compile(r"(norm|ln_\w+)\.weight$", re.IGNORECASE)


class Extent(NamedTuple):
    """Where a tensor lies in its file."""

    start: int
    end: int
    name: str
    shape: Sequence[int]

    def overlap(self, start: int, end: int) -> int:
        return min(end, self.end) - max(start, self.start)


def refuse_unfinished(path: Path, tensors: Sequence[Extent]) -> None:
    if outlines.stands_in(path) or not (tensors := sorted(each for each in tensors if each.end > each.start)):
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        for start, end in _runs(data, tensors[0].start, tensors[-1].end):
            touched = [each for each in tensors if each.overlap(start, end) >= _CHANCE]
            if touched and (_spans_a_norm(touched) or _is_ragged(data, touched, start, end)):
                raise StartupError(
                    f"{path} is damaged: {end - start:,} bytes from within {touched[0].name} on are zeros, "
                    "as an unfinished download leaves them. Download it again."
                )


def _runs(data: mmap.mmap, first: int, last: int) -> Iterator[tuple[int, int]]:
    """The runs of zeros that are as long as the step between probes, or reach `last`."""
    step, end = max((last - first) // _PROBES, 64 * _CHANCE), first
    for probe in (*range(first, last, step), last - 1):
        if probe < end or data[probe]:
            continue
        start = end = probe
        while start > first and not data[start - 1]:
            chunk = data[max(first, start - _CHUNK) : start]
            start -= len(chunk) - len(chunk.rstrip(b"\0"))
        while end < last and not data[end]:
            chunk = data[end : min(last, end + _CHUNK)]
            end += len(chunk) - len(chunk.lstrip(b"\0"))
        if end - start >= step or end == last:
            yield start, end


def _spans_a_norm(touched: list[Extent]) -> bool:
    """Gemma's norms begin as zeros, so a norm alone proves nothing."""
    return any(_NORM.search(each.name) for each in touched) and any(len(each.shape) > 1 for each in touched)


def _is_ragged(data: mmap.mmap, touched: list[Extent], start: int, end: int) -> bool:
    """Whether the run cuts a matrix's row in two, where the row beside it has values, and goes on for further rows."""
    for tensor, edge, outward in ((touched[0], start, -1), (touched[-1], end, 1)):
        row = (tensor.end - tensor.start) // math.prod(tensor.shape[:-1])
        zeros = (outward * (edge - tensor.start)) % row  # the part of the edge's row that lies in the run
        if tensor.start < edge < tensor.end and zeros >= _CHANCE and len(tensor.shape) > 1 and end - start > 3 * row:
            beside = data[slice(*sorted((edge + outward * row, edge + outward * (row - zeros))))]
            if beside.count(0) < 0.7 * len(beside):  # float32 that was widened from 16 bits is half zeros
                return True
    return False
