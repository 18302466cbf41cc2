"""What `tools` and `tool_choice` ask for."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenloom.chat.conversation import Conversation
from tokenloom.chat.messages import NAME_CHARACTER, function_of, listed
from tokenloom.errors import RequestError

if TYPE_CHECKING:
    from tokenloom.constraints.arguments import Shape

_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_MAY_ADD_PROPERTIES |= {"unevaluatedProperties", "$ref", "allOf", "anyOf", "oneOf", "if", "const", "enum"}
_INPUT_FORMATS = {"lark": "follow this Lark grammar", "regex": "match this regular expression"}
INPUT = "input"  # the one argument of a custom tool


@dataclass(frozen=True)
class Tool:
    """A set of tools is the key for its compiled grammar."""

    name: str
    schema: str  # of its arguments, as JSON text
    strict: bool
    input_format: tuple[str, str] | None = None  # of a custom tool: lark or regex, and the definition
    cache_scope: str = ""

    def types_of(self, argument: str) -> frozenset[str]:
        """The JSON types that an argument may have."""
        from tokenloom.constraints import arguments, limits

        with limits.blaming("tools"):
            return arguments.member_types(self.schema, argument, self.cache_scope)

    def shape(self) -> "Shape":
        from tokenloom.constraints import arguments, limits

        with limits.blaming("tools"):
            return arguments.Shape.of(self.schema, self.cache_scope)

    def may_begin(self, members: str) -> bool:
        """Whether its arguments may begin with this JSON text, which ends with a whole value."""
        from tokenloom.constraints import arguments

        return arguments.may_begin(self.schema, members, self.cache_scope)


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
    def of(cls, conversation: Conversation, cache_scope: str = "") -> "ToolUse":
        functions = {tool["function"]["name"]: tool["function"] for tool in check_tools(conversation.tools) or ()}
        formats = {tool["name"]: _input_format(tool) for tool in conversation.tools or () if _is_custom(tool)}
        match conversation.tool_choice:
            case None | "auto":
                mode = "auto" if functions else "none"
            case "none" | "required" as mode:
                pass
            case {"type": "function" | "custom"} as named:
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
        tools = tuple(
            Tool(name, _schema(each, forced), bool(each.get("strict")), formats.get(name), cache_scope)
            for name, each in functions.items()
        )
        return cls(mode, tools, conversation.parallel_tool_calls is not False and mode != "named")


NO_TOOLS = ToolUse("none", (), parallel=False)


def check_tools(tools: object) -> list[dict[str, Any]] | None:
    """Copies in the form that templates read, in which a custom tool is a function too."""
    if not tools:
        return None
    checked, names = listed("tools", tools), set()
    for index, tool in enumerate(checked):
        tool = _as_function(tool) if _is_custom(tool) else tool
        function = function_of(tool)
        if function is None or not re.fullmatch(NAME_CHARACTER + "{1,128}", function["name"]):
            raise RequestError(
                "tools",
                f'tool {index} must be {{"type": "function", "function": {{"name": ...}}}} or a custom tool, '
                "with a name of 1 to 128 letters, digits and _-.:/.",
            )
        if function["name"] in names:
            raise RequestError("tools", f"two tools are named {function['name']}.")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise RequestError("tools", f"the parameters of {function['name']} must be a JSON Schema object.")
        names.add(function["name"])
        checked[index] = {**tool, "function": function}
    return checked


def _is_custom(tool: object) -> bool:
    return isinstance(tool, Mapping) and tool.get("type") == "custom"


def _as_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """No chat template knows custom tools. The model learns the format from the description of the input."""
    description = "The tool's input, as plain text."
    if input_format := _input_format(tool):
        description += f" It must {_INPUT_FORMATS[input_format[0]]}:\n{input_format[1]}"
    properties = {INPUT: {"type": "string", "description": description}}
    parameters = {"type": "object", "properties": properties, "required": [INPUT]}
    function = {"name": tool.get("name"), "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": function}


def _input_format(tool: Mapping[str, Any]) -> tuple[str, str] | None:
    match tool.get("format"):
        case None | {"type": "text"}:
            return None
        case {"type": "grammar", "syntax": "lark" | "regex" as kind, "definition": str(definition)}:
            return kind, definition
    raise RequestError(
        "tools",
        f'the format of {tool.get("name")!s:.128} must be of the type "text", '
        'or of the type "grammar" with a definition and the syntax "lark" or "regex".',
    )


def _chosen(functions: dict[str, Any], references: list[Any]) -> dict[str, Any]:
    chosen = {}
    for reference in references:
        match reference:
            case {"function": {"name": str(name)}} | {"type": "custom", "name": str(name)} if name in functions:
                chosen[name] = functions[name]
            case _:
                raise RequestError("tool_choice", "the name in it must be that of one of the tools.")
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
        raise RequestError("tools", f"the parameters of {function['name']} are not JSON: {error}.") from None
