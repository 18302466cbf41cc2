"""A conversation that arrives as a run of items or blocks, as the messages that `chat` reads."""

import json
from typing import Any

from tokenloom.server.events import Json

# Templates that drop the reasoning of earlier turns each have their own switch for it.
KEEP_REASONING = dict.fromkeys(["preserve_thinking", "keep_past_thinking"], True)
KEEP_REASONING |= dict.fromkeys(["clear_thinking", "drop_thinking", "truncate_history_thinking"], False)


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def json_part(value: Any) -> Json:
    return text_part(json.dumps(value, ensure_ascii=False))


def left_out(what: str) -> Json:
    """An agent sends a tool's result again in every turn, so refusing one would end its whole conversation."""
    return text_part(f"[The tool returned {what}. It was left out, because this server cannot read it.]")


# Templates have no place for how a call ended, so its result begins with one of these.
FAILED = text_part("Error: the tool call failed.")
UNFINISHED = text_part("The tool call has not finished.")


class History:
    """An assistant's reasoning, text and calls are separate items on the wire, and one message here."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._reasoning: dict[int, list[str]] = {}  # by the index of its message

    def messages(self) -> list[Json]:
        reasoning = {index: {"reasoning_content": "\n\n".join(texts)} for index, texts in self._reasoning.items()}
        return [message | reasoning.get(index, {}) for index, message in enumerate(self._messages)]

    def say(self, role: str, parts: list[Json], *, joined: bool) -> None:
        """`joined` adds them to the last message if that has this role."""
        last = self._messages[-1] if self._messages else {}
        unfinished = role == "assistant" and (not last.get("content") or "tool_calls" in last)
        if last.get("role") != role or not (joined or unfinished):
            self._messages.append(last := {"role": role, "content": []})
        last["content"] += parts

    def reason(self, text: str) -> None:
        if text:
            self.say("assistant", [], joined=True)
            self._reasoning.setdefault(len(self._messages) - 1, []).append(text)

    def call(self, call_id: str | None, name: str, arguments: Any) -> None:
        self.say("assistant", [], joined=True)
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._messages[-1].setdefault("tool_calls", []).append(call)

    def result(self, call_id: str | None, parts: list[Json]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})


def clear_reasoning(messages: list[Json], kept_turns: int) -> tuple[list[Json], int]:
    """The messages with reasoning only in the last turns that have any, and the number of turns that lost theirs."""
    turns: dict[int, list[int]] = {}  # the messages with reasoning, by the user's message that they answer
    asked = -1
    for index, message in enumerate(messages):
        if message["role"] == "user":
            asked = index
        elif message.get("reasoning_content"):
            turns.setdefault(asked, []).append(index)
    older = list(turns.values())[: max(len(turns) - kept_turns, 0)]
    cleared = {index: {"reasoning_content": None} for turn in older for index in turn}
    return [message | cleared.get(index, {}) for index, message in enumerate(messages)], len(older)
