"""What the engine asks of a constraint. This module loads without llguidance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.int32]  # bit i of these ceil(width / 32) words allows token i


@dataclass(frozen=True)
class Constraint:
    """A constraint as the caller gave it. `kind` is the name of the request's field."""

    kind: Literal["regex", "json_schema", "choice", "grammar"]
    value: Any
    json_whitespace: Literal["model", "compact"] = "model"
    cache_scope: str = ""  # what is compiled or learned from it serves only requests of the same scope


class Guide(Protocol):
    """One answer's way through a constraint. It counts the tokens it returns against its budget.

    A constraint that proves too costly in mid-answer raises RequestError, which ends that request alone.
    """

    @property
    def finished(self) -> bool:
        """The text is a full match and the answer is over, with or without an end token."""

    @property
    def steered(self) -> bool:
        """The budget made the guide choose the ending."""

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the caller should know about a constraint that is served all the same."""

    def begin(self) -> list[int]:
        """The tokens that are certain before anything is sampled. Called once, off the worker."""

    def mask(self) -> Mask | None:
        """The tokens that may be sampled next. None allows any."""

    def advance(self, token: int) -> list[int]:
        """Take a sampled token, and return what joins the answer.

        That is the token and any that must follow it, or other tokens in its place: fixed text that it did not fit,
        or an ending if the budget has no room for one after it.
        """

    def draft(self, most: int) -> list[int]:
        """Up to `most` tokens that are likely to come next, for speculative decoding. This changes nothing."""

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        """What `mask` would return after each prefix of any draft, the empty one first. This changes nothing.

        The list ends where the draft can no longer come true.
        """

    def may_stop(self, offset: int) -> bool:
        """Whether a stop string may cut the answer to its first `offset` bytes, which must then be a full match."""


class CompiledConstraint(Protocol):
    """A constraint over a whole answer that was built above the engine. It takes in the request's own, if any."""

    @property
    def token_bytes(self) -> Sequence[bytes]:
        """In place of the vocabulary's. A guide's offsets count these, and a special token that has any is markup."""

    def guide(self, budget: int, end_tokens: frozenset[int]) -> Guide:
        """A fresh one, for an answer of at most `budget` tokens."""
