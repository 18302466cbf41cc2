"""The one encoder that runs every family, in slices that are short enough to share a step with other work."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.ops import AnyKernels, DeviceArray, Floats
from tokenloom.kernels.step import AXES, BLOCK, Chunk, Step
from tokenloom.models.reader import Reader, TensorSource
from tokenloom.models.vision.encoding import LANES
from tokenloom.models.vision.parts import AnyBlock, Ints, Patches, Projector, Stem
from tokenloom.models.vision.processors import Grid, Processor, Tiles

_FEWEST_ROWS = 48  # in a slice, so that reading the weights is not most of its work
_MOST_ROWS = {"cpu": 1024, "cuda": 16384}
_ROWS_AT_WORK = 20  # float32 rows of the encoder's width: a bound on what a row's activations take at one time
_HUGE = 2**15  # pixels along a side, which gives any processor's most tiles

Slice = tuple[slice, Step]


@dataclass(frozen=True, kw_only=True)
class EncoderArchitecture:
    hidden: int
    stem: Stem
    block_prefix: str = ""
    blocks: Sequence[AnyBlock] = ()
    window: int = 0  # tokens along a window's side
    projector: Projector
    # By the block whose result they read. Their embeddings are added after the language model's first layers.
    deep_projectors: Mapping[int, Projector] = field(default_factory=dict)
    owns: str  # a regex for the names of all its tensors
    unread: Sequence[str] = ()


def row_work(hidden: int) -> int:
    """About how many products a row takes in a layer, beside attention."""
    return 12 * hidden**2


class Encoder:
    """For the worker alone. A picture's slices follow from its size, so its bits never depend on other traffic."""

    def __init__(
        self,
        architecture: EncoderArchitecture,
        processor: Processor,
        source: TensorSource,
        kernels: AnyKernels,
        *,
        most_tokens: int,
        token_work: int,
        slice_tokens: int,
    ) -> None:
        """A tile has `most_tokens`. A slice costs about `slice_tokens` of a prefill, each `token_work` products."""
        self.kernels, self.token_work = kernels, token_work
        self._architecture, self._processor = architecture, processor
        self._patches = processor.merge**2  # in a token
        self._slice_work = slice_tokens * token_work
        self._most_rows = _MOST_ROWS[kernels.device_type]
        self._lane_blocks = -(-max(most_tokens * self._patches, self._most_rows) // BLOCK)

        rows, row_bytes = processor.grid(_HUGE, _HUGE).tiles * most_tokens * self._patches, 4 * architecture.hidden
        self.held_bytes = LANES * rows * row_bytes
        self.working_bytes = min(rows, self._slice_rows(row_work(architecture.hidden))) * _ROWS_AT_WORK * row_bytes

        read = Reader(source, kernels, architecture.hidden, most_tokens * processor.merge)
        self._stem = architecture.stem.load(read)
        specs = [block.keeps for block in architecture.blocks[:1]]  # each block is done with it before the next begins
        caches = kernels.allocate(specs, CacheSize(LANES * self._lane_blocks))
        self._blocks = [
            block.load(read.under(f"{architecture.block_prefix}.{index}."), caches[0])
            for index, block in enumerate(architecture.blocks)
        ]
        projectors = [architecture.projector, *architecture.deep_projectors.values()]
        self._projectors = [projector.load(read, self._patches) for projector in projectors]
        self.width = sum(projector.outputs for projector in projectors)
        self._scale, self._offset = (
            np.tile(np.array(values, np.float32), processor.patch**2) for values in (processor.scale, processor.offset)
        )
        kernels.check_stages(self._rehearse)

    def _rehearse(self) -> None:
        grid, unit = Grid(1, 2, 2), self._processor.unit
        tiles = np.random.default_rng(0).integers(256, size=(1, 2 * unit, 2 * unit, 3), dtype=np.uint8)
        for _ in self.encode(grid, tiles, np.empty((grid.tokens, self.width), np.float32), lane=0, adapter=0):
            pass

    def encode(self, grid: Grid, tiles: Tiles, embeddings: Floats, lane: int, adapter: int) -> Iterator[int]:
        """Fill in the embeddings, and yield the products of each slice. Pictures in different lanes may take turns."""
        architecture, hidden = self._architecture, self._architecture.hidden
        layout = _Layout(grid, self._processor.merge, architecture.window, lane * self._lane_blocks, adapter)
        if layout.tile_rows > self._lane_blocks * BLOCK:
            raise ValueError("The picture is larger than the encoder was loaded for.")
        x = self.kernels.to_device(np.empty((len(layout.rows), hidden), np.float32))
        work = row_work(hidden)
        size = self._slice_rows(work)
        for start in range(0, len(x), size):
            rows = slice(start, min(len(x), start + size))
            x[rows] = self._stem(layout.plain(rows.stop - start), self._read(tiles, layout, rows))
            yield (rows.stop - start) * len(self._scale) * hidden

        works = {windowed: work + 2 * hidden * max(layout.groups(windowed)) for windowed in (False, True)}
        rounds = {windowed: layout.rounds(windowed, self._slice_rows(works[windowed])) for windowed in works}
        for index, (block, (store, finish)) in enumerate(zip(architecture.blocks, self._blocks, strict=True)):
            for slices in rounds[block.windowed]:
                for rows, step in slices:
                    store(step, x[rows])
                    yield len(step.tokens) * work // 6
                for rows, step in slices:
                    x[rows] = finish(step, x[rows])
                    yield len(step.tokens) * (works[block.windowed] - work // 6)
            if index in architecture.deep_projectors:
                yield from self._project(1 + list(architecture.deep_projectors).index(index), x, layout, embeddings)
        yield from self._project(0, x, layout, embeddings)

    def _slice_rows(self, work: int) -> int:
        return min(self._most_rows, max(_FEWEST_ROWS, self._slice_work // work))

    def _read(self, tiles: Tiles, layout: "_Layout", rows: slice) -> Patches:
        side, (height, width) = self._processor.patch, layout.shape
        patches = tiles[:, : height * side, : width * side].reshape(-1, height, side, width, side, 3)
        chosen = patches[layout.tiles[rows], layout.rows[rows], :, layout.columns[rows]]
        values = chosen.reshape(len(chosen), -1) * self._scale
        values += self._offset
        return Patches(values, layout.rows[rows], layout.columns[rows], height, width)

    def _project(self, part: int, x: DeviceArray, layout: "_Layout", embeddings: Floats) -> Iterator[int]:
        patches, work, width = self._patches, row_work(self._architecture.hidden), self._architecture.projector.outputs
        size = -(-self._slice_rows(work) // patches)
        for start in range(0, len(layout.order), size):
            tokens = layout.order[start : start + size]
            rows = x[start * patches : (start + size) * patches]
            result = self._projectors[part](layout.plain(len(rows)), layout.plain(len(tokens)), rows)
            embeddings[tokens, part * width : (part + 1) * width] = self.kernels.to_host(result)
            yield len(rows) * work // 2


class _Layout:
    """A picture's patches as rows: tile by tile, window by window, and token by token. So each is a run of rows."""

    def __init__(self, grid: Grid, merge: int, window: int, first_block: int, adapter: int) -> None:
        self.shape = grid.height * merge, grid.width * merge  # of a tile, in patches
        self.tile_rows = grid.height * grid.width * merge**2
        self._first_block, self._adapter = first_block, adapter
        tiles, ys, xs = np.indices(grid).reshape(3, -1)
        side = window or max(grid)
        windows = np.ravel_multi_index((tiles, ys // side, xs // side), grid)
        self.order: Ints = windows.argsort(kind="stable")  # of the tokens
        down, across = np.divmod(np.arange(merge**2), merge)
        self.tiles: Ints = tiles[self.order].repeat(merge**2)
        self.rows: Ints = (merge * ys[self.order, None] + down).flatten()
        self.columns: Ints = (merge * xs[self.order, None] + across).flatten()
        self._windows: list[int] = (np.unique(windows, return_counts=True)[1] * merge**2).tolist()

    def groups(self, windowed: bool) -> list[int]:
        """The lengths of the runs of rows that see each other."""
        return self._windows if windowed else [self.tile_rows] * (len(self.rows) // self.tile_rows)

    def plain(self, count: int) -> Step:
        """For rows that do not attend."""
        return Step([Chunk(0, [0] * count, 0, count, [0] * -(-count // BLOCK), outputs=0, adapter=self._adapter)])

    def rounds(self, windowed: bool, size: int) -> list[list[Slice]]:
        """A round fills the lane with keys: those of one long group in slices, or of several short ones in one."""
        batches: list[list[int]] = []
        for length in self.groups(windowed):
            if not batches or sum(-(-each // BLOCK) for each in (*batches[-1], length)) * BLOCK > size:
                batches.append([])
            batches[-1].append(length)
        rounds, row = [], 0
        for lengths in batches:
            if len(lengths) > 1:
                rounds.append([self._slice(row, [(0, length, length) for length in lengths])])
            else:
                count = -(-lengths[0] // size)
                cuts = pairwise(lengths[0] * index // count for index in range(count + 1))
                rounds.append([self._slice(row + start, [(start, stop, lengths[0])]) for start, stop in cuts])
            row += sum(lengths)
        return rounds

    def _slice(self, row: int, pieces: list[tuple[int, int, int]]) -> Slice:
        """Each piece is the start and the stop within a group, and the group's length."""
        chunks, block = [], self._first_block
        for start, stop, length in pieces:
            blocks = range(block, block := block - (-length // BLOCK))
            chunks.append(Chunk(0, [0] * stop, start, stop, blocks, outputs=0, adapter=self._adapter))
        step = Step(chunks)
        rows = slice(row, row + len(step.tokens))
        starts, stops, lengths = np.transpose(pieces)
        np.asarray(step.ends)[:] = lengths.repeat(stops - starts)
        np.asarray(step.rotary_rows).reshape(AXES, -1)[:] = self.rows[rows], self.rows[rows], self.columns[rows]
        return rows, step
