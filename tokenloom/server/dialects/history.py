"""A conversation that arrives as a run of items or blocks, as the messages that `chat` reads."""

from typing import Any

from tokenloom.server.events import Json


class History:
    """An assistant's reasoning, text and calls are separate items on the wire, and one message here."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def text(self, role: str, texts: list[str], *, joined: bool) -> None:
        """`joined` adds them to the last message if that has this role."""
        last = self.messages[-1] if self.messages else {}
        unfinished = role == "assistant" and (not last.get("content") or "tool_calls" in last)
        if last.get("role") != role or not (joined or unfinished):
            self.messages.append(last := {"role": role, "content": []})
        last["content"] += _parts(texts)

    def reasoning(self, text: str) -> None:
        if text:
            turn = self._turn()
            turn["reasoning_content"] = "\n\n".join(filter(None, [turn.get("reasoning_content"), text]))

    def call(self, call_id: Any, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, call_id: Any, texts: list[str]) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": _parts(texts)})

    def _turn(self) -> Json:
        self.text("assistant", [], joined=True)
        return self.messages[-1]


def _parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def function_tool(name: Any, description: Any, parameters: Any, strict: Any) -> Json:
    """A tool in the shape of OpenAI's chat completions, which templates are written for."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}
