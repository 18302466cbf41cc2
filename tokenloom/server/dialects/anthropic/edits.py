"""`context_management`: clearing old reasoning and old tool results from a conversation before the model reads it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from tokenloom.chat import Conversation
from tokenloom.server.dialects.history import FAILED, clear_reasoning, text_part
from tokenloom.server.dialects.parts import Part
from tokenloom.server.events import Json

_CLEARED = text_part("[This result was cleared to save room.]")
# The protocol's defaults.
_TRIGGER_TOKENS = 100_000
_KEPT_USES = 3


class _Amount(Part):
    value: int = Field(ge=0)


class Tokens(_Amount):
    type: Literal["input_tokens"]


class Uses(_Amount):
    type: Literal["tool_uses"]


class Turns(_Amount):
    type: Literal["thinking_turns"]


class AllTurns(Part):
    type: Literal["all"]


class ClearThinking(Part):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | Annotated[Turns | AllTurns, Field(discriminator="type")] | None = None

    @property
    def keeps_all(self) -> bool:
        return not isinstance(self.keep, Turns | None)

    def clear(self, messages: list[Json]) -> tuple[list[Json], int]:
        if self.keeps_all:
            return messages, 0
        return clear_reasoning(messages, self.keep.value if isinstance(self.keep, Turns) else 1)


class ClearToolUses(Part):
    type: Literal["clear_tool_uses_20250919"]
    trigger: Annotated[Tokens | Uses, Field(discriminator="type")] | None = None
    keep: Uses | None = None
    clear_at_least: Tokens | None = None
    exclude_tools: list[str] | None = None
    clear_tool_inputs: bool | list[str] | None = None

    def is_due(self, messages: list[Json], tokens: int) -> bool:
        if isinstance(self.trigger, Uses):
            return len(_calls(messages)) > self.trigger.value
        return tokens > (self.trigger.value if self.trigger else _TRIGGER_TOKENS)

    def clear(self, messages: list[Json]) -> tuple[list[Json], int]:
        calls, excluded = _calls(messages), set(self.exclude_tools or ())
        older = calls[: max(len(calls) - (self.keep.value if self.keep else _KEPT_USES), 0)]
        names = {call["id"]: name for call in older if (name := call["function"]["name"]) not in excluded}
        without_input = set(names.values() if self.clear_tool_inputs is True else self.clear_tool_inputs or ())

        def cleared_call(call: Json) -> Json:
            cleared = names.get(call["id"]) in without_input
            return call | {"function": call["function"] | {"arguments": {}}} if cleared else call

        def cleared(message: Json) -> Json:
            if message.get("tool_call_id") in names:
                return message | {"content": [FAILED, _CLEARED] if FAILED in message["content"] else [_CLEARED]}
            return message | {"tool_calls": list(map(cleared_call, message.get("tool_calls", ())))}

        return list(map(cleared, messages)), len(names)


def _calls(messages: list[Json]) -> list[Json]:
    return [call for message in messages for call in message.get("tool_calls", ())]


class ContextManagement(Part):
    # Each edit may have the whole prompt counted.
    edits: list[Annotated[ClearThinking | ClearToolUses, Field(discriminator="type")]] | None = Field(
        None, max_length=4
    )

    @property
    def keeps_all_thinking(self) -> bool:
        return any(isinstance(edit, ClearThinking) and edit.keeps_all for edit in self.edits or ())

    def apply(
        self, conversation: Conversation, count: Callable[[Conversation], int]
    ) -> tuple[Conversation, list[Json]]:
        """The conversation after the edits, and the protocol's report of those that changed it."""
        applied: list[Json] = []
        tokens = 0
        for edit in self.edits or ():
            before = list(map(dict, conversation.messages))
            messages, number = edit.clear(before)
            if not number:
                continue
            tokens = tokens or count(conversation)
            if isinstance(edit, ClearToolUses) and not edit.is_due(before, tokens):
                continue
            edited = replace(conversation, messages=messages)
            left = count(edited)
            if isinstance(edit, ClearToolUses) and edit.clear_at_least and tokens - left < edit.clear_at_least.value:
                continue
            counted = "cleared_tool_uses" if isinstance(edit, ClearToolUses) else "cleared_thinking_turns"
            applied.append({"type": edit.type, counted: number, "cleared_input_tokens": tokens - left})
            conversation, tokens = edited, left
        return conversation, applied
