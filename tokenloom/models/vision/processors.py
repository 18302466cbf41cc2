"""How each family sizes a picture, and what it writes for one in a prompt. Pillow does the resizing.

A processor is plain data, with the values that the checkpoint's own states.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tokenloom.errors import RequestError

if TYPE_CHECKING:
    from PIL.Image import Image

Tiles = NDArray[np.uint8]  # [tiles, height, width, 3]

_MOST_ASPECT = 200  # Qwen's processor refuses a longer picture
_MOST_IDEFICS_EDGE = 4096


class Grid(NamedTuple):
    """A picture in tokens. Its tiles are encoded apart from each other."""

    tiles: int
    height: int
    width: int

    @property
    def tokens(self) -> int:
        return self.tiles * self.height * self.width


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    resample: int  # Pillow's number for the filter
    # For each channel, the encoder reads byte * scale + offset.
    scale: tuple[float, ...]
    offset: tuple[float, ...]
    placeholder: str  # what the chat template writes for a picture
    token: str  # stands for each of its embeddings
    two_way: bool = False  # in the language model, a picture's tokens see each other
    placed: bool = False  # they have rotary positions by row and column
    filler: int | None = None  # see Span.token
    identity: str = ""  # of an encoder's weights that the model's own identity does not cover

    @property
    def unit(self) -> int:
        """Pixels along a token's side."""
        return self.patch * self.merge

    @property
    def frame(self) -> tuple[str, ...]:
        """The other tokens that `text` may write."""
        return ()

    @property
    @abstractmethod
    def most_tile_tokens(self) -> int: ...

    @abstractmethod
    def grid(self, width: int, height: int) -> Grid: ...

    @abstractmethod
    def limited(self, tokens: int) -> Self:
        """One that makes pictures no larger than about so many tokens, as far as the family allows."""

    def text(self, width: int, height: int) -> str:
        return self.token * self.grid(width, height).tokens

    def tiles(self, image: "Image") -> Tiles:
        grid = self.grid(*image.size)
        return np.asarray(image.resize((grid.width * self.unit, grid.height * self.unit), self.resample))[None]


@dataclass(frozen=True, kw_only=True)
class Idefics3Processor(Processor):
    """Square tiles of the enlarged picture, and then all of it in one more."""

    placeholder: str = "<image>"
    token: str = "<image>"
    longest_edge: int
    tile_edge: int  # what is beyond its last whole patch is not read
    splits: bool

    @property
    def frame(self) -> tuple[str, ...]:
        most = range(1, -(-self.longest_edge // self.tile_edge) + 1)
        return "<fake_token_around_image>", "<global-img>", *(f"<row_{y}_col_{x}>" for y in most for x in most)

    @property
    def most_tile_tokens(self) -> int:
        return (self.tile_edge // self.unit) ** 2

    def grid(self, width: int, height: int) -> Grid:
        count, side = math.prod(self._split(width, height)), self.tile_edge // self.unit
        return Grid(count + (count > 1), side, side)

    def limited(self, tokens: int) -> Self:
        across = math.isqrt(max(1, tokens // self.most_tile_tokens - 1))
        return replace(self, longest_edge=min(self.longest_edge, across * self.tile_edge))

    def text(self, width: int, height: int) -> str:
        (around, whole, *_), (columns, rows) = self.frame, self._split(width, height)
        tile = self.token * self.most_tile_tokens
        lines = ["".join(f"{around}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        return ("\n".join(lines) + "\n\n" if rows * columns > 1 else "") + f"{around}{whole}{tile}{around}"

    def tiles(self, image: "Image") -> Tiles:
        edge, (columns, rows) = self.tile_edge, self._split(*image.size)
        image = image.resize(self._scaled(*image.size), self.resample)
        image = image.resize((columns * edge, rows * edge), self.resample)
        tiles = [tile for row in np.split(np.asarray(image), rows) for tile in np.split(row, columns, 1)]
        return np.stack([*tiles, np.asarray(image.resize((edge, edge), self.resample))] if tiles[1:] else tiles)

    def _scaled(self, width: int, height: int) -> tuple[int, int]:
        aspect, long = width / height, min(self.longest_edge, _MOST_IDEFICS_EDGE)
        short = int(long / aspect if width >= height else long * aspect)
        short = max(1, short + short % 2)
        return (long, short) if width >= height else (short, long)

    def _split(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows."""
        if not self.splits:
            return 1, 1
        (width, height), edge = self._scaled(width, height), self.tile_edge
        aspect, along = width / height, math.ceil(max(width, height) / edge)
        across = max(1, math.ceil(int(along * edge / aspect if width >= height else along * edge * aspect) / edge))
        return (along, across) if width >= height else (across, along)


@dataclass(frozen=True, kw_only=True)
class QwenProcessor(Processor):
    """The picture's own size in whole tokens, if that is within the bounds."""

    placeholder: str = "<|image_pad|>"
    token: str = "<|image_pad|>"
    placed: bool = True
    min_pixels: int
    max_pixels: int

    @property
    def most_tile_tokens(self) -> int:
        tokens = -(-max(self.min_pixels, self.max_pixels) // self.unit**2)
        return tokens + math.isqrt(2 * _MOST_ASPECT * tokens) + 2  # rounding may add a row and a column

    def grid(self, width: int, height: int) -> Grid:
        if max(width, height) > _MOST_ASPECT * min(width, height):
            problem = f"a picture is {width:,} by {height:,} pixels, and this model takes none whose long side is over"
            raise RequestError("messages", f"{problem} {_MOST_ASPECT} times its short one.")
        unit = self.unit
        rows, columns = round(height / unit), round(width / unit)
        if rows * columns * unit**2 > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            rows, columns = (max(1, math.floor(side / excess / unit)) for side in (height, width))
        elif rows * columns * unit**2 < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            rows, columns = (math.ceil(side * lack / unit) for side in (height, width))
        return Grid(1, rows, columns)

    def limited(self, tokens: int) -> Self:
        most = min(self.max_pixels, tokens * self.unit**2)
        return replace(self, max_pixels=most, min_pixels=min(most, self.min_pixels))


@dataclass(frozen=True, kw_only=True)
class PixtralProcessor(Processor):
    """The picture's own size, up to a longest edge, with a token between its rows."""

    placeholder: str = "[IMG]"
    token: str = "[IMG]"
    longest_edge: int

    @property
    def frame(self) -> tuple[str, ...]:
        return "[IMG_BREAK]", "[IMG_END]"

    @property
    def most_tile_tokens(self) -> int:
        return self.grid(self.longest_edge, self.longest_edge).tokens

    def grid(self, width: int, height: int) -> Grid:
        excess = max(1, height / self.longest_edge, width / self.longest_edge)
        rows, columns = (max(1, -(-math.floor(side / excess) // self.unit)) for side in (height, width))
        return Grid(1, rows, columns)

    def limited(self, tokens: int) -> Self:
        return replace(self, longest_edge=min(self.longest_edge, math.isqrt(tokens) * self.unit))

    def text(self, width: int, height: int) -> str:
        grid, (between, end) = self.grid(width, height), self.frame
        return between.join([self.token * grid.width] * grid.height) + end


@dataclass(frozen=True, kw_only=True)
class Gemma3Processor(Processor):
    """One square, whatever the picture's shape."""

    placeholder: str = "<start_of_image>"
    token: str = "<image_soft_token>"
    two_way: bool = True
    side: int  # in tokens

    @property
    def frame(self) -> tuple[str, ...]:
        return self.placeholder, "<end_of_image>"

    @property
    def most_tile_tokens(self) -> int:
        return self.side**2

    def grid(self, width: int, height: int) -> Grid:
        return Grid(1, self.side, self.side)

    def limited(self, tokens: int) -> Self:
        return self

    def text(self, width: int, height: int) -> str:
        start, end = self.frame
        return f"\n\n{start}{super().text(width, height)}{end}\n\n"


@dataclass(frozen=True, kw_only=True)
class Gemma4Processor(Processor):
    """The picture's own shape, at the largest size that a number of tokens holds."""

    placeholder: str = "<|image|>"
    token: str = "<|image|>"
    most_tokens: int

    @property
    def frame(self) -> tuple[str, ...]:
        return "<|image>", "<image|>"

    @property
    def most_tile_tokens(self) -> int:
        return self.most_tokens

    def grid(self, width: int, height: int) -> Grid:
        gain = math.sqrt(self.most_tokens * self.unit**2 / (height * width))
        rows, columns = (math.floor(gain * side / self.unit) for side in (height, width))
        if not rows * columns:
            along = min(max(width, height) // min(width, height), self.most_tokens)
            rows, columns = (1, along) if width >= height else (along, 1)
        return Grid(1, rows, columns)

    def limited(self, tokens: int) -> Self:
        return replace(self, most_tokens=min(self.most_tokens, tokens))

    def text(self, width: int, height: int) -> str:
        start, end = self.frame
        return f"{start}{super().text(width, height)}{end}"


PROCESSORS = (Idefics3Processor, QwenProcessor, PixtralProcessor, Gemma3Processor, Gemma4Processor)
