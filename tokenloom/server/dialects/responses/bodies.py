"""The body of /v1/responses, and the conversation that it stands for."""

import json
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.history import History, function_tool
from tokenloom.server.dialects.openai.bodies import HINTS, NamedSchema
from tokenloom.server.dialects.translation import DialectBody
from tokenloom.server.errors import Path, error_at
from tokenloom.server.events import Json
from tokenloom.server.schemas import Body


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = Field(None, description="Has no effect.")


class ReasoningOptions(Body):
    model_config = ConfigDict(extra="ignore")  # the rest ask how to summarize it, and it is given in full

    effort: str | None = Field(None, description="From none, which asks for the least, to max.")


class ResponsesBody(DialectBody):
    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"input": "Hello!"}]})

    # max_tool_calls limits hosted tools alone.
    IGNORED = HINTS | {"stream_options", "max_tool_calls", "storage_routing", "background_options", "image"}
    IGNORED |= {"access_programs", "client_metadata"}
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["conversation", "prompt", "moderation"]),
        "background": False,
        "context_management": [],
        "truncation": "disabled",
    }

    input: str | list[dict[str, Any]] | None = Field(None, description="Text, or a list of items.")
    instructions: str | None = Field(None, description="A system message, for this response only.")
    previous_response_id: str | None = Field(None, description="Go on from a stored response.")
    store: bool | None = Field(None, description="Keep the response in memory for a while. True if left out.")
    metadata: dict[str, Any] | None = Field(None, description="Is returned as it is.")
    max_output_tokens: int | None = Field(None, description="Most new tokens, reasoning included.")
    tools: list[dict[str, Any]] | None = Field(None, description="Function tools.")
    tool_choice: str | dict[str, Any] | None = Field(None, description="none, auto, required, or a tool by name.")
    parallel_tool_calls: bool | None = Field(None, description="false allows at most one call.")
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    thinking_token_budget: int | None = Field(None, description="Most tokens of reasoning.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the template.")
    include: list[str] | None = Field(None, description="message.output_text.logprobs adds log-probabilities.")
    top_logprobs: int | None = Field(None, description="Alternatives to list for each token.")

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    def constraints(self) -> dict[str, Constraint]:
        given, form = super().constraints(), self.text.format if self.text else None
        if form is None or form.type == "text":
            return given
        if (form.type == "json_schema") != (form.definition is not None):
            raise error_at(("text", "format", "schema"), "goes with the type json_schema, and only with that.")
        schema = {"type": "object"} if form.definition is None else form.definition
        return given | {"text": Constraint("json_schema", schema)}

    def conversation(self, earlier: list[Json], items: list[Json]) -> Conversation:
        """`earlier` are the items of previous responses, and `items` this body's own with references looked up."""
        if not earlier and not items and not self.instructions:
            raise RequestError("input", "is required.")
        history = History()
        if self.instructions:
            history.text("system", [self.instructions], joined=False)
        for index, item in enumerate([*earlier, *items], -len(earlier)):
            _add_item(history, item, ("input", index))
        return Conversation(
            messages=history.messages,
            tools=[_tool(tool, ("tools", index)) for index, tool in enumerate(self.tools or ())],
            tool_choice=_tool_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort if self.reasoning else None,
            thinking_token_budget=self.thinking_token_budget,
            chat_template_kwargs=self.chat_template_kwargs,
            add_special_tokens=bool(self.add_special_tokens),
        )


def _add_item(history: History, item: Json, path: Path) -> None:
    match item.get("type") or "message", item:
        case "message", {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            history.text(role, _texts(content, (*path, "content")), joined=False)
        case "message", _:
            raise error_at(path, "a message needs content, and a role of system, developer, user or assistant.")
        case "reasoning", _:
            field = "content" if item.get("content") else "summary"
            history.reasoning("\n\n".join(_texts(item.get(field), (*path, field))))
        case "function_call", {"name": str(name), "arguments": str(arguments)}:
            history.call(item.get("call_id"), name, arguments)
        case "function_call", _:
            raise error_at(path, "a function_call needs a name and arguments, both as text.")
        case "custom_tool_call", {"name": str(name), "input": text}:
            history.call(item.get("call_id"), name, {"input": text})
        case "function_call_output" | "custom_tool_call_output", _:
            if "output" not in item:
                raise error_at((*path, "output"), "is required.")
            history.result(item.get("call_id"), _texts(item["output"], (*path, "output")))
        # A conversation that began elsewhere may hold the work of hosted tools, which reads as that of any other tool.
        case str(kind), _ if kind.endswith("_call"):
            history.call(item.get("call_id", item.get("id")), kind.removesuffix("_call"), _payload(item))
            if "call_id" not in item:  # the host ran it, so no item follows with its result
                history.result(item.get("id"), [str(item.get("status") or "completed")])
        case str(kind), _ if kind.endswith("_call_output"):
            history.result(item.get("call_id", item.get("id")), [json.dumps(_payload(item), ensure_ascii=False)])
        case kind, _:
            raise error_at(path, f"an item of type {kind!r:.60} is not supported by this server.")


def _payload(item: Json) -> Json:
    return {name: value for name, value in item.items() if name not in ("type", "id", "call_id", "status")}


def _texts(content: Any, path: Path) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | None):
        raise error_at(path, "must be text or a list of parts.")
    return [_text(part, (*path, index)) for index, part in enumerate(content or ())]


def _text(part: Any, path: Path) -> str:
    match part:
        case {"type": "input_text" | "output_text" | "text" | "reasoning_text" | "summary_text"}:
            if not isinstance(text := part.get("text"), str):
                raise error_at((*path, "text"), "must be text.")
            return text
        case {"type": "refusal", "refusal": str(refusal)}:
            return refusal
        case {"type": kind}:
            raise error_at(path, f"a part of type {kind!r:.60} is not supported; this server reads only text.")
    raise error_at(path, 'must be {"type": "input_text", "text": ...}.')


def _tool(tool: Json, path: Path) -> Json:
    if (kind := tool.get("type")) != "function":
        raise error_at(path, f"a tool of type {kind!r:.60} is not supported; this server offers only function tools.")
    if not isinstance(tool.get("name"), str):
        raise error_at((*path, "name"), "is required, beside the tool's type.")
    return function_tool(*map(tool.get, ("name", "description", "parameters", "strict")))


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools", "tools": [*tools]}:
            allowed = {"mode": choice.get("mode", "auto"), "tools": list(map(_tool_choice, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": "function", "name": name}:
            return {"type": "function", "function": {"name": name}}
        case dict():
            kind = choice.get("type")
            raise RequestError("tool_choice", f'must be {{"type": "function", "name": ...}}, not this {kind!r:.60}.')
    return choice
