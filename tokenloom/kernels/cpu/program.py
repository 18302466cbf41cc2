"""A forward pass traced into a list of operations, which C then runs in one call."""

import ctypes
from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from tokenloom.kernels.cpu import native
from tokenloom.kernels.cpu.memory import HUGE_PAGE, pages, round_up
from tokenloom.kernels.cpu.threads import ThreadPool
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import Step

Shape = tuple[int, bool]  # the width, and whether only the output rows are there
_ROW_BY_ROW = (native.PROJECT, native.NORMALIZE, native.MULTIPLY, native.TAKE_COLUMNS, native.CLAMP, native.JOIN)


class Slot:
    """Stands for activations while tracing. Once the forward function drops it, its memory is free for the next."""

    def __init__(self, program: "Program", width: int, outputs_only: bool, avoid: Container[int] = ()) -> None:
        self.program = program
        self.width = width
        self.outputs_only = outputs_only
        self._spare = program.spare[width, outputs_only]
        self.index = next((index for index in reversed(self._spare) if index not in avoid), len(program.shapes))
        if self.index < len(program.shapes):
            self._spare.remove(self.index)
        else:
            program.shapes.append((width, outputs_only))

    def __del__(self) -> None:
        self._spare.append(self.index)


def _spare_unread_rows(ops: Sequence[Any], result: int) -> None:
    """Find what only the output rows need. Of a prompt's other rows, the last layer then makes just keys and values."""
    read_from = {result: 0}  # for a slot, the first column that a later operation reads in every row
    for op in reversed(ops):
        if op.outputs_only:
            continue
        op.spared = read_from.get(op.target, op.width)
        if not op.residual and op.kind != native.OVERLAY:
            read_from.pop(op.target, None)
        spares = op.spared == op.width
        if spares and op.kind in _ROW_BY_ROW:
            continue
        queries = op.attention.heads * op.attention.head_size if spares and op.kind == native.ATTEND else 0
        for slot, width in ((op.source, op.source_width), (op.other, op.other_width)):
            if width:
                read_from[slot] = min(queries, read_from.get(slot, width))


class Program:
    def __init__(self, pool: ThreadPool, owner: object) -> None:
        self.shapes: list[Shape] = []
        self.spare: dict[Shape, list[int]] = defaultdict(list)
        self.embedding_width = 0  # of the rows that spans overlay
        self._pool = pool
        self._ops: list[Any] = []
        self.owners: list[object] = [owner]  # of the memory that the operations point into

    def record(
        self, kind: int, source: Slot | None, target: Slot, *owners: object, other: Slot | None = None, **fields: Any
    ) -> Slot:
        if source:
            fields |= {"source": source.index, "source_width": source.width}
        if other:
            fields |= {"other": other.index, "other_width": other.width}
        rows = {"target": target.index, "width": target.width, "outputs_only": target.outputs_only}
        self._ops.append(native.Op(kind, **rows, **fields))
        self.owners += owners
        return target

    def record_projection(self, source: Slot, width: int, *owners: object, **fields: Any) -> Slot:
        """It moves up to any earlier projection of the same values, so that the threads get both as one job."""
        first = len(self._ops)
        for index in reversed(range(first)):
            if (op := self._ops[index]).target == source.index:
                break
            if op.kind == native.PROJECT and op.source == source.index and not op.residual:
                first = index
        passed = self._ops[first:]
        used = {slot for op in passed for slot in (op.source, op.other, op.target)}
        target = self.record(native.PROJECT, source, Slot(self, width, source.outputs_only, used), *owners, **fields)
        if passed:
            passed[0].siblings += 1
            self._ops.insert(first + passed[0].siblings, self._ops.pop())
        return target

    def finish(self, result: Slot) -> None:
        _spare_unread_rows(self._ops, result.index)
        self.install((native.Op * len(self._ops))(*self._ops), result.index)

    def install(self, code: Any, result: int) -> None:
        """`code` is an array of operations on the slots in `shapes`, and `result` the slot that a call returns."""
        self.code, self.result = code, result
        self._addresses = (ctypes.c_void_p * len(self.shapes))()
        self._buffers = [np.empty((0, 0), np.float32)] * len(self.shapes)
        self._room = (-1, -1)

    def _reserve(self, rows: int, outputs: int) -> None:
        room = (max(self._room[0], round_up(rows + 1)), max(self._room[1], round_up(outputs + 1)))
        for index, (width, outputs_only) in enumerate(self.shapes):
            count, stride = room[outputs_only], round_up(width)
            if count > len(self._buffers[index]):
                huge = 4 * count * stride > HUGE_PAGE
                self._buffers[index] = pages((count, stride), np.float32, huge=huge)[:, :width]
                self._addresses[index] = self._buffers[index].ctypes.data
        self._room = room

    def __call__(self, step: Step) -> Floats:
        rows, outputs = len(step.tokens), len(step.outputs)
        if rows > self._room[0] or outputs > self._room[1]:
            self._reserve(rows, outputs)
        arrays = step.tokens, step.ends, step.rotary_rows, step.outputs, step.blocks, step.saves, step.embedded_rows
        embeddings = step.embeddings(self.embedding_width) if step.embedded_rows else None
        addresses = [each.buffer_info()[0] for each in (*arrays, step.layout)]
        counts = rows, outputs, len(step.embedded_rows), len(step.chunks)
        packed = native.Step(*addresses, native.address(embeddings), ctypes.addressof(self._addresses), *counts)
        if not self._pool.call(native.library().tl_run, self.code, len(self.code), packed):
            raise MemoryError("The kernels could not allocate their scratch space.")
        return self._buffers[self.result][: outputs if self.shapes[self.result][1] else rows]
