"""What a turn's answer is made of. Its events come in this order: Reasoning and Text, ToolCall, End."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """The next piece of a call's arguments, as JSON text. A new `index` opens a new call."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class End:
    reason: Literal["stop", "length", "tool_calls"]
    stop_sequence: str | None = None
    reasoning_tokens: int = 0


Event = Text | Reasoning | ToolCall | End


@dataclass(frozen=True)
class Message:
    """A whole answer. Each of its `tool_calls` has all its arguments."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    end: End

    def as_json(self) -> dict[str, Any]:
        """The assistant's message in OpenAI's shape, which can be sent back as history."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.tool_calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


def gather(events: Iterable[Event]) -> Message:
    """All the events of one answer, as a message."""
    events = list(events)
    pieces: dict[int, list[ToolCall]] = {}
    for event in events:
        if isinstance(event, ToolCall):
            pieces.setdefault(event.index, []).append(event)
    return Message(
        "".join(event.text for event in events if isinstance(event, Text)),
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        [replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in pieces.values()],
        next(event for event in reversed(events) if isinstance(event, End)),
    )
