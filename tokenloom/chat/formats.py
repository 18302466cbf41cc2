"""How each family of models writes its reasoning and its tool calls.

These descriptions are the only place that knows a family. The constraint on a call (`grammars`), the reader of an
answer (`scanner`, `calls`) and the detection of a template's format all come from them.
"""

import re
from dataclasses import dataclass
from typing import Literal

from tokenloom.errors import StartupError

# In the pieces of a CallFormat, whitespace is how the template writes it, and a model may write any or none in its
# place. A "~" is such a place where the template writes none. A "#" is a letter or digit of an id that we discard.
PLACEHOLDERS = re.compile(r"([\s~]+|#)")

Notation = Literal["json", "python", "gemma"]


@dataclass(frozen=True)
class Tags:
    """Arguments as a key and a value between tags. A string is written bare, so `end` cannot be part of it."""

    before_key: str
    after_key: str
    end: str
    padding: str = ""  # on both sides of a value, and no part of it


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
    arguments: Notation | Tags = "json"
    after_arguments: tuple[str, ...] = ("",)
    separator: str | None = None  # None: a turn has one call
    close: str = ""
    named: bool = True  # false if only one tool can be meant, and its name is not written
    hint: str | None = None  # gives the format away in a prompt, for templates that show tools and never write a call

    @property
    def pieces(self) -> list[str]:
        """Everything that the format itself writes."""
        notation = self.arguments
        inner = [notation.before_key, notation.after_key, notation.end] if isinstance(notation, Tags) else []
        inner += [GEMMA_QUOTE] if notation == "gemma" else []
        around = [*self.starts, self.open, self.separator or "", self.close]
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
    return piece.replace("~", "").replace("#", "0")


def pattern(*pieces: str) -> str:
    """A regex for any of these pieces, in any spelling."""

    def one(piece: str) -> str:
        parts = enumerate(PLACEHOLDERS.split(piece))
        return "".join(re.escape(part) if i % 2 == 0 else r"\w" if part == "#" else r"\s*" for i, part in parts)

    return f"(?:{'|'.join(map(one, pieces))})"


GEMMA_QUOTE = '<|"|>'
THINK = ReasoningFormat("<think>", "</think>")
_NAME, _ARGUMENTS = '{~"name"~: "', '"~, "arguments"~: '
_NEXT_MESSAGE = "<|end|><|start|>assistant"

HERMES = CallFormat(
    starts=("<tool_call>",),
    before_name=("\n" + _NAME,),
    after_name=(_ARGUMENTS,),
    after_arguments=("~}\n</tool_call>",),
    separator="\n<tool_call>",
    hint="<tool_call>",
)

# For a forced call on a template that has no format of its own.
BARE_ARGUMENTS = CallFormat(starts=(), named=False)
BARE_LIST = CallFormat(
    starts=(),
    open="[~",
    before_name=(_NAME,),
    after_name=(_ARGUMENTS,),
    after_arguments=("~}",),
    separator="~, ",
    close="~]",
)

# Detection tries them in this order, so a hint that is part of another format's prompt comes after that format.
_FORMATS = [
    ChatFormat(
        name="qwen3-coder",
        calls=CallFormat(
            starts=("<tool_call>", ""),
            before_name=("\n<function=",),
            after_name=(">",),
            arguments=Tags("\n<parameter=", ">", "</parameter>", padding="\n"),
            after_arguments=("\n</function>\n</tool_call>",),
            separator="\n<tool_call>",
            hint="<function=",
        ),
        reasoning=THINK,
    ),
    ChatFormat(
        name="glm",
        calls=CallFormat(
            starts=("<tool_call>",),
            before_name=("~",),
            arguments=Tags("~<arg_key>", "</arg_key>~<arg_value>", "</arg_value>"),
            after_arguments=("~</tool_call>",),
            separator="~<tool_call>",
            hint="<arg_key>",
        ),
        reasoning=THINK,
        end_tokens=("<|observation|>", "<|user|>"),
    ),
    ChatFormat(
        name="granite3",
        calls=CallFormat(
            starts=("<|tool_call|>", "<tool_call>"),
            open="~[~",
            before_name=(_NAME,),
            after_name=(_ARGUMENTS,),
            after_arguments=("~}",),
            separator="~, ",
            close="~]",
            hint="<|tool_call|>",
        ),
        reasoning=THINK,
        text_starts=("<response>",),
        text_ends=("</response>",),
    ),
    ChatFormat(name="hermes", calls=HERMES, reasoning=THINK),
    ChatFormat(
        name="llama3",
        calls=CallFormat(
            starts=("", "<|python_tag|>"),
            before_name=("~" + _NAME, '~{~"type": "function", "name": "'),
            after_name=('"~, "parameters"~: ',),
            after_arguments=("~}",),
        ),
        reasoning=THINK,
        end_tokens=("<|eom_id|>", "<|eot_id|>"),
    ),
    ChatFormat(
        name="gemma4",
        calls=CallFormat(
            starts=("<|tool_call>",),
            before_name=("call:",),
            arguments="gemma",
            after_arguments=("<tool_call|>",),
            separator="~<|tool_call>",
        ),
        reasoning=ReasoningFormat("<|channel>thought", "<channel|>", interrupts=True),
        strays=("<|channel>", "<channel|>"),
        end_tokens=("<|tool_response>", "<turn|>"),
    ),
    ChatFormat(
        name="gpt-oss",
        calls=CallFormat(
            starts=("to=", "<|channel|>commentary to=", "<|channel|>analysis to="),
            before_name=("functions.",),
            after_name=(
                "<|channel|>commentary json<|message|>~",
                "<|channel|>commentary <|constrain|>json<|message|>~",
                "<|channel|>commentary<|message|>~",
                " <|constrain|>json<|message|>~",
                "<|message|>~",
            ),
        ),
        reasoning=ReasoningFormat("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
        strays=("<|channel|>commentary to=assistant",),
        text_starts=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        text_ends=(_NEXT_MESSAGE, "<|return|>"),
        headers=True,
        end_tokens=("<|call|>", "<|return|>"),
    ),
    ChatFormat(
        name="mistral",
        calls=CallFormat(
            starts=("[TOOL_CALLS]",),
            before_name=("~",),
            after_name=("[ARGS]~", "[CALL_ID]#########[ARGS]~"),
            separator="~[TOOL_CALLS]",
        ),
        reasoning=ReasoningFormat("[THINK]", "[/THINK]"),
    ),
    ChatFormat(
        name="mistral-v3",
        calls=CallFormat(
            starts=("[TOOL_CALLS]",),
            open=" [~",
            before_name=(_NAME,),
            after_name=(_ARGUMENTS,),
            after_arguments=("~}", '~, "id": "#########"~}'),
            separator="~, ",
            close="~]",
        ),
    ),
    ChatFormat(
        name="olmo3",
        calls=CallFormat(
            starts=("<function_calls>",),
            open="~",
            arguments="python",
            separator="\n",
            close="~</function_calls>",
        ),
        reasoning=THINK,
    ),
    ChatFormat(
        name="lfm2",
        calls=CallFormat(
            starts=("<|tool_call_start|>",),
            open="~[~",
            arguments="python",
            separator="~, ",
            close="~]~<|tool_call_end|>",
            hint="List of tools: ",
        ),
        reasoning=THINK,
    ),
    ChatFormat(name="think", reasoning=THINK),
    ChatFormat(name="plain"),
]
FORMATS = {each.name: each for each in _FORMATS}


def _thinking(start: str, end: str, text_starts: tuple[str, ...] = (), text_ends: tuple[str, ...] = ()) -> ChatFormat:
    return ChatFormat(name="think", reasoning=ReasoningFormat(start, end), text_starts=text_starts, text_ends=text_ends)


# Other ways to mark reasoning. A template is known to use one if it has both markers, whatever its calls are like.
OTHER_THINKING = [
    _thinking("[THINK]", "[/THINK]"),  # Magistral
    _thinking("<seed:think>", "</seed:think>"),  # Seed-OSS
    _thinking("<mm:think>", "</mm:think>"),  # MiniMax M3
    _thinking("<think:opensource>", "</think:opensource>"),  # Hy3
    _thinking("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
    _thinking(  # Cohere
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|START_RESPONSE|>", "<|START_TEXT|>"),
        ("<|END_RESPONSE|>", "<|END_TEXT|>"),
    ),
    ChatFormat(  # Apriel
        name="think",
        reasoning=ReasoningFormat(
            "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", hint="[END FINAL RESPONSE]"
        ),
        text_starts=("[BEGIN FINAL RESPONSE]",),
        text_ends=("[END FINAL RESPONSE]",),
    ),
    _thinking(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>",),
        ("<|close|>response<|sep|><|close|>message<|sep|>",),
    ),
    _thinking("<|think|>", "<|end|><|begin|>assistant", ("<|content|>",), ("<|end|>",)),  # Solar Open
    _thinking("to=self<|message|>", "<|eom|><|start|>assistant", ("to=user<|message|>",)),  # Muse
    _thinking(  # Inkling
        "<|content_thinking|>", "<|end_message|><|message_model|>", ("<|content_text|>",), ("<|end_message|>",)
    ),
]


def named_format(name: str | None) -> ChatFormat | None:
    """The one that --chat-format names, if it is given."""
    found = FORMATS.get((name or "").strip().lower().replace("_", "-"))
    if name and not found:
        raise StartupError(f"--chat-format must be one of {', '.join(FORMATS)}, not {name!r:.80}.")
    return found
