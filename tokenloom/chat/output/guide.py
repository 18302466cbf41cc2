"""One constraint for a whole turn: reasoning, then text or calls.

Reasoning and free text need no mask, so they cost what plain text does. When a call opens, or content that has a
format, the rest of the answer is handed to that grammar's own guide.

Where a turn may be either calls or a JSON object, the model chooses without a mask. One that has its answer would
begin it in words, and a mask would hand nearly all of that probability to a call, turn after turn. So any token
that can begin neither is taken as the choice to answer, and the object is opened in its place.

An ending that the server chooses for a call is an action that the model never asked for. So `finish_match` never
opens a call that was not forced, and ends one only under `finish_calls`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from tokenloom.chat.output.marker_tokens import SPECIAL, MarkerTokens
from tokenloom.chat.output.scanner import Markers, Part, Phase, Scanner
from tokenloom.chat.output.splitter import Splitter
from tokenloom.errors import GenerationError, RequestError
from tokenloom.sampling.guide import Guide, Mask

if TYPE_CHECKING:
    from tokenloom.sampling.constraints import Grammar

_MAX_LEADING_SPACE = 4  # bytes before a marker or a format, so that a weak model cannot run on
_OBJECT_START = b'{"'


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What the answers of one turn must be like."""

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
        return _shortest(Place(self, Scanner(self.markers, Phase.OPENING, True, entered=((0, Phase.OPENING),))))

    def spell(self, markup: bytes) -> list[int]:
        return self.tokens.tokenize(markup, self.tokenize)


@dataclass(frozen=True, slots=True)
class Place:
    """How far an answer has come, up to the point where a grammar takes over with the text `written`."""

    rules: Rules
    scanner: Scanner
    written: bytes = b""
    reasoning_tokens: int = 0

    @property
    def grammar(self) -> "Grammar | None":
        return self.rules.grammar(self.scanner.phase)

    def after(self, data: bytes) -> "Place":
        """After one more token, or other text."""
        scanner = self.scanner.copy()
        parts = scanner.push(data)
        reasoned = self.scanner.phase is Phase.REASONING
        written = self._written(scanner.phase, parts) if self.rules.grammar(scanner.phase) else b""
        return Place(self.rules, scanner, written, self.reasoning_tokens + reasoned)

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
        return content is not None and content.allows(self.unmarked_text + _OBJECT_START)

    def in_object(self) -> "Place":
        """With the object opened, even in a format whose calls begin in the same way."""
        scanner = self.scanner.copy()
        scanner.begin_unmarked()
        return replace(self, scanner=scanner).after(_OBJECT_START)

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


def _shortest(place: Place) -> list[int] | None:
    return min((ending for ending in place.endings() if ending is not None), key=len, default=None)


class TurnGuide:
    def __init__(self, rules: Rules, budget: int, end_tokens: frozenset[int]) -> None:
        self._rules, self._left = rules, budget
        self._end_tokens = end_tokens and end_tokens | rules.tokens.end_tokens
        self._place = Place(rules, Scanner.start(rules.markers))
        self._inner: Guide | None = None
        self._text = bytearray()  # up to where `_inner` took over
        self._finished = self._steered = False
        grammars = filter(None, (rules.content, rules.calls))
        self.warnings = tuple(warning for grammar in grammars for warning in grammar.warnings)
        if rules.finish_match and not self._place.fits(budget):
            raise RequestError(
                "max_length",
                f"the shortest answer that we can find needs {len(_shortest(self._place) or ()):,} tokens, "
                f"and {budget:,} are allowed. Raise it, or set finish_match to false.",
            )
        # Their first use builds tables of the vocabulary, which would stall the worker.
        self._place.mask(self._end_tokens)
        if rules.reasoning_budget is not None or rules.must_match or rules.headers:
            rules.spell(b" ")

    @property
    def finished(self) -> bool:
        return self._inner.finished if self._inner else self._finished

    @property
    def steered(self) -> bool:
        return self._steered or (self._inner is not None and self._inner.steered)

    def begin(self) -> list[int]:
        return self._follow_up()

    def mask(self) -> Mask | None:
        return self._inner.mask() if self._inner else self._mask_at(self._place)

    def advance(self, token: int) -> list[int]:
        if self._inner:
            return self._inner.advance(token)
        place = self._place
        if token in self._end_tokens and (tokens := self._end_of_reasoning(token)):
            return tokens
        if self._answers_in_words(place, token):
            tokens = self._rules.spell(_OBJECT_START)
            return self._take(tokens, place.in_object()) if len(tokens) <= self._left else self._extend(tokens)
        if token in self._end_tokens:
            self._finished = place.may_end
            return [token] if self._finished else self._extend(place.reasoning_end())
        piece = self._rules.token_bytes[token]
        if not (after := place.after(piece)).allowed:
            return self._extend(self._cut_short(piece))
        return self._take([token], after)

    def draft(self, most: int) -> list[int]:
        return self._inner.draft(most) if self._inner else []

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        if self._inner:
            return self._inner.masks(draft)
        place, masks = self._place, [self.mask()]
        for token in draft:
            if token in self._end_tokens or self._answers_in_words(place, token):
                break
            place = place.after(self._rules.token_bytes[token])
            if place.grammar or place.reasoning_is_spent or not place.allowed:
                break
            masks.append(self._mask_at(place))
        return masks

    def may_stop(self, offset: int) -> bool:
        """A stop string ends text. It cuts neither reasoning nor a call, unless it is the marker itself."""
        rules, scanner = self._rules, self._place.scanner
        start, phase = next(
            (each for each in reversed(scanner.entered) if each[0] <= offset), (-1, rules.markers.first)
        )
        if rules.must_match:
            # The inner guide counts from where it took over, and the text before that is in `written`.
            kept = offset - scanner.length
            if phase is not Phase.TEXT or not (self._inner and rules.content) or kept < -len(self._place.written):
                return False
            return self._inner.may_stop(kept) if kept >= 0 else rules.content.matches(self._place.written[:kept])
        if phase is Phase.OPENING and start < 0:
            start = scanner.length - len(scanner.partial_marker)
            if offset < start and not scanner.trimming:  # whitespace that is text, unless a marker follows
                return True
        return phase is Phase.TEXT or offset in (start, start + len(SPECIAL))

    def _end_of_reasoning(self, end: int) -> list[int]:
        """What joins the answer if the model ends its turn with a call in its reasoning. Nothing if there is none."""
        place, rules = self._place, self._rules
        if rules.calls is None or place.scanner.phase is Phase.TEXT:
            return []
        splitter = Splitter(rules.markers, rules.calls, rules.tokens.spelled)
        parts = splitter.push(bytes(self._text)) + splitter.flush(ended=True)
        if parts and parts[-1][0] is Phase.CALLS:
            self._finished = True
            return [end]
        # No mask kept that call to its tool's schema. Outside its reasoning, the model can write it again under one.
        unfit = splitter.tried_a_call and place.scanner.phase is Phase.REASONING
        return self._extend(place.reasoning_end()) if unfit else []

    def _mask_at(self, place: Place) -> Mask | None:
        return None if place.chooses_freely else place.mask(self._end_tokens)

    def _answers_in_words(self, place: Place, token: int) -> bool:
        if not place.chooses_freely or (mask := place.mask(self._end_tokens)) is None:
            return False
        from tokenloom.sampling.constraints.spelling import allows

        return not allows(mask, token)

    def _cut_short(self, piece: bytes) -> list[int]:
        """The longest start of a token's text that is allowed, or else the space that an answer may begin with."""
        starts = [] if piece.startswith(SPECIAL) else [piece[:end] for end in range(len(piece) - 1, 0, -1)]
        for text in [*starts, b" "]:
            if self._place.after(text).allowed:
                return self._rules.spell(text)
        raise GenerationError("A token was sampled that the turn's mask did not allow.")

    def _extend(self, tokens: list[int]) -> list[int]:
        """Write these tokens for the model, as far as the budget goes."""
        tokens = tokens[: self._left]
        return self._take(tokens, self._place.after(b"".join(self._rules.token_bytes[token] for token in tokens)))

    def _take(self, tokens: list[int], after: Place) -> list[int]:
        rules = self._rules
        if rules.finish_match and rules.must_match and not after.fits(self._left - len(tokens)):
            return self._steer()
        if rules.calls:
            self._text += b"".join([rules.token_bytes[token] for token in tokens])
        self._place, self._left = after, self._left - len(tokens)
        return tokens + self._follow_up()

    def _steer(self) -> list[int]:
        """End the turn while there is room. Reasoning is only closed, so that the model still writes the answer."""
        if self._place.scanner.phase is Phase.REASONING:
            self._steered = True
            return self._extend(self._place.reasoning_end())
        self._finished = self._steered = True
        return _shortest(self._place) or []

    def _follow_up(self) -> list[int]:
        """What must come next without being sampled."""
        place = self._place
        if grammar := place.grammar:
            self._inner = grammar.guide(
                budget=self._left,
                finish_match=self._rules.finish_match and place.may_steer and place.fits(self._left),
                end_tokens=self._end_tokens,
                written=place.written,
            )
            return self._inner.begin()
        return self._extend(place.reasoning_end()) if self._left and place.reasoning_is_spent else []
