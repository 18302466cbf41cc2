"""What a chat asks of a model that sees, with each picture decoded and encoded as seldom as can be."""

import hashlib
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tokenloom.config import EngineConfig
from tokenloom.errors import RequestError
from tokenloom.kernels.ops import Floats
from tokenloom.kernels.step import AXES, Span
from tokenloom.models.model import LoadedModel
from tokenloom.models.vision.encoding import Lanes, PictureEncoding
from tokenloom.models.vision.picture import Picture
from tokenloom.models.vision.processors import Grid, Processor, Tiles
from tokenloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.models.vision.encoder import Encoder

KEPT_EMBEDDINGS = 256 << 20  # bytes, of the latest pictures that no request shows any more
KEPT_PIXELS = 256 << 20  # bytes, of pictures that wait. Beyond that, a picture is decoded again when its turn comes.
_KNOWN = 1 << 14  # pictures that are remembered to be sound

Key = tuple[str, int, bytes]  # the cache scope, the adapter and the picture's digest


class Sight:
    """Implements `Vision`. The encoder is loaded for the first picture, so a server of text pays nothing for it."""

    def __init__(
        self,
        processor: Processor,
        tokenizer: Tokenizer,
        load: Callable[[], "Encoder"],
        adapters: Mapping[str | None, int],
        *,
        caching: bool = True,
    ) -> None:
        """`adapters` has the number of each name that a request may give, and for None that of the default."""
        self.processor = processor
        self.placeholder = processor.placeholder
        added = {token.content for token in tokenizer.added.values()}
        self.markers: Collection[str] = added & {processor.token, *processor.frame}
        self._token = tokenizer.find(processor.token)
        self._load, self._adapters = load, adapters
        self._room = KEPT_EMBEDDINGS * caching
        self._encoder: Encoder | None = None
        self._lanes = Lanes()
        self._shown = weakref.WeakValueDictionary[Key, PictureEncoding]()
        self._kept = OrderedDict[Key, Floats]()
        self._known = OrderedDict[Key, None]()
        self._loading, self._lock = threading.Lock(), threading.Lock()

    def encoder(self) -> "Encoder":
        with self._loading:
            if self._encoder is None:
                self._encoder = self._load()
            return self._encoder

    def unload(self) -> None:
        with self._loading, self._lock:
            self._encoder = None
            self._kept.clear()

    def text(self, picture: Picture) -> str:
        return self.processor.text(picture.width, picture.height)

    def spans(
        self, tokens: list[int], pictures: Sequence[Picture], scope: str, adapter: str | None = None
    ) -> list[Span]:
        grids = [self.processor.grid(picture.width, picture.height) for picture in pictures]
        places = np.flatnonzero(np.array(tokens) == self._token)
        if len(places) != sum(grid.tokens for grid in grids):
            raise RequestError("messages", "the chat template did not write each picture once, and nothing like one.")
        number, at = self._adapters.get(adapter, 0), 0
        spans: list[Span] = []
        for picture, grid in zip(pictures, grids, strict=True):
            embeddings, encoding = self._embeddings((scope, number, picture.digest), picture, grid)
            digest = hashlib.sha256(picture.digest + repr(self.processor).encode()).digest()
            spans += self._spans(places[at : (at := at + grid.tokens)], grid, digest, embeddings, encoding)
        return spans

    def _spans(
        self, places: np.ndarray, grid: Grid, digest: bytes, embeddings: Floats, encoding: PictureEncoding | None
    ) -> Iterator[Span]:
        """One for each run of the picture's tokens."""
        processor, row = self.processor, 0
        coordinates = np.indices(grid, np.int32).reshape(AXES, -1) if processor.placed else None
        for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
            rows = embeddings[row : (row := row + len(run))]
            start, stop = int(run[0]), int(run[-1]) + 1
            yield Span(start, stop, processor.two_way, rows, coordinates, digest, encoding, processor.filler)

    def _embeddings(self, key: Key, picture: Picture, grid: Grid) -> tuple[Floats, PictureEncoding | None]:
        encoder, prepare = self.encoder(), partial(_tiles, self.processor, picture)
        # A damaged picture is refused here, before any answer begins. One of an earlier turn is most likely in the
        # prefix cache, and is decoded only if the engine turns out to need it.
        tiles = None if key in self._known else prepare()
        with self._lock:
            self._known[key] = None
            self._known.move_to_end(key)
            if len(self._known) > _KNOWN:
                self._known.popitem(last=False)
            if key in self._kept:
                self._kept.move_to_end(key)
                return self._kept[key], None
            if (encoding := self._shown.get(key)) is None:
                waiting = sum(held.nbytes for each in self._shown.values() if (held := each.tiles) is not None)
                encoding = PictureEncoding(encoder, self._lanes, grid, key[1], prepare, partial(self._keep, key))
                encoding.tiles = tiles if waiting < KEPT_PIXELS else None
                self._shown[key] = encoding
            return encoding.embeddings, encoding

    def _keep(self, key: Key, embeddings: Floats) -> None:
        with self._lock:
            self._kept[key] = embeddings
            excess = sum(each.nbytes for each in self._kept.values()) - self._room
            while excess > 0:
                excess -= self._kept.popitem(last=False)[1].nbytes


def sight_of(loaded: LoadedModel, config: EngineConfig) -> Sight | None:
    """Call it before the cache is sized."""
    if (processor := loaded.processor) is None:
        return None
    # In this load's context, which may remember the Hub's answers, so that no picture causes a download.
    identity = loaded.identities[loaded.default_adapter]
    load = partial(copy_context().run, _load, _anchored(config), processor, identity, loaded.model.context)
    adapters: dict[str | None, int] = {None: loaded.default_adapter}
    adapters.update(loaded.adapters.items())
    sight = Sight(processor, loaded.tokenizer, load, adapters, caching=config.prefix_cache)
    # On a GPU the cache takes all the memory that is left. And whoever names a file should hear of its faults now.
    if config.mmproj or loaded.model.kernels.device_type == "cuda":
        sight.encoder()
    return sight


def _anchored(config: EngineConfig) -> EngineConfig:
    """With paths that hold if the program changes its working folder before its first picture."""

    def whole(name: str) -> str:
        return os.path.abspath(name) if os.path.exists(name) or os.path.isdir(name.rpartition(":")[0]) else name

    adapters = (each.partition("=") for each in config.lora)
    return replace(config, model=whole(config.model), lora=tuple(f"{a}={whole(path)}" for a, _, path in adapters))


def _load(config: EngineConfig, processor: Processor, identity: str, context: int) -> "Encoder":
    from tokenloom.models.vision.loading import load_encoder

    return load_encoder(config, processor, identity, context)


def _tiles(processor: Processor, picture: Picture) -> Tiles:
    return processor.tiles(picture.rgb())
