"""The bodies of Ollama's routes."""

import re
from typing import Any

from pydantic import ConfigDict, Field, field_validator

from tokenloom.chat import Conversation
from tokenloom.engine.request import MAX_TOP_LOGPROBS
from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.body import DialectBody
from tokenloom.server.dialects.embeddings import PoolingBody
from tokenloom.server.dialects.ollama.memory import from_context
from tokenloom.server.dialects.ollama.messages import Message, content_of, with_valid_schema
from tokenloom.server.dialects.ollama.options import Options
from tokenloom.server.dialects.openai.bodies import TurnFields
from tokenloom.server.dialects.parts import Part
from tokenloom.server.events import Json
from tokenloom.server.schemas import Body

_NO_TIME = re.compile(r"[-+]?(?:[0.]+[a-zµ]{0,2})")  # as Go writes a duration
_NO_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class Loading(Body):
    """The route borrows the model itself, to time its load."""

    BORROWS = False

    options: Options | None = None
    keep_alive: float | str | None = Field(None, description="0 unloads the model, in a request that asks nothing.")

    @property
    def unloads(self) -> bool:
        return self.keep_alive is not None and bool(_NO_TIME.fullmatch(str(self.keep_alive)))


class Generating(Loading, DialectBody):
    """What /api/chat and /api/generate share."""

    model_config = ConfigDict(extra="allow")

    TAKES_PICTURES = True
    UNSUPPORTED = {"shift": False, "_debug_render_only": False, "width": 0, "height": 0, "steps": 0}  # noqa: RUF012

    stream: bool | None = Field(None, description="Answer with a line of JSON for each piece. True if left out.")
    format: dict[str, Any] | str | None = Field(None, description='"json", or a JSON schema.')
    truncate: bool | None = Field(None, description="Leave out the oldest turns if they do not fit. True if left out.")
    logprobs: bool | None = Field(None, description="Add each new token's log-probability under the unfiltered model.")
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Alternatives to list for each.")

    @property
    def is_empty(self) -> bool:
        """Such a request only loads or unloads its model."""
        raise NotImplementedError

    def constraints(self) -> dict[str, Constraint]:
        if self.format in (None, ""):
            return super().constraints()
        schema = {"type": "object"} if self.format in ("json", {}) else self.format
        if isinstance(schema, str) and not schema.lstrip().startswith("{"):
            raise RequestError("format", 'must be "json" or a JSON schema.')
        return super().constraints() | {"format": Constraint("json_schema", schema)}


class ChatBody(Generating, TurnFields):
    model_config = ConfigDict(
        extra="allow",
        title="OllamaChatBody",
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}], "stream": False}]},
    )

    messages: list[Message] | None = Field(
        None, description="If the last is the assistant's, the answer goes on with it."
    )

    @field_validator("tools", check_fields=False)
    @classmethod
    def _valid_schemas(cls, tools: list[Json] | None) -> list[Json] | None:
        return tools and list(map(with_valid_schema, tools))

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_conversation(self) -> Conversation:
        messages = [message.for_chat() for message in self.messages or ()]
        last = messages[-1]
        if last["role"] != "assistant" or last["tool_calls"] or self.add_generation_prompt is not None:
            return self.conversation(messages)
        if not (last["content"] or last["reasoning_content"]):  # applications add one as a place for the answer
            return self.conversation(messages[:-1])
        return self.model_copy(update={"continue_final_message": True}).conversation(messages)


class GenerateBody(Generating):
    model_config = ConfigDict(
        extra="allow",
        title="OllamaGenerateBody",
        json_schema_extra={"examples": [{"prompt": "What is the capital of France?", "stream": False}]},
    )

    prompt: str | None = Field(None, description="The user's message.")
    suffix: str | None = Field(None, description="The text after the answer, which then fills in the middle.")
    system: str | None = None
    images: list[str] | None = Field(None, description="Each is a picture's file, in base64.")
    raw: bool | None = Field(None, description="Continue the prompt as it is, with no chat template.")
    template: str | None = Field(None, description="Only {{ .Prompt }}, which is the same as raw.")
    context: list[int] | None = Field(None, description="That of the answer before, to go on with its conversation.")
    think: bool | str | None = Field(None, description="Whether to reason, or how much: low, medium, high or max.")
    schema_in_prompt: bool | None = Field(None, description="Show the model the answer's schema. True if left out.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    @property
    def is_raw(self) -> bool:
        return bool(self.raw or self.template)

    def check_extras(self) -> None:
        super().check_extras()
        if self.template and not _NO_TEMPLATE.fullmatch(self.template):
            problem = "is in Go's syntax, which this server does not read. Use raw, or start with --chat-template FILE."
            raise RequestError("template", problem)
        for plain in filter(self._has, ("raw", "template", "suffix")):
            for name in filter(self._has, ("system", "context", "images", "think", "suffix")):
                if name != plain:
                    raise RequestError(
                        name, "cannot be combined with ", FieldName(plain), "; leave one of the two out."
                    )

    def transcript(self) -> list[Json]:
        """The text of the conversation so far. Applications send their system message again with every prompt."""
        messages = from_context(self.context or [])
        if self.system:
            messages = [{"role": "system", "content": self.system}, *(m for m in messages if m["role"] != "system")]
        return [*messages, {"role": "user", "content": self.prompt or ""}]

    def to_conversation(self) -> Conversation:
        *before, last = self.transcript()
        fields = TurnFields.model_construct(think=self.think, schema_in_prompt=self.schema_in_prompt)
        return fields.conversation([*before, last | {"content": content_of(last["content"], self.images or [])}])

    def _has(self, name: str) -> bool:
        return bool(getattr(self, name))


class EmbedBody(Loading, PoolingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": ["A cat sleeps.", "A kitten naps."]}]})

    TASK = "embed"

    input: str | list[str] | None = None
    truncate: bool | None = Field(None, description="Cut a text that is too long. True if left out.")
    dimensions: int | None = Field(None, description="Keep this many of a vector's first values.")


class EmbeddingsBody(Loading, PoolingBody):
    model_config = ConfigDict(title="OllamaEmbeddingsBody", json_schema_extra={"examples": [{"prompt": "A cat."}]})

    TASK = "embed"

    prompt: str | None = None


class ShowBody(Part):
    model_config = ConfigDict(json_schema_extra={"examples": [{}]})

    BORROWS = False
    IGNORED = frozenset({"verbose", "system", "template", "options"})  # Ollama's command line sends them all, empty

    model: str | None = None
    name: str | None = Field(None, description="An older name for model.")
