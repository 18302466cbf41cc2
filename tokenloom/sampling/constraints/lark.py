"""Lark, as llguidance reads it: writing our grammars, and checking a caller's."""

import json
import math
import re
from collections.abc import Mapping

from tokenloom.sampling.constraints.limits import MAX_GRAMMAR_LENGTH, MAX_LARK_LENGTH, ConstraintError, at_most
from tokenloom.sampling.constraints.nodes import Chain, Chars, Lexeme, Node, Overlap, Repeat, Text

_OPAQUE = re.compile(r'"(?:\\.|[^"\\\n])*+"?|(?:#|//)[^\n]*|/(?:\\.|[^/\\])*+/?')  # strings, comments and regexes
_EXTENSIONS = {
    r"%(?!import\b|ignore\b)\w*": "a directive other than %import and %ignore",
    r"<[^\s>]{0,40}>?": "a special token",
    r"\b(?:max_tokens|temperature|stop)\s*=": "this rule option",
}


def write(root: Node, shortest: Mapping[Node, float]) -> str:
    """One definition a node. Nodes that match nothing are left out, or llguidance would walk into them."""
    names: dict[tuple[Node, bool], str] = {}
    todo: list[tuple[Node, bool]] = []

    def name(node: Node, terminal: bool) -> str:
        if isinstance(node, Text):
            return json.dumps(node.text, ensure_ascii=False).replace("\x7f", r"\u007f")
        key = (node.parts[0], True) if isinstance(node, Lexeme) else (node, terminal)
        if isinstance(key[0], Text):
            return name(*key)
        if key not in names:
            names[key] = f"{'T' if key[1] else 'r'}{len(names)}"
            todo.append(key)
        return names[key]

    lines = [f"start: {name(root, False)}"]
    size = 0
    for node, terminal in todo:
        parts = [name(part, terminal) for part in node.parts if shortest[part] < math.inf]
        if isinstance(node, Chars):
            body = "/[" + "".join(rf"\x{{{first:x}}}-\x{{{end - 1:x}}}" for first, end in node.spans) + "]/"
        elif isinstance(node, Repeat):
            body = f"{parts[0]}{{{node.least},{node.most or ''}}}" if parts else '""'
        elif isinstance(node, Overlap):
            body = " & ".join(part if i < node.wanted else f"~{part}" for i, part in enumerate(parts))
        else:
            body = (" " if isinstance(node, Chain) else " | ").join(parts) or '""'
        lines.append(f"{names[node, terminal]}: {body}")
        size += len(lines[-1])
        at_most(size, MAX_LARK_LENGTH, "or more characters once written as a grammar")
    return "\n".join(lines)


def check(grammar: str) -> str:
    """Refuse llguidance's extensions that would write special tokens, bypass our checks or be ignored."""
    at_most(len(grammar), MAX_GRAMMAR_LENGTH, "characters")
    bare = _OPAQUE.sub(" ", grammar)
    for pattern, what in _EXTENSIONS.items():
        if found := re.search(pattern, bare):
            raise ConstraintError(f"{what} ({found[0]:.40}) is not supported.")
    return grammar
