"""Constraints and token healing. This is the only package that loads llguidance.

A regex, a schema or a choice becomes a graph of `nodes`. From that one graph come the Lark that llguidance makes
masks from, and the `automaton` that finds endings. A caller's own Lark `grammar` has masks only.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from tokenloom.errors import RequestError
from tokenloom.sampling.constraints import grammar, lark, limits, nodes, regex, schema
from tokenloom.sampling.constraints.automaton import Automaton
from tokenloom.sampling.constraints.guides import ConstraintGuide, HealingGuide
from tokenloom.sampling.constraints.limits import Clock, ConstraintError, at_most
from tokenloom.sampling.constraints.matcher import Matcher
from tokenloom.sampling.constraints.spelling import Spelling
from tokenloom.sampling.constraints.steering import Place
from tokenloom.sampling.guide import Constraint, Guide
from tokenloom.sampling.vocabulary import Vocabulary

_CACHED_TRANSLATIONS = 16


class Compiler:
    """Makes the guides of one model. Any number of threads may call it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._spelling = Spelling(vocabulary)
        self._translated = lru_cache(_CACHED_TRANSLATIONS)(self._translate)

    def compile(
        self,
        constraint: Constraint | None,
        *,
        budget: int,
        finish_match: bool,
        end_tokens: frozenset[int],
        prefix: bytes = b"",
    ) -> Guide:
        """`budget` is the most new tokens, and `prefix` the bytes of a token that was dropped from the prompt."""
        spelling, prefix = self._spelling, prefix if budget else b""
        if constraint is None:
            return HealingGuide(spelling, prefix)
        try:
            written, automaton = self._translated(constraint.kind, _source(constraint))
            return ConstraintGuide(
                constraint.kind,
                spelling,
                Matcher(spelling, written),
                Place(automaton, spelling, automaton.start, prefix) if automaton and finish_match else None,
                Clock(limits.BURST_SECONDS),
                budget=budget,
                finish_match=finish_match,
                end_tokens=end_tokens,
                prefix=prefix,
            )
        except ConstraintError as error:
            raise RequestError(constraint.kind, str(error)) from None
        except RecursionError:
            raise RequestError(constraint.kind, f"is nested more than {limits.MAX_NESTING} levels deep.") from None

    def _translate(self, kind: str, source: str) -> tuple[str, Automaton | None]:
        clock = Clock(limits.COMPILE_SECONDS)
        if kind == "grammar":
            return grammar.translate(source, clock), None
        if kind == "json_schema":
            root = schema.translate(json.loads(source), clock)
        else:
            root = nodes.lexeme(regex.fullmatch(source, clock) if kind == "regex" else nodes.one_of(json.loads(source)))
        automaton = Automaton(root, clock, self._spelling.fillers, self._spelling.missing)
        return lark.write(root, automaton), automaton


def _source(constraint: Constraint) -> str:
    """The constraint as text, after the checks that any value from a caller needs."""
    value = constraint.value
    if constraint.kind in ("regex", "grammar"):
        if not isinstance(value, str):
            raise ConstraintError("must be text.")
    elif constraint.kind == "choice":
        choices, value = value, _as_json(value)
        if not isinstance(choices, list | tuple) or not choices or not all(isinstance(c, str) for c in choices):
            raise ConstraintError("must be a list of at least one text.")
    elif isinstance(value, Mapping | bool):
        value = _as_json(value)
    else:
        raise ConstraintError("must be an object or a boolean.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ConstraintError("holds a lone surrogate, which is not text.") from None
    return value


def _as_json(value: object) -> str:
    def plain(other: Any) -> dict[Any, Any]:
        if not isinstance(other, Mapping):
            raise TypeError(f"it holds a {type(other).__name__}")
        return dict(other)

    # In pieces, so that a huge value is refused early and other threads can run.
    encoder = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=plain)
    pieces, size = [], 0
    try:
        for piece in encoder.iterencode(value):
            pieces.append(piece)
            at_most(size := size + len(piece), limits.MAX_DOCUMENT_LENGTH, "or more characters as JSON")
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"is not JSON: {error}.") from None
    return "".join(pieces)
