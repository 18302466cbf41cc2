"""What `tools` and `tool_choice` ask for: a constraint that forces calls, or a reader that looks for them."""

from typing import Any

from tokenloom.chat.messages import check_tools
from tokenloom.chat.template import Chat
from tokenloom.errors import RequestError
from tokenloom.sampling.guide import Constraint
from tokenloom.server.dialects.openai.bodies import ChatBody
from tokenloom.server.dialects.openai.calls import ArgumentsReader, ListReader, Reader, TagReader

_DATA = {"const", "enum", "default", "examples"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "propertyNames", "minProperties"}
_MAY_ADD_PROPERTIES |= {"$ref", "allOf", "anyOf", "oneOf", "const", "enum"}


class ToolUse:
    """`mode` is none, auto, required or named, and `functions` are those that may be called."""

    def __init__(self, body: ChatBody) -> None:
        self.functions = {tool["function"]["name"]: tool["function"] for tool in check_tools(body.tools) or ()}
        self.parallel = body.parallel_tool_calls is not False
        match body.tool_choice:
            case None | "auto":
                self.mode = "auto" if self.functions else "none"
            case "none" | "required" as mode:
                self.mode = mode
            case {"type": "function"} as named:
                self.mode, self.functions = "named", self._chosen([named])
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                self.mode, self.functions = mode, self._chosen(allowed)
            case _:
                raise RequestError(
                    "tool_choice", 'must be none, auto, required or {"type": "function", "function": {"name": ...}}.'
                )
        if self.mode != "none" and not self.functions:
            raise RequestError("tool_choice", "asks for a call, and there are no tools to call.")

    def _chosen(self, references: list[Any]) -> dict[str, Any]:
        chosen = {}
        for reference in references:
            match reference:
                case {"function": {"name": str(name)}} if name in self.functions:
                    chosen[name] = self.functions[name]
                case _:
                    raise RequestError("tool_choice", "its function.name must be the name of one of the tools.")
        return chosen

    def constraints(self, chat: Chat, on_content: dict[str, Constraint]) -> dict[str, Constraint]:
        """The answer's constraints, given those that the body puts on its content."""
        if self.mode == "none":
            return on_content
        if self.mode != "auto":
            on_content.pop("response_format", None)  # it describes content, and a forced call has none
            return {"tools": Constraint("json_schema", self._schema())} | on_content
        if reason := chat.why_calls_are_unreadable():
            raise RequestError(
                "tool_choice",
                f"auto, the default with tools, cannot be served because {reason}. "
                "Use required or name a tool, or start the server with another --chat-template.",
            )
        for name in on_content:
            raise RequestError(name, "would rule out every call under tool_choice: auto; use none, or leave it out.")
        for name, function in self.functions.items():
            if function.get("strict"):
                raise RequestError(
                    "tools", f"strict, on {name}, is enforced only if tool_choice is required or names a tool."
                )
        return {}

    def reader(self) -> Reader | None:
        """A fresh one, for one answer."""
        if self.mode == "named":
            return ArgumentsReader(*self.functions)
        return ListReader() if self.mode == "required" else TagReader(self.functions) if self.mode == "auto" else None

    def _schema(self) -> dict[str, Any]:
        arguments = {name: _arguments(function) for name, function in self.functions.items()}
        if self.mode == "named":
            return arguments.popitem()[1]
        calls = [
            {
                "type": "object",
                "properties": {
                    "name": {"const": name},
                    "arguments": _rebased(schema, f"#/items/anyOf/{index}/properties/arguments"),
                },
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for index, (name, schema) in enumerate(arguments.items())
        ]
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | ({} if self.parallel else {"maxItems": 1})


def _arguments(function: dict[str, Any]) -> dict[str, Any]:
    """A function's schema. Unless it says otherwise, a function takes only the arguments that it lists."""
    schema = {key: value for key, value in function.get("parameters", {"properties": {}}).items() if key != "$id"}
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise RequestError("tools", f"the parameters of {function['name']} must have the type object.")
    match {"required": []} | schema:
        case {"properties": dict(listed), "required": [*needed]} if not schema.keys() & _MAY_ADD_PROPERTIES:
            schema["additionalProperties"] = not all(isinstance(name, str) and name in listed for name in needed)
    return schema | {"type": "object"}


def _rebased(schema: Any, root: str) -> Any:
    """A schema whose references still hold once it is moved to `root` in a larger one."""
    if isinstance(schema, list):
        return [_rebased(each, root) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved = dict(schema)
    for key, value in schema.items():
        if key == "$ref" and isinstance(value, str) and (value == "#" or value.startswith("#/")):
            moved[key] = root + value[1:]
        elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            moved[key] = {name: _rebased(each, root) for name, each in value.items()}
        elif key not in _DATA:
            moved[key] = _rebased(value, root)
    return moved
