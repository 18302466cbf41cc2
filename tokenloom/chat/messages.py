"""Messages as clients write them, checked and put in the one form that chat templates read."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tokenloom.chat.pictures.sources import PICTURE_TYPES
from tokenloom.errors import RequestError
from tokenloom.models.vision.picture import Picture

# The most of each thing that one request may hold.
LIMITS = {
    "messages": 4096,
    "tools": 128,
    "n": 128,
    "answers": 1024,  # prompts times n
    "tokens": 500_000,  # to detokenize
}

NAME_CHARACTER = r"[\w.:/-]"  # of a tool's name
PICTURE_LEFT_OUT = "[The tool returned a picture. It was left out, because this model cannot see pictures.]"

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_MEDIA = dict.fromkeys(["input_audio", "audio", "audio_url"], "sound")
_MEDIA |= dict.fromkeys(["input_video", "video", "video_url"], "video")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # clients and templates each use one of them


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Copies in which content is text or parts, and a call's arguments are an object, or text if cut off.

    For a model that sees, the pictures have been opened by now.
    """
    checked, given = [], listed("messages", messages)
    for index, message in enumerate(given):
        try:
            checked.append(_message(message))
        except RequestError as error:
            raise RequestError("messages", f"in message {index}, {error}") from None
    if checked[-1]["role"] == "user" and given[-1]["content"] in ([], ()):
        raise RequestError("messages", f"in message {len(checked) - 1}, content is an empty list, so nothing is asked.")
    return checked


def listed(name: str, items: object) -> list[Any]:
    if not isinstance(items, list | tuple) or not items:
        raise RequestError(name, "must be a list with at least one entry.")
    if len(items) > LIMITS[name]:
        raise RequestError(name, f"has {len(items):,} entries, and at most {LIMITS[name]:,} are allowed.")
    return list(items)


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def function_of(holder: object) -> dict[str, Any] | None:
    """The named function of a tool or of a call, if it has one."""
    if isinstance(holder, Mapping) and holder.get("type") in ("function", None):
        function = holder.get("function")
        if isinstance(function, Mapping) and isinstance(function.get("name"), str):
            return _without_nulls(function)
    return None


def _message(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise RequestError(None, f"role must be one of {', '.join(_ROLES[:-1])}.")
    message = _without_nulls(given)
    if "audio" in message:
        raise RequestError(None, "audio is not supported.")
    # The role function and function_call are OpenAI's older forms of a tool's result and of a call.
    role = message["role"] = "tool" if message["role"] == "function" else message["role"]
    older = message.pop("function_call", None)
    if not isinstance(message.get("name", ""), str):
        raise RequestError(None, "name must be text.")
    content = message.get("content", "" if role in ("assistant", "tool") else None)
    if role == "assistant" and (refusal := message.pop("refusal", None)):
        said = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
        content = [*said, {"type": "text", "text": refusal}] if content else refusal
    if isinstance(content, list | tuple):
        content = [_part(part, role) for part in content] or ""
    message["content"] = content
    if not isinstance(message["content"], str | list):
        raise RequestError(None, "content must be text, or a list of parts.")
    if calls := message.pop("tool_calls", None) or (older and [{"function": older}]):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise RequestError(None, "tool_calls must be a list, in an assistant's message.")
        message["tool_calls"] = [_call(call) for call in calls]
    if reasoning := next(filter(None, [message.pop(name, None) for name in _REASONING_FIELDS]), None):
        if not isinstance(reasoning, str):
            raise RequestError(None, "reasoning_content must be text.")
        return with_reasoning(message, reasoning)
    return message


def with_reasoning(message: Mapping[str, Any], reasoning: str) -> dict[str, Any]:
    return {**message, **dict.fromkeys(_REASONING_FIELDS, reasoning)}


def without_reasoning(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key not in _REASONING_FIELDS}


def texts_of(message: Mapping[str, Any]) -> list[str]:
    """The text of each part of a checked message that is no picture."""
    return [part["text"] for part in parts_of(message) if "text" in part]


def pictures_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [part for part in parts_of(message) if "text" not in part]


def parts_of(message: Mapping[str, Any]) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _part(part: Any, role: str) -> dict[str, Any]:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind == "image" and isinstance(part.get("image"), Picture):
        return {"type": "image", "image": part["image"], "detail": part.get("detail")}
    if kind in PICTURE_TYPES and role == "tool":
        # An agent sends a result again in every turn, so a refusal would end its whole conversation.
        return {"type": "text", "text": PICTURE_LEFT_OUT}
    if kind in PICTURE_TYPES:
        raise RequestError(None, f"there is a picture ({kind}), and this model cannot see pictures.")
    if isinstance(kind, str) and kind not in ("text", "refusal"):
        what = f"{_MEDIA[kind]} ({kind})" if kind in _MEDIA else f"a content part of type {kind!r:.40}"
        raise RequestError(None, f"{what} is not supported; this server reads text and pictures.")
    if not isinstance(part, Mapping) or not isinstance(kind, str) or not isinstance(text := part.get(kind), str):
        raise RequestError(None, 'a content part must be {"type": "text", "text": ...}.')
    return {"type": "text", "text": text}


def _call(call: Any) -> dict[str, Any]:
    match call:
        case {"type": "custom", "custom": {"name": name, "input": text}}:
            call = {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    if (function := function_of(call)) is None:
        raise RequestError(
            None, 'a tool call must be {"type": "function", "function": {"name": ..., "arguments": ...}}.'
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(arguments)
            json.dumps(parsed, ensure_ascii=False).encode()  # an escape may stand for a lone surrogate
            arguments = parsed if isinstance(parsed, dict) else arguments
    elif not isinstance(arguments, Mapping):
        raise RequestError(None, f"the arguments of {function['name']!r:.80} must be JSON text or an object.")
    return _without_nulls(call) | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
