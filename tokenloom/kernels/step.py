"""The plain data that describes one forward pass."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from struct import Struct
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

NEVER = 2**31 - 1  # a position
BLOCK = 16  # positions in a cache block
AXES = 3  # of a row's rotary position: time, height and width. Text has the same number on each.


class Encoding(Protocol):
    """The work that fills in some spans' embeddings. The engine does it in the steps before they are needed."""

    done: bool

    def advance(self, tokens: int) -> None:
        """Do about as much of it as a prefill of so many tokens costs."""


@dataclass(frozen=True, eq=False)
class Span:
    """A run of a prompt's positions that is not read as text is. A sequence's spans are in order, and never overlap."""

    start: int
    stop: int
    two_way: bool = False  # each of its rows sees all the others, so it is computed in one chunk
    embeddings: NDArray[np.float32] | None = None  # [length, parts * hidden], in place of its tokens' own
    # [AXES, length]: each row's rotary position, counted from the span's own. What follows goes on past the largest.
    coordinates: NDArray[np.int32] | None = None
    digest: bytes = b""  # names the embeddings and the coordinates to the prefix cache
    encoding: Encoding | None = None  # the embeddings may be read only once this is done
    token: int | None = None  # what its rows are looked up as, in a table that the embeddings do not replace

    def __post_init__(self) -> None:
        length, embeddings, coordinates = self.stop - self.start, self.embeddings, self.coordinates
        if not self.digest and (embeddings is not None or coordinates is not None):
            raise ValueError("A span with embeddings or coordinates needs a digest.")
        if not 0 <= self.start < self.stop or (embeddings is not None and len(embeddings) != length):
            raise ValueError("A span needs at least one position, and one embedding for each.")
        if coordinates is not None and (
            coordinates.shape != (AXES, length) or not 0 <= coordinates.min() <= coordinates.max() < length
        ):
            raise ValueError(f"A span's coordinates must be {AXES} for each position, and less than its length.")

    @cached_property
    def shift(self) -> int:
        """How much it lowers the rotary positions after it."""
        return 0 if self.coordinates is None else self.stop - self.start - 1 - int(self.coordinates.max())


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step: positions `start` up to `stop`."""

    sequence: int
    tokens: list[int]  # the whole sequence, at least up to where its speculative tokens begin
    start: int
    stop: int
    blocks: Sequence[int]  # position p lives in block blocks[p // BLOCK]
    spans: Sequence[Span] = ()  # all of its prompt's
    outputs: int = 1  # how many of the last rows need logits
    # The table of the layers with a window, if it is not `blocks`. Entries behind the window are never read.
    window_blocks: Sequence[int] | None = None
    state: int = -1  # the slot that holds the recurrent state after `start` positions; -1 is the empty state
    saves: Sequence[tuple[int, int]] = ()  # (n, slot): write the state after n positions, where start < n <= stop
    adapter: int = 0  # 0 is the base model
    rotary_offset: int = 0  # where its positions begin in the rotary table, which may hold two sets of frequencies
    # Its last tokens, where those are not known yet: a draft, after a placeholder if there is one (see sampling.py).
    speculative_tokens: Sequence[int] = ()
    outputs_first: bool = False  # the output rows are its first ones, as where an encoder's start token is pooled
    # A large state changes by a small update at each position, so a slot may be abridged: kernels may write only the
    # updates since the last whole state, of which there are fewer than BLOCK. A block's end is always saved whole.
    abridged_from: int = NEVER  # the first n in `saves` that may be
    base: int = -1  # if `state` was abridged, the slot of the whole state,
    updates: int = 0  # and how many positions before `start` that is

    def is_abridged(self, positions: int) -> bool:
        return positions >= self.abridged_from and positions % BLOCK > 0

    def base_after(self, positions: int) -> tuple[int, int]:
        """`base` and `updates` for a chunk that goes on from one of this one's saves."""
        base, whole = self.base if self.updates else self.state, self.start - self.updates
        for n, slot in self.saves:
            if n <= positions and not self.is_abridged(n):
                base, whole = slot, n
        return (base, positions - whole) if whole < positions else (-1, 0)


# The columns of Step.layout. `blocks` and `window_blocks` are offsets into Step.blocks.
LAYOUT = ("row", "count", "start", "blocks", "window_blocks", "state", "adapter", "abridged_from", "base", "updates")
_pack_layout = Struct(f"{len(LAYOUT)}i").pack


class Step:
    """Chunks packed into one ragged batch, as int32 arrays. Each row carries its position and what it may see.

    Every row's keys and values are written before any row attends, so a chunk may read blocks that another chunk of
    the same step fills. That does not hold for states: a chunk may save to the slot that it reads, unless that save
    is abridged, but to none that another chunk of the step reads.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        # Lists first, since this runs for each sequence in each step, and an array is slow to extend from one.
        tokens: list[int] = []
        outputs: list[int] = []
        ends: list[int] = []
        rotary_rows: list[int] = []
        layout = bytearray()
        saves, with_spans = [], []
        self.blocks = blocks = array("i")  # the chunks' block tables, end to end
        for chunk in chunks:
            start, stop, row = chunk.start, chunk.stop, len(tokens)
            end = row + stop - start
            if end - row == chunk.outputs == 1:  # a decode
                tokens.append(chunk.speculative_tokens[0] if chunk.speculative_tokens else chunk.tokens[start])
                outputs.append(row)
                ends.append(stop)
                rotary_rows.append(chunk.rotary_offset + start)
            else:
                tokens += chunk.tokens[start : stop - len(chunk.speculative_tokens)]
                tokens += chunk.speculative_tokens
                outputs += range(row, row + chunk.outputs) if chunk.outputs_first else range(end - chunk.outputs, end)
                ends += range(start + 1, stop + 1)
                rotary_rows += range(chunk.rotary_offset + start, chunk.rotary_offset + stop)
            table = window_table = len(blocks)
            blocks.extend(chunk.blocks)
            if chunk.window_blocks is not None:
                window_table = len(blocks)
                blocks.extend(chunk.window_blocks)
            layout += _pack_layout(
                row, end - row, start, table, window_table, chunk.state, chunk.adapter,
                chunk.abridged_from, chunk.base, chunk.updates,
            )  # fmt: skip
            if chunk.saves:
                saves += [(row + positions - 1 - start, slot) for positions, slot in chunk.saves]
            if chunk.spans:
                with_spans.append((chunk, row))
        self.tokens = array("i", tokens)  # [rows]
        self.ends = array("i", ends)  # [rows]: a row sees its sequence's positions before this one
        self.rotary_rows = array("i", rotary_rows) * AXES  # [AXES, rows]: where a row reads the rotary table
        self.outputs = array("i", outputs)  # the rows that need logits
        self.layout = array("i", layout)  # [chunks, len(LAYOUT)]
        self.saves = array("i", [-1]) * len(tokens)  # [rows]: the slot for the state after each row, or -1
        for row, slot in saves:
            self.saves[row] = slot
        self.embedded_rows = array("i")  # those whose embeddings come from a span
        self._embeddings: list[NDArray[np.float32]] = []
        for chunk, row in with_spans:
            self._apply_spans(chunk, row)

    def embeddings(self, width: int) -> NDArray[np.float32]:
        """One for each of `embedded_rows`, of which there must be some."""
        return np.concatenate(self._embeddings, dtype=np.float32).reshape(len(self.embedded_rows), width)

    def _apply_spans(self, chunk: Chunk, row: int) -> None:
        def rows(start: int, stop: int) -> slice:
            return slice(row + start - chunk.start, row + stop - chunk.start)

        for span in chunk.spans:
            if span.stop <= chunk.start and span.coordinates is None:
                continue
            first, last = max(span.start, chunk.start), min(span.stop, chunk.stop)
            own = slice(first - span.start, last - span.start)
            if first < last and span.two_way:
                np.asarray(self.ends)[rows(first, last)] = last
            if first < last and span.embeddings is not None:
                self.embedded_rows.extend(range(len(self.tokens))[rows(first, last)])
                self._embeddings.append(span.embeddings[own])
            if first < last and span.token is not None:
                np.asarray(self.tokens)[rows(first, last)] = span.token
            if span.coordinates is not None and span.start < chunk.stop:
                rotary_rows = np.asarray(self.rotary_rows).reshape(AXES, -1)
                rotary_rows[:, rows(max(first, last), chunk.stop)] -= span.shift
                if first < last:
                    rotary_rows[:, rows(first, last)] += span.coordinates[:, own] - np.arange(own.start, own.stop)
