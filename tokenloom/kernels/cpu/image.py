"""Traced programs and all the memory that they read, with offsets in place of pointers, so that they can be saved.

Nothing here knows an operation or a layout: pointers are found by the fields of native.py's structures. It asks
that a program's owners hold all that it points to, and that only its pointers depend on the caches' size.
"""

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.memory import Bytes, round_up
from tokenloom.kernels.cpu.program import Program, Shape
from tokenloom.kernels.cpu.threads import ThreadPool

_WORD = ctypes.sizeof(ctypes.c_void_p)


@dataclass(frozen=True, kw_only=True)
class Outline:
    """A program, but for its operations."""

    start: int  # of those, in `Image.structures`
    operations: int
    shapes: list[Shape]
    result: int
    embedding_width: int


@dataclass(frozen=True, kw_only=True)
class Image:
    blocks: list[Bytes]  # weights, norms and tables, which hold no pointers
    structures: Bytes  # the operations, then every structure that they lead to, with their pointers cleared
    # For each pointer: its word in `structures`, its target among [structures, *blocks, *caches], and the offset.
    pointers: NDArray[np.int64]
    outlines: list[Outline]

    def link(self, pool: ThreadPool, caches: Sequence[NDArray[Any]]) -> list[Program]:
        """The programs again, on these caches."""
        structures = self.structures.copy()
        targets = [structures, *self.blocks, *caches]
        starts = np.array([target.ctypes.data for target in targets], np.int64)
        word, target, offset = self.pointers.T
        structures.view(np.int64)[word] = starts[target] + offset
        programs = [Program(pool, owner=targets) for _ in self.outlines]
        for program, outline in zip(programs, self.outlines, strict=True):
            program.shapes, program.embedding_width = outline.shapes, outline.embedding_width
            program.install((native.Op * outline.operations).from_buffer(structures, outline.start), outline.result)
        return programs


def image_of(programs: Sequence[Program], caches: Sequence[NDArray[Any]]) -> Image:
    """Its blocks are views of the programs' own memory. Raises TypeError if a pointer leads to nothing they own."""
    owned: dict[int, Any] = {id(program.code): program.code for program in programs}
    for program in programs:
        _gather(program.owners, owned)
    typed = [each for each in owned.values() if isinstance(each, ctypes.Array | ctypes.Structure)]
    # Caches lie among each other, shelf by shelf, so a pointer belongs to the nearest that starts before it.
    of_caches = [_extent(each) for each in caches]
    plain = (_extent(each) for each in owned.values() if isinstance(each, np.ndarray) or hasattr(each, "data_ptr"))
    runs = _joined(each for each in plain if not any(start <= each[0] < end for start, end in of_caches))

    places = np.cumsum([0, *(round_up(ctypes.sizeof(each), _WORD) for each in typed)]).tolist()
    structures = np.zeros(places[-1], np.uint8)
    for each, place in zip(typed, places, strict=False):
        structures[place : place + ctypes.sizeof(each)] = np.frombuffer(bytes(each), np.uint8)
    values = structures.view(np.int64)
    words = np.concatenate(
        [(place + _pointer_offsets(type(each))) // _WORD for each, place in zip(typed, places, strict=False)]
    )
    words = words[values[words] != 0]

    # Where each piece of memory starts and ends now, which target it will be in, and where in that.
    pieces = [(*_extent(each), 0, place) for each, place in zip(typed, places, strict=False)]
    pieces += [(start, end, index, 0) for index, (start, end) in enumerate([*runs, *of_caches], 1)]
    table = np.array(sorted(pieces), np.int64)
    start, end, target, place = table[np.searchsorted(table[:, 0], values[words], "right") - 1].T
    if not ((start <= values[words]) & (values[words] <= end)).all():
        raise TypeError("the kernels' program points to memory that it does not own")
    pointers = np.stack([words, target, place + values[words] - start], 1)
    values[words] = 0
    return Image(
        blocks=[_view(start, end, programs) for start, end in runs],
        structures=structures,
        pointers=pointers,
        outlines=[
            Outline(
                start=place,
                operations=len(program.code),
                shapes=program.shapes,
                result=program.result,
                embedding_width=program.embedding_width,
            )
            for program, place in zip(programs, places, strict=False)
        ],
    )


def _gather(owner: Any, found: dict[int, Any]) -> None:
    while getattr(owner, "_b_base_", None) is not None:  # a structure that lies inside another
        owner = owner._b_base_
    if id(owner) in found:
        return
    found[id(owner)] = owner
    parts = vars(owner) if is_dataclass(owner) else owner
    if isinstance(parts, dict | list | tuple):
        for part in parts.values() if isinstance(parts, dict) else parts:
            _gather(part, found)


def _extent(memory: Any) -> tuple[int, int]:
    """The addresses at which an array, a contiguous tensor or a structure starts and ends."""
    if isinstance(memory, np.ndarray):
        last = sum((count - 1) * stride for count, stride in zip(memory.shape, memory.strides, strict=True))
        return memory.ctypes.data, memory.ctypes.data + (last + memory.itemsize if memory.size else 0)
    if hasattr(memory, "data_ptr"):
        return memory.data_ptr(), memory.data_ptr() + memory.nbytes
    return ctypes.addressof(memory), ctypes.addressof(memory) + ctypes.sizeof(memory)


def _joined(extents: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    """Neighbours stay neighbours, so that prefetching still runs from one matrix into the next."""
    runs: list[tuple[int, int]] = []
    for start, end in sorted(extents):
        if runs and start <= runs[-1][1]:
            runs[-1] = (runs[-1][0], max(end, runs[-1][1]))
        elif start:
            runs.append((start, end))
    return runs


@cache
def _pointer_offsets(kind: Any) -> NDArray[np.int64]:
    if issubclass(kind, ctypes.Array):
        elements = np.arange(kind._length_) * ctypes.sizeof(kind._type_)
        return np.ravel(np.add.outer(elements, _pointer_offsets(kind._type_)))
    if issubclass(kind, ctypes.Structure):
        return np.concatenate([getattr(kind, name).offset + _pointer_offsets(of) for name, of, *_ in kind._fields_])
    return np.zeros(int(kind in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(kind, "contents")), np.int64)


def _view(start: int, end: int, owner: object) -> Bytes:
    described = {"data": (start, True), "shape": (end - start,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=described, owner=owner))
