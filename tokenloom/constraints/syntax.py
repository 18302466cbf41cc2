"""How values are written. A schema says which values are allowed, and a `Syntax` spells them: as JSON by default."""

import json
from dataclasses import dataclass
from functools import lru_cache

from tokenloom.constraints import nodes
from tokenloom.constraints.nodes import (
    ANY,
    ANYTHING,
    EMPTY,
    NOTHING,
    Node,
    chain,
    either,
    lexeme,
    repeat,
    text,
)

MAX_INDENT = 32  # spaces, of which a tab counts as four

_SPACE = repeat(text(" "), 0, 1)
_TAB = text("\t")
_BREAKS = repeat(either([text("\n"), text("\r\n")]), 1, 2)
_INDENT = either([repeat(text(" "), 0, MAX_INDENT), repeat(_TAB, 1, MAX_INDENT // 4)])
_GAP = either([_SPACE, chain(_BREAKS, _INDENT)])
_LEAD = repeat(lexeme(either([text(" "), chain(_BREAKS, _INDENT)])), 0, 1)
_WORDS = {value: lexeme(text(json.dumps(value))) for value in (None, True, False)}


@dataclass(frozen=True)
class Syntax:
    """JSON. A subclass overrides what its format writes otherwise; it must be frozen, since translations are cached.

    Unless `compact`, the layout is the model's, within bounds. Unless `any_order`, required members keep the schema's.
    """

    compact: bool = False
    any_order: bool = False

    @property
    def inner(self) -> "Syntax":
        """The syntax of the values in an object or an array."""
        return self

    @property
    def lead(self) -> Node:
        """The whitespace that may come before a whole answer."""
        return EMPTY if self.compact else _LEAD

    @property
    def separator(self) -> Node:
        return self._mark(",", after=_GAP)

    @property
    def item_separator(self) -> Node:
        return self.separator

    def string(self, contents: Node) -> Node:
        return quoted(contents)

    def word(self, value: bool | None) -> Node:
        return _WORDS[value]

    def number(self, digits: Node) -> Node:
        return lexeme(digits)

    def member(self, key: Node, value: Node) -> Node:
        """`key` holds the characters of a name, as `contents` does of a string."""
        return chain(quoted(key), self._mark(":", after=_SPACE), value)

    def object(self, members: Node, may_be_empty: bool) -> Node:
        """`members` is one or more, with their separators."""
        return self._bracketed("{", members, "}", may_be_empty)

    def array(self, items: Node, may_be_empty: bool) -> Node:
        return self._bracketed("[", items, "]", may_be_empty)

    def _bracketed(self, opening: str, inside: Node, closing: str, may_be_empty: bool) -> Node:
        filled = chain(inside, self._mark(closing, before=_GAP))
        return chain(
            self._mark(opening, after=_GAP), either([filled, self._mark(closing) if may_be_empty else NOTHING])
        )

    def _mark(self, mark: str, *, before: Node = EMPTY, after: Node = EMPTY) -> Node:
        return _mark(mark, EMPTY, EMPTY) if self.compact else _mark(mark, before, after)


JSON, COMPACT = Syntax(), Syntax(compact=True)


@lru_cache
def _mark(mark: str, before: Node, after: Node) -> Node:
    return lexeme(chain(before, text(mark), after))


def bare(contents: Node, closer: str) -> Node:
    """A string with no quotes or escapes, and then the text that closes it, which it therefore cannot hold."""
    closed = chain(contents, text(closer))
    if nodes.has_rule(contents):
        # The search for an ending gives up only where a wanted part fails, and these contents never run out of states.
        return nodes.overlap([closed, bare(ANYTHING, closer)])
    return lexeme(nodes.overlap([closed], [_past(closer)]))


@lru_cache
def _past(closer: str) -> Node:
    return chain(ANYTHING, text(closer), ANY, ANYTHING)


@lru_cache(256)
def quoted(contents: Node, quote: str = '"', *, bare_tabs: bool = False) -> Node:
    """A string between quotes, with backslash escapes. Python, unlike JSON, lets a tab go without one."""
    if contents is NOTHING:
        return NOTHING
    if isinstance(contents, nodes.Text):
        return lexeme(text(quote + _escaped(contents.text, quote) + quote))
    # Where texts are ruled out, a second spelling of one would slip past.
    one_spelling = any(
        isinstance(node, nodes.OneSpelling) or (isinstance(node, nodes.Overlap) and node.wanted < len(node.parts))
        for node in nodes.bottom_up(contents)
    )

    def spelled(node: Node) -> Node:
        if isinstance(node, nodes.Chars):
            if one_spelling:
                return _character(node, quote)
            escaped = _ANY_CHARACTER if node is ANY and quote == '"' else _character(node, quote)
            return either([escaped, _TAB]) if bare_tabs and ord("\t") in node else escaped
        return text(_escaped(node.text, quote)) if isinstance(node, nodes.Text) else node

    return lexeme(chain(text(quote), nodes.rebuilt(contents, spelled), text(quote)))


def _escaped(value: str, quote: str) -> str:
    written = json.dumps(value, ensure_ascii=False)[1:-1]
    return written if quote == '"' else written.replace('\\"', '"').replace(quote, "\\" + quote)


@lru_cache(256)
def _character(node: nodes.Chars, quote: str) -> Node:
    """One character of a set, each spelled in one way."""
    codes = [code for code in (*range(0x20), ord(quote), ord("\\")) if code in node]
    plain = nodes.chars(node.spans, without=[(code, code + 1) for code in codes]) if codes else node
    return either([plain, nodes.one_of(_escaped(chr(code), quote) for code in codes)])


def _among(characters: str) -> Node:
    return nodes.chars((ord(character), ord(character) + 1) for character in characters)


def _any_character() -> Node:
    """One character, with every escape that JSON has. A surrogate stands only in a pair."""
    digit, high = _among("0123456789abcdefABCDEF"), _among("dD")
    last = repeat(digit, 2, 2)
    single = either([chain(_among("0123456789abcefABCEF"), digit), chain(high, _among("01234567"))])
    pair = chain(high, _among("89abAB"), last, text("\\u"), high, _among("cdefCDEF"))
    escape = either([_among('"\\/bfnrt'), chain(text("u"), either([single, pair]), last)])
    return either([nodes.chars(nodes.invert([(0, 0x20), (0x22, 0x23), (0x5C, 0x5D)])), chain(text("\\"), escape)])


_ANY_CHARACTER = _any_character()
