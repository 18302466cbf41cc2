"""The bodies of /v1/messages, and the conversation that they stand for."""

import json
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.anthropic.signatures import reasoning_in
from tokenloom.server.dialects.history import History, function_tool
from tokenloom.server.dialects.translation import DialectBody
from tokenloom.server.errors import Path, error_at
from tokenloom.server.events import Json
from tokenloom.server.schemas import Body

Content = str | list[dict[str, Any]]


class _Open(Body):
    """Hints such as `cache_control` may stand almost anywhere."""

    model_config = ConfigDict(extra="ignore")


class InputMessage(_Open):
    role: Literal["user", "assistant", "system"]
    content: Content


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def renamed(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(_Open):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, description="Most tokens of reasoning.")
    display: str | None = Field(None, description="Unless omitted, it is given in full.")


class OutputFormat(Body):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None
    task_budget: dict[str, Any] | None = Field(None, description="Has no effect.")


class CountBody(DialectBody):
    """All that goes into the prompt."""

    IGNORED = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"})
    IGNORED |= {"context_management", "user_profile_id", "workspace_id", "betas", "max_tokens"}
    IGNORED |= {"billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["container", "compaction", "thread"]),
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
    }

    messages: list[InputMessage] = Field(description="If the last is the assistant's, the answer goes on with it.")
    system: Content | None = None
    tools: list[dict[str, Any]] | None = Field(None, description="Tools that the client runs.")
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = Field(None, description="Left out: what the model does by itself.")
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older name of output_config.format.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the template.")

    def constraints(self) -> dict[str, Constraint]:
        forms = {"output_config": self.output_config and self.output_config.format, "output_format": self.output_format}
        given = {name: Constraint("json_schema", form.definition) for name, form in forms.items() if form}
        return super().constraints() | given

    def conversation(self) -> Conversation:
        history, choice, thinking = History(), self.tool_choice, self.thinking
        if self.system:
            history.text("system", _texts(self.system, ("system",)), joined=False)
        for index, message in enumerate(self.messages):
            blocks = (
                [{"type": "text", "text": message.content}] if isinstance(message.content, str) else message.content
            )
            for at, block in enumerate(blocks):
                _add_block(history, message.role, block, ("messages", index, "content", at))
        messages = history.messages if self.messages else []
        prefilled = bool(messages) and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if prefilled and not any(part["text"] for part in messages[-1]["content"]):
            messages, prefilled = messages[:-1], False
        effort: str | None = self.output_config.effort if self.output_config else None
        if thinking and thinking.type != "between_tools":
            effort = "none" if thinking.type == "disabled" else effort or "medium"
        return Conversation(
            messages=messages,
            tools=[_tool(tool, ("tools", index)) for index, tool in enumerate(self.tools or ())],
            tool_choice=choice.renamed() if choice else None,
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            reasoning_effort=effort,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
            continue_final_message=prefilled,
            chat_template_kwargs=self.chat_template_kwargs,
            add_special_tokens=bool(self.add_special_tokens),
        )


class MessagesBody(CountBody):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"examples": [{"max_tokens": 32, "messages": [{"role": "user", "content": "Hello!"}]}]},
    )

    max_tokens: int = Field(description="Most new tokens, reasoning included. The context may end the answer sooner.")
    stop_sequences: list[str] | None = Field(None, description="These end the answer, and are not part of it.")


def _add_block(history: History, role: str, block: Json, path: Path) -> None:
    # The work of hosted tools, from a conversation that began elsewhere, reads as that of any other tool.
    match block.get("type"):
        case "thinking":
            if not isinstance(text := block.get("thinking"), str):
                raise error_at((*path, "thinking"), "must be text.")
            history.reasoning(text or reasoning_in(block.get("signature")))
        case "redacted_thinking":
            pass  # only its maker can read it
        case "tool_use" | "server_tool_use" | "mcp_tool_use":
            if role != "assistant" or not isinstance(block.get("name"), str):
                raise error_at(path, "a tool_use needs a name, and belongs in an assistant's message.")
            history.call(block.get("id"), block["name"], block.get("input"))
        case "tool_result" | "mcp_tool_result":
            history.result(block.get("tool_use_id"), _texts(block.get("content"), (*path, "content")))
        case str(kind) if kind.endswith("_tool_result"):
            history.result(block.get("tool_use_id"), [json.dumps(block.get("content"), ensure_ascii=False)])
        case _:
            history.text(role, _block_texts(block, path), joined=True)


def _texts(content: Any, path: Path) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | None):
        raise error_at(path, "must be text or a list of blocks.")
    return [text for index, block in enumerate(content or ()) for text in _block_texts(block, (*path, index))]


def _block_texts(block: Any, path: Path) -> list[str]:
    match block:
        case {"type": "text"}:
            if not isinstance(text := block.get("text"), str):
                raise error_at((*path, "text"), "must be text.")
            return [text]
        case {"type": "document", "source": {"type": "text", "data": body} | {"type": "content", "content": body}}:
            return _headings(block, "title", "context") + _texts(body, (*path, "source"))
        case {"type": "search_result"}:
            return _headings(block, "title", "source") + _texts(block.get("content"), (*path, "content"))
        case {"type": "tool_reference"}:
            return _headings(block, "tool_name")
        case {"type": kind}:
            raise error_at(path, f"this block of type {kind!r:.60} is not supported; this server reads only text.")
    raise error_at(path, 'must be {"type": "text", "text": ...}.')


def _headings(block: Json, *names: str) -> list[str]:
    return [block[name] for name in names if isinstance(block.get(name), str)]


def _tool(tool: Json, path: Path) -> Json:
    if (kind := tool.get("type")) not in (None, "custom"):
        raise error_at(path, f"a tool of type {kind!r:.60} is not supported; give a name and an input_schema.")
    if not isinstance(tool.get("name"), str) or not isinstance(schema := tool.get("input_schema"), dict):
        raise error_at(path, "needs a name, and an input_schema that is an object.")
    if examples := tool.get("input_examples"):
        schema = schema | {"examples": examples}
    return function_tool(tool["name"], tool.get("description"), schema, tool.get("strict"))
