"""What the engine asks of a constraint. This module loads without llguidance."""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Constraint:
    """A constraint as the caller gave it. `kind` is the name of the request's field."""

    kind: Literal["regex", "json_schema", "choice", "grammar"]
    value: Any


class Guide(Protocol):
    """One answer's way through a constraint. It counts the tokens it returns against its budget.

    A fault raises GenerationError, which ends that request alone.
    """

    @property
    def finished(self) -> bool:
        """The text is a full match and the answer is over, with or without an end token."""

    @property
    def steered(self) -> bool:
        """The budget made the guide choose the ending."""

    def begin(self) -> list[int]:
        """The tokens that are certain before anything is sampled. Called once, off the worker."""

    def mask(self) -> NDArray[np.int32] | None:
        """Bit i of these ceil(width / 32) words allows token i next. None allows any."""

    def advance(self, token: int) -> list[int]:
        """Take a sampled token, and return what joins the answer.

        That is the token and the tokens it makes certain or, if no ending would fit after it, an ending in its place.
        """
