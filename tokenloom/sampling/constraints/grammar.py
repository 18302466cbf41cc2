"""A caller's Lark grammar, made safe for llguidance and given Python's regexes, as Lark itself has."""

import re
from collections import Counter
from graphlib import CycleError, TopologicalSorter

from tokenloom.sampling.constraints import lark, limits, nodes, regex
from tokenloom.sampling.constraints.automaton import Automaton
from tokenloom.sampling.constraints.limits import Clock, ConstraintError, at_most

_OPAQUE = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?:#|//)[^\n]*|/(?P<regex>(?:\\.|[^/\\])*+)/?(?P<flags>[imsux]*)', re.S)
_TERMINAL = re.compile(r"^[ \t?!]*(_?[A-Z][\w-]*)[ \t]*:((?:.|\n\s*\|)*)", re.M)
_REFUSED = {
    r"%(?!import\b|ignore\b)\w*": "a directive other than %import and %ignore",
    r"<[^\s>]{0,40}>?": "a special token",
    r"\b(?:max_tokens|temperature|stop)\s*=": "this rule option",
}


def translate(grammar: str, clock: Clock) -> str:
    at_most(len(grammar), limits.MAX_GRAMMAR_LENGTH, "characters")
    labels: dict[str, str] = {}

    def replace(found: re.Match[str]) -> str:
        if found["regex"] is None:
            return found[0] if found[0].startswith('"') else ""
        pattern = f"(?{found['flags']}){found['regex']}" if found["flags"] else found["regex"]
        return " " + labels.setdefault(pattern, f"REGEX__{len(labels)}")

    grammar = _OPAQUE.sub(replace, grammar)
    bare = _OPAQUE.sub(lambda found: " text? " if found[0] == '""' else " text ", grammar)
    for pattern, what in _REFUSED.items():
        if found := re.search(pattern, bare):
            raise ConstraintError(f"{what} ({found[0]:.40}) is not supported.")
    at_most(sum(map(bare.count, ":([")), limits.MAX_DEPTH, "definitions and brackets")
    regexes = {label: _terminal(pattern, label, clock) for pattern, label in labels.items()}
    _check_terminals(bare, regexes)
    grammar = "\n".join([grammar, *(lines for lines, _ in regexes.values())])
    at_most(len(grammar), limits.MAX_LARK_LENGTH, "characters once its regexes are written out")
    return grammar


def _terminal(pattern: str, label: str, clock: Clock) -> tuple[str, int]:
    """The definitions of a regex, and its size."""
    try:
        root = nodes.lexeme(regex.fullmatch(pattern, clock, lookahead=False))
        automaton = Automaton(root, clock)
        return lark.write(root, automaton, label), max(len(automaton.shortest), int(automaton.shortest[root]))
    except ConstraintError as error:
        raise ConstraintError(f"/{pattern:.60}/: {error}") from None


def _check_terminals(bare: str, regexes: dict[str, tuple[str, int]]) -> None:
    """llguidance writes terminals out in full, so a few that each name the next twice would exhaust it."""
    bodies = dict(_TERMINAL.findall(bare))
    pieces = {name: Counter(re.findall(r"[\w-]+", body)) for name, body in bodies.items()}
    sizes = {label: size for label, (_, size) in regexes.items()}
    optionals = Counter({label: lines.count("{0,") + lines.count('""') for label, (lines, _) in regexes.items()})
    try:
        for name in filter(bodies.__contains__, TopologicalSorter(pieces).static_order()):
            sizes[name] = _size(bodies[name], sizes)
            optionals[name] = sum(optionals[piece] * times for piece, times in pieces[name].items())
            optionals[name] += len(re.findall(r"[?*[{~]|(?:^|[(|])\s*(?=[|)]|$)", bodies[name]))
            at_most(sizes[name], limits.MAX_TERMINAL, f"pieces in the terminal {name:.40}")
            at_most(optionals[name], limits.MAX_OPTIONALS, f"optional parts in the terminal {name:.40}")
    except CycleError as error:
        raise ConstraintError(f"the terminal {error.args[1][0]:.40} contains itself; only rules may.") from None


def _size(body: str, sizes: dict[str, int]) -> int:
    groups = [[0]]
    for count, piece in re.findall(r"[{~]\s*(\d{1,18})[\d\s,.]*|([\w-]+|[][()])", body):
        if count:
            groups[-1][-1] = min(groups[-1][-1] * max(1, int(count)), 2**63)
        elif piece in ("(", "["):
            groups.append([0])
        else:
            size = sum(groups.pop()) if piece in (")", "]") and len(groups) > 1 else sizes.get(piece, 1)
            groups[-1].append(size)
    return sum(map(sum, groups))
