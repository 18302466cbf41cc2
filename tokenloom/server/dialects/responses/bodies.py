"""The body of /v1/responses, and the conversation that it stands for."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.body import DialectBody
from tokenloom.server.dialects.history import KEEP_REASONING, clear_reasoning, text_part
from tokenloom.server.dialects.openai.bodies import HINTS
from tokenloom.server.dialects.openai.formats import NamedSchema
from tokenloom.server.dialects.parts import Part, Unsupported
from tokenloom.server.dialects.responses.items import Item, Message
from tokenloom.server.dialects.responses.tools import Tool, ToolChoice, Tools
from tokenloom.server.dialects.responses.transcript import Transcript
from tokenloom.server.errors import error_at


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Part):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = Field(None, description="Has no effect.")


class ReasoningOptions(Part):
    IGNORED = frozenset({"summary", "generate_summary"})  # the reasoning is given in full

    effort: str | None = Field(None, description="From none, which asks for the least, to max.")
    context: Literal["auto", "current_turn", "all_turns"] | None = Field(None, description="Whose reasoning is read.")
    mode: Literal["standard"] | None = None
    experimental: Unsupported = None


class CacheOptions(Part):
    IGNORED = frozenset({"mode", "ttl", "comparison_response_id"})

    prewarm: Unsupported = None


class ResponsesBody(DialectBody):
    model_config = ConfigDict(extra="allow", json_schema_extra={"examples": [{"input": "Hello!"}]})

    TAKES_PICTURES = True
    # max_tool_calls limits hosted tools alone.
    IGNORED = HINTS | {"stream_options", "max_tool_calls", "storage_routing", "background_options", "image"}
    IGNORED |= {"access_programs", "betas", "client_metadata"}
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["conversation", "prompt", "moderation"]),
        "background": False,
        "multi_agent": {"enabled": False},
        "context_management": [],
        "truncation": "disabled",
    }

    input: str | list[Item] | None = Field(None, description="Text, or a list of items.")
    instructions: str | None = Field(None, description="A system message, for this response only.")
    previous_response_id: str | None = Field(None, description="Go on from a stored response.")
    store: bool | None = Field(None, description="Keep the response in memory for a while. True if left out.")
    metadata: dict[str, Any] | None = Field(None, description="Is returned as it is.")
    max_output_tokens: int | None = Field(None, description="Most new tokens, reasoning included.")
    tools: list[Tool] | None = Field(None, description="Hosted ones are not shown to the model.")
    tool_choice: str | ToolChoice | None = Field(None, description="none, auto, required, or a tool by name.")
    parallel_tool_calls: bool | None = Field(None, description="false allows at most one call.")
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    prompt_cache_options: CacheOptions | None = None
    schema_in_prompt: bool | None = Field(None, description="Show the model the format's schema. True if left out.")
    thinking_token_budget: int | None = Field(None, description="Most tokens of reasoning.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the template.")
    include: list[str] | None = Field(None, description="message.output_text.logprobs adds log-probabilities.")
    top_logprobs: int | None = Field(None, description="Alternatives to list for each token.")

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input or []

    def constraints(self) -> dict[str, Constraint]:
        given, form = super().constraints(), self.text.format if self.text else None
        if form is None or form.type == "text":
            return given
        if (form.type == "json_schema") != (form.definition is not None):
            raise error_at(("text", "format", "schema"), "goes with the type json_schema, and only with that.")
        schema = {"type": "object"} if form.definition is None else form.described
        return given | {"text": Constraint("json_schema", schema)}

    def conversation(self, earlier: list[Item], items: list[Item], tools: Tools, sees: bool) -> Conversation:
        """`earlier` are the items of previous responses, and `items` this body's own with references looked up.

        It fills `tools`.
        """
        if not earlier and not items and not self.instructions:
            raise RequestError("input", "is required.")
        if items and isinstance(last := items[-1], Message) and (last.role, last.content) == ("user", []):
            raise error_at(("input", len(items) - 1, "content"), "is an empty list, so nothing is asked.")
        tools.add(self.tools or (), replaces=False)
        transcript, reasoning = Transcript(tools, sees), self.reasoning or ReasoningOptions.model_construct()
        if self.instructions:
            transcript.history.say("system", [text_part(self.instructions)], joined=False)
        for index, item in enumerate([*earlier, *items], -len(earlier)):
            transcript.read(item, ("input", index))
        messages = transcript.history.messages()
        if reasoning.context == "current_turn":
            asked = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
            messages[:asked], _ = clear_reasoning(messages[:asked], kept_turns=0)
        shown, choice = tools.under(self.tool_choice)
        variables = KEEP_REASONING if reasoning.context == "all_turns" else {}
        return Conversation(
            messages=messages,
            tools=shown,
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=transcript.effort or reasoning.effort,
            thinking_token_budget=self.thinking_token_budget,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            schema_in_prompt=self.schema_in_prompt is not False,
            add_special_tokens=bool(self.add_special_tokens),
        )
