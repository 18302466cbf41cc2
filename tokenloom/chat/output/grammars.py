"""The grammar of a turn's calls, from a format and a set of tools. Importing this loads llguidance."""

import string
from dataclasses import dataclass
from functools import cache, lru_cache

from tokenloom.chat.markup import GEMMA_QUOTE, PLACEHOLDERS, CallFormat, Elements, Tags
from tokenloom.chat.output.calls import DELIMITERS
from tokenloom.chat.tools import INPUT, Tool
from tokenloom.constraints import Compiler, Grammar, arguments, lark_nodes, lark_writer, nodes, regex
from tokenloom.constraints.arguments import Arguments
from tokenloom.constraints.automaton import Automaton
from tokenloom.constraints.limits import Clock, CompileClock, blaming
from tokenloom.constraints.nodes import ANYTHING, EMPTY, NOTHING, Node, chain, either, lexeme, repeat, text
from tokenloom.constraints.source import check_text
from tokenloom.constraints.syntax import Syntax, bare, quoted
from tokenloom.errors import RequestError

_TRANSLATE_SECONDS = 10.0  # for all of a request's tools


def _among(characters: str) -> Node:
    return nodes.chars((ord(character), ord(character) + 1) for character in characters)


@cache
def _without(characters: str) -> Node:
    """Any text that is not empty and has none of these."""
    return repeat(nodes.chars(nodes.UNICODE, without=[(ord(each), ord(each) + 1) for each in characters]), 1)


_SPACE = repeat(text(" "), 0, 1)
# Bounded, so that a weak model cannot run on.
_GAP = either([_SPACE, chain(repeat(text("\n"), 1, 2), either([repeat(text(" "), 0, 12), repeat(text("\t"), 1, 3)]))])
_ID_CHARACTER = _among(string.ascii_letters + string.digits)
_NOT_IN_A_KEY = DELIMITERS + "".join(c for c in map(chr, range(0x3001)) if c.isspace())
_BARE_KEY = _without(_NOT_IN_A_KEY)
_PLACEHOLDERS = {"#": _ID_CHARACTER, "%": repeat(_among(string.digits), 1, 5)}


def call_grammar(
    compiler: Compiler, calls: CallFormat, tools: tuple[Tool, ...], parallel: bool, compact: bool
) -> Grammar:
    """From the marker that opens the calls to the end of the turn."""
    syntax, clock = _syntax(calls, compact), CompileClock(_TRANSLATE_SECONDS)
    after_name = _any_piece(*calls.after_name)
    translated = {tool.name: _arguments(tool, syntax, clock) for tool in tools}
    each = (chain(text(name * calls.named), after_name, root) for name, (root, _) in translated.items())
    warnings = tuple(
        f"The schema of the tool {name} is not enforced {problem}"
        for name, (_, left_out) in translated.items()
        for problem in left_out
    )
    call = chain(_any_piece(*calls.before_name), either(each), _any_piece(*calls.after_arguments))
    more = repeat(chain(_any_piece(calls.separator), call)) if parallel and calls.separator is not None else EMPTY
    start = chain(_any_piece(*calls.starts or [""]), _any_piece(calls.open))
    trailing = repeat(text("\n"), 0, 1) if calls.starts else EMPTY
    return compiler.grammar_of(chain(start, call, more, _any_piece(*calls.close), trailing), "tools", warnings)


def _arguments(tool: Tool, syntax: Syntax, clock: Clock) -> Arguments:
    try:
        with blaming("tools"):
            clock.check()
            if tool.input_format:
                return Arguments(_input(*tool.input_format, syntax, tool.cache_scope))
            return arguments.translate(tool.schema, syntax, tool.strict, tool.cache_scope)
    except RequestError as error:
        what = f"{tool.name} is strict, and its schema" if tool.strict else f"the schema of {tool.name}"
        what = f"the format of {tool.name}" if tool.input_format else what
        raise RequestError("tools", f"{what} cannot be enforced: {error.problem}") from None


@lru_cache(64)
def _input(kind: str, definition: str, syntax: Syntax, cache_scope: str) -> Node:
    """The arguments of a custom tool. `cache_scope` is here as a part of the cache's key."""
    check_text(definition)
    clock = CompileClock.for_text(definition)
    contents = lark_nodes.translate(definition, clock) if kind == "lark" else regex.fullmatch(definition, clock)
    root = syntax.object(syntax.member(text(INPUT), syntax.inner.string(contents)), may_be_empty=False)
    # Here its faults can still be laid at this tool's door.
    clock = CompileClock.for_text(definition)
    lark_writer.write(root, Automaton(root, clock), clock)
    return root


@cache
def _any_piece(*pieces: str) -> Node:
    def one(piece: str) -> Node:
        parts = enumerate(PLACEHOLDERS.split(piece))
        return chain(*(_PLACEHOLDERS.get(part, _GAP) if i % 2 else text(part) for i, part in parts))

    return either(map(one, pieces))


def _syntax(calls: CallFormat, compact: bool) -> Syntax:
    if isinstance(calls.arguments, Tags):
        return _TaggedArguments(compact, any_order=True, tags=calls.arguments)
    if isinstance(calls.arguments, Elements):
        return _ElementArguments(compact, any_order=True, prefix=calls.arguments.prefix)
    return {"json": Syntax, "python": _PythonArguments, "gemma": _Gemma}[calls.arguments](compact, any_order=True)


def _key(key: Node, allowed: Node, forbidden: str) -> Node:
    """The names of `key` that can be written without quotes."""
    if isinstance(key, nodes.Text):
        return key if set(forbidden).isdisjoint(key.text) else NOTHING
    return nodes.overlap([key, allowed])


def _either_quote(contents: Node) -> Node:
    return either(quoted(contents, quote, bare_tabs=True) for quote in "\"'")


@cache
def _either_word(value: bool | None) -> Node:
    return lexeme(nodes.one_of([repr(value), {True: "true", False: "false", None: "null"}[value]]))


@dataclass(frozen=True)
class _Python(Syntax):
    """Python's literals or JSON's. Templates mix the two, so their models do too."""

    def string(self, contents: Node) -> Node:
        return _either_quote(contents)

    def word(self, value: bool | None) -> Node:
        return _either_word(value)

    def member(self, key: Node, value: Node) -> Node:
        return chain(_either_quote(key), self._mark(":", after=_SPACE), value)


@dataclass(frozen=True)
class _PythonArguments(Syntax):
    """(city="Paris", days=3)"""

    @property
    def inner(self) -> Syntax:
        return _Python(self.compact, self.any_order)

    def member(self, key: Node, value: Node) -> Node:
        name = _key(key, _BARE_KEY, _NOT_IN_A_KEY)
        return chain(lexeme(chain(quoted(key) if name is NOTHING else name, text("="))), value)

    def object(self, members: Node, may_be_empty: bool) -> Node:
        return self._bracketed("(", members, ")", may_be_empty)


@dataclass(frozen=True)
class _Gemma(Syntax):
    """{city:<|"|>Paris<|"|>,days:3}"""

    def string(self, contents: Node) -> Node:
        return lexeme(chain(text(GEMMA_QUOTE), bare(contents, GEMMA_QUOTE)))

    def word(self, value: bool | None) -> Node:
        return _either_word(value)

    def member(self, key: Node, value: Node) -> Node:
        name = either([lexeme(_key(key, _BARE_KEY, _NOT_IN_A_KEY)), self.string(key)])
        return chain(name, self._mark(":", after=_SPACE), value)


@dataclass(frozen=True, kw_only=True)
class _TaggedArguments(Syntax):
    """<parameter=city>Paris</parameter><parameter=days>3</parameter>"""

    tags: Tags

    @property
    def inner(self) -> Syntax:
        return _TaggedValue(self.compact, self.any_order, tags=self.tags)

    @property
    def separator(self) -> Node:
        return _any_piece(self.tags.before_key)

    def member(self, key: Node, value: Node) -> Node:
        forbidden = "<>\n" + self.tags.after_key[0]
        name = _key(key, _without(forbidden), forbidden)
        name = chain(name, _any_piece(self.tags.after_key), text(self.tags.padding))
        return chain(lexeme(name), value)

    def object(self, members: Node, may_be_empty: bool) -> Node:
        return either([chain(self.separator, members), EMPTY if may_be_empty else NOTHING])


@dataclass(frozen=True, kw_only=True)
class _TaggedValue(_Python):
    """One argument's value, with its label and the tag that ends it. The padding before that tag may be left out."""

    tags: Tags

    @property
    def inner(self) -> Syntax:
        return _Python(self.compact, self.any_order)

    def string(self, contents: Node) -> Node:
        if (padding := text(self.tags.padding)) is not EMPTY and contents is not ANYTHING:
            # Whether a recursive grammar can end without the padding's text could take for ever to find out.
            unpadded = NOTHING if nodes.has_rule(contents) else nodes.overlap([contents], [chain(ANYTHING, padding)])
            contents = either([chain(contents, padding), unpadded])
        return self._labelled("string", bare(contents, self.tags.end))

    def word(self, value: bool | None) -> Node:
        return self._labelled("null" if value is None else "boolean", lexeme(self._ended(super().word(value))))

    def number(self, digits: Node) -> Node:
        return self._labelled("number", lexeme(self._ended(digits)))

    def object(self, members: Node, may_be_empty: bool) -> Node:
        return self._labelled("object", self._ended(super().object(members, may_be_empty)))

    def array(self, items: Node, may_be_empty: bool) -> Node:
        return self._labelled("array", self._ended(super().array(items, may_be_empty)))

    def _labelled(self, kind: str, value: Node) -> Node:
        return chain(lexeme(text(label)), value) if (label := self.tags.label(kind)) else value

    def _ended(self, value: Node) -> Node:
        return chain(value, repeat(text(self.tags.padding), 0, 1), text(self.tags.end))


@dataclass(frozen=True, kw_only=True)
class _ElementArguments(Syntax):
    """<city>Paris</city><at><item>1.5</item></at>, with a prefix before each tag."""

    prefix: str

    @property
    def inner(self) -> Syntax:
        return _ElementValue(self.compact, self.any_order, prefix=self.prefix)

    @property
    def separator(self) -> Node:
        return lexeme(text(f"{self.prefix}<"))

    def member(self, key: Node, value: Node) -> Node:
        """A name that the schema does not list may be closed by another. The reader goes by the first."""
        name = lexeme(chain(_key(key, _without("<>/\n"), "<>/\n"), text(">")))
        return chain(name, value, name)

    def object(self, members: Node, may_be_empty: bool) -> Node:
        return either([chain(self.separator, members), EMPTY if may_be_empty else NOTHING])


@dataclass(frozen=True, kw_only=True)
class _ElementValue(_ElementArguments):
    """What an element holds, and its closing tag up to the name."""

    @property
    def item_separator(self) -> Node:
        return lexeme(text(f"item>{self.prefix}<item>"))

    def string(self, contents: Node) -> Node:
        if not nodes.has_rule(contents):
            contents = nodes.overlap([contents], [chain(ANYTHING, text(self.prefix), ANYTHING)])
        return bare(contents, f"{self.prefix}</")

    def word(self, value: bool | None) -> Node:
        """The template writes nothing for null."""
        return lexeme(chain(either([_either_word(value), EMPTY if value is None else NOTHING]), self._end))

    def number(self, digits: Node) -> Node:
        return lexeme(chain(digits, self._end))

    def object(self, members: Node, may_be_empty: bool) -> Node:
        return chain(super().object(members, may_be_empty), lexeme(self._end))

    def array(self, items: Node, may_be_empty: bool) -> Node:
        filled = chain(self.separator, lexeme(text("item>")), items, lexeme(text(f"item>{self.prefix}</")))
        return either([filled, lexeme(self._end) if may_be_empty else NOTHING])

    @property
    def _end(self) -> Node:
        return text(f"{self.prefix}</")
