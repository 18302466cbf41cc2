"""The grammar that regexes, schemas and choices are all translated into.

Nodes compare by identity and may be shared, so a grammar is a graph, with cycles only through `Rule`.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix

from tokenloom.constraints.limits import MAX_DEPTH, MAX_NESTING, MAX_NODES, ConstraintError

Span = tuple[int, int]  # code points from the first up to, and without, the second
UNICODE: list[Span] = [(0, 0xD800), (0xE000, 0x110000)]  # UTF-8 has no surrogates


@dataclass(eq=False, slots=True)
class Node:
    parts: tuple["Node", ...] = ()


@dataclass(eq=False, slots=True, kw_only=True)
class Text(Node):
    text: str


@dataclass(eq=False, slots=True, kw_only=True)
class Chars(Node):
    """One character of a set. `edges` are the sorted code points where membership flips."""

    edges: tuple[int, ...]

    def __contains__(self, code: int) -> bool:
        return bisect_right(self.edges, code) % 2 == 1

    @property
    def spans(self) -> list[Span]:
        return list(zip(self.edges[::2], self.edges[1::2], strict=True))


class Chain(Node):
    """Every part in turn."""


class Either(Node):
    """Any one part."""


@dataclass(eq=False, slots=True, kw_only=True)
class Repeat(Node):
    least: int
    most: int | None


@dataclass(eq=False, slots=True, kw_only=True)
class Overlap(Node):
    """What the first `wanted` parts all match, and none of the others does."""

    wanted: int


class Lexeme(Node):
    """Its part, read by llguidance's lexer. Whatever lies above the lexemes goes to its slower parser.

    So does a lexeme with a `Rule` in it, a character at a time.
    """


class Rule(Node):
    """Its part, which is filled in later and may contain the rule itself."""


class OneSpelling(Node):
    """Its part, as the contents of a string in which no character may be escaped in more than one way."""


class Unseen(Node):
    """Its part, with a text that no earlier item of the `Distinct` around it had."""


@dataclass(eq=False, slots=True, kw_only=True)
class Distinct(Node):
    """From `least` to `most` items of different texts. Its parts are a plain list, an `Unseen` and the separator.

    No grammar can remember texts, so llguidance gets the plain list and the automaton takes the repeats out.
    """

    least: int
    most: int | None


EMPTY, NOTHING = Chain(), Either()


def text(value: str) -> Node:
    return Text(text=value) if value else EMPTY


def chars(spans: Iterable[Span], without: Iterable[Span] = ()) -> Node:
    edges = tuple(edge for span in invert([*invert(spans), *without]) for edge in span)
    return _chars(edges) if edges else NOTHING


@lru_cache(256)
def _chars(edges: tuple[int, ...]) -> Chars:
    """Equal sets share a node, because `\\w` alone is 14 kB of Lark."""
    return Chars(edges=edges)


def invert(spans: Iterable[Span]) -> list[Span]:
    gaps, reached = [], 0
    for start, end in sorted([*spans, (0xD800, 0xE000), (0x110000, 0x110000)]):
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, end)
    return gaps


def chain(*parts: Node) -> Node:
    if NOTHING in parts:
        return NOTHING
    kept = tuple(part for part in parts if part is not EMPTY)
    return Chain(kept) if len(kept) > 1 else kept[0] if kept else EMPTY


def either(parts: Iterable[Node]) -> Node:
    kept = tuple(part for part in dict.fromkeys(parts) if part is not NOTHING)
    return Either(kept) if len(kept) > 1 else kept[0] if kept else NOTHING


def repeat(part: Node, least: int = 0, most: int | None = None) -> Node:
    if most is not None and least > most:
        return NOTHING
    if most == 0 or part is EMPTY or (part is NOTHING and least == 0):
        return EMPTY
    return part if part is NOTHING or least == most == 1 else Repeat((part,), least=least, most=most)


def overlap(wanted: Iterable[Node], unwanted: Iterable[Node] = ()) -> Node:
    yes, no = tuple(dict.fromkeys(wanted)), tuple(part for part in unwanted if part is not NOTHING)
    if NOTHING in yes:
        return NOTHING
    return Overlap(yes + no, wanted=len(yes)) if len(yes + no) > 1 else yes[0]


def separated(item: Node, separator: Node, least: int, most: int | None) -> Node:
    """From `least` to `most` items, and at least one."""
    return chain(item, repeat(chain(separator, item), max(0, least - 1), None if most is None else most - 1))


def distinct(item: Node, separator: Node, least: int, most: int | None) -> Node:
    """As `separated`, but no two items are written alike."""
    plain = separated(item, separator, least, most)
    if plain is NOTHING:
        return NOTHING
    return Distinct((plain, Unseen((item,)), separator), least=max(1, least), most=most)


def lexeme(part: Node) -> Node:
    return part if part in (EMPTY, NOTHING) else Lexeme((part,))


def one_of(texts: Iterable[str], depth: int = 0) -> Node:
    """Any of the texts, as a trie, so that few are in play at a time."""
    branches: list[Node] = []
    for _, group in groupby(sorted(set(texts)), key=lambda each: each[:1]):
        alike = list(group)
        if len(alike) < 8 or depth > MAX_NESTING:
            branches += map(text, alike)
        else:
            head = commonprefix(alike)  # noqa: RUF071 (these are not paths)
            branches.append(chain(text(head), one_of((each[len(head) :] for each in alike), depth + 1)))
    return either(branches)


def bottom_up(root: Node, limit: int = MAX_NODES) -> Iterator[Node]:
    """Each node once, after its parts except along a cycle. Without recursion, since grammars run deep."""
    seen, path = {root}, [(root, iter(root.parts))]
    while path:
        part = next((part for part in path[-1][1] if part not in seen), None)
        if part is None:
            yield path.pop()[0]
        elif len(seen) == limit or len(path) == MAX_DEPTH:
            raise ConstraintError(f"is too large: its grammar may have {limit:,} parts, {MAX_DEPTH:,} deep.")
        else:
            seen.add(part)
            path.append((part, iter(part.parts)))


def lexical(order: Iterable[Node]) -> set[Node]:
    """Of some nodes in `bottom_up`'s order, those with no `Rule` in them."""
    found: set[Node] = set()
    for node in order:
        if found.issuperset(node.parts) and not isinstance(node, Rule):
            found.add(node)
    return found


def has_rule(root: Node) -> bool:
    return any(isinstance(node, Rule) for node in bottom_up(root))


def rebuilt(root: Node, change: Callable[[Node], Node]) -> Node:
    """A copy of a graph, in which each node is changed after its parts. A new `Rule` closes each cycle."""
    done: dict[Node, Node] = {}
    rules: dict[Node, Rule] = {}
    for node in bottom_up(root):
        parts = tuple(done.get(part) or rules.setdefault(part, Rule()) for part in node.parts)
        done[node] = change(replace(node, parts=parts) if parts else node)
    for node, rule in rules.items():
        rule.parts = (done[node],)
    return done[root]


ANY = chars(UNICODE)
ANYTHING = repeat(ANY)
