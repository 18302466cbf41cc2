"""A caller's Lark grammar as nodes, so that it can be the contents of a string in a larger grammar.

llguidance's own reading will not do there. Its greedy lexer would run on into the text that closes the string, and
after a backslash it could not tell which terminal the escape belongs to. So a terminal here may end wherever the rest
of the grammar needs it to, as under Lark's Earley parser with `lexer="dynamic_complete"`.
"""

import json
import re
from collections.abc import Iterator

from tokenloom.constraints import lark_reader, nodes, regex
from tokenloom.constraints.lark_reader import IGNORED, Definitions, Literal, Name
from tokenloom.constraints.left_recursion import without_left_recursion
from tokenloom.constraints.limits import MAX_TERMINAL, Clock, ConstraintError
from tokenloom.constraints.matcher import check_syntax
from tokenloom.constraints.nodes import Chain, Node, Repeat, Rule, chain, either, repeat

_REFUSED = {
    r"&|~(?!\s*\d)": "an operator on terminals",
    r"(?m)^[ \t?!]*+[\w-]++(?:\.-?\d+)?[ \t]*+(?:\[|::)": "a rule with options or a parameter",
}
_IMPORT = re.compile(r"%import\s+common\s*(?:\.\s*(?P<name>\w+)(?:\s*->\s*(?P<alias>[\w-]+))?|\((?P<names>[^)]*)\))")
_DECIMAL, _EXPONENT = r"[0-9]+\.[0-9]*|\.[0-9]+", r"[eE][+-]?[0-9]+"
_FLOAT = rf"[0-9]+{_EXPONENT}|(?:{_DECIMAL})(?:{_EXPONENT})?"
_NUMBERS = {"INT": "[0-9]+", "FLOAT": _FLOAT, "NUMBER": f"{_FLOAT}|[0-9]+"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?(?:{pattern})" for name, pattern in _NUMBERS.items()},
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": "--.*",
}


def translate(source: str, clock: Clock) -> Node:
    """The result has a `Rule` in it only if it is too much for a lexer: recursive, or large once written out."""
    definitions = lark_reader.read(source, clock)
    lark_reader.refuse(_REFUSED, source, definitions.bare)
    try:
        check_syntax(definitions.lark)
    except ConstraintError as error:
        raise ConstraintError(lark_reader.located(source, str(error))) from None
    root = _inlined(without_left_recursion(_Linker(definitions, clock).link(), clock))
    sizes: dict[Node, int] = {}
    for node in nodes.bottom_up(root):
        copies = max(1, node.least) if isinstance(node, Repeat) else 1
        sizes[node] = min(1 + copies * sum(sizes.get(part, 0) for part in node.parts), MAX_TERMINAL)
    return root if sizes[root] < MAX_TERMINAL else Rule((root,))


class _Linker:
    """Makes a `Rule` of each definition, and puts it in the place of its name."""

    def __init__(self, definitions: Definitions, clock: Clock) -> None:
        self._bodies, self._clock = definitions.bodies, clock
        imported = {name: regex.fullmatch(pattern, clock) for name, pattern in _imports(definitions.bare)}
        self._named = definitions.regexes | imported | {name: Rule() for name in self._bodies}
        self._gap = repeat(either(node for name, node in self._named.items() if name.startswith(IGNORED)))

    def link(self) -> Node:
        for name, body in self._bodies.items():
            self._clock.check()
            gap = nodes.EMPTY if lark_reader.is_terminal(name) else self._gap
            self._named[name].parts = (self._node(body, gap),)
        return chain(self._node(Name(name="start"), self._gap), self._gap)

    def _node(self, node: Node, gap: Node) -> Node:
        """`gap` is the ignored text that may come before each terminal."""
        if isinstance(node, Name):
            if node.name not in self._named:
                raise ConstraintError(f"does not define {node.name:.40}.")
            return chain(gap, self._named[node.name]) if lark_reader.is_terminal(node.name) else self._named[node.name]
        if isinstance(node, Literal):
            return chain(gap, self._literal(node))
        parts = [self._node(part, gap) for part in node.parts]
        if isinstance(node, Repeat):
            return repeat(parts[0], node.least, node.most)
        return chain(*parts) if isinstance(node, Chain) else either(parts)

    def _literal(self, literal: Literal) -> Node:
        text = re.escape(_unquoted(literal.text))
        pattern = f"[{text}-{re.escape(_unquoted(literal.last))}]" if literal.last else text
        return regex.fullmatch("(?i)" * literal.caseless + pattern, self._clock)


def _unquoted(literal: str) -> str:
    """llguidance reads a string as JSON does, with \\xNN besides."""
    escapes = re.sub(r"\\(?:x(\w\w)|.)", lambda found: rf"\u00{found[1]}" if found[1] else found[0], literal)
    try:
        return str(json.loads(escapes, strict=False))
    except ValueError as error:
        raise ConstraintError(f"has a string that cannot be read, {literal:.40}: {error}.") from None


def _imports(bare: str) -> Iterator[tuple[str, str]]:
    for found in _IMPORT.finditer(bare):
        for name in re.findall(r"\w+", found["name"] or found["names"]):
            if name not in _COMMON:
                raise ConstraintError(f"imports common.{name:.40}, which is not one of {', '.join(_COMMON)}.")
            yield found["alias"] or name, _COMMON[name]


def _inlined(root: Node) -> Node:
    """The same graph, with only those rules that close a cycle."""
    return nodes.rebuilt(root, lambda node: node.parts[0] if isinstance(node, Rule) else node)
