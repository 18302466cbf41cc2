"""The bodies of the native routes. Types are checked here, and ranges by the engine's Request."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, field_validator
from pydantic_core import CoreSchema

from tokenloom.engine.output import Timing, Usage
from tokenloom.engine.request import Request


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _whole(cls, value: Any) -> Any:
        """Clients whose only numbers are floats write 8 as 8.0."""
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        """Every list stops at its first bad item. Describing a million of them would stall the event loop."""
        schema = handler(source)
        pending: list[Any] = [schema]
        for node in pending:
            if isinstance(node, dict):
                if node.get("type") == "list":
                    node["fail_fast"] = True
                pending += (child for key, child in node.items() if key not in ("default", "metadata"))
            elif isinstance(node, list | tuple):
                pending += node
        return schema


class SamplingBody(Body):
    """The fields that mean the same on every route. null means left out."""

    temperature: float | None = Field(None, description="0 is greedy.")
    top_k: int | None = Field(None, description="Keep the best k tokens; 0 and -1 are off.")
    top_p: float | None = Field(None, description="Keep the best tokens that make up this much probability.")
    min_p: float | None = Field(None, description="Keep tokens at least this share as likely as the best.")
    repetition_penalty: float | None = Field(None, description="As in transformers; counts the prompt.")
    presence_penalty: float | None = Field(None, description="As in OpenAI's API.")
    frequency_penalty: float | None = Field(None, description="As in OpenAI's API.")
    logit_bias: dict[str, float] | None = Field(None, description="From token id to a bias of -100 to 100.")
    seed: int | None = Field(None, description="Random if left out.")
    stop: str | list[str] | None = Field(None, description="Ends the answer, and is never part of it.")
    regex: str | None = Field(None, description="Python syntax. The new text satisfies re.fullmatch.")
    finish_match: bool | None = Field(None, description="Steer a constrained answer to a full match in time.")
    cache_salt: str | None = Field(None, description="Requests share cached prefixes only if their salts are equal.")
    stream: bool | None = Field(None, description="Answer with server-sent events.")
    timeout: float | None = Field(None, gt=0, description="Seconds from arrival until the request is given up.")


class GenerateBody(SamplingBody):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_length": 8}]})

    prompt: str | list[int] = Field(description="Text, or token ids.")
    max_length: int | None = Field(
        None, description="Most new tokens. Left out: 100, or what the context has room for."
    )
    eos: int | str | list[int | str] | None = Field(None, description="End tokens, by id or text. [] means none.")
    do_sample: bool | None = Field(None, description="false is greedy. A temperature or a filter implies true.")
    filter_thres: float | None = Field(None, description="Drop this share of the vocabulary, worst first.")
    json_schema: dict[str, Any] | bool | None = Field(None, description="The new text is JSON that fits this schema.")
    choice: list[str] | None = Field(None, description="The new text is one of these.")
    grammar: str | None = Field(None, description="The new text fits this Lark grammar.")
    token_healing: bool | None = Field(None, description="Re-tokenize across the prompt's end.")
    echo: bool | None = Field(None, description="Put the prompt before the new text.")
    logprobs: bool | None = Field(None, description="Add each new token's log-probability under the unfiltered model.")

    def to_request(self) -> Request:
        given = {name: value for name, value in self if value is not None and name not in ("stream", "timeout")}
        return Request(**given)


class GenerateAnswer(BaseModel):
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    finish_reason: Literal["stop", "length"]
    steered: bool = False
    seed: int
    usage: Usage
    timing: Timing


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorAnswer(BaseModel):
    error: ErrorDetail
