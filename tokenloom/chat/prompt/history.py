"""Fits a conversation to a template that would refuse it, or leave some of it out.

Templates differ in what they can write: some have no system role, or need the roles to alternate, or take one call a
turn, or read content only as parts. Rather than know each one, we render an outline of the conversation, with a
number in place of each text, and see whether every number comes out, and in its place. If not, we make every change
that could help, and then take back each one that is not needed. What a template can write is never changed.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import count, groupby
from typing import Any

from tokenloom.chat.markup import CallFormat, pattern
from tokenloom.chat.messages import parts_of, pictures_of, texts_of, with_reasoning, without_reasoning
from tokenloom.chat.prompt.call_text import write_calls
from tokenloom.chat.template import PROBE_MESSAGE, TemplateRefusal
from tokenloom.errors import RequestError

Messages = list[dict[str, Any]]
Content = str | list[dict[str, Any]]
Change = Callable[[Messages], Messages]

_STAND_IN = "7305918264"  # digits, which no filter alters
_LEAK = "4628195037"  # comes out if a template prints a list of parts as it is
_INSTRUCTIONS = ("system", "developer")
_PICTURE_FOLLOWS = {"type": "text", "text": "[A picture, which is shown in the next message from the user.]"}


def fit(messages: Messages, render: Callable[[Messages], str], calls: CallFormat, placeholder: str = "") -> Messages:
    """The messages, changed as little as it takes for `render` to write them all.

    `calls` is the model's format, and `placeholder` what its template writes for a picture.
    """
    refusals = []
    messages = with_own_ids(messages, calls)
    pictures = sum(len(pictures_of(message)) for message in messages) if placeholder else 0
    joins = any(map(_has_text_beside_calls, messages)) and _joins_text_and_call(render, calls)

    def changed(changes: list[Change]) -> Messages:
        return reduce(lambda result, change: change(result), changes, messages)

    def writes_all(changes: list[Change]) -> bool:
        outline = _Outline(changed(changes), all_in_order=joins, names_in_ids=bool(calls.ids))
        try:
            text = render(outline.messages)
            return outline.is_written_in(text) and (not pictures or text.count(placeholder) == pictures)
        except TemplateRefusal as error:
            refusals.append(error)
            return False

    if writes_all([]):
        return messages
    calls_as_text = partial(_calls_as_text, calls)
    # In the order in which they are applied, which is also from the mildest to the harshest.
    changes: list[Change] = [
        _parts_as_text,
        _pictures_from_user,
        _names_in_text,
        *([] if calls.ids else [_short_ids]),
        _cut_off_arguments_as_object,
        _one_call_a_message,
        _text_before_calls if joins else _text_or_reasoning_beside_calls,
        calls_as_text,
        _results_from_user,
        _one_system_message,
        _system_from_user,
    ]
    changes = [change for change in changes if change(messages) != messages]
    native = [change for change in changes if change not in (calls_as_text, _results_from_user)]
    as_text = [*native, arguments_as_text] if calls_as_text in changes else []
    tried = [changes[:1], native, as_text, [*changes, _alternate], [*changes, _alternate, _text_as_parts]]
    if (needed := next(filter(writes_all, filter(None, tried)), None)) is None:
        lost = "some of these, or their pictures," if pictures else "some of these"
        raise refusals[0] if refusals else RequestError("messages", f"the chat template would leave {lost} out.")
    before: list[Change] = []
    while before != needed:  # one change may have been needed only because of another
        before = needed
        for change in reversed(before):
            if (fewer := [other for other in needed if other is not change]) and writes_all(fewer):
                needed = fewer
    return changed(needed)


class _Outline:
    """The messages with a number in place of each text. The order of the last turn always counts."""

    def __init__(self, messages: Messages, all_in_order: bool, names_in_ids: bool) -> None:
        self._names_in_ids = names_in_ids
        self._serial, self._all_in_order = count(), all_in_order
        self._wanted: set[str] = set()
        self._ordered: list[str] = []  # what the assistant and its tools said
        self.messages = list(map(self._message, messages, _speakers(messages)))

    def is_written_in(self, text: str) -> bool:
        """Gemma 4 writes the text beside a call after the call's result, and then opens no turn."""
        places = {found[0]: found.start() for found in re.finditer(_STAND_IN + r"\d{6}", text)}
        order = [places[number] for number in self._ordered if number in places]
        return _LEAK not in text and self._wanted <= places.keys() and order == sorted(order)

    def _message(self, message: dict[str, Any], name: str) -> dict[str, Any]:
        # Some templates leave out, on purpose, what the assistant said beside a call.
        texts = [self._stand_in(text, needed="tool_calls" not in message) for text in texts_of(message)]
        if message["role"] == "user" and not self._all_in_order:
            self._ordered.clear()
        self._ordered += texts if message["role"] in ("assistant", "tool") else ()
        numbers = iter(texts)
        parts = [
            part | {"text": next(numbers), "leak": _LEAK} if "text" in part else part for part in parts_of(message)
        ]
        outlined = message | {"content": parts if isinstance(message["content"], list) else texts[0]}
        if name:
            outlined["name"] = self._stand_in(name)
        if "tool_calls" in message:
            outlined["tool_calls"] = list(map(self._call, message["tool_calls"]))
        return outlined

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        arguments = self._stand_in(arguments) if isinstance(arguments, str) else {}
        name = self._stand_in("name")
        outlined = call | {"function": {"name": name, "arguments": arguments}}
        # An id that is made from the name may be written in its place.
        return outlined | {"id": name} if self._names_in_ids else outlined

    def _stand_in(self, text: str, needed: bool = True) -> str:
        number = f"{_STAND_IN}{next(self._serial):06}" if text else ""
        self._wanted.update([number] if number and needed else [])
        return number


def _text(message: dict[str, Any]) -> str:
    return "\n".join(texts_of(message))


def _joined(contents: Iterable[Content], separator: str = "") -> Content:
    """As text, unless there are pictures. The separator stands between two texts, and not beside a picture."""
    parts: list[dict[str, Any]] = []
    given = (part for content in contents for part in parts_of({"content": content}))
    for is_text, group in groupby(given, key=lambda part: "text" in part):
        run = list(group)
        parts += [{"type": "text", "text": separator.join(part["text"] for part in run)}] if is_text else run
    return parts if any("text" not in part for part in parts) else "".join(part["text"] for part in parts)


def _content(message: dict[str, Any]) -> Content:
    return message["content"] if isinstance(message["content"], str) else _joined([message["content"]], "\n")


def _parts_as_text(messages: Messages) -> Messages:
    return [message | {"content": _content(message)} for message in messages]


def _pictures_from_user(messages: Messages) -> Messages:
    """Many templates show only the user's. Others go in a message of the user's, after any results of calls."""
    moved: Messages = []
    waiting: list[dict[str, Any]] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if message["role"] != "user" and (pictures := pictures_of(message)):
            waiting += pictures
            parts = [part if "text" in part else _PICTURE_FOLLOWS for part in message["content"]]
            message = message | {"content": _joined([parts], "\n")}
        moved.append(message)
        if waiting and not (following and following["role"] in ("tool", *_INSTRUCTIONS)):
            moved.append({"role": "user", "content": waiting})
            waiting = []
    return moved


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
            "content": _joined([f"{name}: ", _content(message)])
        }

    return [changed(m, name) if name else m for m, name in zip(messages, _speakers(messages), strict=True)]


def _text_as_parts(messages: Messages) -> Messages:
    return [message | {"content": parts_of({"content": _content(message)})} for message in messages]


def _with_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [m | {"tool_calls": list(map(change, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def _short_ids(messages: Messages) -> Messages:
    """Mistral's templates want nine letters or digits."""

    def short(key: object) -> str:
        fits = isinstance(key, str) and len(key) == 9 and key.isalnum()
        return str(key) if fits else hashlib.sha256(ascii(key).encode()).hexdigest()[:9]

    messages = _with_calls(messages, lambda call: call | {"id": short(call.get("id"))})
    return [m | {"tool_call_id": short(m.get("tool_call_id"))} if m["role"] == "tool" else m for m in messages]


def with_own_ids(messages: Messages, calls: CallFormat) -> Messages:
    """Kimi's templates write a call's id in place of its name. The results are in the order of the calls."""
    if not (form := calls.ids):
        return messages
    numbers, waiting = count(), deque[str]()

    def numbered(call: dict[str, Any]) -> dict[str, Any]:
        waiting.append(form.format(name=call["function"]["name"], number=next(numbers)))
        return call | {"id": waiting[-1]}

    return [
        m | {"tool_call_id": waiting.popleft()} if m["role"] == "tool" else m for m in _with_calls(messages, numbered)
    ]


def arguments_as_text(messages: Messages) -> Messages:
    """DeepSeek's templates, up to V3.1, take them only as JSON text."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": text}}

    return _with_calls(messages, changed)


def _cut_off_arguments_as_object(messages: Messages) -> Messages:
    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        text = call["function"]["arguments"]
        return call | {"function": call["function"] | {"arguments": {"text": text}}} if isinstance(text, str) else call

    return _with_calls(messages, wrapped)


def _one_call_a_message(messages: Messages) -> Messages:
    """Each call is followed by its own result. The results are in the order of the calls."""
    split: Messages = []
    waiting: deque[dict[str, Any]] = deque()
    for message in messages:
        if message["role"] == "tool" and waiting:
            split += [waiting.popleft(), message]
        elif len(calls := message.get("tool_calls", ())) > 1:
            waiting.append(message | {"tool_calls": calls[:1]})
            waiting += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:])
        else:
            split.append(message)
    return [*split, *waiting]


def _has_text_beside_calls(message: dict[str, Any]) -> bool:
    return "tool_calls" in message and bool(message["content"])


def _joins_text_and_call(render: Callable[[Messages], str], calls: CallFormat) -> bool:
    """Whether the template writes a message of text, and one with a call after it, as one turn."""
    call = {"id": "probe0000", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
    probe: Messages = [
        PROBE_MESSAGE,
        {"role": "assistant", "content": _STAND_IN},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probe_result", "tool_call_id": call["id"]},
    ]
    try:
        return all(calls.starts) and bool(re.search(rf"{_STAND_IN}\s*{pattern(*calls.starts)}", render(probe)))
    except TemplateRefusal:
        return False


def _text_before_calls(messages: Messages) -> Messages:
    """As a message of its own, with the reasoning that came before it."""
    split = []
    for message in messages:
        if _has_text_beside_calls(message):
            split.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = without_reasoning(message) | {"content": ""}
        split.append(message)
    return split


def _text_or_reasoning_beside_calls(messages: Messages) -> Messages:
    """For a template with one place before a call. In the last turn the two share it, and earlier reasoning goes."""
    last_turn = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)

    def changed(index: int, message: dict[str, Any]) -> dict[str, Any]:
        if index < last_turn:
            return without_reasoning(message)
        both = "\n\n".join(filter(None, [message.get("reasoning_content"), _text(message)]))
        return with_reasoning(message, both) | {"content": ""}

    return [changed(index, m) if _has_text_beside_calls(m) else m for index, m in enumerate(messages)]


def _calls_as_text(calls: CallFormat, messages: Messages) -> Messages:
    def changed(message: dict[str, Any]) -> dict[str, Any]:
        text = write_calls(calls, [call["function"] for call in message["tool_calls"]])
        content = _joined([_content(message), text], "\n") if message["content"] else text
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    return [changed(message) if "tool_calls" in message else message for message in messages]


def _results_from_user(messages: Messages) -> Messages:
    def changed(result: dict[str, Any]) -> dict[str, Any]:
        return {"role": "user", "content": _joined(["<tool_response>\n", _content(result), "\n</tool_response>"])}

    return [changed(message) if message["role"] == "tool" else message for message in messages]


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
    if len({message.get("name") for message in messages}) > 1:
        messages = _names_in_text(messages)
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = _joined(filter(None, map(_content, messages)), "\n\n")
    return messages[0] | {"content": content} | ({"tool_calls": calls} if calls else {})
