"""Where the automaton stands: every way to have read the text so far, each as a stack of what remains."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.constraints.nodes import Node, Overlap, Repeat, Text

FORK = Node()  # stands on a stack for several ways to go on, the shortest first
_LAYOUT = re.compile(r"""("(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?)|[ \t\r\n]+""")


@dataclass(eq=False, slots=True)
class Stack:
    """What remains to be read: `node` from its place `at`, and then `below`."""

    node: Node
    # An index into a text or a chain, a count of repetitions, the states of an overlap's parts, the texts of a
    # `Distinct`'s items so far, an `Item`, a `Progress`, or the stacks of a fork.
    at: Any
    below: "Stack | None"
    length: float
    shape: int  # equal for stacks that differ only in repetitions beyond the least
    wide: bool  # it lies within an object of more members than llguidance can remember


@dataclass(eq=False, slots=True)
class State:
    stacks: tuple[Stack, ...]  # each is ready to read a character
    accepting: bool
    distance: float  # in bytes, to the nearest match
    guarded: bool  # some text is ruled out here only because it would repeat an item
    wide: bool  # the last character lay within an object of more members than llguidance can remember

    @property
    def spells_in_wide_object(self) -> bool:
        """Only fixed texts can come, such as names and marks, and llguidance may allow some that are wrong."""
        return self.wide and all(isinstance(stack.node, Text) for stack in self.stacks)


@dataclass(frozen=True, slots=True)
class Item:
    """How far an `Unseen` has been read. `rivals` are the earlier items that it could still turn out to equal."""

    state: State
    text: str
    rivals: tuple[str, ...]


States = tuple[State, ...]  # one for each part of an overlap


def length_of(stack: Stack | None) -> float:
    return stack.length if stack else 0


def accepts(node: Overlap, states: Sequence[State]) -> bool:
    return all(state.accepting == (index < node.wanted) for index, state in enumerate(states))


def without_layout(item: str) -> str:
    """An item's text, less what does not change its value: whitespace outside strings, and the kind of quotes."""
    return _LAYOUT.sub(r"\1", item).replace("'", '"')


def is_new(item: Item) -> bool:
    return item.state.accepting and not (item.rivals and without_layout(item.text) in item.rivals)


def covers(one: Stack | None, other: Stack | None) -> bool:
    """Of two stacks of one shape, the one that has spent fewer repetitions reads all that the other does."""
    while one is not other and one and other:
        if isinstance(one.node, Repeat) and one.at > other.at:
            return False
        one, other = one.below, other.below
    return True


def fork(stacks: Sequence[Stack | None]) -> Stack:
    """Any one of the stacks. A rule is read once for all its callers, or each level of nesting would multiply them."""
    ways = tuple(sorted(stacks, key=length_of))
    return Stack(FORK, ways, None, length_of(ways[0]), hash(ways), any(way and way.wide for way in ways))
