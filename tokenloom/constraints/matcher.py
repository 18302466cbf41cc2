"""llguidance's matcher, with its faults raised rather than disguised as an end token."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from tokenloom.constraints.limits import ConstraintError
from tokenloom.constraints.spelling import Spelling
from tokenloom.sampling.guide import Mask

_T = TypeVar("_T")

_LIMITS = LLParserLimits(
    initial_lexer_fuel=5_000_000,
    step_lexer_fuel=5_000_000,
    max_items_in_row=10_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
# Left to itself llguidance allows only the tokenizer's own tokens for fixed text, and reads ahead without bound.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_LEXER_SECONDS = 0.5


class Parser:
    """A Lark grammar that llguidance has compiled, from which matchers are copied in microseconds.

    The copies share a lexer, which grows as they use it and fails for all of them at once. So it is replaced when it
    fails, and after `_LEXER_SECONDS` of work on masks, which bounds its memory.
    """

    def __init__(self, spelling: Spelling, lark: str) -> None:
        self.spelling = spelling
        self._source = LLMatcher.grammar_from_lark(lark + _OPTIONS)
        self._original = self.compile()
        self.seconds_left = _LEXER_SECONDS

    def compile(self) -> LLMatcher:
        return _checked(LLMatcher(self.spelling.tokenizer, self._source, log_level=0, limits=_LIMITS))

    def matcher(self) -> "Matcher":
        if self.seconds_left <= 0:
            self._original, self.seconds_left = self.compile(), _LEXER_SECONDS
        return Matcher(self, self._original.deep_copy())


class Matcher:
    """A place in a grammar."""

    def __init__(self, parser: Parser, inner: LLMatcher) -> None:
        self._parser, self._spelling, self._inner = parser, parser.spelling, inner
        self._tokens: list[int] = []

    def copy(self) -> "Matcher":
        other = copy.copy(self)
        other._inner, other._tokens = self._inner.deep_copy(), self._tokens.copy()
        return other

    @property
    def accepting(self) -> bool:
        return self._run(LLMatcher.is_accepting)

    def mask(self) -> Mask:
        """The text tokens that may come next."""
        width = self._spelling.width
        mask = self._whole_mask()[: -(-width // 32)].copy()
        if width % 32:
            mask[-1] &= (1 << width % 32) - 1
        return mask

    def next_bytes(self) -> bytes:
        return self._spelling.bytes_in(self._whole_mask())

    def allows(self, data: bytes) -> bool:
        tokens = self._bytewise(data)
        return b"\xff" not in data and self._run(lambda inner: inner.validate_tokens(tokens)) == len(tokens)

    def take(self, tokens: Sequence[int]) -> None:
        if tokens:
            self._run(lambda inner: inner.consume_tokens(list(tokens)))
            self._tokens += tokens

    def take_bytes(self, data: bytes) -> None:
        self.take(self._bytewise(data))

    def take_back(self, size: int) -> None:
        """Forget the last `size` bytes."""
        kept, data = len(self._tokens), b""
        while kept and len(data) < size:
            kept -= 1
            data = self._spelling.pieces[self._tokens[kept]] + data
        self._run(lambda inner: inner.rollback(len(self._tokens) - kept))
        del self._tokens[kept:]
        self.take_bytes(data[: max(0, len(data) - size)])

    def _whole_mask(self) -> Mask:
        start = time.thread_time()
        mask = self._run(LLMatcher.compute_bitmask)
        self._parser.seconds_left -= time.thread_time() - start
        return np.frombuffer(mask, np.int32)

    def _bytewise(self, data: bytes) -> list[int]:
        return list(map(self._spelling.byte_tokens.__getitem__, data))

    def _run(self, operation: Callable[[LLMatcher], _T]) -> _T:
        result = operation(self._inner)
        if self._inner.is_error():
            # Another answer may have spoiled the shared lexer. A fault is this one's if it recurs with a new lexer.
            self._parser.seconds_left = 0
            self._inner = self._parser.compile()
            self._inner.consume_tokens(self._tokens)
            result = operation(self._inner)
            _checked(self._inner)
        return result


def check_syntax(lark: str) -> None:
    failed, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(lark), limits=_LIMITS)
    if failed:
        raise ConstraintError(f"is invalid or too complex: {messages[0].splitlines()[0]:.300}")


def _checked(matcher: LLMatcher) -> LLMatcher:
    if not matcher.is_error():
        return matcher
    problem = matcher.get_error()
    if problem.startswith("NoExtension"):
        raise ConstraintError("leaves no way to go on.")
    if problem.startswith("panic"):
        raise ConstraintError("is too large or too complex. Simplify it.")
    raise ConstraintError(f"is invalid or too complex: {problem.splitlines()[0]:.300}")
