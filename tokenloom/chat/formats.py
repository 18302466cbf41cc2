"""How each family of models writes its reasoning and its tool calls.

These descriptions are the only place that knows a family. The constraint on a call (`grammars`), the reader of an
answer (`scanner`, `calls`) and the detection of a template's format all come from them.
"""

from dataclasses import replace

from tokenloom.chat.markup import KINDS, CallFormat, ChatFormat, Elements, ReasoningFormat, Tags
from tokenloom.errors import StartupError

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
    close=("~]",),
)


def _listed(*starts: str, close: tuple[str, ...], hint: str | None = None) -> CallFormat:
    """Calls as a JSON list."""
    return replace(BARE_LIST, starts=starts, open="~[~", close=close, hint=hint)


def _dsml(name: str, block: str, space: str = "") -> ChatFormat:
    """DeepSeek's markup from V3.2 on, whose versions differ in the names of its tags."""
    opening, closing = f"<｜DSML｜{space}", f"</｜DSML｜{space}"
    labels = tuple('true">' if kind == "string" else 'false">' for kind in KINDS)
    calls = CallFormat(
        starts=(f"{opening}{block}>",),
        before_name=(f'\n{opening}invoke name="',),
        after_name=('">',),
        arguments=Tags(f'\n{opening}parameter name="', '" string="', f"{closing}parameter>", labels=labels),
        after_arguments=(f"\n{closing}invoke>",),
        separator="",
        close=(f"\n{closing}{block}>",),
    )
    return ChatFormat(name=name, calls=calls, reasoning=THINK)


_DEEPSEEK_V3_1 = CallFormat(
    starts=("<｜tool▁calls▁begin｜>",),
    open="~",
    before_name=("<｜tool▁call▁begin｜>",),
    after_name=("<｜tool▁sep｜>~",),
    after_arguments=("~<｜tool▁call▁end｜>",),
    separator="~",
    close=("~<｜tool▁calls▁end｜>",),
    explained=True,
)
_M3 = "]<]minimax[>["
_K3_NO_TEXT = "<|open|>response<|sep|><|close|>response<|sep|>"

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
        calls=_listed("<|tool_call|>", "<tool_call>", close=("~]",), hint="<|tool_call|>"),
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
            close=("~]",),
        ),
    ),
    ChatFormat(
        name="olmo3",
        calls=CallFormat(
            starts=("<function_calls>",),
            open="~",
            arguments="python",
            separator="\n",
            close=("~</function_calls>",),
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
            close=("~]~<|tool_call_end|>",),
            hint="List of tools: ",
        ),
        reasoning=THINK,
    ),
    ChatFormat(
        name="deepseek-v3",
        calls=replace(
            _DEEPSEEK_V3_1,
            before_name=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
            after_name=("\n```json\n",),
            after_arguments=("\n```<｜tool▁call▁end｜>",),
            separator="\n",
            hint="<｜tool▁outputs▁begin｜>",
        ),
        reasoning=THINK,
    ),
    ChatFormat(name="deepseek-v3.1", calls=_DEEPSEEK_V3_1, reasoning=THINK),
    _dsml("deepseek-v3.2", "function_calls"),
    _dsml("deepseek-v4", "tool_calls"),
    _dsml("deepseek-v4.1", "calls", space=" "),
    ChatFormat(
        name="kimi-k2",
        calls=CallFormat(
            starts=("<|tool_calls_section_begin|>",),
            open="~",
            before_name=("<|tool_call_begin|>~functions.",),
            after_name=(":%~<|tool_call_argument_begin|>~",),
            after_arguments=("~<|tool_call_end|>",),
            separator="~",
            close=("~<|tool_calls_section_end|>",),
            hint="<|im_system|>tool_declare",
            ids="functions.{name}:{number}",
        ),
        reasoning=THINK,
        end_tokens=("<|im_end|>",),
    ),
    ChatFormat(
        name="kimi-k3",
        calls=CallFormat(
            starts=("<|open|>tools<|sep|>", f"{_K3_NO_TEXT}<|open|>tools<|sep|>"),
            before_name=('<|open|>call tool="',),
            after_name=('" index="%"<|sep|>',),
            arguments=Tags(
                '<|open|>argument key="',
                '" type="',
                "<|close|>argument<|sep|>",
                labels=tuple(f'{kind}"<|sep|>' for kind in KINDS),
            ),
            after_arguments=("<|close|>call<|sep|>",),
            separator="",
            close=("<|close|>tools<|sep|><|close|>message<|sep|>",),
        ),
        reasoning=ReasoningFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        strays=("<|close|>message<|sep|>",),
        text_starts=("<|open|>response<|sep|>",),
        text_ends=("<|close|>response<|sep|>",),
        end_tokens=("<|end_of_msg|>",),
    ),
    ChatFormat(
        name="minimax-m1",
        calls=replace(BARE_LIST, starts=("<tool_calls>",), open="\n", separator="\n", close=("\n</tool_calls>",)),
        reasoning=THINK,
    ),
    ChatFormat(
        name="minimax-m2",
        calls=CallFormat(
            starts=("<minimax:tool_call>",),
            before_name=('\n<invoke name="',),
            after_name=('">',),
            arguments=Tags('\n<parameter name="', '">', "</parameter>"),
            after_arguments=("\n</invoke>",),
            separator="",
            close=("\n</minimax:tool_call>",),
        ),
        reasoning=THINK,
    ),
    ChatFormat(
        name="minimax-m3",
        calls=CallFormat(
            starts=(f"{_M3}<tool_call>",),
            before_name=(f'\n{_M3}<invoke name="',),
            after_name=('">',),
            arguments=Elements(_M3),
            after_arguments=(f"{_M3}</invoke>",),
            separator="",
            close=(f"\n{_M3}</tool_call>",),
        ),
        reasoning=ReasoningFormat("<mm:think>", "</mm:think>"),
    ),
    ChatFormat(name="nemotron", calls=_listed("<TOOLCALL>", close=("~]~</TOOLCALL>",)), reasoning=THINK),
    ChatFormat(
        name="phi4-mini",
        calls=_listed("<|tool_call|>", "", close=("~]~<|/tool_call|>", "~]"), hint="<|/tool|>"),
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
        text_ends=("[END FINAL RESPONSE]", "<|end|>"),
        strays=("<|end|>",),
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
