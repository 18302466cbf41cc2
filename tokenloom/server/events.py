"""JSON and server-sent events, as bytes."""

from typing import Any

from pydantic_core import to_json
from starlette.types import Message

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"

# Legal in JSON, but some clients split a stream into lines at these too.
_LINE_BREAKS = {chr(code).encode(): rb"\u%04x" % code for code in (0x85, 0x2028, 0x2029)}


def encode(value: Any) -> bytes:
    data = to_json(value, inf_nan_mode="null")
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return data


def event(value: Any) -> bytes:
    return b"data: %b\n\n" % encode(value)


def named_event(value: Json) -> bytes:
    """An event that is named after its `type`, as in the Responses and Messages APIs."""
    return b"event: %b\ndata: %b\n\n" % (value["type"].encode(), encode(value))


def body_part(body: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}
