"""Ollama's clients send a whole chat however long it grows, and count on the server to forget its oldest turns."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from tokenloom.chat import Conversation

_INSTRUCTIONS = ("system", "developer")


def without_oldest(conversation: Conversation, room: int, count: Callable[[Conversation], int]) -> Conversation:
    """The most turns that fit in `room` tokens, or else the last. A turn is a user's message with its answers."""
    messages = conversation.messages
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]

    def beginning_at(start: int) -> Conversation:
        kept = [message for message in messages[:start] if message["role"] in _INSTRUCTIONS]
        return replace(conversation, messages=[*kept, *messages[start:]])

    first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: count(beginning_at(start)) <= room)
    return beginning_at(starts[first])
