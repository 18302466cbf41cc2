"""The bodies of /v1/messages, and the conversation that they stand for."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.anthropic.blocks import Effort, Message, TextBlock
from tokenloom.server.dialects.anthropic.edits import ContextManagement
from tokenloom.server.dialects.anthropic.tools import Tool, ToolChoice, Tools
from tokenloom.server.dialects.anthropic.transcript import Transcript
from tokenloom.server.dialects.body import DialectBody
from tokenloom.server.dialects.history import KEEP_REASONING
from tokenloom.server.dialects.parts import Part, Unsupported
from tokenloom.server.events import Json


class Thinking(Part):
    IGNORED = frozenset({"block_binding"})  # what to do with a block that fails a check, which none here does

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, description="Most tokens of reasoning.")
    display: Literal["summarized", "omitted", "updates", "titles"] | None = Field(
        None, description="summarized, the default, gives it in full. The others hide it."
    )

    @property
    def is_off(self) -> bool:
        return self.type in ("disabled", "between_tools")  # the latter allows notes on progress, and no reasoning

    @property
    def is_hidden(self) -> bool:
        return self.display not in (None, "summarized")


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Unsupported = None


class CountBody(DialectBody):
    """All that goes into the prompt."""

    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    TAKES_PICTURES = True
    IGNORED = frozenset({"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"})
    IGNORED |= {"user_profile_id", "workspace_id", "betas", "max_tokens"}
    IGNORED |= {"billing_policy", "fallbacks", "fallback_credit_token", "server_timeout_minutes"}
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["container", "compaction", "thread"]),
        "mcp_servers": [],
        "resumption": {"type": "disabled"},
    }

    messages: list[Message] = Field(description="If the last is the assistant's, the answer goes on with it.")
    system: str | list[TextBlock] | None = None
    tools: list[Tool] | None = Field(None, description="Hosted ones are not shown to the model.")
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = Field(None, description="Left out: what the model does by itself.")
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = Field(None, description="The older name of output_config.format.")
    context_management: ContextManagement | None = None
    schema_in_prompt: bool | None = Field(None, description="Show the model the format's schema. True if left out.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the template.")

    def constraints(self) -> dict[str, Constraint]:
        forms = {"output_config": self.output_config and self.output_config.format, "output_format": self.output_format}
        given = {name: Constraint("json_schema", form.definition) for name, form in forms.items() if form}
        return super().constraints() | given

    def conversation(self, tools: Tools, sees: bool) -> Conversation:
        """As it is before `context_management`. It fills `tools`."""
        for tool in self.tools or ():
            tools.add(tool, replaces=False)
        transcript, choice, thinking = Transcript(tools, sees), self.tool_choice, self.thinking
        transcript.read(self.system, self.messages)
        messages, prefilled = self._ending(transcript.history.messages())
        effort = transcript.effort or (self.output_config.effort if self.output_config else None)
        if thinking:
            effort = "none" if thinking.is_off else effort or "medium"
        keeps_thinking = self.context_management and self.context_management.keeps_all_thinking
        return Conversation(
            messages=messages,
            tools=tools.under(choice),
            tool_choice=choice.renamed() if choice else None,
            parallel_tool_calls=not (choice and choice.disable_parallel_tool_use),
            reasoning_effort=effort,
            thinking_token_budget=thinking.budget_tokens if thinking else None,
            continue_final_message=prefilled,
            chat_template_kwargs=(KEEP_REASONING if keeps_thinking else {}) | (self.chat_template_kwargs or {}),
            schema_in_prompt=self.schema_in_prompt is not False,
            add_special_tokens=bool(self.add_special_tokens),
        )

    def _ending(self, messages: list[Json]) -> tuple[list[Json], bool]:
        """The messages without an empty last one of the assistant's, and whether the answer goes on with the last."""
        if not self.messages or not messages:
            return [], False
        last = messages[-1]
        if self.messages[-1].role != "assistant" or last["role"] != "assistant" or "tool_calls" in last:
            return messages, False
        if any(part["text"] for part in last["content"]):
            return messages, True
        if "reasoning_content" in last:
            raise RequestError("messages", "the last message is the assistant's, so it needs text after its thinking.")
        return messages[:-1], False


class MessagesBody(CountBody):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra={"examples": [{"max_tokens": 32, "messages": [{"role": "user", "content": "Hello!"}]}]},
    )

    max_tokens: int = Field(description="Most new tokens, reasoning included. The context may end the answer sooner.")
    stop_sequences: list[str] | None = Field(None, description="These end the answer, and are not part of it.")
