"""A compiled constraint, which any number of answers follow."""

from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.choices import Choices
from tokenloom.constraints.guides import ConstraintGuide
from tokenloom.constraints.limits import BURST_SECONDS, Clock, CompileClock, blaming
from tokenloom.constraints.matcher import Parser
from tokenloom.constraints.position import Position
from tokenloom.constraints.spelling import Spelling
from tokenloom.constraints.states import State
from tokenloom.constraints.steering import Place
from tokenloom.sampling.guide import Guide, Mask


class Grammar:
    """Thread-safe. `name` is the field that errors name, and `written` is text that has been matched already."""

    def __init__(
        self,
        name: str,
        spelling: Spelling,
        lark: str,
        automaton: Automaton | None = None,
        warnings: tuple[str, ...] = (),
    ) -> None:
        self.name, self.warnings = name, warnings
        self._spelling, self._automaton = spelling, automaton
        self._parser = Parser(spelling, lark)
        self._shared: dict[State, Choices] = {}

    def guide(
        self, *, budget: int, finish_match: bool, end_tokens: frozenset[int], written: bytes = b"", prefix: bytes = b""
    ) -> Guide:
        with blaming(self.name):
            # An answer that is under way is on the worker, which must not sleep.
            clock = Clock(BURST_SECONDS) if written else CompileClock(BURST_SECONDS)
            position = self._position(written, clock, steered=finish_match)
            position.owe(prefix)
            return ConstraintGuide(
                self.name, self.warnings, position, clock, budget=budget, finish_match=finish_match, ends=end_tokens
            )

    def allows(self, written: bytes) -> bool:
        """Whether some match starts with this text."""
        with blaming(self.name):
            return self._parser.matcher().allows(written)

    def matches(self, written: bytes) -> bool:
        with blaming(self.name):
            return self.allows(written) and self._choices(written).accepting

    def mask_after(self, written: bytes) -> Mask:
        """Every text token that may follow."""
        with blaming(self.name):
            if not self.allows(written):
                return self._spelling.mask([])
            return self._choices(written).mask

    def ending(self, written: bytes) -> list[int] | None:
        """The fewest tokens that we can find from there to a match, or None if we can find none."""
        with blaming(self.name):
            if not self.allows(written):
                return None
            clock = Clock(BURST_SECONDS)
            place = self._position(written, clock, steered=True).place
            return place.ending(clock) if place else None

    def _choices(self, written: bytes) -> Choices:
        clock = Clock(BURST_SECONDS)
        return self._position(written, clock).choices(clock)

    def _position(self, written: bytes, clock: Clock, *, steered: bool = False) -> Position:
        automaton = self._automaton
        place = Place(automaton, self._spelling, automaton.start) if automaton else None
        position = Position(self._spelling, self._parser.matcher(), place, self._shared, steered)
        position.take_bytes(written, clock)
        return position
