"""Writes nodes as Lark, which is how llguidance takes a grammar."""

import json
import math
from itertools import pairwise

from tokenloom.constraints.any_order import AnyOrder
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.limits import (
    MAX_LARK_LENGTH,
    MAX_OPTIONALS,
    Clock,
    at_most,
    check_counts,
)
from tokenloom.constraints.nodes import Chain, Chars, Distinct, Lexeme, Node, Overlap, Repeat, Text


def write(root: Node, automaton: Automaton, clock: Clock, label: str = "start", scale: int = 1) -> str:
    """One definition a node. Nodes that match nothing are left out, or llguidance would walk into them."""
    automaton.check_matches()
    shortest = automaton.shortest
    names: dict[tuple[Node, bool], str] = {}
    todo: list[tuple[Node, bool]] = []

    def name(node: Node, terminal: bool) -> str:
        if isinstance(node, Text):
            # The lexer is greedy and never backs up, so texts outside a lexeme are read a character at a time.
            return _literal(node.text) if terminal else f"({' '.join(map(_literal, node.text))})"
        if isinstance(node, Distinct) or (isinstance(node, Lexeme | Overlap) and node not in automaton.lexical):
            return name(node.parts[0], terminal)
        key = (node.parts[0], True) if isinstance(node, Lexeme) else (node, terminal)
        if isinstance(key[0], Text):
            return name(*key)
        if key not in names:
            names[key] = f"{f'{label.upper()}_' if key[1] else 'r'}{len(names)}"
            todo.append(key)
        return names[key]

    lines = [f"{label}: {name(root, False)}"]
    size = optionals = 0
    for node, terminal in todo:
        clock.check()
        live = [part for part in node.parts if shortest[part] < math.inf]
        parts = [name(part, terminal) for part in live]
        if isinstance(node, Chars):
            body = "/[" + "".join(rf"\x{{{first:x}}}-\x{{{end - 1:x}}}" for first, end in node.spans) + "]/"
        elif isinstance(node, Repeat):
            body = f"{parts[0]}{{{node.least},{node.most or ''}}}" if parts else '""'
        elif isinstance(node, AnyOrder):
            body = node.as_lark(names[node, terminal], dict(zip(live, parts, strict=True)))
        elif isinstance(node, Overlap):
            body = " & ".join(part if i < node.wanted else f"~{part}" for i, part in enumerate(parts))
        else:
            body = (" " if isinstance(node, Chain) else " | ").join(parts) or '""'
        lines.append(f"{names[node, terminal]}: {body}")
        at_most(size := size + len(lines[-1]), MAX_LARK_LENGTH * scale, "or more characters once written as a grammar")
        if terminal and isinstance(node, Chain):
            optionals += sum(not shortest[a] and not shortest[b] for a, b in pairwise(node.parts))
            at_most(optionals, MAX_OPTIONALS, "or more optional parts side by side")
    counted = (node for node, terminal in todo if isinstance(node, Repeat) and not terminal)
    check_counts((node.most or node.least for node in counted), scale)
    return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
