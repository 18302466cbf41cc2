"""Rewrites rules that can begin with themselves, which the automaton would unfold for ever.

`sum: sum "+" term | term` becomes `sum: term ("+" term)*`. Rules that begin with each other are solved one after
another, like linear equations.
"""

from collections.abc import Iterator
from functools import cache

from tokenloom.constraints import nodes
from tokenloom.constraints.limits import Clock
from tokenloom.constraints.nodes import (
    EMPTY,
    NOTHING,
    Chain,
    Either,
    Node,
    Repeat,
    Rule,
    chain,
    either,
    repeat,
)

# A node's texts other than the empty one. Each key is a rule, for a text of it that is not empty, and its value is what
# follows that. Under None are the texts that begin in any other way.
_Starts = dict[Rule | None, Node]


def without_left_recursion(root: Node, clock: Clock) -> Node:
    """Changes the graph's rules in place."""
    order = list(nodes.bottom_up(root))
    optional = _optional(order, clock)
    rules = [node for node in order if isinstance(node, Rule) and _begins_with_itself(node, optional, clock)]
    recursive = set(rules)

    @cache
    def starts(node: Node) -> _Starts:
        clock.check()
        if isinstance(node, Rule) and node in recursive:
            return {node: EMPTY}
        if not node.parts:
            return {} if node in (EMPTY, NOTHING) else {None: node}
        return _sum(*(_followed(starts(part), rest) for part, rest in _leading(node, optional)))

    solved: dict[Rule, _Starts] = {}
    heads: dict[Rule, tuple[Rule, _Starts]] = {}  # what each is before its loop
    for rule in rules:
        own = dict(starts(rule.parts[0]))
        for earlier, theirs in solved.items():
            clock.check()
            if earlier in own:
                rest = own.pop(earlier)
                own = _sum(own, _followed(theirs, rest))
        # In `sum: term ("+" sum)*` the last sum may as well be a term, which leaves one way to read each text.
        heads[rule] = Rule(), own
        last = repeat(heads[rule][0], int(rule not in optional), 1)
        solved[rule] = _followed(own, repeat(_with_last(own.pop(rule, NOTHING), rule, last)))
    filled: dict[Rule | None, Node] = {None: EMPTY}
    for rule, own in reversed(solved.items()):
        filled[rule] = either(chain(filled[first], rest) for first, rest in own.items())
        rule.parts = (repeat(filled[rule], int(rule not in optional), 1),)
    for head, own in heads.values():
        head.parts = (either(chain(filled[first], rest) for first, rest in own.items()),)
    return root


def _optional(order: list[Node], clock: Clock) -> set[Node]:
    """The nodes that match the empty text."""
    found: set[Node] = set()
    count = -1
    while count < (count := len(found)):
        clock.check()
        for node in order:
            needs = all if isinstance(node, Chain) else any
            if needs(part in found for part in node.parts) or (isinstance(node, Repeat) and not node.least):
                found.add(node)
    return found


def _leading(node: Node, optional: set[Node]) -> Iterator[tuple[Node, Node]]:
    """Each part that can hold a node's first character, and what follows that part."""
    if isinstance(node, Repeat):
        least = 0 if node in optional else node.least - 1
        yield node.parts[0], repeat(node.parts[0], least, node.most and node.most - 1)
    elif isinstance(node, Chain):
        for index, part in enumerate(node.parts):
            yield part, chain(*node.parts[index + 1 :])
            if part not in optional:
                return
    else:
        yield from ((part, EMPTY) for part in node.parts)


def _begins_with_itself(rule: Rule, optional: set[Node], clock: Clock) -> bool:
    seen, todo = set(), list(rule.parts)
    while todo and rule not in seen:
        clock.check()
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [part for part, _ in _leading(node, optional)]
    return rule in seen


def _with_last(node: Node, rule: Rule, other: Node) -> Node:
    """With `other` wherever the rule is the last thing in a text."""
    if isinstance(node, Chain) and node.parts:
        return chain(*node.parts[:-1], _with_last(node.parts[-1], rule, other))
    if isinstance(node, Either):
        return either(_with_last(part, rule, other) for part in node.parts)
    return other if node is rule else node


def _followed(starts: _Starts, rest: Node) -> _Starts:
    return {first: chain(after, rest) for first, after in starts.items()}


def _sum(*terms: _Starts) -> _Starts:
    firsts = dict.fromkeys(first for term in terms for first in term)
    return {first: either(term.get(first, NOTHING) for term in terms) for first in firsts}
