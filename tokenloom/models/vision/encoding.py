"""One picture on its way through the encoder."""

import weakref
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.kernels.ops import Floats
from tokenloom.models.vision.processors import Grid, Tiles

if TYPE_CHECKING:
    from tokenloom.models.vision.encoder import Encoder

LANES = 2  # pictures under way at once: a small one can pass a large one, and their memory stays bounded
_POLL = 0.002  # seconds that a step waits for pixels

Lanes = weakref.WeakValueDictionary[int, "PictureEncoding"]  # a picture that nobody wants any more leaves its lane


class PictureEncoding:
    """All requests that show a picture share one. Only the worker advances it."""

    def __init__(
        self,
        encoder: "Encoder",
        lanes: Lanes,
        grid: Grid,
        adapter: int,
        prepare: Callable[[], Tiles],
        on_done: Callable[[Floats], None],
    ) -> None:
        self.done = False
        self.embeddings: Floats = np.empty((grid.tokens, encoder.width), np.float32)
        self.tiles: Tiles | None = None  # if they are at hand, `prepare` need not be called
        self._encoder, self._lanes, self._grid, self._adapter = encoder, lanes, grid, adapter
        self._prepare, self._on_done = prepare, on_done
        self._slices: Generator[float, None, None] | None = None

    def advance(self, tokens: int) -> None:
        if self.done:
            return
        if self._slices is None:
            busy = dict(self._lanes)
            if len(busy) == LANES:
                with suppress(Exception):  # that picture starts again, and its failure is then its own requests'
                    min(busy.values(), key=lambda other: len(other.embeddings)).advance(tokens)
                return
            self._lane = min({*range(LANES)} - busy.keys())
            self._lanes[self._lane] = self
            # It does not refer back to this object, which so dies with its last request and not with a collection.
            pixels = self._prepare if self.tiles is None else self.tiles
            self._slices = _slices(self._encoder, self._grid, pixels, self.embeddings, self._lane, self._adapter)
            self.tiles = None
        work: float = tokens * self._encoder.token_work
        try:
            while work > 0:
                work -= next(self._slices)
        except Exception as error:
            self._slices = None
            del self._lanes[self._lane]
            if not isinstance(error, StopIteration):
                raise
            self.done = True
            self._on_done(self.embeddings)


def _slices(
    encoder: "Encoder", grid: Grid, pixels: Tiles | Callable[[], Tiles], embeddings: Floats, lane: int, adapter: int
) -> Generator[float, None, None]:
    if callable(pixels):  # on a thread of its own, since decoding cannot be cut into slices
        threads = ThreadPoolExecutor(1, "tokenloom-pixels")
        future = threads.submit(pixels)
        threads.shutdown(wait=False)
        while wait([future], _POLL).not_done:
            yield np.inf
        pixels = future.result()
    yield from encoder.encode(grid, pixels, embeddings, lane, adapter)
