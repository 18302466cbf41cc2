"""Follows a text through a grammar, and knows the shortest ways from there to a match.

llguidance says which tokens may come next, but not how far away a match is. Here a state is every way to have read
the text so far, each a stack of what remains with its length. States are made on demand and shared between
requests. No result depends on what is cached, so that answers repeat.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from tokenloom.sampling.constraints.limits import Clock
from tokenloom.sampling.constraints.nodes import Chain, Chars, Node, Overlap, Repeat, Text, bottom_up

_MAX_CACHED = 20_000
_ASCII = "".join(map(chr, [*range(32, 127), *range(32), 127]))


@dataclass(eq=False, slots=True)
class _Stack:
    """What remains to be read: `node` from its place `at`, and then `below`."""

    node: Node
    at: Any  # an index into a text or a chain, a count of repetitions, or the states of an overlap's parts
    below: "_Stack | None"
    length: float
    shape: int  # equal for stacks that differ only in repetitions beyond the least


@dataclass(eq=False, slots=True)
class State:
    stacks: tuple[_Stack, ...]  # each is ready to read a character
    accepting: bool
    distance: float  # in bytes, to the nearest match


_States = tuple[State, ...]  # one for each part of an overlap


class Automaton:
    """`fillers` are the ASCII characters to prefer in an ending; `missing` are bytes that it cannot hold."""

    def __init__(self, root: Node, clock: Clock, fillers: str = _ASCII, missing: bytes = b"") -> None:
        self._fillers, self._missing = fillers, frozenset(missing)
        self._cache: dict[Any, Any] = {}
        self.shortest: dict[Node, float] = {}  # in bytes; infinite where nothing matches
        order = list(bottom_up(root))
        while self._measure(order, clock):  # until recursive rules settle
            pass
        self.start = self._state([self._push(root, None, None, clock)], clock)

    def read(self, state: State, text: str, clock: Clock) -> State:
        for char in text:
            key = state, char
            state = self._cache.get(key) or self._keep(key, self._step(state, char, clock))
        return state

    def matches(self, text: str, clock: Clock) -> bool:
        return self.read(self.start, text, clock).accepting

    def endings(self, state: State, clock: Clock) -> Iterator[str]:
        """For each way to go on, its shortest ending; the shortest of all comes first."""
        if state.accepting:
            yield ""
        for stack in sorted(state.stacks, key=lambda stack: stack.length):
            if stack.length < math.inf:
                yield self._cache.get(stack) or self._keep(stack, self._write(stack, clock))

    def letters(self, states: Sequence[State], first: int = 0, end: int = 0x110000) -> list[str]:
        """A character for each run of code points, from `first` up to `end`, that the states tell from the rest."""
        return self._letters(frozenset(self._expected(states)), first, end)

    def _letters(self, sets: frozenset[Chars | int], first: int = 0, end: int = 0x110000) -> list[str]:
        if (letters := self._cache.get((sets, first, end))) is None:
            edges = {e for each in sets for e in (each.edges if isinstance(each, Chars) else (each, each + 1))}
            codes = [*map(ord, self._fillers), *sorted({first, 0x80, 0xE000, 0xC0000, *edges})]
            classes = [each for each in sets if isinstance(each, Chars)]
            kinds: dict[object, str] = {}
            for code in codes:
                if first <= code < end and not 0xD800 <= code < 0xE000 and self._size(chr(code)) < math.inf:
                    kinds.setdefault((code in sets and code + 1, *(code in each for each in classes)), chr(code))
            letters = self._keep((sets, first, end), list(kinds.values()))
        return list(letters)

    def _expected(self, states: Sequence[State]) -> Iterator[Chars | int]:
        for stack in (stack for state in states for stack in state.stacks):
            if isinstance(stack.node, Text | Chars):
                yield ord(stack.node.text[stack.at]) if isinstance(stack.node, Text) else stack.node
            else:
                yield from self._expected(stack.at)

    def _keep(self, key: object, value: Any) -> Any:
        if len(self._cache) > _MAX_CACHED:
            self._cache = {}
        return self._cache.setdefault(key, value)

    def _size(self, text: str | None) -> float:
        return len(data) if text is not None and self._missing.isdisjoint(data := text.encode()) else math.inf

    def _measure(self, order: list[Node], clock: Clock) -> bool:
        """Shorten what can be shortened, and say whether a cycle calls for another round."""
        changed = cyclic = False
        for node in order:
            clock.check()
            if node in self.shortest and (not node.parts or isinstance(node, Overlap)):
                continue
            parts = [self.shortest.get(part, math.inf) for part in node.parts]
            cyclic |= node in self.shortest or not all(part in self.shortest for part in node.parts)
            if isinstance(node, Repeat):
                length = node.least and node.least * parts[0]
            elif isinstance(node, Overlap):
                length = self._distance(node, self._starts(node, clock), clock)
            elif isinstance(node, Text | Chars):
                length = self._size(self._leaf(node, None, clock))
            else:
                length = sum(parts) if isinstance(node, Chain) else min(parts, default=math.inf)
            changed |= length != self.shortest.get(node)
            self.shortest[node] = length
        return changed and cyclic

    def _leaf(self, node: Text | Chars | Overlap, at: Any, clock: Clock) -> str | None:
        """The shortest text that finishes a node which reads characters itself."""
        if isinstance(node, Text):
            return node.text[at:]
        if isinstance(node, Chars):
            return next((char for char in self._letters(frozenset([node])) if ord(char) in node), None)
        states, text = at or self._starts(node, clock), ""
        while left := self._distance(node, states, clock):
            char, states = next(
                (char, moved)
                for char, moved, least in self._moves(node, states, clock)
                if least <= (rest := left - self._size(char)) and self._distance(node, moved, clock) == rest
            )
            text += char
        return text

    def _starts(self, node: Overlap, clock: Clock) -> _States:
        starts = (self._state([self._push(part, None, None, clock)], clock) for part in node.parts)
        return self._cache.get(node) or self._keep(node, tuple(starts))  # type: ignore[no-any-return]

    def _moves(self, node: Overlap, states: _States, clock: Clock) -> Iterator[tuple[str, _States, float]]:
        """Each kind of character, where it leads, and a lower bound on the distance from there."""
        clock.check()
        for char in self.letters(states):
            moved = tuple(self.read(state, char, clock) for state in states)
            yield char, moved, max(state.distance for state in moved[: node.wanted])

    def _distance(self, node: Overlap, start: _States, clock: Clock) -> float:
        """A* through the parts together, up to states whose distance is known. Among equals, deepest first."""
        if (known := self._cache.get(("distance", node, start))) is not None:
            return float(known)
        serial, reached = count(1), {}
        frontier: list[tuple[float, float, int, _States, Any]] = [(0, 0, 0, start, None)]
        while frontier:
            total, height, _, states, parent = heapq.heappop(frontier)
            if states in reached or total == math.inf:
                continue
            reached[states] = height, parent
            rest = 0 if _accepts(node, states) else self._cache.get(("distance", node, states))
            if rest == total + height:
                while states:
                    self._keep(("distance", node, states), total + reached[states][0])
                    states = reached[states][1]
                return total
            for char, moved, least in self._moves(node, states, clock):
                rest, spent = self._cache.get(("distance", node, moved), least), self._size(char) - height
                heapq.heappush(frontier, (spent + rest, -spent, next(serial), moved, states))
        return float(self._keep(("distance", node, start), math.inf))

    def _push(self, node: Node, at: Any, below: _Stack | None, clock: Clock) -> _Stack:
        """`at` is None at the node's start."""
        at = at or (self._starts(node, clock) if isinstance(node, Overlap) else 0)
        if (stack := self._cache.get((node, at, below))) is None:
            length, place = self.shortest[node], at
            if isinstance(node, Repeat):
                each = self.shortest[node.parts[0]]
                place = min(at, node.least if each else 0)
                length = each * (node.least - at) if at < node.least else 0
                at = place if node.most is None else at
            elif isinstance(node, Overlap):
                length = self._distance(node, at, clock)
            elif isinstance(node, Text):
                length = self._size(node.text[at:])
            elif at:
                length = sum(map(self.shortest.__getitem__, node.parts[at:]))
            shape = hash((node, place, below and below.shape))
            stack = _Stack(node, at, below, length + (below.length if below else 0), shape)
            stack = self._keep((node, at, below), stack)
        return stack  # type: ignore[no-any-return]

    def _step(self, state: State, char: str, clock: Clock) -> State:
        moved: list[_Stack | None] = []
        for stack in state.stacks:
            node, at, below = stack.node, stack.at, stack.below
            if isinstance(node, Text):
                if node.text[at] == char:
                    moved.append(self._push(node, at + 1, below, clock) if at + 1 < len(node.text) else below)
            elif isinstance(node, Chars):
                moved += [below] if ord(char) in node else []
            else:
                moved.append(self._push(node, tuple(self.read(part, char, clock) for part in at), below, clock))
        key = "after", *moved
        return self._cache.get(key) or self._keep(key, self._state(moved, clock))  # type: ignore[no-any-return]

    def _state(self, stacks: Sequence[_Stack | None], clock: Clock) -> State:
        """Unfold the stacks until each is about to read a character."""
        ready, accepting, todo = [], False, list(reversed(stacks))
        seen: dict[int, list[_Stack]] = {}
        for turn in count(1):
            if not todo:
                break
            if turn % 64 == 0:
                clock.check()
            if (stack := todo.pop()) is None:
                accepting = True
                continue
            alike = seen.setdefault(stack.shape, [])
            if stack.length == math.inf or any(_covers(other, stack) for other in alike):
                continue
            alike.append(stack)
            node, at, below = stack.node, stack.at, stack.below
            if isinstance(node, Text | Chars | Overlap):
                ready.append(stack)
                todo += [below] if isinstance(node, Overlap) and _accepts(node, at) else []
            elif isinstance(node, Repeat):
                todo += [below] if at >= node.least or not self.shortest[node.parts[0]] else []
                if at != node.most:
                    todo.append(self._push(node.parts[0], None, self._push(node, at + 1, below, clock), clock))
            elif isinstance(node, Chain):
                rest = self._push(node, at + 1, below, clock) if at + 1 < len(node.parts) else below
                todo.append(self._push(node.parts[at], None, rest, clock) if node.parts else below)
            else:
                todo += [self._push(part, None, below, clock) for part in reversed(node.parts)]
        key = "state", accepting, *ready
        distance = 0 if accepting else min((stack.length for stack in ready), default=math.inf)
        return self._keep(key, State(tuple(ready), accepting, distance))  # type: ignore[no-any-return]

    def _write(self, stack: _Stack | None, clock: Clock) -> str:
        pieces: list[str] = []
        while stack:
            todo = [(stack.node, stack.at)]
            while todo:
                node, at = todo.pop()
                if isinstance(node, Text | Chars | Overlap):
                    pieces.append(self._leaf(node, at, clock) or "")
                elif not self.shortest[node]:
                    continue
                elif isinstance(node, Repeat):
                    todo += [(node.parts[0], 0)] * (node.least - at)
                elif isinstance(node, Chain):
                    todo += [(part, 0) for part in reversed(node.parts[at:])]
                else:
                    todo.append((min(node.parts, key=self.shortest.__getitem__), 0))
            stack = stack.below
        return "".join(pieces)


def _accepts(node: Overlap, states: Sequence[State]) -> bool:
    return all(state.accepting == (index < node.wanted) for index, state in enumerate(states))


def _covers(one: _Stack | None, other: _Stack | None) -> bool:
    """Of two stacks of one shape, the one that has spent fewer repetitions reads all that the other does."""
    while one is not other and one and other:
        if isinstance(one.node, Repeat) and one.at > other.at:
            return False
        one, other = one.below, other.below
    return True
