"""The plain data that describes one forward pass."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from struct import Struct

BLOCK = 16  # positions in a cache block


@dataclass(slots=True)
class Chunk:
    """One sequence's share of a step: positions `start` up to `stop`."""

    sequence: int
    tokens: list[int]  # the whole sequence, at least up to where its guesses begin
    start: int
    stop: int
    blocks: Sequence[int]  # position p lives in block blocks[p // BLOCK]
    prefix: int = 0  # query i sees key j if j <= i or j < prefix
    outputs: int = 1  # how many of the last rows need logits
    # The table of the layers with a window, if it is not `blocks`. Entries behind the window are never read.
    window_blocks: Sequence[int] | None = None
    state: int = -1  # the slot that holds the recurrent state after `start` positions; -1 is the empty state
    saves: Sequence[tuple[int, int]] = ()  # (n, slot): write the state after n positions, where start < n <= stop
    adapter: int = 0  # 0 is the base model
    rotary_offset: int = 0  # where its positions begin in the rotary table, which may hold two sets of frequencies
    # Its last tokens, where those are not known yet: a draft, after a placeholder if there is one (see draws.py).
    guesses: Sequence[int] = ()
    outputs_first: bool = False  # the output rows are its first ones, as where an encoder's start token is pooled


# The columns of Step.layout. `blocks` and `window_blocks` are offsets into Step.blocks.
LAYOUT = ("row", "count", "start", "prefix", "blocks", "window_blocks", "state", "adapter", "rotary_offset")
_pack_layout = Struct(f"{len(LAYOUT)}i").pack


class Step:
    """Chunks packed into one ragged batch, as int32 arrays.

    Every row's keys and values are written before any row attends, so a chunk may read blocks that another chunk of
    the same step fills. That does not hold for states: a chunk may save to the slot that it reads, but to none that
    another chunk of the step reads.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        # Lists first, since this runs for each sequence in each step, and an array is slow to extend from one.
        tokens: list[int] = []
        outputs: list[int] = []
        layout = bytearray()
        saves = []
        self.blocks = blocks = array("i")  # the chunks' block tables, end to end
        for chunk in chunks:
            start, row = chunk.start, len(tokens)
            end = row + chunk.stop - start
            if end - row == chunk.outputs == 1:  # a decode
                tokens.append(chunk.guesses[0] if chunk.guesses else chunk.tokens[start])
                outputs.append(row)
            else:
                tokens += chunk.tokens[start : chunk.stop - len(chunk.guesses)]
                tokens += chunk.guesses
                outputs += range(row, row + chunk.outputs) if chunk.outputs_first else range(end - chunk.outputs, end)
            table = window_table = len(blocks)
            blocks.extend(chunk.blocks)
            if chunk.window_blocks is not None:
                window_table = len(blocks)
                blocks.extend(chunk.window_blocks)
            layout += _pack_layout(
                row,
                end - row,
                start,
                chunk.prefix,
                table,
                window_table,
                chunk.state,
                chunk.adapter,
                chunk.rotary_offset,
            )
            if chunk.saves:
                saves += [(row + positions - 1 - start, slot) for positions, slot in chunk.saves]
        self.tokens = array("i", tokens)  # [rows]
        self.outputs = array("i", outputs)  # the rows that need logits
        self.layout = array("i", layout)  # [chunks, len(LAYOUT)]
        self.saves = array("i", [-1]) * len(tokens)  # [rows]: the slot for the state after each row, or -1
        for row, slot in saves:
            self.saves[row] = slot
