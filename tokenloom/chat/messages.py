"""Messages and tools as clients write them, checked and put in the one form that chat templates read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import RequestError

# The most of each thing that one request may hold.
LIMITS = {
    "messages": 4096,
    "tools": 128,
    "n": 128,
    "answers": 1024,  # prompts times n
    "characters": 2_000_000,  # to tokenize, where the context does not bound them
    "tokens": 500_000,  # to detokenize
}

_ROLES = ("system", "developer", "user", "assistant", "tool")


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Copies in which content is text, and a call's arguments are an object."""
    checked = []
    for index, message in enumerate(_listed("messages", messages)):
        try:
            checked.append(_message(message))
        except RequestError as error:
            raise RequestError("messages", f"in message {index}, {error}") from None
    return checked


def check_tools(tools: object) -> list[dict[str, Any]] | None:
    if not tools:
        return None
    checked, names = _listed("tools", tools), set()
    for index, tool in enumerate(checked):
        function = _function(tool)
        if function is None or not re.fullmatch(r"[\w.:/-]{1,128}", function["name"]):
            raise RequestError(
                "tools",
                f'tool {index} must be {{"type": "function", "function": {{"name": ...}}}}, '
                "with a name of 1 to 128 letters, digits and _-.:/.",
            )
        if function["name"] in names:
            raise RequestError("tools", f"two tools are named {function['name']}.")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise RequestError("tools", f"the parameters of {function['name']} must be a JSON Schema object.")
        names.add(function["name"])
        checked[index] = {**tool, "function": function}
    return checked


def _listed(name: str, items: object) -> list[Any]:
    if not isinstance(items, list | tuple) or not items:
        raise RequestError(name, "must be a list with at least one entry.")
    if len(items) > LIMITS[name]:
        raise RequestError(name, f"has {len(items):,} entries, and at most {LIMITS[name]:,} are allowed.")
    return list(items)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _function(holder: object) -> dict[str, Any] | None:
    """The named function of a tool or of a call, if it has one."""
    if isinstance(holder, Mapping) and holder.get("type") in ("function", None):
        function = holder.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return _without_nulls(function)
    return None


def _message(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise RequestError(None, f"role must be one of {', '.join(_ROLES)}.")
    message = _without_nulls(given)
    for name in ("audio", "function_call"):
        if name in message:
            raise RequestError(None, f"{name} is not supported.")
    content = message.get("content", message.get("refusal", "") if message["role"] == "assistant" else None)
    message["content"] = "\n".join(map(_text, content)) if isinstance(content, list | tuple) else content
    if not isinstance(message["content"], str):
        raise RequestError(None, "content must be text, or a list of text parts.")
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise RequestError(None, "tool_calls must be a list, in an assistant's message.")
        message["tool_calls"] = [_call(call) for call in calls]
    return message


def _text(part: object) -> str:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(kind, str) and kind not in ("text", "refusal"):
        raise RequestError(None, f"a content part of type {kind!r:.40} is not supported; this server reads only text.")
    if not isinstance(part, Mapping) or not isinstance(kind, str) or not isinstance(text := part.get(kind), str):
        raise RequestError(None, 'a content part must be {"type": "text", "text": ...}.')
    return text


def _call(call: Any) -> dict[str, Any]:
    if (function := _function(call)) is None:
        raise RequestError(
            None, 'a tool call must be {"type": "function", "function": {"name": ..., "arguments": ...}}.'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise RequestError(None, f"the arguments of {function['name']!r:.80} must be a JSON object.")
    return _without_nulls(call) | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
