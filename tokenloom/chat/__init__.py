"""A conversation to tokens and one constraint, and an answer to typed events. Nothing here knows HTTP."""

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.formats import FORMATS
from tokenloom.chat.output.events import End, Event, Message, Reasoning, Text, ToolCall, gather
from tokenloom.chat.output.reader import AnswerReader
from tokenloom.chat.turn import Chat, Turn

__all__ = [
    "FORMATS",
    "AnswerReader",
    "Chat",
    "Conversation",
    "End",
    "Event",
    "Message",
    "Reasoning",
    "Text",
    "ToolCall",
    "Turn",
    "gather",
]
