"""A step as the kernels read it: a few numbers for each row, and the rows grouped into attention's tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenloom.kernels.cuda.card import Card
from tokenloom.kernels.step import BLOCK, Step

SHORT_CHUNK = 4  # up to this many rows, a tile for each wastes less than one tile that is nearly empty


@dataclass(frozen=True)
class Tiles:
    """Runs of up to `height` rows, each from one chunk."""

    height: int
    rows: Tensor
    bounds: Tensor  # tile t is rows[bounds[t] : bounds[t + 1]]


@dataclass(frozen=True)
class Batch:
    tokens: Tensor
    positions: Tensor
    slots: Tensor  # where a row's key and value go; -1 for padding
    ends: Tensor  # a row sees the positions before this; 0 for padding
    tables: Tensor  # where a row's block table starts in `blocks`
    outputs: Tensor
    blocks: Tensor
    tiles: list[Tiles]
    longest: int  # no row sees more positions; in a graph, no row of any step


def ragged(step: Step, card: Card, heights: tuple[int, int]) -> Batch:
    """A batch of the step's own size. Short chunks get tiles of the first height, and the others of the second."""
    chunk, offset, columns = _columns(step)
    short = (np.bincount(chunk) <= SHORT_CHUNK)[chunk]
    wanted = np.where(short, *heights)
    groups = {height: np.flatnonzero(wanted == height) for height in heights if height in wanted}
    arrays = [*columns, step.outputs, step.blocks]
    for height, rows in groups.items():
        arrays += [rows, np.append(np.flatnonzero(offset[rows] % height == 0), len(rows))]
    tokens, positions, slots, ends, tables, outputs, blocks, *rest = card.upload(_words(arrays))
    tiles = [Tiles(*each) for each in zip(groups, rest[::2], rest[1::2], strict=True)]
    return Batch(tokens, positions, slots, ends, tables, outputs, blocks, tiles, int(columns[3].max()))


def padded(step: Step, card: Card, height: int, size: int, context: int, buffer: Tensor) -> Batch:
    """A batch of `size` rows, a tile each. Where its parts lie in `buffer` depends on `size` alone."""
    columns = np.zeros((6, size), np.int32)
    columns[2] = -1
    columns[:5, : len(step.tokens)] = _columns(step)[2]
    columns[5, : len(step.outputs)] = step.outputs
    count = np.arange(size + 1)
    arrays = _words([*columns, count, step.blocks])
    tokens, positions, slots, ends, tables, outputs, bounds, blocks = card.upload(arrays, buffer)
    tiles = [Tiles(height, bounds[:-1], bounds)]
    return Batch(tokens, positions, slots, ends, tables, outputs, blocks, tiles, context)


def _columns(step: Step) -> tuple[NDArray[Any], NDArray[Any], list[NDArray[Any]]]:
    """For each row: its chunk, its place in that chunk, and the first five fields of a Batch."""
    layout = np.asarray(step.layout).reshape(-1, 5)
    chunk = np.repeat(np.arange(len(layout)), layout[:, 1])
    first, count, start, prefix, tables = layout[chunk].T
    offset = np.arange(len(chunk)) - first
    positions = start + offset
    slots = np.asarray(step.blocks)[tables + positions // BLOCK] * BLOCK + positions % BLOCK
    ends = np.maximum(positions + 1, np.minimum(prefix, start + count))
    return chunk, offset, [np.asarray(step.tokens), positions, slots, ends, tables]


def _words(arrays: list[Any]) -> list[NDArray[np.int32]]:
    return [np.ascontiguousarray(array, np.int32) for array in arrays]
