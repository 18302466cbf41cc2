"""The bodies of OpenAI's routes."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from tokenloom.chat import Conversation
from tokenloom.chat.messages import LIMITS
from tokenloom.engine.request import MAX_TOP_LOGPROBS
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects import peers
from tokenloom.server.dialects.body import DialectBody
from tokenloom.server.dialects.openai.custom_tools import flat_choice, flat_tool
from tokenloom.server.dialects.openai.formats import FormatFields
from tokenloom.server.schemas import Body, agreed, body_of

# Fields of OpenAI's that never change an answer.
HINTS = frozenset({"user", "metadata", "store", "safety_identifier", "service_tier", "prediction"})
HINTS |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}


class StreamOptions(Body):
    include_usage: bool | None = Field(None, description="End with a chunk that has usage and no choices.")
    continuous_usage_stats: bool | None = Field(None, description="Put the usage so far in every chunk.")
    include_obfuscation: bool | None = Field(None, description="Has no effect.")


class OpenAIBody(FormatFields, DialectBody):
    """What completions and chat completions share."""

    model_config = ConfigDict(extra="allow")

    IGNORED = HINTS | {"verbosity"}  # only OpenAI's own models are trained to read it
    UNSUPPORTED: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(["audio", "function_call", "moderation", "web_search_options"]),
        "reasoning_effort": "none",
        "echo": False,
        "suffix": "",
        "functions": [],
        "modalities": ["text"],
    }
    LIMIT_NAMES: ClassVar[tuple[str, ...]] = ("max_tokens", "n_predict", "num_predict")

    max_tokens: int | None = Field(None, description="Most new tokens. -1 is what the context holds.")
    n_predict: int | None = Field(None, description="llama.cpp's name for max_tokens.")
    num_predict: int | None = Field(None, description="Ollama's name for max_tokens.")
    n: int | None = Field(None, ge=1, le=LIMITS["n"], description="Answers to each prompt. Answer i uses seed + i.")
    best_of: int | None = Field(None, description="Must equal n.")
    ignore_eos: bool | None = Field(None, description="Go on past the model's end tokens.")
    stop_token_ids: list[int] | None = Field(None, description="More end tokens.")
    return_token_ids: bool | None = Field(None, description="Add the ids of the prompt and of the new tokens.")
    stream_options: StreamOptions | None = None

    @property
    def limit(self) -> tuple[int | None, str]:
        """The most new tokens, and the caller's name for that."""
        tokens, name = self.either(*self.LIMIT_NAMES)
        return None if tokens in peers.NO_LIMIT else tokens, name

    @property
    def wants_compact_json(self) -> bool:
        return super().wants_compact_json or bool(
            self.structured_outputs and self.structured_outputs.disable_any_whitespace
        )

    def check_extras(self) -> None:
        super().check_extras()
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of", "is not supported unless it equals n; leave it out.")

    def asks_for_nothing(self, name: str, value: Any) -> bool:
        return (name == "t_max_predict_ms" and self.limit[0] == 0) or super().asks_for_nothing(name, value)

    def constraints(self) -> dict[str, Constraint]:
        return super().constraints() | self.formats()


class CompletionBody(OpenAIBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_tokens": 8}]})

    prompt: str | list[int] | list[str | list[int]] = Field(description="Text or token ids, or a list of either.")
    suffix: str | None = Field(None, description="The text after the answer, which then fills in the middle.")
    echo: bool | None = Field(None, description="Put the prompt first, with its log-probabilities if logprobs is set.")
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS, description="Alternatives to list for each token.")

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]


class ReasoningOptions(Body):
    effort: str | None = Field(None, description="As reasoning_effort.")
    enabled: bool | None = Field(None, description="As enable_thinking.")
    max_tokens: int | None = Field(None, description="As thinking_token_budget.")


class Thinking(Body):
    type: Literal["enabled", "disabled"]
    budget_tokens: int | None = Field(None, description="As thinking_token_budget.")


if TYPE_CHECKING:

    class _ConversationFields(Body):
        tools: list[dict[str, Any]] | None
        tool_choice: str | dict[str, Any] | None
        reasoning_effort: str | None
        thinking_token_budget: int | None
        add_generation_prompt: bool | None
        add_special_tokens: bool | None

else:
    _ConversationFields = body_of(Conversation)  # `chat` checks the values, for Python's callers too


class TurnFields(_ConversationFields):
    """What goes into a chat's prompt beside its messages, with other servers' names for the settings of reasoning."""

    TAKES_PICTURES = True

    think: bool | str | None = Field(None, description="Ollama's: as enable_thinking, or as reasoning_effort.")
    enable_thinking: bool | None = Field(None, description="false is a reasoning_effort of none.")
    reasoning: ReasoningOptions | None = Field(None, description="Ollama's and OpenRouter's.")
    thinking: Thinking | None = Field(None, description="DeepSeek's and GLM's.")
    reasoning_budget_tokens: int | None = Field(None, description="llama.cpp's name for thinking_token_budget.")
    thinking_budget_tokens: int | None = Field(None, description="llama.cpp's older name for it.")

    def conversation(self, messages: list[dict[str, Any]]) -> Conversation:
        given = {name: getattr(self, name) for name in _ConversationFields.model_fields}
        (given["reasoning_effort"], effort), (given["thinking_token_budget"], budget) = self._effort(), self._budget()
        given |= {
            "tools": self.tools and list(map(flat_tool, self.tools)),
            "tool_choice": flat_choice(self.tool_choice),
        }
        try:
            return Conversation(messages=messages, **{name: each for name, each in given.items() if each is not None})
        except RequestError as error:
            raise error.renamed({"reasoning_effort": effort, "thinking_token_budget": budget}) from None

    def _effort(self) -> tuple[str | None, str]:
        reasoning, think = self.reasoning or ReasoningOptions.model_construct(), self.think
        levels = {"reasoning_effort": self.reasoning_effort, "reasoning.effort": reasoning.effort}
        effort, name = agreed(levels | {"think": think if isinstance(think, str) else None})
        switches = {"enable_thinking": self.enable_thinking, "reasoning.enabled": reasoning.enabled}
        switches["thinking"] = self.thinking.type == "enabled" if self.thinking else None
        switches["think"] = think if isinstance(think, bool) else None
        on, switch = agreed(switches)
        if effort is None:
            return None if on is None else "medium" if on else "none", switch
        agreed({name: effort != "none", switch: on})
        return effort, name

    def _budget(self) -> tuple[int | None, str]:
        budgets = {"reasoning_budget_tokens": self.reasoning_budget_tokens}
        budgets["thinking_budget_tokens"] = self.thinking_budget_tokens
        budgets["reasoning.max_tokens"] = self.reasoning.max_tokens if self.reasoning else None
        budgets["thinking.budget_tokens"] = self.thinking.budget_tokens if self.thinking else None
        limited = {name: tokens for name, tokens in budgets.items() if tokens != -1}
        return agreed({"thinking_token_budget": self.thinking_token_budget} | limited)


class ChatBody(TurnFields, OpenAIBody):
    model_config = ConfigDict(
        extra="allow", json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello!"}]}]}
    )

    LIMIT_NAMES = (*OpenAIBody.LIMIT_NAMES, "max_completion_tokens")

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = Field(None, description="Most new tokens. Left out: what the context holds.")
    logprobs: bool | None = Field(None, description="Add each new token's log-probability under the unfiltered model.")
    top_logprobs: int | None = Field(None, description="Alternatives to list for each token.")
