"""The bodies of OpenAI's routes."""

from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.chat.messages import LIMITS
from tokenloom.engine.request import MAX_TOP_LOGPROBS
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.translation import DialectBody
from tokenloom.server.schemas import Body

# Fields of OpenAI's and vLLM's that never change an answer.
HINTS = frozenset({"user", "metadata", "store", "safety_identifier", "service_tier", "prediction", "request_id"})
HINTS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_OLDER = "vLLM's older spelling of a field of structured_outputs."


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="End with a chunk that has usage and no choices.")
    continuous_usage_stats: bool | None = Field(None, description="Put the usage so far in every chunk.")
    include_obfuscation: bool | None = Field(None, description="Has no effect.")


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | bool | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | str | None = Field(None, description="A schema or a regex, as huggingface_hub sends it.")

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema":
            if not self.json_schema or self.json_schema.definition is None or self.value is not None:
                raise RequestError("response_format", "the type json_schema takes its schema in json_schema.schema.")
            return Constraint("json_schema", self.json_schema.definition)
        if self.json_schema or (self.type == "text" and self.value is not None):
            raise RequestError("response_format", f"the type {self.type} takes no such schema; use json_schema.")
        if self.type == "regex":
            if self.value is None:
                raise RequestError("response_format", "the type regex takes its pattern in value.")
            return Constraint("regex", self.value)
        return None if self.type == "text" else Constraint("json_schema", self.value or {"type": "object"})


class StructuredOutputs(Body):
    regex: str | None = None
    json_schema: dict[str, Any] | str | bool | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: list[str] | None = None
    grammar: str | None = Field(None, description="In Lark.")
    disable_any_whitespace: bool | None = None

    def constraint(self) -> Constraint:
        options = [
            Constraint("regex", self.regex),
            Constraint("json_schema", self.json_schema),
            Constraint("json_schema", {"type": "object"} if self.json_object else None),
            Constraint("choice", self.choice),
            Constraint("grammar", self.grammar),
        ]
        given = [each for each in options if each.value is not None]
        if len(given) != 1:
            raise RequestError("structured_outputs", "takes exactly one of regex, json, json_object, choice, grammar.")
        return given[0]


class OpenAIBody(DialectBody):
    """What completions and chat completions share."""

    IGNORED = HINTS
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["audio", "function_call", "moderation", "web_search_options"]),
        **dict.fromkeys(["allowed_token_ids", "chat_template", "documents", "prompt_logprobs"]),
        "truncate_prompt_tokens": None,
        "reasoning_effort": "none",
        "echo": False,
        "use_beam_search": False,
        "suffix": "",
        "functions": [],
        "modalities": ["text"],
        "verbosity": "medium",
        "bad_words": [],
        "length_penalty": 1,
    }

    max_tokens: int | None = Field(None, description="Most new tokens.")
    n: int | None = Field(None, ge=1, le=LIMITS["n"], description="Answers to each prompt. Answer i uses seed + i.")
    best_of: int | None = Field(None, description="Must equal n.")
    ignore_eos: bool | None = Field(None, description="Go on past the model's end tokens.")
    stop_token_ids: list[int] | None = Field(None, description="More end tokens.")
    return_token_ids: bool | None = Field(None, description="Add the ids of the prompt and of the new tokens.")
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = Field(None, description=_OLDER)
    guided_regex: str | None = Field(None, description=_OLDER)
    guided_choice: list[str] | None = Field(None, description=_OLDER)
    guided_grammar: str | None = Field(None, description=_OLDER)

    @property
    def wants_compact_json(self) -> bool:
        return super().wants_compact_json or bool(
            self.structured_outputs and self.structured_outputs.disable_any_whitespace
        )

    def check_extras(self) -> None:
        super().check_extras()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of", "is not supported unless it equals n; leave it out.")

    def constraints(self) -> dict[str, Constraint]:
        given = {
            "regex": Constraint("regex", self.regex),
            "guided_json": Constraint("json_schema", self.guided_json),
            "guided_regex": Constraint("regex", self.guided_regex),
            "guided_choice": Constraint("choice", self.guided_choice),
            "guided_grammar": Constraint("grammar", self.guided_grammar),
            "response_format": self.response_format and self.response_format.constraint(),
            "structured_outputs": self.structured_outputs and self.structured_outputs.constraint(),
        }
        return {name: each for name, each in given.items() if each and each.value is not None}


class CompletionBody(OpenAIBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8}]})

    prompt: str | list[int] | list[str | list[int]] = Field(description="Text or token ids, or a list of either.")
    echo: bool | None = Field(None, description="Put the prompt first, with its log-probabilities if logprobs is set.")
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Alternatives to list for each token.")

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class TurnFields(Body):
    """What goes into a chat's prompt, beside its messages. `chat` checks the values, for Python's callers too."""

    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = Field(None, description="none, auto, required, or a tool by name.")
    parallel_tool_calls: bool | None = Field(None, description="false allows at most one call.")
    reasoning_effort: str | None = Field(None, description="From none, which asks for the least, to max.")
    thinking_token_budget: int | None = Field(None, description="Most tokens of reasoning.")
    add_generation_prompt: bool | None = Field(None, description="Open the assistant's turn. True if left out.")
    continue_final_message: bool | None = Field(None, description="Go on with the last message.")
    chat_template_kwargs: dict[str, Any] | None = Field(None, description="More variables for the template.")
    add_special_tokens: bool | None = Field(None, description="Add the start token. Left out: to a prompt, not a chat.")

    def conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        given = {name: value for name in TurnFields.model_fields if (value := getattr(self, name)) is not None}
        return Conversation(messages=messages, **given)


class ChatBody(TurnFields, OpenAIBody):
    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, description="Most new tokens. Left out: what the context holds.")
    logprobs: bool | None = Field(None, description="Add each new token's log-probability under the unfiltered model.")
    top_logprobs: int | None = Field(None, description="Alternatives to list for each token.")
