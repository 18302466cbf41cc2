"""The terms in which `formats` describes how a family of models writes its reasoning and its tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

# In the pieces of a CallFormat, whitespace is how the template writes it, and a model may write any or none in its
# place. A "~" is such a place where the template writes none. A "#" is a letter or digit of an id that we discard,
# and a "%" is a call's number.
PLACEHOLDERS = re.compile(r"([\s~]+|#|%)")

GEMMA_QUOTE = '<|"|>'

Notation = Literal["json", "python", "gemma"]
KINDS = ("string", "number", "boolean", "null", "array", "object")


@dataclass(frozen=True)
class Tags:
    """Arguments as a key and a value between tags. A string is written bare, so `end` cannot be part of it."""

    before_key: str
    after_key: str
    end: str
    padding: str = ""  # on both sides of a value, and no part of it
    labels: tuple[str, ...] = ("",) * len(KINDS)  # one of these says, before a value, which of the KINDS it is

    def label(self, kind: str) -> str:
        return self.labels[KINDS.index(kind)]


@dataclass(frozen=True)
class Elements:
    """Arguments as XML, at every depth: <days>3</days><at><item>1.5</item></at>. No value says what its type is."""

    prefix: str  # before each tag, so no string can hold it


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A turn's calls are: start, open, CALL, separator, CALL, ..., close.

    A CALL is: before_name, the name, after_name, the arguments, after_arguments. A tuple lists the spellings that a
    model may choose from, with the template's first.
    """

    starts: tuple[str, ...]  # "" is a call without a marker, which is known by a tool's name
    open: str = ""
    before_name: tuple[str, ...] = ("",)
    after_name: tuple[str, ...] = ("",)
    arguments: Notation | Tags | Elements = "json"
    after_arguments: tuple[str, ...] = ("",)
    separator: str | None = None  # None: a turn has one call
    close: tuple[str, ...] = ("",)
    named: bool = True  # false if only one tool can be meant, and its name is not written
    hint: str | None = None  # gives the format away in a prompt, for templates that show tools and never write a call
    ids: str | None = None  # the model knows a call only by an id of this form, numbered through the conversation
    # The makers' templates write calls and show no tools, which they leave to the system message. So we do that.
    explained: bool = False

    @property
    def pieces(self) -> list[str]:
        """Everything that the format itself writes."""
        notation = self.arguments
        inner = (
            [notation.before_key, notation.after_key, notation.end, *notation.labels]
            if isinstance(notation, Tags)
            else []
        )
        inner += [notation.prefix] if isinstance(notation, Elements) else []
        inner += [GEMMA_QUOTE] if notation == "gemma" else []
        around = [*self.starts, self.open, self.separator or "", *self.close]
        return [*around, *self.before_name, *self.after_name, *self.after_arguments, *inner]


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    interrupts: bool = False  # it may also begin in the middle of text, since text would never just mention it
    hint: str | None = None  # gives it away in a template that leaves the opening marker to the model

    def is_named_in(self, template: str) -> bool:
        return self.end in template and (self.start in template or (self.hint is not None and self.hint in template))


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    name: str
    calls: CallFormat | None = None
    reasoning: ReasoningFormat | None = None
    unnamed_reasoning: ReasoningFormat | None = None  # the template never names it, and the model may still write it
    strays: tuple[str, ...] = ()  # markup that models write where it means nothing
    text_starts: tuple[str, ...] = ()  # markers before plain text; the first is the usual one
    text_ends: tuple[str, ...] = ()
    headers: bool = False  # every part of a turn begins with a marker, and a marker counts nowhere else
    end_tokens: tuple[str, ...] = ()  # they end a turn, though a checkpoint may not list them

    @property
    def pieces(self) -> list[str]:
        """Everything that the format itself writes, or reads as markup."""
        reasoning = self.reasoning or self.unnamed_reasoning
        around = [*((reasoning.start, reasoning.end) if reasoning else ()), *self.text_starts, *self.text_ends]
        return [*(self.calls.pieces if self.calls else ()), *around, *self.strays]


def written(piece: str) -> str:
    """A piece as its template writes it."""
    return piece.replace("~", "").replace("#", "0").replace("%", "0")


def pattern(*pieces: str) -> str:
    """A regex for any of these pieces, in any spelling."""

    def one(piece: str) -> str:
        parts = enumerate(PLACEHOLDERS.split(piece))
        return "".join({"#": r"\w", "%": r"\d+"}.get(part, r"\s*") if i % 2 else re.escape(part) for i, part in parts)

    return f"(?:{'|'.join(map(one, pieces))})"
