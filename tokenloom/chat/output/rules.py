"""What the answers of one turn must be like, and what may follow at each point before a grammar takes over."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tokenloom.chat.output.marker_tokens import MarkerTokens
from tokenloom.chat.output.scanner import Markers, Part, Phase, Scanner
from tokenloom.sampling.guide import Mask

if TYPE_CHECKING:
    from tokenloom.constraints import Grammar

_MAX_LEADING_SPACE = 4  # bytes before a marker or a format, so that a weak model cannot run on
OBJECT_START = b'{"'


@dataclass(frozen=True, kw_only=True)
class Rules:
    markers: Markers
    tokens: MarkerTokens
    token_bytes: Sequence[bytes]
    tokenize: Callable[[bytes], Sequence[int]]
    content: "Grammar | None"
    calls: "Grammar | None"  # without it, no call may open
    must_call: bool
    content_is_object: bool
    headers: bool  # no part may begin without a marker
    reasoning_budget: int | None
    space_before_reasoning_end: bytes
    finish_match: bool
    finish_calls: bool = True  # whether `finish_match` holds for calls too

    @property
    def must_match(self) -> bool:
        """The turn may not end in free text."""
        return self.must_call or self.content is not None

    def grammar(self, phase: Phase) -> "Grammar | None":
        return self.calls if phase is Phase.CALLS else self.content if phase is Phase.TEXT else None

    @cached_property
    def unmarked_is_allowed(self) -> bool:
        return not (self.headers or self.must_call) or self.markers.unmarked is Phase.CALLS

    @cached_property
    def ending_after_reasoning(self) -> list[int] | None:
        return shortest_ending(
            Progress(self, Scanner(self.markers, Phase.OPENING, True, entered=((0, Phase.OPENING),)))
        )

    def spell(self, markup: bytes) -> list[int]:
        return self.tokens.tokenize(markup, self.tokenize)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far an answer has come, up to the point where a grammar takes over with the text `written`."""

    rules: Rules
    scanner: Scanner
    written: bytes = b""
    reasoning_tokens: int = 0
    parts: Sequence[Part] = ()  # those that the last text settled

    @classmethod
    def start(cls, rules: Rules) -> "Progress":
        return cls(rules, Scanner.start(rules.markers))

    @property
    def grammar(self) -> "Grammar | None":
        return self.rules.grammar(self.scanner.phase)

    def after(self, data: bytes) -> "Progress":
        """After one more token, or other text."""
        scanner = self.scanner.copy()
        parts = scanner.push(data)
        reasoned = self.scanner.phase is Phase.REASONING
        written = self._written(scanner.phase, parts) if self.rules.grammar(scanner.phase) else b""
        return Progress(self.rules, scanner, written, self.reasoning_tokens + reasoned, parts)

    def _written(self, phase: Phase, parts: list[Part]) -> bytes:
        data = self.written + b"".join(part for of, part in parts if of is phase)
        return self.rules.tokens.spelled(data) if phase is Phase.CALLS else data

    @property
    def unmarked_text(self) -> bytes:
        """In an opening, the part's text so far if no marker comes."""
        return self.scanner.partial_marker if self.scanner.trimming else self.scanner.held

    @property
    def allowed(self) -> bool:
        """Whether the answer can go on from here."""
        rules, scanner = self.rules, self.scanner
        if scanner.phase is Phase.OPENING:
            grammar = rules.grammar(rules.markers.unmarked)
            return bool(scanner.expected) or grammar is None or grammar.allows(self.unmarked_text)
        if scanner.unmarked and not rules.unmarked_is_allowed:
            return False
        return grammar.allows(self.written) if (grammar := self.grammar) else scanner.phase is not Phase.CALLS

    @property
    def may_end(self) -> bool:
        rules = self.rules
        if not rules.must_match:
            return True
        grammar = rules.grammar(rules.markers.unmarked) if rules.unmarked_is_allowed else None
        return self.scanner.phase is Phase.OPENING and grammar is not None and grammar.matches(self.unmarked_text)

    @property
    def chooses_freely(self) -> bool:
        """Whether the next token decides between calls and an object."""
        rules, scanner = self.rules, self.scanner
        if scanner.phase is not Phase.OPENING or scanner.partial_marker or rules.headers:
            return False
        content = rules.content if rules.content_is_object and rules.calls else None
        return content is not None and content.allows(self.unmarked_text + OBJECT_START)

    def in_object(self) -> "Progress":
        """With the object opened, even in a format whose calls begin in the same way."""
        scanner = self.scanner.copy()
        scanner.begin_unmarked()
        return replace(self, scanner=scanner).after(OBJECT_START)

    @property
    def reasoning_is_spent(self) -> bool:
        budget = self.rules.reasoning_budget
        return budget is not None and self.scanner.phase is Phase.REASONING and self.reasoning_tokens >= budget

    def reasoning_end(self) -> list[int]:
        """The tokens that close the reasoning. The model may have begun them."""
        [marker], begun = self.scanner.expected, self.scanner.partial_marker
        space = b"" if self.scanner.held else self.rules.space_before_reasoning_end
        return self.rules.spell(space + marker[len(begun) :])

    def endings(self) -> Iterator[list[int] | None]:
        """Ways to end the turn from here. None is one that is left to the model, as a Lark grammar's are."""
        rules, scanner = self.rules, self.scanner
        if grammar := self.grammar:
            yield grammar.ending(self.written) if self.may_steer else None
        elif not rules.must_match:
            yield []
        elif scanner.phase is Phase.REASONING:
            rest = rules.ending_after_reasoning
            yield None if rest is None else self.reasoning_end() + rest
        else:
            grammar = rules.grammar(rules.markers.unmarked) if rules.unmarked_is_allowed else None
            unmarked = grammar is not None and grammar.allows(self.unmarked_text)
            if grammar and unmarked:
                yield grammar.ending(self.unmarked_text)
            begun = scanner.partial_marker
            markers = [marker for marker in scanner.expected if marker.startswith(begun)]
            others = [marker for marker in markers if scanner.expected[marker] is not Phase.CALLS]
            for marker in others if (unmarked or others) and not rules.must_call else markers:
                tokens = rules.spell(marker[len(begun) :])
                for rest in self.after(marker[len(begun) :]).endings():
                    yield None if rest is None else tokens + rest

    @property
    def may_steer(self) -> bool:
        return self.rules.finish_calls or self.scanner.phase is not Phase.CALLS

    def fits(self, budget: int) -> bool:
        return any(ending is None or len(ending) <= budget for ending in self.endings())

    def mask(self, end_tokens: frozenset[int]) -> Mask | None:
        """It may allow a token that then proves to overshoot a marker. `TurnGuide` cuts such a token short."""
        rules, scanner, tokens = self.rules, self.scanner, self.rules.tokens
        if scanner.phase is not Phase.OPENING or not (rules.must_match or rules.headers):
            if rules.calls is not None:
                return None
            banned = tuple(marker for marker, phase in scanner.expected.items() if phase is Phase.CALLS)
            return tokens.without_completing(banned, scanner.partial_marker) if banned else None
        mask = tokens.continuing(tuple(scanner.expected), scanner.partial_marker)
        first_space = rules.markers.drop_first_space and not scanner.length
        spaced = first_space or (scanner.trimming and not scanner.partial_marker)
        if spaced:
            mask = mask | tokens.spaces(_MAX_LEADING_SPACE - len(scanner.held) if scanner.trimming else 1)
        if rules.unmarked_is_allowed and (grammar := rules.grammar(rules.markers.unmarked)):
            text = grammar.mask_after(self.unmarked_text)
            mask = mask | text | tokens.after_spaces(text) if spaced else mask | text
        ends = tokens.mask(end_tokens)
        return mask | ends if self.may_end else mask & ~ends


def shortest_ending(progress: Progress) -> list[int] | None:
    return min((ending for ending in progress.endings() if ending is not None), key=len, default=None)
