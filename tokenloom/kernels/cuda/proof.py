"""The start-up proof that a row's logits have the same bits in every kind of step. One bit in any layer would show."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.kernels.comparing import MismatchError
from tokenloom.kernels.cuda.batch import DECODE_CHUNK, DECODE_SPAN, MOST_LANES, SPLIT, Capacity
from tokenloom.kernels.cuda.check import Probe
from tokenloom.kernels.step import BLOCK, Chunk, Step

PASSAGE = DECODE_CHUNK + 8  # rows, too many to attend as decoded tokens do
DRAFT = DECODE_SPAN + 1
FARTHEST = MOST_LANES * SPLIT - BLOCK  # a passage from here reaches a lane's second split, in every layer

Run = Callable[[Step], Tensor]


class UnrepeatableError(MismatchError):
    """The same row has other bits in another step."""


class _Piece(NamedTuple):
    kind: str
    chunk: Chunk
    logits: Tensor


class Proof:
    """Two passages are computed once, each in a step of its own, and then again in pieces among other pieces.

    The near passage ends the probe. The far one follows tens of thousands of positions, whose table names the probe's
    blocks again and again, so it needs neither a long prefill nor a large cache. Both go on from one saved state.
    """

    def __init__(self, run: Run, probe: Probe, context: int, slots: int) -> None:
        """`run` launches a step directly. The cache has so many slots in its smallest pool."""
        cut = [run(step).clone() for step in probe.steps()][-1]
        length = len(probe.tokens)
        rows = min(PASSAGE, max(1, length - 1))
        start, whole = length - rows, probe.chunk(0, length, saves=False)
        logits = run(Step([replace(whole, outputs=rows, saves=[(start, 0)] if start else [])])).clone()
        _require("a prompt that is cut into steps", cut, logits[-1:])
        near = probe.chunk(start, length, saves=False)
        self._near = [*_pieces(near, logits), _Piece("a whole prompt", whole, logits[-1:])]
        self._far: list[_Piece] = []
        self.positions = length

        start, taken = min(context - rows, FARTHEST) // BLOCK * BLOCK, len(near.blocks)
        own = range(taken, taken - (-rows // BLOCK))
        if start > near.start and length >= BLOCK and own.stop * BLOCK <= slots:
            table = [*(near.blocks[block % (length // BLOCK)] for block in range(start // BLOCK)), *own]
            far = replace(near, tokens=[0] * start + probe.tokens[-rows:], start=start, stop=start + rows, blocks=table)
            self._far = _pieces(far, run(Step([replace(far, outputs=rows)])).clone())
            self.positions = far.stop

    def check(self, run: Run, capacity: Capacity, where: str) -> None:
        """Fill a step of this capacity, and require the first bits of every piece."""
        pieces = self._filling(capacity)
        step = Step([piece.chunk for piece in pieces])
        logits = run(step)
        if not _same(logits, torch.cat([piece.logits for piece in pieces])):
            for piece, got in zip(pieces, logits.split([piece.chunk.outputs for piece in pieces]), strict=True):
                _require(f"{piece.kind} up to position {piece.chunk.stop:,}, {where}", got, piece.logits)

    def holds(self, run: Run, capacity: Capacity) -> bool:
        pieces = self._filling(capacity)
        logits = run(Step([piece.chunk for piece in pieces]))
        return _same(logits.float(), torch.cat([piece.logits for piece in pieces]))

    def _filling(self, capacity: Capacity) -> list[_Piece]:
        """The far pieces once, since they are slow, and the near ones for as long as any fits."""
        pieces: list[_Piece] = []
        rows, outputs = capacity.rows, capacity.outputs
        offered = [*self._far[:1], *self._near, *self._far[1:]]
        while offered:
            before = len(pieces)
            for piece in offered:
                count = piece.chunk.stop - piece.chunk.start
                if count <= rows and piece.chunk.outputs <= outputs and len(pieces) < capacity.sequences:
                    pieces.append(piece)
                    rows, outputs = rows - count, outputs - piece.chunk.outputs
            offered = self._near if len(pieces) > before else []
        return pieces[::-1]


def _pieces(passage: Chunk, logits: Tensor) -> list[_Piece]:
    def first(rows: int, outputs: int) -> tuple[Chunk, Tensor]:
        return replace(passage, stop=passage.start + rows, outputs=outputs), logits[rows - outputs : rows]

    drafted = min(DRAFT, len(logits))
    return [
        _Piece("a decoded token", *first(1, 1)),
        _Piece("a draft", *first(drafted, drafted)),
        _Piece("a prompt's chunk", *first(len(logits), 1)),
    ]


def _same(got: Tensor, expected: Tensor) -> bool:
    return got.contiguous().view(torch.int32).equal(expected.contiguous().view(torch.int32))


def _require(what: str, got: Tensor, expected: Tensor) -> None:
    if not _same(got, expected):
        raise UnrepeatableError(f"logits have other bits for {what}")
