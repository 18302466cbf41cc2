"""What `tools` and `tool_choice` ask for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.messages import NAME_CHARACTER, function_of, listed
from tokenloom.errors import RequestError

_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_MAY_ADD_PROPERTIES |= {"unevaluatedProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum"}
ANY_OBJECT = '{"type": "object"}'


@dataclass(frozen=True)
class Tool:
    name: str
    schema: str  # of its arguments, as JSON text, so that a set of tools is a key for its compiled grammar
    strict: bool

    def types_of(self, argument: str) -> frozenset[str]:
        """The JSON types that an argument may have."""
        from tokenloom.sampling.constraints.schema import member_types

        return member_types(self.schema, argument)

    def may_begin(self, members: str) -> bool:
        """Whether its arguments may begin with this JSON text, which ends with a whole member."""
        from tokenloom.chat.grammars import may_begin

        return may_begin(self.schema, members)


@dataclass(frozen=True)
class ToolUse:
    """`mode` is none, auto, required or named. Under the last three, `tools` are those that may be called."""

    mode: str
    tools: tuple[Tool, ...]
    parallel: bool

    @property
    def forced(self) -> bool:
        return self.mode in ("required", "named")

    @classmethod
    def of(cls, conversation: Conversation) -> "ToolUse":
        functions = {tool["function"]["name"]: tool["function"] for tool in check_tools(conversation.tools) or ()}
        match conversation.tool_choice:
            case None | "auto":
                mode = "auto" if functions else "none"
            case "none" | "required" as mode:
                pass
            case {"type": "function"} as named:
                mode, functions = "named", _chosen(functions, [named])
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                functions = _chosen(functions, allowed)
            case _:
                raise RequestError(
                    "tool_choice", 'must be none, auto, required or {"type": "function", "function": {"name": ...}}.'
                )
        if mode != "none" and not functions:
            raise RequestError("tool_choice", "asks for a call, and there are no tools to call.")
        forced = mode in ("required", "named")
        tools = tuple(Tool(name, _schema(each, forced), bool(each.get("strict"))) for name, each in functions.items())
        return cls(mode, tools, conversation.parallel_tool_calls is not False and mode != "named")


def check_tools(tools: object) -> list[dict[str, Any]] | None:
    if not tools:
        return None
    checked, names = listed("tools", tools), set()
    for index, tool in enumerate(checked):
        function = function_of(tool)
        if function is None or not re.fullmatch(NAME_CHARACTER + "{1,128}", function["name"]):
            raise RequestError(
                "tools",
                f'tool {index} must be {{"type": "function", "function": {{"name": ...}}}}, '
                "with a name of 1 to 128 letters, digits and _-.:/.",
            )
        if function["name"] in names:
            raise RequestError("tools", f"two tools are named {function['name']}.")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise RequestError("tools", f"the parameters of {function['name']} must be a JSON Schema object.")
        names.add(function["name"])
        checked[index] = {**tool, "function": function}
    return checked


def _chosen(functions: dict[str, Any], references: list[Any]) -> dict[str, Any]:
    chosen = {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} if name in functions:
                chosen[name] = functions[name]
            case _:
                raise RequestError("tool_choice", "its function.name must be the name of one of the tools.")
    return chosen


def _schema(function: dict[str, Any], forced: bool) -> str:
    """Unless its schema says otherwise, a function takes only the arguments that it lists."""
    schema = dict(function.get("parameters", {"properties": {}}))
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]) and (forced or function.get("strict")):
        raise RequestError("tools", f"the parameters of {function['name']} must have the type object.")
    match {"required": []} | schema:
        case {"properties": dict(declared), "required": [*needed]} if not schema.keys() & _MAY_ADD_PROPERTIES:
            schema["additionalProperties"] = not all(isinstance(name, str) and name in declared for name in needed)
    try:
        return json.dumps(schema | {"type": "object"}, ensure_ascii=False, allow_nan=False).encode().decode()
    except (TypeError, ValueError) as error:
        if function.get("strict"):
            raise RequestError("tools", f"the parameters of {function['name']} are not JSON: {error}.") from None
        return ANY_OBJECT
