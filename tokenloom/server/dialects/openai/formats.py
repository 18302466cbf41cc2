"""The fields in which OpenAI's clients, and those of its imitators, ask for a constraint."""

from typing import Any, Literal

from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.schemas import Body, agreed

_OLDER = "vLLM's older spelling of a field of structured_outputs."


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | bool | None = Field(None, alias="schema")
    strict: bool | None = Field(None, description="The schema is always enforced.")

    @property
    def described(self) -> dict[str, Any] | bool | None:
        """The name and the description are meant for the model, which sees only the schema."""
        if not isinstance(self.definition, dict) and not self.definition:
            return self.definition
        schema = {} if self.definition is True else self.definition
        notes = {}
        for key, outer in ("title", self.name), ("description", self.description):
            if outer and outer != (own := schema.get(key)):
                notes[key] = f"{outer}\n{own}" if own else outer
        return notes | schema | notes


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: dict[str, Any] | str | None = Field(None, description="A schema or a regex, as huggingface_hub sends it.")
    definition: dict[str, Any] | None = Field(None, alias="schema", description="llama.cpp's name for value.")

    def constraint(self) -> Constraint | None:
        value, _ = agreed({"response_format.value": self.value, "response_format.schema": self.definition})
        if self.type == "json_schema":
            if not self.json_schema or self.json_schema.definition is None or value is not None:
                raise RequestError("response_format", "the type json_schema takes its schema in json_schema.schema.")
            return Constraint("json_schema", self.json_schema.described)
        if self.json_schema or (self.type == "text" and value is not None):
            raise RequestError("response_format", f"the type {self.type} takes no such schema; use json_schema.")
        if self.type == "regex":
            if value is None:
                raise RequestError("response_format", "the type regex takes its pattern in value.")
            return Constraint("regex", value)
        return None if self.type == "text" else Constraint("json_schema", value or {"type": "object"})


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


class FormatFields(Body):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = Field(None, description=_OLDER)
    guided_regex: str | None = Field(None, description=_OLDER)
    guided_choice: list[str] | None = Field(None, description=_OLDER)
    guided_grammar: str | None = Field(None, description=_OLDER)
    json_schema: dict[str, Any] | None = Field(None, description="llama.cpp's name for structured_outputs.json.")

    def formats(self) -> dict[str, Constraint]:
        """The constraints that these ask for, by the field that does."""
        given = {
            "guided_json": Constraint("json_schema", self.guided_json),
            "guided_regex": Constraint("regex", self.guided_regex),
            "guided_choice": Constraint("choice", self.guided_choice),
            "guided_grammar": Constraint("grammar", self.guided_grammar),
            "json_schema": Constraint("json_schema", self.json_schema),
            "response_format": self.response_format and self.response_format.constraint(),
            "structured_outputs": self.structured_outputs and self.structured_outputs.constraint(),
        }
        return {name: each for name, each in given.items() if each and each.value is not None}
