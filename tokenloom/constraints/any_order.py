"""An object's members in the order that the model chooses: one node, as the automaton and as llguidance follow it."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from tokenloom.constraints.nodes import Node

_PARAMETER_BITS = 64  # that one of llguidance's parametric rules carries


class Progress(NamedTuple):
    """How far an `AnyOrder` has been read. Bit i of each set stands for member i of that kind."""

    required: int = 0
    optional: int = 0
    extras: int = 0
    separated: bool = True  # a member comes next


@dataclass(eq=False, slots=True, kw_only=True)
class AnyOrder(Node):
    """Members with separators between them: every required one once, and from `least` to `most` extras.

    An extra is an optional member, which may come once and anywhere, or one with an unnamed key. Those come only after
    all required members, or a model could invent keys for ever. They count once toward `least`, as they may repeat.
    """

    # The parts are the separator, an unnamed member, the required members and the optional ones.
    required: int
    ordered: bool  # the required members keep their order among themselves
    least: int
    most: int | None

    @property
    def is_wide(self) -> bool:
        """Whether llguidance cannot remember every member, so that the automaton has to rule out some texts."""
        return len(self.parts) - 2 - self.ordered * self.required > _PARAMETER_BITS - sum(self._counter_bits)

    def may_end(self, at: Progress) -> bool:
        return not at.separated and at.required.bit_count() == self.required and at.extras >= self.least

    def moves(self, at: Progress) -> Iterator[tuple[Node, Progress]]:
        """Each part that may come next, with the progress after it. Named members come in the schema's order."""
        required, optional, extras, separated = at
        if not separated:
            yield self.parts[0], Progress(required, optional, extras)
            return
        missing = _unset(required, self.required)
        for index in missing[: 1 if self.ordered else None]:
            yield self.parts[2 + index], Progress(required | 1 << index, optional, extras, False)
        if extras == self.most:
            return
        count, others = min(extras + 1, self._top), self._optional
        for index in _unset(optional, len(others)):
            yield others[index], Progress(required, optional | 1 << index, count, False)
        if not missing and count >= self.least:
            yield self.parts[1], Progress(required, optional, count, False)

    def shortest_rest(self, at: Progress, shortest: Mapping[Node, float]) -> list[Node] | None:
        """The parts of the shortest way to the end, or None if there is no way."""
        members = [self.parts[2 + index] for index in _unset(at.required, self.required)]
        if (count := max(self.least - at.extras, at.separated and not members)) > 0:
            others = self._optional
            left = [*(others[index] for index in _unset(at.optional, len(others))), self.parts[1]]
            if count > len(left) or at.extras == self.most:
                return None
            chosen = heapq.nsmallest(count, left, key=lambda member: shortest.get(member, float("inf")))
            members += sorted(chosen, key=lambda member: member is self.parts[1])
        return [part for member in members for part in (self.parts[0], member)][at.separated :]

    def as_lark(self, name: str, names: Mapping[Node, str]) -> str:
        """The body of the rule `name`, and the parametric rules that it needs. `names` has the parts that can match.

        The parameter holds the count of extras, the count of ordered members, and a bit for each other member. Members
        for which no bit is left may come any number of times here.
        """
        low, high = self._counter_bits
        extras, position, bits = f"[0:{low}]", f"[{low}:{low + high}]", iter(range(low + high, _PARAMETER_BITS))
        after = f"{name}_after::"

        def once(members: tuple[Node, ...]) -> tuple[list[str], list[str]]:
            """An alternative for each member, and the condition that all have come, if that can be known."""
            placed = [(names[member], next(bits, None)) for member in members if member in names]
            taken = [bit for _, bit in placed if bit is not None]
            options = [
                f"{member} {after}_" if bit is None else f"{member} {after}set_bit({bit}) %if bit_clear({bit})"
                for member, bit in placed
            ]
            return options, [f"is_ones([{taken[0]}:{taken[-1] + 1}])"] if taken else []

        required = self.parts[2 : 2 + self.required]
        if self.ordered and required:
            options = [f"{names[m]} {after}incr({position}) %if eq({position}, {i})" for i, m in enumerate(required)]
            complete = [f"eq({position}, {len(required)})"]
        else:
            options, complete = once(required)
        others, spent = once(self._optional)
        may_end = _all([*complete, f"ge({extras}, {self.least})"])
        if self.parts[1] in names:
            others.append(f"{names[self.parts[1]]} {after}_ %if {may_end}")
        room = [] if self.most is None else [f"lt({extras}, {self.most})"]
        options += [f"{name}_extra::incr({extras}) %if {_all(room)}"] if others else []
        # A separator that no member could follow would be a dead end.
        left = [] if self.parts[1] in names else [f"not({_all(spent)})"]
        more = "true" if self.is_wide else f"or(not({_all(complete)}), {_all(room + left)})"
        rules = {"member": options, "extra": others}
        rules["after"] = [f'"" %if {may_end}', f"{names[self.parts[0]]} {name}_member::_ %if {more}"]
        lines = (f"{name}_{rule}::_: {' | '.join(each)}" for rule, each in rules.items() if each)
        return "\n".join([f"{name}_member::0", *lines])

    @property
    def _optional(self) -> tuple[Node, ...]:
        return self.parts[2 + self.required :]

    @property
    def _top(self) -> int:
        """Counts of extras beyond this are all alike."""
        return self.least if self.most is None else self.most

    @property
    def _counter_bits(self) -> tuple[int, int]:
        return max(1, self._top.bit_length()), self.required.bit_length() if self.ordered else 0


def _unset(bits: int, count: int) -> list[int]:
    return [index for index in range(count) if not bits >> index & 1]


def _all(conditions: list[str]) -> str:
    # Not `true`: llguidance 1.9 takes a rule of one symbol and no condition for an alias, and drops its argument.
    return reduce("and({}, {})".format, conditions) if conditions else "ge(_, 0)"
