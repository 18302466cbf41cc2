"""A picture, and what a chat asks of a model that sees."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from tokenloom.kernels.step import Span

if TYPE_CHECKING:
    from PIL.Image import Image


@dataclass(frozen=True, eq=False)
class Picture:
    digest: bytes  # pictures with equal digests have equal pixels
    width: int  # upright
    height: int
    rgb: Callable[[], "Image"]  # decodes it, upright and in 8 bits. It may raise a RequestError.


class Vision(Protocol):
    """Thread-safe."""

    placeholder: str  # what the chat template writes for a picture
    markers: Collection[str]  # the tokens that `text` may write

    def text(self, picture: Picture) -> str:
        """What replaces the placeholder before tokenizing. It decodes nothing, and may raise a RequestError."""

    def spans(self, tokens: list[int], pictures: Sequence[Picture], scope: str, adapter: str | None) -> list[Span]:
        """Where the pictures lie among a prompt's tokens. It decodes those that are new to the cache scope."""
