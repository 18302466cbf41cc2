"""Follows a text through a grammar, and knows the shortest ways from there to a match.

llguidance says which tokens may come next, but not how far away a match is. Here a state is every way to have read
the text so far, each a stack of what remains with its length. States are made on demand and shared between
requests. No result depends on what is cached, so that answers repeat.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from tokenloom.constraints.any_order import AnyOrder, Progress
from tokenloom.constraints.limits import MAX_NODES, MAX_SHORTEST_MATCH, Clock, ConstraintError, at_most
from tokenloom.constraints.nodes import (
    Chain,
    Chars,
    Distinct,
    Node,
    Overlap,
    Repeat,
    Rule,
    Text,
    Unseen,
    bottom_up,
    lexical,
)
from tokenloom.constraints.states import (
    FORK,
    Item,
    Stack,
    State,
    States,
    accepts,
    covers,
    fork,
    is_new,
    length_of,
    without_layout,
)

_MAX_CACHED = 20_000
_LEAVES = (Text, Chars, Overlap)  # which read characters themselves
_ASCII = "".join(map(chr, [*range(32, 127), *range(32), 127]))


class Automaton:
    """`fillers` are the ASCII characters to prefer in an ending; `missing` are bytes that it cannot hold."""

    def __init__(
        self, root: Node, clock: Clock, fillers: str = _ASCII, missing: bytes = b"", limit: int = MAX_NODES
    ) -> None:
        self._fillers, self._missing = fillers, frozenset(missing)
        self._cache: dict[Any, Any] = {}
        self._texts: dict[Node, str] = {}
        self.shortest: dict[Node, float] = {}  # in bytes; infinite where nothing matches
        order = []
        for node in bottom_up(root, limit):
            clock.check()
            order.append(node)
        self._wide = {node for node in order if isinstance(node, AnyOrder) and node.is_wide}
        self.lexical = lexical(order)
        # Whether it rules out texts that llguidance allows. That can take an overlap only in its lexer.
        self.is_stricter = bool(self._wide) or any(
            isinstance(node, Distinct) or (isinstance(node, Overlap) and node not in self.lexical) for node in order
        )
        for node in order:
            if isinstance(node, Overlap) and node not in self.lexical:  # it is measured once, by reading its parts
                self._settle([each for part in node.parts for each in bottom_up(part, limit)], clock)
        self._settle(order, clock)
        self.start = self._start(root, clock)

    def check_matches(self) -> None:
        """Refuse a grammar that matches nothing, or that could oblige an answer to be huge."""
        if self.start.distance == math.inf:
            raise ConstraintError("matches no text that this model can write.")
        longest = max(length for length in self.shortest.values() if length < math.inf)
        at_most(int(longest), MAX_SHORTEST_MATCH, "bytes in the shortest match of one of its parts")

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

    def repeats(self, state: State) -> Iterator[str]:
        """The texts that would bring an item closer to repeating an earlier one, each up to a closing quote."""
        for item in (stack.at for stack in state.stacks if isinstance(stack.node, Unseen)):
            written = len(without_layout(item.text))
            yield from (rival[written : rival.find('"', max(1, written)) + 1 or None] for rival in item.rivals)
            yield from self.repeats(item.state)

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
                yield from self._expected([stack.at.state] if isinstance(stack.node, Unseen) else stack.at)

    def _keep(self, key: object, value: Any) -> Any:
        if len(self._cache) > _MAX_CACHED:
            self._cache = {}
        return self._cache.setdefault(key, value)

    def _size(self, text: str | None) -> float:
        return len(data) if text is not None and self._missing.isdisjoint(data := text.encode()) else math.inf

    def _settle(self, order: list[Node], clock: Clock) -> None:
        while self._measure(order, clock):
            pass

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
            elif isinstance(node, Distinct):
                length = parts[0] if node.least == 1 else self._owed(node, 0, clock)
            elif isinstance(node, AnyOrder):
                length = self._left(node, Progress())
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

    def _start(self, node: Node, clock: Clock) -> State:
        key = "start", node
        return self._cache.get(key) or self._keep(key, self._state([self._push(node, None, None, clock)], clock))  # type: ignore[no-any-return]

    def _starts(self, node: Overlap, clock: Clock) -> States:
        starts = (self._start(part, clock) for part in node.parts)
        return self._cache.get(node) or self._keep(node, tuple(starts))  # type: ignore[no-any-return]

    def _moves(self, node: Overlap, states: States, clock: Clock) -> Iterator[tuple[str, States, float]]:
        """Each kind of character, where it leads, and a lower bound on the distance from there."""
        clock.check()
        for char in self.letters(states):
            moved = tuple(self.read(state, char, clock) for state in states)
            yield char, moved, max(state.distance for state in moved[: node.wanted])

    def _distance(self, node: Overlap, start: States, clock: Clock) -> float:
        """A* through the parts together, up to states whose distance is known. Among equals, deepest first."""
        if (known := self._cache.get(("distance", node, start))) is not None:
            return float(known)
        serial, reached = count(1), {}
        frontier: list[tuple[float, float, int, States, Any]] = [(0, 0, 0, start, None)]
        while frontier:
            total, height, _, states, parent = heapq.heappop(frontier)
            if states in reached or total == math.inf:
                continue
            reached[states] = height, parent
            rest = 0 if accepts(node, states) else self._cache.get(("distance", node, states))
            if rest == total + height:
                while states:
                    self._keep(("distance", node, states), total + reached[states][0])
                    states = reached[states][1]
                return total
            for char, moved, least in self._moves(node, states, clock):
                rest, spent = self._cache.get(("distance", node, moved), least), self._size(char) - height
                heapq.heappush(frontier, (spent + rest, -spent, next(serial), moved, states))
        return float(self._keep(("distance", node, start), math.inf))

    def _read_item(self, item: Item, char: str, clock: Clock) -> Item:
        text = item.text + char
        written = without_layout(text) if item.rivals else ""
        return Item(self.read(item.state, char, clock), text, tuple(r for r in item.rivals if r.startswith(written)))

    def _finish_item(self, start: Item, clock: Clock) -> str | None:
        """The shortest text that ends an item and sets it apart from its rivals, by A*."""
        serial = count(1)
        frontier = [(start.state.distance, 0, 0, "", start)]
        while frontier and frontier[0][0] < math.inf:
            clock.check()
            *_, text, item = heapq.heappop(frontier)
            if not item.rivals or is_new(item):
                return text + next(self.endings(item.state, clock))
            at = len(without_layout(item.text))
            sets = frozenset([*self._expected([item.state]), *(ord(r[at]) for r in item.rivals if len(r) > at)])
            for char in self._letters(sets):
                if len(without_layout(item.text + char)) == at:
                    continue  # whitespace sets no item apart, and its many forms would swamp the search
                moved = self._read_item(item, char, clock)
                total = self._size(text + char) + moved.state.distance
                heapq.heappush(frontier, (total, len(moved.rivals), next(serial), text + char, moved))
        return None

    def _new_items(self, node: Distinct, seen: tuple[str, ...], clock: Clock) -> list[str]:
        """The shortest items that a `Distinct` still needs, or fewer if there are no more."""
        items: list[str] = []
        while len(seen) < node.least:
            item = self._finish_item(Item(self._start(node.parts[1].parts[0], clock), "", seen), clock)
            if item is None:
                break
            items.append(item)
            seen += (without_layout(item),)
        return items

    def _owed(self, node: Distinct, done: int, clock: Clock) -> float:
        """The most bytes that a `Distinct` needs after `done` items, whichever those were."""
        if done >= node.least:
            return 0
        if node.least == 1:
            return self.shortest[node]
        items = self._cache.get(node) or self._keep(node, self._new_items(node, (), clock))
        each = max(map(self._size, items)) if len(items) == node.least else math.inf
        return (node.least - done) * (each + self.shortest[node.parts[2]])

    def _left(self, node: AnyOrder, at: Progress) -> float:
        parts = node.shortest_rest(at, self.shortest)
        return math.inf if parts is None else sum(self.shortest.get(part, math.inf) for part in parts)

    def _push(self, node: Node, at: Any, below: Stack | None, clock: Clock) -> Stack:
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
            elif isinstance(node, Distinct):
                length = self._owed(node, len(at or ()), clock)
            elif isinstance(node, AnyOrder) and at:
                # Which optional members have come is of no account, unless another is owed.
                key = (node, at.required) if at.extras >= node.least and not at.separated else (node, at)
                length = self._cache.get(key) or self._keep(key, self._left(node, at))
            elif isinstance(node, Unseen):
                length = self._size(self._finish_item(at, clock)) if at.rivals else at.state.distance
            elif isinstance(node, Text):
                length = self._size(node.text[at:])
            elif at:
                length = sum(map(self.shortest.__getitem__, node.parts[at:]))
            shape = hash((node, place, below and below.shape))
            wide = node in self._wide or (below is not None and below.wide)
            stack = Stack(node, at, below, length + length_of(below), shape, wide)
            stack = self._keep((node, at, below), stack)
        return stack  # type: ignore[no-any-return]

    def _step(self, state: State, char: str, clock: Clock) -> State:
        moved: list[Stack | None] = []
        for stack in state.stacks:
            node, at, below = stack.node, stack.at, stack.below
            if isinstance(node, Text):
                if node.text[at] == char:
                    moved.append(self._push(node, at + 1, below, clock) if at + 1 < len(node.text) else below)
            elif isinstance(node, Chars):
                moved += [below] if ord(char) in node else []
            elif isinstance(node, Unseen):
                moved.append(self._push(node, self._read_item(at, char, clock), below, clock))
            else:
                moved.append(self._push(node, tuple(self.read(part, char, clock) for part in at), below, clock))
        key = "after", *moved
        return self._cache.get(key) or self._keep(key, self._state(moved, clock))  # type: ignore[no-any-return]

    def _state(self, stacks: Sequence[Stack | None], clock: Clock) -> State:
        """Unfold the stacks until each is about to read a character."""
        ready, todo = [], list(reversed(stacks))
        accepting = guarded = wide = False
        seen: dict[int, list[Stack]] = {}
        callers: dict[Node, list[Stack | None]] = {}
        for turn in count(1):
            if not todo and not callers:
                break
            if not todo:
                rule, belows = callers.popitem()
                below = belows[0] if len(belows) == 1 else self._keep(tuple(belows), fork(belows))
                todo += [self._push(part, None, below, clock) for part in rule.parts]
                continue
            if turn % 64 == 0:
                clock.check()
            if (stack := todo.pop()) is None:
                accepting = True
                continue
            guarded |= isinstance(stack.node, Unseen) and bool(stack.at.rivals or stack.at.state.guarded)
            wide |= stack.wide
            alike = seen.setdefault(stack.shape, [])
            if stack.length == math.inf or (alike and any(covers(other, stack) for other in alike)):
                continue
            alike.append(stack)
            node, at, below = stack.node, stack.at, stack.below
            if isinstance(node, _LEAVES):
                ready.append(stack)
                todo += [below] if isinstance(node, Overlap) and accepts(node, at) else []
            elif isinstance(node, Unseen):
                ready += [stack] if at.state.stacks else []
                todo += [self._after_item(stack, "", clock)] if is_new(at) else []
            elif isinstance(node, Distinct):
                todo += [below] if len(at or ()) >= node.least else []
                todo += [self._next_item(stack, clock)] if len(at or ()) != node.most else []
                guarded |= bool(at)
            elif isinstance(node, AnyOrder):
                todo += [below] if at and node.may_end(at) else []
                ready += self._next_members(node, stack, clock).stacks
            elif isinstance(node, Rule):
                callers.setdefault(node, []).append(below)
            elif node is FORK:
                todo += at
            elif isinstance(node, Repeat):
                todo += [below] if at >= node.least or not self.shortest[node.parts[0]] else []
                if at != node.most:
                    todo.append(self._push(node.parts[0], None, self._push(node, at + 1, below, clock), clock))
            elif isinstance(node, Chain):
                rest = self._push(node, at + 1, below, clock) if at + 1 < len(node.parts) else below
                todo.append(self._push(node.parts[at], None, rest, clock) if node.parts else below)
            else:
                todo += [self._push(part, None, below, clock) for part in reversed(node.parts)]
        key = "state", accepting, guarded, wide, *ready
        distance = 0 if accepting else min((stack.length for stack in ready), default=math.inf)
        return self._keep(key, State(tuple(ready), accepting, distance, guarded, wide))  # type: ignore[no-any-return]

    def _next_members(self, node: AnyOrder, stack: Stack, clock: Clock) -> State:
        """It is kept, since each of the many layouts of a separator leads to all the members that are left."""
        if (state := self._cache.get(("members", stack))) is None:
            moves = node.moves(stack.at or Progress())
            stacks = [self._push(part, None, self._push(node, at, stack.below, clock), clock) for part, at in moves]
            state = self._keep(("members", stack), self._state(stacks, clock))
        return state  # type: ignore[no-any-return]

    def _next_item(self, stack: Stack, clock: Clock) -> Stack:
        """From a `Distinct`, one more item. Until that is read, an empty text holds its place among the items."""
        _, unseen, separator = stack.node.parts
        items = stack.at or ()
        rest = self._push(stack.node, (*items, ""), stack.below, clock)
        item = self._push(unseen, Item(self._start(unseen.parts[0], clock), "", items), rest, clock)
        return self._push(separator, None, item, clock) if items else item

    def _after_item(self, stack: Stack, ending: str, clock: Clock) -> Stack:
        rest = stack.below
        assert rest
        return self._push(rest.node, (*rest.at[:-1], without_layout(stack.at.text + ending)), rest.below, clock)

    def _write(self, stack: Stack | None, clock: Clock) -> str:
        pieces: list[str] = []
        while stack:
            if stack.node is FORK:
                stack = stack.at[0]
                continue
            if isinstance(stack.node, Unseen):
                pieces.append(self._finish_item(stack.at, clock) or "")
                stack = self._after_item(stack, pieces[-1], clock)
            pieces.append(self._rest(stack.node, stack.at, clock))
            stack = stack.below
        return "".join(pieces)

    def _rest(self, node: Node, at: Any, clock: Clock) -> str:
        """The shortest text that finishes a node from its place `at`."""
        if isinstance(node, _LEAVES):
            return self._leaf(node, at, clock) or ""
        if isinstance(node, Distinct):
            separator = next(self.endings(self._start(node.parts[2], clock), clock))
            items = self._new_items(node, at or (), clock)
            return separator.join(["", *items] if at else items)
        text = "".join([self._text(part, clock) for part in self._needed_parts(node, at)])
        return text * (node.least - at) if isinstance(node, Repeat) else text

    def _needed_parts(self, node: Node, at: Any) -> Sequence[Node]:
        """The parts that a node's shortest text is made of, from its place `at`."""
        if isinstance(node, (*_LEAVES, Distinct)) or not self.shortest[node]:
            return ()
        if isinstance(node, AnyOrder):
            return node.shortest_rest(at or Progress(), self.shortest) or ()
        if isinstance(node, Repeat):
            return node.parts if at < node.least else ()
        return node.parts[at:] if isinstance(node, Chain) else [min(node.parts, key=self.shortest.__getitem__)]

    def _text(self, root: Node, clock: Clock) -> str:
        """A node's shortest match. It is kept, since the endings of one step after another differ only at the front."""
        todo = [root]
        while root not in self._texts:
            clock.check()
            if missing := [part for part in self._needed_parts(todo[-1], 0) if part not in self._texts]:
                todo += missing
            elif (node := todo.pop()) not in self._texts:
                self._texts[node] = self._rest(node, 0, clock)
        return self._texts[root]
