"""One constraint for a whole turn: reasoning, then text or calls.

Reasoning and free text need no mask, so they cost what plain text does. When a call opens, or content that has a
format, the rest of the answer is handed to that grammar's own guide.

Where a turn may be either calls or a JSON object, the model chooses without a mask. One that has its answer would
begin it in words, and a mask would hand nearly all of that probability to a call, turn after turn. So any token
that can begin neither is taken as the choice to answer, and the object is opened in its place.

An ending that the server chooses for a call is an action that the model never asked for. So `finish_match` never
opens a call that was not forced, and ends one only under `finish_calls`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from tokenloom.chat.output.early_calls import EarlyCalls
from tokenloom.chat.output.marker_tokens import SPECIAL
from tokenloom.chat.output.rules import OBJECT_START, Progress, Rules, shortest_ending
from tokenloom.chat.output.scanner import Part, Phase
from tokenloom.errors import GenerationError, RequestError
from tokenloom.sampling.guide import Guide, Mask


@dataclass(frozen=True)
class TurnConstraint:
    """A turn's rules as the engine takes them."""

    rules: Rules

    @property
    def token_bytes(self) -> Sequence[bytes]:
        return self.rules.token_bytes

    def guide(self, budget: int, end_tokens: frozenset[int]) -> Guide:
        return TurnGuide(self.rules, budget, end_tokens)


class TurnGuide:
    def __init__(self, rules: Rules, budget: int, end_tokens: frozenset[int]) -> None:
        self._rules, self._left = rules, budget
        self._end_tokens = end_tokens and end_tokens | rules.tokens.end_tokens
        self._progress = Progress.start(rules)
        self._inner: Guide | None = None
        self._parts: list[Part] = []  # up to where `_inner` took over
        self._finished = self._steered = False
        grammars = filter(None, (rules.content, rules.calls))
        self.warnings = tuple(warning for grammar in grammars for warning in grammar.warnings)
        if rules.finish_match and not self._progress.fits(budget):
            raise RequestError(
                "max_length",
                f"the shortest answer that we can find needs {len(shortest_ending(self._progress) or ()):,} tokens, "
                f"and {budget:,} are allowed. Raise it, or set finish_match to false.",
            )
        # Their first use builds tables of the vocabulary, which would stall the worker.
        self._progress.mask(self._end_tokens)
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
        return self._inner.mask() if self._inner else self._mask_at(self._progress)

    def advance(self, token: int) -> list[int]:
        if self._inner:
            return self._inner.advance(token)
        progress = self._progress
        if token in self._end_tokens and (tokens := self._end_of_reasoning(token)):
            return tokens
        if self._answers_in_words(progress, token):
            tokens = self._rules.spell(OBJECT_START)
            return self._take(tokens, progress.in_object()) if len(tokens) <= self._left else self._extend(tokens)
        if token in self._end_tokens:
            self._finished = progress.may_end
            return [token] if self._finished else self._extend(progress.reasoning_end())
        piece = self._rules.token_bytes[token]
        if not (after := progress.after(piece)).allowed:
            return self._extend(self._cut_short(piece))
        return self._take([token], after)

    def draft(self, most: int) -> list[int]:
        return self._inner.draft(most) if self._inner else []

    def masks(self, draft: Sequence[int]) -> list[Mask | None]:
        if self._inner:
            return self._inner.masks(draft)
        progress, masks = self._progress, [self.mask()]
        for token in draft:
            if token in self._end_tokens or self._answers_in_words(progress, token):
                break
            progress = progress.after(self._rules.token_bytes[token])
            if progress.grammar or progress.reasoning_is_spent or not progress.allowed:
                break
            masks.append(self._mask_at(progress))
        return masks

    def may_stop(self, offset: int) -> bool:
        """A stop string ends text. It cuts neither reasoning nor a call, unless it is the marker itself."""
        rules, scanner = self._rules, self._progress.scanner
        start, phase = next(
            (each for each in reversed(scanner.entered) if each[0] <= offset), (-1, rules.markers.first)
        )
        if rules.must_match:
            # The inner guide counts from where it took over, and the text before that is in `written`.
            kept = offset - scanner.length
            if phase is not Phase.TEXT or not (self._inner and rules.content) or kept < -len(self._progress.written):
                return False
            return self._inner.may_stop(kept) if kept >= 0 else rules.content.matches(self._progress.written[:kept])
        if phase is Phase.OPENING and start < 0:
            start = scanner.length - len(scanner.partial_marker)
            if offset < start and not scanner.trimming:  # whitespace that is text, unless a marker follows
                return True
        return phase is Phase.TEXT or offset == start

    def _end_of_reasoning(self, end: int) -> list[int]:
        """What joins the answer if the model ends its turn with a call in its reasoning. Nothing if there is none."""
        progress, rules = self._progress, self._rules
        if rules.calls is None or progress.scanner.phase is Phase.TEXT:
            return []
        early = EarlyCalls(rules.markers, rules.calls, rules.tokens.spelled)
        runs = groupby([*self._parts, *progress.scanner.copy().flush()], key=lambda part: part[0])
        parts = early.finish([(phase, b"".join(data for _, data in run)) for phase, run in runs], ended=True)
        if parts and parts[-1][0] is Phase.CALLS:
            self._finished = True
            return [end]
        # No mask kept that call to its tool's schema. Outside its reasoning, the model can write it again under one.
        unfit = early.tried_a_call and progress.scanner.phase is Phase.REASONING
        return self._extend(progress.reasoning_end()) if unfit else []

    def _mask_at(self, progress: Progress) -> Mask | None:
        return None if progress.chooses_freely else progress.mask(self._end_tokens)

    def _answers_in_words(self, progress: Progress, token: int) -> bool:
        if not progress.chooses_freely or (mask := progress.mask(self._end_tokens)) is None:
            return False
        from tokenloom.constraints.spelling import allows

        return not allows(mask, token)

    def _cut_short(self, piece: bytes) -> list[int]:
        """The longest start of a token's text that is allowed, or else the space that an answer may begin with."""
        starts = [] if piece.startswith(SPECIAL) else [piece[:end] for end in range(len(piece) - 1, 0, -1)]
        for text in [*starts, b" "]:
            if self._progress.after(text).allowed:
                return self._rules.spell(text)
        raise GenerationError("A token was sampled that the turn's mask did not allow.")

    def _extend(self, tokens: list[int]) -> list[int]:
        """Write these tokens for the model, as far as the budget goes."""
        tokens = tokens[: self._left]
        return self._take(tokens, self._progress.after(b"".join(self._rules.token_bytes[token] for token in tokens)))

    def _take(self, tokens: list[int], after: Progress) -> list[int]:
        rules = self._rules
        if rules.finish_match and rules.must_match and not after.fits(self._left - len(tokens)):
            return self._steer()
        if rules.calls:
            self._parts += after.parts
        self._progress, self._left = after, self._left - len(tokens)
        return tokens + self._follow_up()

    def _steer(self) -> list[int]:
        """End the turn while there is room. Reasoning is only closed, so that the model still writes the answer."""
        if self._progress.scanner.phase is Phase.REASONING:
            self._steered = True
            return self._extend(self._progress.reasoning_end())
        self._finished = self._steered = True
        return shortest_ending(self._progress) or []

    def _follow_up(self) -> list[int]:
        """What must come next without being sampled."""
        progress = self._progress
        if grammar := progress.grammar:
            self._inner = grammar.guide(
                budget=self._left,
                finish_match=self._rules.finish_match and progress.may_steer and progress.fits(self._left),
                end_tokens=self._end_tokens,
                written=progress.written,
            )
            return self._inner.begin()
        return self._extend(progress.reasoning_end()) if self._left and progress.reasoning_is_spent else []
