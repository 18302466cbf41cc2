"""Constraints and token healing. This is the only package that loads llguidance.

A regex, a schema or a choice becomes a graph of `nodes`. From that one graph come the Lark that llguidance makes
masks from, and the `automaton` that finds endings. A caller's own Lark grammar has masks only.
"""

import json
from functools import lru_cache

from tokenloom.constraints import lark_reader, lark_writer, limits, nodes, regex, schema, syntax
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.grammar import Grammar
from tokenloom.constraints.guides import HealingGuide
from tokenloom.constraints.limits import CompileClock, ConstraintError, blaming
from tokenloom.constraints.nodes import Node
from tokenloom.constraints.source import source_of
from tokenloom.constraints.spelling import Spelling
from tokenloom.sampling.guide import Constraint, Guide
from tokenloom.tokenizer.vocabulary import Vocabulary
from tokenloom.weak import weakly

__all__ = ["Compiler", "Grammar"]

_CACHED_GRAMMARS = 32


class Compiler:
    """Makes the grammars and guides of one model. Any number of threads may call it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.spelling = Spelling(vocabulary)
        self._cached = lru_cache(_CACHED_GRAMMARS)(weakly(self._translate))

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
        prefix = prefix if budget else b""
        if constraint is None:
            return HealingGuide(self.spelling, prefix)
        return self.grammar(constraint).guide(
            budget=budget, finish_match=finish_match, end_tokens=end_tokens, prefix=prefix
        )

    def grammar(self, constraint: Constraint) -> Grammar:
        with blaming(constraint.kind):
            compact = constraint.json_whitespace == "compact"
            return self._cached(constraint.kind, source_of(constraint), compact, constraint.cache_scope)

    def grammar_of(self, root: Node, name: str, warnings: tuple[str, ...]) -> Grammar:
        """Compile a graph that joins translated schemas, as tool calls do. Errors name the field `name`."""
        with blaming(name):
            return self._compile(name, root, CompileClock(limits.JOINED_SECONDS), warnings, limits.JOINED_SCALE)

    def _translate(self, kind: str, source: str, compact: bool, cache_scope: str) -> Grammar:
        """`cache_scope` is here as a part of the cache's key."""
        clock = CompileClock.for_text(source if kind == "json_schema" else "")
        if kind == "grammar":
            lark = lark_reader.read(source, clock).lark
            try:
                return Grammar(kind, self.spelling, lark)
            except ConstraintError as error:
                raise ConstraintError(lark_reader.located(source, str(error))) from None
        if kind == "json_schema":
            layout = syntax.COMPACT if compact else syntax.JSON
            document = schema.read(source, clock)
            root = nodes.chain(layout.lead, schema.translate(document, document.root, layout, clock))
            return self._compile(kind, root, clock, tuple(document.warnings()))
        root = regex.fullmatch(source, clock) if kind == "regex" else nodes.one_of(json.loads(source))
        return self._compile(kind, nodes.lexeme(root), clock)

    def _compile(
        self, name: str, root: Node, clock: CompileClock, warnings: tuple[str, ...] = (), scale: int = 1
    ) -> Grammar:
        automaton = Automaton(root, clock, self.spelling.fillers, self.spelling.missing, limits.MAX_NODES * scale)
        lark = lark_writer.write(root, automaton, clock, scale=scale)
        return Grammar(name, self.spelling, lark, automaton, warnings)
