"""A caller's Lark grammar, held to the bounds of a regex before llguidance sees it, and given Python's regexes.

The grammar is parsed on the assumption that it is well formed. llguidance reports what is wrong with its syntax.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from tokenloom.constraints import lark_writer, limits, nodes, regex
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.limits import Clock, ConstraintError, OutOfTimeError, at_most
from tokenloom.constraints.nodes import Chain, Either, Node, Repeat

_OPAQUE = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?:#|//)[^\n]*|/(?P<regex>(?:\\.|[^/\\])*+)/?(?P<flags>[imsux]*)', re.S)
_DEFINITION = re.compile(r"^[ \t?!]*+(?:(?P<name>[\w-]++)[^:\n]*+:++|%ignore\b)(?P<body>(?:.|\n\s*+\|)*+)", re.M)
_TOKEN = re.compile(
    r'->\s*[\w-]+|(?P<text>"x*")(?:\s*\.\.\s*(?P<last>"x*"))?(?P<caseless>i)?'
    r"|(?P<name>[\w-]+)|(?P<sign>[][()|?*+])"
    r"|(?:\{|~(?=\s*\d))\s*(?P<least>\d*)\s*(?P<range>,|\.\.)?\s*(?P<most>\d*)"
)
IGNORED = "%IGNORE"
_LABEL = "REGEX__{:05}"
_COUNTS: dict[str, tuple[int, int | None]] = {"?": (0, 1), "*": (0, None), "+": (1, None)}
_REFUSED = {
    r"%(?!import\b|ignore\b)\w*": "a directive other than %import and %ignore",
    r"<[^\s>]{0,40}>?": "a special token",
    r"\b(?:max_tokens|temperature|stop)\s*=": "this rule option",
}


@dataclass(eq=False, slots=True, kw_only=True)
class Name(Node):
    name: str


@dataclass(eq=False, slots=True, kw_only=True)
class Literal(Node):
    """A string, or a range from it to `last`. Both are as written, with quotes and escapes."""

    text: str
    last: str | None
    caseless: bool


@dataclass(frozen=True)
class Definitions:
    lark: str  # for llguidance
    bare: str  # the caller's text with no comments, its strings blanked out, and labels for its regexes
    bodies: dict[str, Node]  # by name; that of an %ignore begins with IGNORED
    regexes: dict[str, Node]  # by label


@dataclass(frozen=True)
class _Size:
    """Of a terminal once llguidance has written out its repeats and the terminals that it names."""

    pieces: int = 1
    optionals: int = 0
    count: int = 1  # the largest product of nested repeats


def read(grammar: str, clock: Clock) -> Definitions:
    at_most(len(grammar), limits.MAX_GRAMMAR_LENGTH, "characters")
    labels: dict[str, str] = {}
    definitions: list[str] = []
    regexes: dict[str, Node] = {}
    shortest: dict[str, float] = {}
    sizes: dict[str, _Size] = {}

    def replace(found: re.Match[str]) -> str:
        if found["regex"] is None:
            return _stand_in(found)
        pattern = f"(?{found['flags']}){found['regex']}" if found["flags"] else found["regex"]
        if pattern not in labels:
            label = labels[pattern] = _LABEL.format(len(labels))
            regexes[label], lines, shortest[label], sizes[label] = _terminal(pattern, label, found, clock)
            definitions.append(lines)
        return " " + labels[pattern]

    source, grammar = grammar, _OPAQUE.sub(replace, grammar)
    # With each string blanked out to its length, nothing inside one can be taken for syntax.
    bare = _OPAQUE.sub(lambda found: '"' + "x" * (len(found[0]) - 2) + '"', grammar)
    refuse(_REFUSED, source, bare)
    at_most(sum(map(bare.count, ":([")), limits.MAX_DEPTH, "definitions and brackets")
    bodies = {
        found["name"] or f"{IGNORED}-{index}": _parse(_TOKEN.finditer(bare, *found.span("body")), grammar, 0)
        for index, found in enumerate(_DEFINITION.finditer(bare))
    }
    _check_sizes(bodies, sizes, clock)
    _check_shortest(bodies, shortest, clock)
    grammar = "\n".join([grammar, *definitions])
    at_most(len(grammar), limits.MAX_LARK_LENGTH, "characters once its regexes are written out")
    return Definitions(grammar, bare, bodies, regexes)


def refuse(constructs: dict[str, str], source: str, bare: str) -> None:
    """`constructs` says what each pattern finds."""
    for pattern, what in constructs.items():
        if found := re.search(pattern, bare):
            place = _place_before(source, found.start())
            raise ConstraintError(f"{what} ({found[0]:.40}) at {place} is not supported.")


def is_terminal(name: str) -> bool:
    return name.lstrip("_%")[:1].isupper()


def located(source: str, problem: str) -> str:
    """llguidance's complaint about a translated grammar, with its place as the caller wrote it."""
    translated = _OPAQUE.sub(_stand_in, source)
    lines, unknown = translated.split("\n"), re.search(r'unknown name: "([\w-]+)"', problem)

    def place(found: re.Match[str]) -> str:
        offset = sum(len(line) + 1 for line in lines[: int(found["line"]) - 1]) + int(found["column"]) - 1
        if unknown:  # llguidance gives the place of the definition or the group that holds it
            tokens = re.compile(rf"{_OPAQUE.pattern}|[\w-]+", re.S).finditer(translated, offset)
            offset = next((token.start() for token in tokens if token[0] == unknown[1]), offset)
        return f"at {_place_before(source, offset)}:"

    return re.sub(r"(?:at )?(?P<line>\d+)\((?P<column>\d+)\):", place, problem, count=1)


def _stand_in(found: re.Match[str]) -> str:
    """What a string, a comment or a regex becomes, but for the number in a regex's label."""
    if found["regex"] is not None:
        return " " + _LABEL.format(0)
    return found[0] if found[0].startswith('"') else ""


def _place_before(source: str, offset: int) -> str:
    """Where an offset into the translated grammar was in the caller's."""
    for found in _OPAQUE.finditer(source):
        if found.start() >= offset:
            break
        offset = max(found.start(), offset + len(found[0]) - len(_stand_in(found)))
    return _place(source, offset)


def _place(source: str, offset: int) -> str:
    before = source[:offset].split("\n")
    return f"line {len(before)}, column {len(before[-1]) + 1}"


def _terminal(pattern: str, label: str, found: re.Match[str], clock: Clock) -> tuple[Node, str, float, _Size]:
    """A regex's nodes, its definitions, the length of its shortest match, and its size."""
    try:
        root = nodes.lexeme(texts := regex.fullmatch(pattern, clock, lookahead=False))
        automaton = Automaton(root, clock)
        lines, shortest = lark_writer.write(root, automaton, clock, label), automaton.shortest[root]
    except OutOfTimeError:
        raise
    except ConstraintError as error:
        raise ConstraintError(f"/{pattern:.60}/ at {_place(found.string, found.start())}: {error}") from None
    pieces = max(len(automaton.shortest), int(shortest))
    return texts, lines, shortest, _Size(pieces, lines.count("{0,") + lines.count('""'))


def _parse(tokens: Iterator[re.Match[str]], grammar: str, depth: int) -> Node:
    """The alternatives up to a closing bracket, or up to the definition's end. `grammar` has the strings' text."""
    at_most(depth, limits.MAX_NESTING, "levels of nesting")
    branches: list[list[Node]] = [[]]
    for token in tokens:
        sign, parts = token["sign"], branches[-1]
        if token["text"] is not None:
            text, last = (grammar[slice(*token.span(name))] for name in ("text", "last"))
            parts.append(Literal(text=text, last=last or None, caseless=bool(token["caseless"])))
        elif token["name"]:
            parts.append(Name(name=token["name"]))
        elif sign in ("(", "["):
            inner = _parse(tokens, grammar, depth + 1)
            parts.append(inner if sign == "(" else Repeat((inner,), least=0, most=1))
        elif sign in (")", "]") and depth:
            break
        elif sign == "|":
            branches.append([])
        elif parts and (sign in _COUNTS or token["least"] is not None):
            least, most = _COUNTS.get(sign) or _counts(token)
            parts[-1] = Repeat((parts[-1],), least=least, most=most)
    return Either(tuple(Chain(tuple(parts)) for parts in branches))


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    least, most = (int(token[name].lstrip("0")[:18] or 0) if token[name] else None for name in ("least", "most"))
    return least or 0, most if token["range"] else least


def names_in(node: Node) -> Iterator[str]:
    return (part.name for part in nodes.bottom_up(node) if isinstance(part, Name))


def _check_sizes(bodies: dict[str, Node], sizes: dict[str, _Size], clock: Clock) -> None:
    """llguidance writes terminals out in full, so a few that each name the next twice would exhaust it."""
    terminals = {name: Counter(names_in(body)) for name, body in bodies.items() if is_terminal(name)}
    try:
        for name in filter(terminals.__contains__, TopologicalSorter(terminals).static_order()):
            clock.check()
            size = sizes[name] = _size(bodies[name], sizes)
            at_most(size.pieces, limits.MAX_TERMINAL, f"pieces in the terminal {name:.40}")
            at_most(size.optionals, limits.MAX_OPTIONALS, f"optional parts in the terminal {name:.40}")
    except CycleError as error:
        raise ConstraintError(f"the terminal {error.args[1][0]:.40} contains itself; only rules may.") from None
    for name, body in bodies.items():
        clock.check()
        count = _size(body, sizes if name in terminals else {}).count
        at_most(count, limits.MAX_COUNT, f"repetitions in {name:.40}, counting nested repeats as their product")
    rules = (node for name, body in bodies.items() if name not in terminals for node in nodes.bottom_up(body))
    limits.check_counts(node.most or node.least for node in rules if isinstance(node, Repeat))


def _size(node: Node, sizes: dict[str, _Size]) -> _Size:
    if isinstance(node, Name):
        return sizes.get(node.name, _Size())
    if not node.parts:
        return _Size(optionals=int(not (isinstance(node, Literal) and node.text != '""')))
    parts = [_size(part, sizes) for part in node.parts]
    size = _Size(sum(p.pieces for p in parts), sum(p.optionals for p in parts), max(p.count for p in parts))
    if not isinstance(node, Repeat):
        return size
    optionals = size.optionals + (node.least == 0)
    return _Size(size.pieces * max(1, node.least), optionals, size.count * max(1, node.most or node.least))


def _check_shortest(bodies: dict[str, Node], shortest: dict[str, float], clock: Clock) -> None:
    shortest |= dict.fromkeys(bodies, math.inf)
    users: dict[str, dict[str, None]] = {}
    for name, body in bodies.items():
        for used in names_in(body):
            users.setdefault(used, {})[name] = None
    todo = dict.fromkeys(bodies)
    while todo:
        clock.check()
        name, _ = todo.popitem()
        if (length := _shortest(bodies[name], shortest, [])) < shortest[name]:
            shortest[name] = length
            todo |= users.get(name, {})
    for name, body in bodies.items():
        lengths: list[float] = []
        _shortest(body, shortest, lengths)
        longest = max((length for length in lengths if length < math.inf), default=0)
        at_most(int(longest), limits.MAX_SHORTEST_MATCH, f"bytes in the shortest match of a part of {name:.40}")
    if shortest.get("start") == math.inf:
        raise ConstraintError("matches no text: the rule start has no way to end.")


def _shortest(node: Node, shortest: dict[str, float], lengths: list[float]) -> float:
    """The length of a node's shortest match. That of each of its parts is added to `lengths`."""
    parts = [_shortest(part, shortest, lengths) for part in node.parts]
    if isinstance(node, Name):
        length = shortest.get(node.name, 1)  # an imported terminal, or a mistake that llguidance will name
    elif isinstance(node, Literal):
        length = len(node.text) - 2
    elif isinstance(node, Repeat):
        length = node.least and node.least * parts[0]
    else:
        length = sum(parts) if isinstance(node, Chain) else min(parts)
    lengths.append(length if length == math.inf else min(length, 10**18))
    return lengths[-1]
