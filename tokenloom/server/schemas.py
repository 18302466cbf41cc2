"""The bodies of the native routes. Types are checked here, and ranges by the engine's Request."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, ValidationInfo, create_model, model_validator
from pydantic_core import CoreSchema

from tokenloom.engine.output import Timing, Usage
from tokenloom.engine.request import Request
from tokenloom.engine.settings import CommonSettings, Settings
from tokenloom.errors import FieldName, RequestError


class Body(BaseModel):
    # A body's validator is built at its route's first request. To build them all would lengthen every start.
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    TAKES_PICTURES: ClassVar[bool] = False  # so it may be larger, and its route must call `open_pictures`
    # Of a route's whole body: whether the route needs its model loaded, and which kind of model, if not any.
    BORROWS: ClassVar[bool] = True
    TASK: ClassVar[str | None] = "generate"

    @model_validator(mode="before")
    @classmethod
    def _pass_over(cls, given: Any, info: ValidationInfo) -> Any:
        """The context holds the names given to --ignore-field. A field that we declare is never passed over."""
        if not isinstance(given, dict) or given.keys().isdisjoint(info.context or ()):
            return given
        ignored = set(info.context or ()) - {field.alias or name for name, field in cls.model_fields.items()}
        return {name: value for name, value in given.items() if name not in ignored}

    @model_validator(mode="before")
    @classmethod
    def _whole(cls, given: Any) -> Any:
        """Clients whose only numbers are floats write 8 as 8.0."""
        if not isinstance(given, dict) or float not in map(type, given.values()):
            return given
        whole = (name for name, value in given.items() if type(value) is float and value.is_integer())
        return given | {name: int(given[name]) for name in whole if abs(given[name]) <= 2**53}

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

    def wanted_model(self, names: Collection[str]) -> str | None:
        """The name of a model or an adapter, if the body gives one. `names` are all that are on offer."""
        return getattr(self, "model", None)

    def either(self, *synonyms: str) -> tuple[Any, str]:
        """The value that was given under any of these names, and that name."""
        return agreed({name: getattr(self, name) for name in synonyms})


def agreed(synonyms: Mapping[str, Any]) -> tuple[Any, str]:
    """The one value among these that is not None, and its name. With no such value, None and the first name."""
    given = [(value, name) for name, value in synonyms.items() if value is not None] or [(None, next(iter(synonyms)))]
    for value, name in given:
        if value != given[0][0]:
            raise RequestError(given[0][1], f"differs from {name}; give one of the two.")
    return given[0]


def body_of(settings: type[Any]) -> type[Body]:
    """A body with the fields that a dataclass declares with `param`. In each, null means left out."""
    declared: dict[str, Any] = {
        each.name: (each.type | None, Field(None, description=each.metadata["help"]))  # type: ignore[operator]
        for each in fields(settings)
        if "help" in each.metadata
    }
    return create_model(settings.__name__, __base__=Body, **declared)


if TYPE_CHECKING:  # a type checker cannot see the fields that create_model adds, so these are the ones that code reads

    class _CommonFields(Body):
        add_special_tokens: bool | None
        finish_match: bool | None
        include_stop_str_in_output: bool | None
        min_tokens: int | None
        regex: str | None
        stop: str | list[str] | None
        temperature: float | None
        top_p: float | None

else:
    _CommonFields = body_of(CommonSettings)


class SamplingBody(_CommonFields):
    """The fields that mean the same on every route. null means left out."""

    SETTINGS: ClassVar[frozenset[str]] = frozenset(
        _CommonFields.model_fields
    )  # those that the engine reads as they are

    disable_any_whitespace: bool | None = Field(None, description='vLLM\'s name for json_whitespace: "compact".')
    stream: bool | None = Field(None, description="Answer with server-sent events.")
    timeout: float | None = Field(None, gt=0, description="Seconds from arrival until the request is given up.")

    @property
    def wants_compact_json(self) -> bool:
        return bool(self.disable_any_whitespace)

    def request_fields(self) -> dict[str, Any]:
        """The settings that were given, as arguments of the engine's Request."""
        named = self.SETTINGS & self.model_fields_set
        given = {name: value for name in named if (value := getattr(self, name)) is not None}
        if self.wants_compact_json and given.setdefault("json_whitespace", "compact") != "compact":
            raise RequestError("json_whitespace", "contradicts ", FieldName("disable_any_whitespace"), "; give one.")
        return given


class GenerateBody(body_of(Settings), SamplingBody):  # type: ignore[misc]
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is", "max_length": 8}]})

    SETTINGS = frozenset(each.name for each in fields(Settings))

    prompt: str | list[int] = Field(description="Text, or token ids.")
    model: str | None = Field(None, description="A served model's name, or an adapter's. Left out: the first.")

    def wanted_model(self, names: Collection[str]) -> str | None:
        adapter: str | None = self.adapter
        return self.model or (adapter if adapter in names else None)

    def to_request(self, tenant: str, adapter: str | None = None) -> Request:
        """`adapter` is the one that `model` names."""
        given = self.request_fields()
        if adapter and given.setdefault("adapter", adapter) != adapter:
            raise RequestError("adapter", "differs from the adapter in ", FieldName("model"), "; give one of the two.")
        return Request(prompt=self.prompt, **given, tenant=tenant)


class GenerateAnswer(BaseModel):
    text: str
    token_ids: list[int]
    logprobs: list[float] | None = None
    finish_reason: Literal["stop", "length"]
    steered: bool = False
    seed: int
    usage: Usage
    timing: Timing
    warnings: list[str] = []


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorAnswer(BaseModel):
    error: ErrorDetail


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicErrorAnswer(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail
    request_id: str | None
