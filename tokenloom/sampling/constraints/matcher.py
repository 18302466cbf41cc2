"""llguidance's matcher, with its faults raised rather than disguised as an end token."""

from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from tokenloom.sampling.constraints.limits import ConstraintError
from tokenloom.sampling.constraints.spelling import Spelling

_LIMITS = LLParserLimits(step_lexer_fuel=5_000_000, max_items_in_row=10_000, verbose_errors=False)


class Matcher:
    """A place in a Lark grammar. Each answer builds its own, since copies share their failures."""

    def __init__(self, spelling: Spelling, lark: str) -> None:
        self._spelling = spelling
        self._inner = LLMatcher(spelling.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=_LIMITS)
        self._mask: NDArray[np.int32] | None = None
        self._check()

    @property
    def accepting(self) -> bool:
        return self._inner.is_accepting()

    def mask(self) -> NDArray[np.int32]:
        """The text tokens that may come next."""
        if self._mask is None:
            width = self._spelling.width
            self._mask = np.frombuffer(self._inner.compute_bitmask(), np.int32, -(-width // 32)).copy()
            self._check()
            if width % 32:
                self._mask[-1] &= (1 << width % 32) - 1
        return self._mask

    def allows(self, data: bytes) -> bool:
        return self._inner.validate_tokens(self._bytewise(data)) == len(data) if b"\xff" not in data else False

    def take(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._mask = None
            self._inner.consume_tokens(list(tokens))
            self._check()

    def take_bytes(self, data: bytes) -> None:
        self.take(self._bytewise(data))

    def forced(self) -> list[int]:
        """The tokens that are certain, short of a last one that could merge with what follows."""
        tokens = self._inner.compute_ff_tokens()
        self._check()
        if max(tokens, default=0) >= self._spelling.width:
            raise ConstraintError("needs a byte that this model has no token for.")
        return tokens

    def _bytewise(self, data: bytes) -> list[int]:
        return list(map(self._spelling.byte_tokens.__getitem__, data))

    def _check(self) -> None:
        if self._inner.is_error():
            problem = " ".join(self._inner.get_error().split())[:300]
            if problem.startswith("NoExtension"):
                raise ConstraintError("leaves no way to go on.")
            raise ConstraintError(f"is invalid or too complex: {problem}")
