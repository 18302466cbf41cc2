"""A step as the kernels read it: int32 arrays on the card, padded to sizes that a CUDA graph can be captured for."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.step import AXES, BLOCK, LAYOUT, Step

SPLIT = 512  # attention takes positions in splits of this size
MOST_LANES = 64  # of a layer with n lanes, lane l takes splits l, l + n, ...
DECODE_CHUNK = 32  # a chunk of up to this many rows is attended to with a program for each lane
DECODE_SPAN = 4  # rows of one chunk that share a read of the cache
PREFILL_SPAN = 128

Ints = NDArray[Any]


class Capacity(NamedTuple):
    """The sizes that a batch is padded to. They alone decide every launch's grid, and where each array lies."""

    rows: int
    sequences: int  # the most chunks, and the most rows that attend as decoded tokens do
    outputs: int
    context: int

    @classmethod
    def of(cls, step: Step) -> "Capacity":
        counts = [chunk.stop - chunk.start for chunk in step.chunks]
        sequences = min(len(step.tokens), len(counts) + DECODE_CHUNK)
        return cls(len(step.tokens), sequences, max(1, len(step.outputs)), max(step.ends))

    def holds(self, step: Step) -> bool:
        rows, chunks, outputs = len(step.tokens), len(step.chunks), len(step.outputs)
        return rows <= self.rows and chunks <= self.sequences and outputs <= self.outputs

    @property
    def lanes(self) -> int:
        return min(MOST_LANES, -(-self.context // SPLIT))

    @property
    def prefills(self) -> bool:
        """Whether some step has rows that do not attend as decoded tokens do."""
        return self.rows > min(DECODE_CHUNK, self.sequences)


@dataclass(frozen=True)
class Batch:
    capacity: Capacity
    step: Step
    # For each row.
    tokens: Tensor
    positions: Tensor
    rotary_rows: Tensor  # [AXES, rows]
    ends: Tensor  # the row sees the positions before this
    causal_ends: Tensor  # the same, in a layer where spans are not two-way
    slots: Tensor  # where its key and value go; -1 for padding
    window_slots: Tensor
    tables: Tensor  # where its block table starts in `blocks`
    window_tables: Tensor
    adapters: Tensor  # -1 for padding
    chunks: Tensor  # its chunk's number
    saves: Tensor  # the slot for the state after it, or -1
    # For each chunk.
    bounds: Tensor  # chunk c has the rows from bounds[c] up to bounds[c + 1]
    states: Tensor
    # For each row that needs logits.
    outputs: Tensor
    output_adapters: Tensor
    # Attention's work. A list starts with its length, and goes on with the fields of each span of rows.
    decode_spans: Tensor  # first row, rows, the first row's place in `decode_rows`, lane
    decode_rows: Tensor  # -1 for padding
    prefill_spans: Tensor  # first row, rows
    blocks: Tensor


def upload(step: Step, card: Card, capacity: Capacity, into: Tensor | None = None) -> Batch:
    """Send a step to the card in one transfer."""
    layout = dict(zip(LAYOUT, np.asarray(step.layout).reshape(-1, len(LAYOUT)).T, strict=True))
    counts, blocks, outputs = layout["count"], np.asarray(step.blocks), np.asarray(step.outputs)
    chunks = np.repeat(np.arange(len(counts)), counts)
    row = {name: column[chunks] for name, column in layout.items()}
    offsets = np.arange(len(chunks)) - row["row"]
    positions = row["start"] + offsets
    ends = np.asarray(step.ends)
    rotary_rows = np.zeros((AXES, capacity.rows), np.int32)
    rotary_rows[:, : len(ends)] = np.asarray(step.rotary_rows).reshape(AXES, -1)

    def slots(tables: Ints) -> Ints:
        return _padded(blocks[tables + positions // BLOCK] * BLOCK + positions % BLOCK, capacity.rows, -1)

    arrays = {
        "tokens": _padded(step.tokens, capacity.rows),
        "positions": _padded(positions, capacity.rows),
        "rotary_rows": rotary_rows,
        "ends": _padded(ends, capacity.rows),
        "causal_ends": _padded(positions + 1, capacity.rows),
        "slots": slots(row["blocks"]),
        "window_slots": slots(row["window_blocks"]),
        "tables": _padded(row["blocks"], capacity.rows),
        "window_tables": _padded(row["window_blocks"], capacity.rows),
        "adapters": _padded(row["adapter"], capacity.rows, -1),
        "chunks": _padded(chunks, capacity.rows),
        "saves": _padded(step.saves, capacity.rows, -1),
        "bounds": _padded(layout["row"], capacity.sequences + 1, len(chunks)),
        "states": _padded(layout["state"], capacity.sequences, -1),
        "outputs": _padded(outputs, capacity.outputs),
        "output_adapters": _padded(row["adapter"][outputs], capacity.outputs, -1),
        **_spans(counts, chunks, offsets, ends, capacity),
        "blocks": blocks,  # last, since its length varies
    }
    return Batch(capacity, step, **dict(zip(arrays, card.upload(list(arrays.values()), into), strict=True)))


def words(capacity: Capacity) -> int:
    """No fewer than a batch takes before its block tables."""
    return 19 * capacity.rows + (4 * capacity.lanes + 4) * capacity.sequences + 128


def _spans(counts: Ints, chunks: Ints, offsets: Ints, ends: Ints, capacity: Capacity) -> dict[str, Ints]:
    """Cut the chunks into spans. Either kind of span gives a row the same bits, so the choice is one of speed."""
    shortest_first = np.argsort(counts, kind="stable")
    fits = np.empty(len(counts), bool)
    fits[shortest_first] = np.cumsum(counts[shortest_first]) <= capacity.sequences
    decodes = (fits & (counts <= DECODE_CHUNK))[chunks]
    left = counts[chunks] - offsets

    decode_rows = np.flatnonzero(decodes)
    places = np.flatnonzero(offsets[decode_rows] % DECODE_SPAN == 0)
    firsts = decode_rows[places]
    sizes = np.minimum(left[firsts], DECODE_SPAN)
    lanes = np.minimum(-(-ends[firsts + sizes - 1] // SPLIT), MOST_LANES)
    # Lane by lane, so that what a layer with fewer lanes passes over comes last.
    lane, span = np.nonzero(np.arange(lanes.max(initial=0))[:, None] < lanes)
    decode_spans = np.stack([firsts[span], sizes[span], places[span], lane], 1)

    firsts = np.flatnonzero(~decodes & (offsets % PREFILL_SPAN == 0))
    firsts = firsts[np.argsort(-ends[firsts], kind="stable")]  # the longest start first, so that all end together
    prefill_spans = np.stack([firsts, np.minimum(left[firsts], PREFILL_SPAN)], 1)
    return {
        "decode_spans": _listed(decode_spans, capacity.sequences * capacity.lanes),
        "decode_rows": _padded(decode_rows, capacity.sequences, -1),
        "prefill_spans": _listed(prefill_spans, capacity.rows // PREFILL_SPAN + capacity.sequences),
    }


def _listed(records: Ints, most: int) -> Ints:
    return _padded(np.append(len(records), records), 1 + most * records.shape[1])


def _padded(values: Any, size: int, fill: int = 0) -> Ints:
    array = np.full(size, fill, np.int32)
    array[: len(values)] = values
    return array
