"""What a caller asks of one turn of a chat, in the shapes of OpenAI's chat completions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.params import check_number

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """None means that a field was left out. The messages and tools are checked when they are used."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    schema_in_prompt: bool = True  # whether the model is shown the JSON Schema that its answer must fit
    add_special_tokens: bool = False  # the tokenizer's start token, which templates that need it write themselves

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            raise RequestError("reasoning_effort", f"must be one of {', '.join(EFFORTS)}.")
        check_number("thinking_token_budget", self.thinking_token_budget, 0, 2**31, whole=True)
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise RequestError("chat_template_kwargs", "must be an object.")
        if self.add_generation_prompt and self.continue_final_message:
            problem = "cannot be combined with ", FieldName("add_generation_prompt"), ": true."
            raise RequestError("continue_final_message", *problem)

    @property
    def opens_a_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False

    @property
    def reasoning_budget(self) -> int | None:
        return 0 if self.reasoning_effort == "none" else self.thinking_token_budget
