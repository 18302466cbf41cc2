"""Fits a conversation to a template that would refuse it, or leave some of it out.

Templates differ in what they can write: some have no system role, or need the roles to alternate, or take one call a
turn, or read content only as parts. Rather than know each one, we render an outline of the conversation, with a
number in place of each text, and see whether every number comes out. If not, we make every change that could
help, and then take back each one that is not needed. What a template can write is never changed.
"""

import hashlib
import re
from collections.abc import Callable
from functools import partial, reduce
from itertools import count, groupby
from typing import Any

from tokenloom.chat.calls import write_calls
from tokenloom.chat.formats import CallFormat
from tokenloom.chat.messages import texts_of, without_reasoning
from tokenloom.chat.template import TemplateRefusal
from tokenloom.errors import RequestError

Messages = list[dict[str, Any]]
Change = Callable[[Messages], Messages]

_STAND_IN = "7305918264"  # digits, which no filter alters
_LEAK = "4628195037"  # comes out if a template prints a list of parts as it is
_INSTRUCTIONS = ("system", "developer")


def fit(messages: Messages, render: Callable[[Messages], str], calls: CallFormat) -> Messages:
    """The messages, changed as little as it takes for `render` to write them all. `calls` is the model's format."""
    refusals = []

    def changed(changes: list[Change]) -> Messages:
        return reduce(lambda result, change: change(result), changes, messages)

    def writes_all(changes: list[Change]) -> bool:
        outline, wanted = _outline(changed(changes))
        try:
            text = render(outline)
        except TemplateRefusal as error:
            refusals.append(error)
            return False
        return _LEAK not in text and wanted <= set(re.findall(_STAND_IN + r"\d{6}", text))

    if writes_all([]):
        return messages
    # In the order in which they are applied, which is also from the mildest to the harshest.
    changes: list[Change] = [
        _parts_as_text,
        _names_in_text,
        _short_ids,
        _cut_off_arguments_as_object,
        _one_call_a_message,
        _text_or_reasoning_with_calls,
        partial(_calls_as_text, calls),
        _results_from_user,
        _one_system_message,
        _system_from_user,
    ]
    changes = [change for change in changes if change(messages) != messages]
    tried = [changes[:1], [*changes, _alternate], [*changes, _alternate, _text_as_parts]]
    if (needed := next(filter(writes_all, filter(None, tried)), None)) is None:
        raise refusals[0] if refusals else RequestError("messages", "the chat template would leave some of these out.")
    before: list[Change] = []
    while before != needed:  # one change may have been needed only because of another
        before = needed
        for change in reversed(before):
            if (fewer := [other for other in needed if other is not change]) and writes_all(fewer):
                needed = fewer
    return changed(needed)


def _outline(messages: Messages) -> tuple[Messages, set[str]]:
    """The messages with a number in place of each text, and the numbers that must come out."""
    serial, wanted = count(), set()

    def stand_in(text: str, needed: bool = True) -> str:
        number = f"{_STAND_IN}{next(serial):06}" if text else ""
        wanted.update([number] if number and needed else [])
        return number

    def outlined_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        arguments = stand_in(arguments) if isinstance(arguments, str) else {}
        return call | {"function": {"name": stand_in("name"), "arguments": arguments}}

    outline = []
    for message, name in zip(messages, _speakers(messages), strict=True):
        # Some templates leave out, on purpose, what the assistant said beside a call.
        texts = [stand_in(text, needed="tool_calls" not in message) for text in texts_of(message)]
        parts = [{"type": "text", "text": text, "leak": _LEAK} for text in texts]
        outline.append(message | {"content": parts if isinstance(message["content"], list) else texts[0]})
        if name:
            outline[-1]["name"] = stand_in(name)
        if "tool_calls" in message:
            outline[-1]["tool_calls"] = list(map(outlined_call, message["tool_calls"]))
    return outline, wanted


def _text(message: dict[str, Any]) -> str:
    return "\n".join(texts_of(message))


def _parts_as_text(messages: Messages) -> Messages:
    return [message | {"content": _text(message)} for message in messages]


def _speakers(messages: Messages) -> list[str]:
    """The name that the model must see with each message, if any.

    A result's name is its call's. A lone assistant is the model itself, which would copy the name into its answer.
    """
    assistants = {message.get("name") for message in messages if message["role"] == "assistant"} - {None}
    unnamed = ("tool",) if len(assistants) > 1 else ("tool", "assistant")
    return [m.get("name", "") if m["role"] not in (*unnamed, m.get("name")) and m["content"] else "" for m in messages]


def _names_in_text(messages: Messages) -> Messages:
    def changed(message: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: value for key, value in message.items() if key != "name"} | {
            "content": f"{name}: {_text(message)}"
        }

    return [changed(m, name) if name else m for m, name in zip(messages, _speakers(messages), strict=True)]


def _text_as_parts(messages: Messages) -> Messages:
    return [message | {"content": [{"type": "text", "text": _text(message)}]} for message in messages]


def _with_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates want nine letters or digits."""

    def short(key: object) -> str:
        fits = isinstance(key, str) and len(key) == 9 and key.isalnum()
        return str(key) if fits else hashlib.sha256(ascii(key).encode()).hexdigest()[:9]

    messages = _with_calls(messages, lambda call: call | {"id": short(call.get("id"))})
    return [m | {"tool_call_id": short(m.get("tool_call_id"))} if m["role"] == "tool" else m for m in messages]


def _cut_off_arguments_as_object(messages: Messages) -> Messages:
    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        text = call["function"]["arguments"]
        return call | {"function": call["function"] | {"arguments": {"text": text}}} if isinstance(text, str) else call

    return _with_calls(messages, wrapped)


def _one_call_a_message(messages: Messages) -> Messages:
    """Each call is followed by its own result."""
    split: Messages = []
    waiting: Messages = []  # calls whose results have not come yet
    for message in messages:
        if message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["tool_calls"][0].get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            split += [call, message]
            continue
        split += waiting
        waiting = []
        if len(calls := message.get("tool_calls", ())) > 1:
            waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            waiting[0] = message | {"tool_calls": calls[:1]}
        else:
            split.append(message)
    return split + waiting


def _text_or_reasoning_with_calls(messages: Messages) -> Messages:
    """gpt-oss has one place for the two."""
    return [without_reasoning(m) if "tool_calls" in m and m["content"] else m for m in messages]


def _calls_as_text(calls: CallFormat, messages: Messages) -> Messages:
    def changed(message: dict[str, Any]) -> dict[str, Any]:
        text = write_calls(calls, [call["function"] for call in message["tool_calls"]])
        before = _text(message) + "\n" if message["content"] else ""
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": before + text}

    return [changed(message) if "tool_calls" in message else message for message in messages]


def _results_from_user(messages: Messages) -> Messages:
    return [
        {"role": "user", "content": f"<tool_response>\n{_text(m)}\n</tool_response>"} if m["role"] == "tool" else m
        for m in messages
    ]


def _one_system_message(messages: Messages) -> Messages:
    """Those at the start become one. A later one is the user's, and stays in place so that the prefix cache holds."""
    start = next((i for i, message in enumerate(messages) if message["role"] not in _INSTRUCTIONS), len(messages))
    return ([_merged(messages[:start])] if start else []) + _system_from_user(messages[start:])


def _system_from_user(messages: Messages) -> Messages:
    return [message | {"role": "user"} if message["role"] in _INSTRUCTIONS else message for message in messages]


def _alternate(messages: Messages) -> Messages:
    """Neighbours of one role become one message, and the user speaks first."""
    merged = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        neighbours = list(group)
        merged += neighbours if role == "tool" else [_merged(neighbours)]
    start = next((i for i, message in enumerate(merged) if message["role"] not in _INSTRUCTIONS), len(merged))
    if start == len(merged) or merged[start]["role"] != "user":
        merged.insert(start, {"role": "user", "content": ""})
    return merged


def _merged(messages: Messages) -> dict[str, Any]:
    if len(messages) == 1:
        return messages[0]
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = "\n\n".join(filter(None, map(_text, messages)))
    return messages[0] | {"content": content} | ({"tool_calls": calls} if calls else {})
