"""The inside of an array or an object: one or more items or members, counted and separated."""

from tokenloom.constraints.any_order import AnyOrder
from tokenloom.constraints.limits import MAX_NODES, MAX_UNORDERED, at_most
from tokenloom.constraints.nodes import EMPTY, NOTHING, Node, chain, either, repeat, separated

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


def members(named: list[Member], other: Node, separator: Node, least: int, most: int | None, *, ordered: bool) -> Node:
    """Optional members anywhere, and any number of `other` after the required ones, which may be `ordered`."""
    required = [member for member, needed in named if needed]
    optional = [member for member, needed in named if not needed and member is not NOTHING]
    least = max(1, least)
    if NOTHING in required or (most is not None and most < max(least, len(required))):
        return NOTHING
    if not optional and (ordered or len(required) < 2):
        rest = _others(other, separator, len(required), least, most)
        return chain(*[part for member in required for part in (separator, member)][1:], rest)
    at_most(len(optional) + len(required) * (not ordered), MAX_UNORDERED, "properties of one object in free order")
    least, most = max(0, least - len(required)), None if most is None else most - len(required)
    if least > len(optional) + (other is not NOTHING):
        return NOTHING
    parts = (separator, other, *required, *optional)
    return AnyOrder(parts, required=len(required), ordered=ordered, least=least, most=most)


def members_in_order(named: list[Member], other: Node, separator: Node, least: int, most: int | None) -> Node:
    """The named members as they are listed, and then any number of `other`, so that an object has one text."""
    named = [(member, needed) for member, needed in named if needed or member is not NOTHING]
    least = max(1, least)
    # tails[n] is the rest of an object that has n members so far; counts beyond `top` are all alike.
    top = min(least if most is None else most + 1, len(named) + 1)
    at_most(top * len(named), MAX_NODES, "combinations of a property and a count of properties")
    tails = [_others(other, separator, count, least, most) for count in range(top + 1)]
    for member, needed in reversed(named):
        later = chain(separator, member)
        taken = [chain(later if n else member, tails[min(n + 1, top)]) for n in range(top + 1)]
        tails = taken if needed else list(map(either, zip(taken, tails, strict=True)))
    return tails[0]


def _others(member: Node, separator: Node, count: int, least: int, most: int | None) -> Node:
    """The unnamed members that may end an object of `count` members. They count once, as their keys may repeat."""
    if least > count + 1 or (most is not None and count > most):
        return NOTHING
    more = repeat(chain(separator, member), 0, None if most is None else most - count - 1)
    return either([chain(separator if count else EMPTY, member, more), NOTHING if count < least else EMPTY])
