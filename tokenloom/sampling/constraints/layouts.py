"""The inside of an array or an object: one or more items or members, counted and separated."""

from functools import cache

from tokenloom.sampling.constraints.limits import MAX_NODES, at_most
from tokenloom.sampling.constraints.nodes import EMPTY, NOTHING, Node, chain, either, repeat, separated

MAX_ANY_ORDER = 5  # named members: a grammar remembers which it has read by having a node for each subset

Member = tuple[Node, bool]  # and whether it is required


def items(firsts: list[Node], other: Node, separator: Node, least: int, most: int | None) -> Node:
    """Each of `firsts` in turn, and then any number of `other`."""
    if not firsts:
        return separated(other, separator, least, most)
    firsts = firsts[:most]
    tail = repeat(chain(separator, other), max(0, least - len(firsts)), None if most is None else most - len(firsts))
    for index in reversed(range(1, len(firsts))):
        tail = repeat(chain(separator, firsts[index], tail), int(index < least), 1)
    return chain(firsts[0], tail)


def members(
    named: list[Member], other: Node, separator: Node, least: int, most: int | None, *, any_order: bool
) -> Node:
    """The named members, and then any number of `other`."""
    named = [(member, needed) for member, needed in named if needed or member is not NOTHING]
    least = max(1, least)
    # tails[n] is the rest of an object that has n members so far; counts beyond `top` are all alike.
    top = min(least if most is None else most + 1, len(named) + 1)
    at_most(top * len(named), MAX_NODES, "combinations of a property and a count of properties")
    tails = [_others(other, separator, count, least, most) for count in range(top + 1)]
    if any_order and len(named) <= MAX_ANY_ORDER:
        return _in_any_order(named, separator, tails)
    for member, needed in reversed(named):
        later = chain(separator, member)
        taken = [chain(later if n else member, tails[min(n + 1, top)]) for n in range(top + 1)]
        tails = taken if needed else list(map(either, zip(taken, tails, strict=True)))
    return tails[0]


def _in_any_order(named: list[Member], separator: Node, tails: list[Node]) -> Node:
    @cache
    def rest(unused: tuple[int, ...]) -> Node:
        count = len(named) - len(unused)
        more = either(chain(named[i][0], rest(tuple(j for j in unused if j != i))) for i in unused)
        ending = NOTHING if any(named[i][1] for i in unused) else tails[min(count, len(tails) - 1)]
        return either([chain(separator, more) if count else more, ending])

    return rest(tuple(range(len(named))))


def _others(member: Node, separator: Node, count: int, least: int, most: int | None) -> Node:
    """The unnamed members that may end an object of `count` members. They count once, as their keys may repeat."""
    if least > count + 1 or (most is not None and count > most):
        return NOTHING
    more = repeat(chain(separator, member), 0, None if most is None else most - count - 1)
    return either([chain(separator if count else EMPTY, member, more), NOTHING if count < least else EMPTY])
