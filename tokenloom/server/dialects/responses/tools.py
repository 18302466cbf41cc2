"""Tools, and the choice among them. The model knows each by one flat name, and its calls come back in its own form."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import Field

from tokenloom.errors import RequestError
from tokenloom.server.dialects.parts import Callers, OpenPart, Part, Unsupported
from tokenloom.server.dialects.toolbox import Toolbox, cannot_force, function_tool, qualified
from tokenloom.server.events import Json

SEARCH = "tool_search"
_BY_TYPE = Field(discriminator="type")


class _ClientTool(Part):
    name: str
    description: str | None = None
    defer_loading: bool | None = Field(None, description="Not shown to the model until the client's search finds it.")
    allowed_callers: Callers | None = None
    runs_async: Unsupported = Field(None, alias="async")


class FunctionTool(_ClientTool):
    type: Literal["function"]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None


class FreeText(Part):
    type: Literal["text"]


class Grammar(Part):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(_ClientTool):
    type: Literal["custom"]
    format: Annotated[FreeText | Grammar, _BY_TYPE] | None = None


class Namespace(Part):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, _BY_TYPE]]


class ToolSearch(Part):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None


class HostedTool(OpenPart):
    """It is not shown to the model."""

    type: Literal[
        "clock",
        "code_interpreter",
        "file_search",
        "image_generation",
        "mcp",
        "programmatic_tool_calling",
        "web_search",
        "web_search_2025_08_26",
        "web_search_preview",
        "web_search_preview_2025_03_11",
    ]


Tool = Annotated[FunctionTool | CustomTool | Namespace | ToolSearch | HostedTool, _BY_TYPE]


def is_hosted(tool: Tool) -> bool:
    return isinstance(tool, HostedTool) or (isinstance(tool, ToolSearch) and tool.execution != "client")


class NamedChoice(OpenPart):
    """Clients also put a tool's whole definition here."""

    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoice(Part):
    type: str = Field(description="function, custom, namespace or allowed_tools.")
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[NamedChoice] | None = None


class Tools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self.call_items: dict[str, Json] = {}  # by a tool's flat name, the fields that say whose call an item is

    def add(self, tools: Iterable[Tool], *, replaces: bool, found: bool = False) -> list[str]:
        """Returns their flat names. Tools that a search has `found` are deferred no longer."""
        names = []
        for tool in tools:
            if is_hosted(tool):
                self.hosted[tool.type] = None
            elif isinstance(tool, ToolSearch):
                shown = function_tool(SEARCH, tool.description, tool.parameters, None)
                self.declare(SEARCH, shown, deferred=False, replaces=replaces)
                self.call_items[SEARCH] = {"type": "tool_search_call", "execution": "client"}
            elif isinstance(tool, Namespace):
                # Templates have no place for a namespace, so its first tool carries its description.
                about = tool.description and f"About all the tools of {tool.name}: {tool.description}"
                for index, member in enumerate(tool.tools):
                    names.append(self._add(member, tool.name, None if index else about, replaces, found))
            elif not isinstance(tool, HostedTool):
                names.append(self._add(tool, None, None, replaces, found))
        return names

    def _add(
        self, tool: FunctionTool | CustomTool, namespace: str | None, about: str | None, replaces: bool, found: bool
    ) -> str:
        name = qualified(namespace, tool.name)
        if isinstance(tool, FunctionTool):
            schema = json.dumps(tool.output_schema, ensure_ascii=False)
            returns = f"It returns JSON that fits this schema: {schema}" if tool.output_schema else None
            shown = function_tool(name, _paragraphs(tool.description, returns, about), tool.parameters, tool.strict)
        else:
            shown = {"type": "custom", "name": name, "description": _paragraphs(tool.description, about)}
            shown["format"] = tool.format.model_dump() if tool.format else None
        self.declare(name, shown, deferred=bool(tool.defer_loading) and not found, replaces=replaces)
        item = {"type": "function_call" if isinstance(tool, FunctionTool) else "custom_tool_call", "name": tool.name}
        self.call_items[name] = item | ({"namespace": namespace} if namespace else {})
        return name

    def under(self, choice: str | ToolChoice | None) -> tuple[list[Json], str | Json | None]:
        """Those that the model is shown, and the choice, as chat completions has them."""
        if self.call_items.get(SEARCH, {}).get("type") != "tool_search_call":  # nothing would ever find them
            self.load_deferred()
        renamed = self._renamed(choice) if isinstance(choice, ToolChoice) else choice
        return self.offered(must_call=renamed == "required"), renamed

    def _renamed(self, choice: ToolChoice) -> str | Json:
        if choice.type in ("function", "custom"):
            return self._references(choice)[0]
        listed: list[ToolChoice] | list[NamedChoice] = choice.tools or []
        mode = choice.mode or "auto"
        if choice.type != "allowed_tools":
            listed, mode = [choice], "required"
        if allowed := [reference for each in listed for reference in self._references(each)]:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        if mode == "auto":
            return "none"
        raise cannot_force(listed[0].type) if listed else RequestError("tool_choice", "requires a call of no tool.")

    def _references(self, choice: ToolChoice | NamedChoice) -> list[Json]:
        """A hosted tool has none."""
        items = self.call_items
        if choice.type == "namespace":
            names = [name for name, item in items.items() if choice.name and item.get("namespace") == choice.name]
        elif choice.type not in ("function", "custom"):
            names = [SEARCH] if choice.type == SEARCH and SEARCH in items else []
        elif (name := qualified(choice.namespace, choice.name or "")) in items:
            names = [name]
        else:  # the SDK's choice has no place for a namespace
            names = [name for name, item in items.items() if not choice.namespace and item.get("name") == choice.name]
            if len(names) != 1:
                raise RequestError(
                    "tool_choice", f"must name exactly one of the tools, and {choice.name!r:.80} does not."
                )
        for name in names:
            self.choose(name)
        return [{"type": "function", "function": {"name": name}} for name in names]


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None
