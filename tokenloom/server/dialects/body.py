"""What the bodies of all other makers' protocols share."""

import json
from typing import Any, ClassVar

from pydantic import ConfigDict, Field

from tokenloom.errors import FieldName, RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects import peers
from tokenloom.server.errors import PASS_OVER, UNKNOWN_FIELD
from tokenloom.server.schemas import SamplingBody


class DialectBody(SamplingBody):
    """A protocol's fields that we do not declare are either hints, or features that we lack."""

    model_config = ConfigDict(extra="allow")  # `check_extras` sorts them

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # they never change an answer
    UNSUPPORTED: ClassVar[dict[str, Any]] = {}  # each with the value at which it asks for nothing

    model: str | None = Field(None, description="The served model's name, or an adapter's.")
    repeat_penalty: float | None = Field(None, description="llama.cpp's and Ollama's name for repetition_penalty.")
    samplers: str | list[str] | None = Field(None, description="llama.cpp's. A filter that is not listed is off.")

    def check_extras(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED or name in peers.UNSUPPORTED:
                if value is not None and not self.asks_for_nothing(name, value):
                    raise RequestError(name, f"is not supported by this server; leave it out. {PASS_OVER}")
            elif name not in self.IGNORED and name not in peers.HINTS:
                raise RequestError(name[:80], UNKNOWN_FIELD)

    def asks_for_nothing(self, name: str, value: Any) -> bool:
        """Whether a feature that we lack would leave this request's answer as it is."""
        if name == "repeat_last_n" and self.either("repetition_penalty", "repeat_penalty")[0] in (None, 1):
            return True
        return value in ([self.UNSUPPORTED[name]] if name in self.UNSUPPORTED else peers.UNSUPPORTED[name])

    def constraints(self) -> dict[str, Constraint]:
        """Those that the body asks for, by the field that does."""
        return {} if self.regex is None else {"regex": Constraint("regex", self.regex)}


def checked(constraints: dict[str, Constraint]) -> dict[str, Constraint]:
    """A body's one constraint, if it has one, with a schema that came as text read."""
    if len(constraints) > 1:
        first, second, *_ = constraints
        raise RequestError(second, "cannot be combined with ", FieldName(first), "; give at most one constraint.")
    for name, constraint in constraints.items():
        if constraint.kind == "json_schema" and isinstance(constraint.value, str):
            try:
                schema = json.loads(constraint.value)
            except (ValueError, RecursionError):
                schema = None
            if schema is None:
                raise RequestError(name, "the schema is text that does not hold a JSON object.")
            return {name: Constraint("json_schema", schema)}
    return constraints
