"""What a caller asks of one turn of a chat, in the shapes of OpenAI's chat completions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.params import check_number, param

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """None means that a field was left out. The messages and tools are checked when they are used."""

    messages: Sequence[Mapping[str, Any]]
    tools: list[dict[str, Any]] | None = param("Functions and custom tools that the model may call.")
    tool_choice: str | dict[str, Any] | None = param("none, auto, required, or a tool by name.")
    parallel_tool_calls: bool | None = param("false allows at most one call.")
    reasoning_effort: str | None = param("From none, which asks for the least, to max.")
    thinking_token_budget: int | None = param("Most tokens of reasoning.")
    add_generation_prompt: bool | None = param("Open the assistant's turn. True if left out.")
    continue_final_message: bool = param("Go on with the last message.", default=False)
    chat_template_kwargs: dict[str, Any] | None = param("More variables for the template.")
    schema_in_prompt: bool = param("Show the model the answer's schema. True if left out.", default=True)
    add_special_tokens: bool = param("Add the start token. Left out: to a prompt, not a chat.", default=False)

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
