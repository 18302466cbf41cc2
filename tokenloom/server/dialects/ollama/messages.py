"""Ollama's messages and tools, as those that `chat` reads."""

from typing import Any

from pydantic import Field

from tokenloom.chat.pictures.sources import base64_part
from tokenloom.server.dialects.history import text_part
from tokenloom.server.dialects.parts import Part
from tokenloom.server.events import Json


class CalledFunction(Part):
    IGNORED = frozenset({"index"})

    name: str
    arguments: dict[str, Any] | str | None = None


class Call(Part):
    IGNORED = frozenset({"type"})

    id: str | None = None
    function: CalledFunction


class Message(Part):
    role: str
    content: str = ""
    thinking: str | None = None
    images: list[str] = Field([], description="Each is a picture's file, in base64.")
    tool_calls: list[Call] = Field([])
    tool_name: str | None = Field(None, description="The tool whose result this is.")
    name: str | None = Field(None, description="The speaker's name, or an older name for tool_name.")
    tool_call_id: str | None = None

    def for_chat(self) -> Json:
        message = self.model_dump(include={"tool_calls", "tool_call_id"}, exclude_none=True)
        message |= {"role": self.role.lower(), "content": content_of(self.content, self.images)}
        return message | {"reasoning_content": self.thinking, "name": self.tool_name or self.name or None}


def content_of(text: str, images: list[str]) -> str | list[Json]:
    return [*map(base64_part, images), *([text_part(text)] if text else [])] if images else text


def with_valid_schema(tool: Json) -> Json:
    """Go's clients write null or "" for what a schema lacks, and Python's writes a union as "integer, string"."""
    match tool:
        case {"function": {"parameters": dict(parameters)} as function}:
            schema = {key: value for key, value in parameters.items() if value not in (None, "")}
            if isinstance(properties := schema.get("properties"), dict):
                schema["properties"] = {name: _with_types(each) for name, each in properties.items()}
            return tool | {"type": tool.get("type") or "function", "function": {**function, "parameters": schema}}
    return tool


def _with_types(schema: Any) -> Any:
    match schema:
        case {"type": str(types)} if "," in types:
            return {**schema, "type": sorted(each.strip() for each in types.split(","))}  # it joins a set, in any order
        case {"type": "" | None, **rest}:
            return rest
    return schema
