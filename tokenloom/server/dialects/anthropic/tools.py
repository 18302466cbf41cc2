"""Tools, and the choice among them."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, field_validator

from tokenloom.server.dialects.parts import Callers, OpenPart, Part
from tokenloom.server.dialects.toolbox import Toolbox, function_tool
from tokenloom.server.events import Json

_HOSTED = ("web_search_", "web_fetch_", "code_execution_", "advisor_", "tool_search_tool_")  # then a version's date


class ClientTool(Part):
    IGNORED = frozenset({"cache_control", "eager_input_streaming"})

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = Field(None, description="Not shown to the model until the history refers to it.")
    allowed_callers: Callers | None = None


class HostedTool(OpenPart):
    """It is not shown to the model."""

    type: str
    name: str | None = None

    @field_validator("type")
    @classmethod
    def _hosted(cls, kind: str) -> str:
        if not kind.startswith(_HOSTED):
            raise ValueError(f"a tool of type {kind!r:.60} is not supported; give a name and an input_schema")
        return kind


def _runner(tool: Any) -> str:
    return "host" if isinstance(tool, dict) and tool.get("type") not in (None, "custom") else "client"


Tool = Annotated[Annotated[ClientTool, Tag("client")] | Annotated[HostedTool, Tag("host")], Discriminator(_runner)]


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def renamed(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Tools(Toolbox):
    def __init__(self) -> None:
        super().__init__()
        self._search_is_hosted = False

    def add(self, tool: Tool, *, replaces: bool) -> None:
        if isinstance(tool, HostedTool):
            self.hosted[tool.name or tool.type] = None
            self._search_is_hosted |= tool.type.startswith("tool_search")
            return
        schema = tool.input_schema | ({"examples": tool.input_examples} if tool.input_examples else {})
        shown = function_tool(tool.name, tool.description, schema, tool.strict)
        self.declare(tool.name, shown, deferred=bool(tool.defer_loading), replaces=replaces)

    def under(self, choice: ToolChoice | None) -> list[Json]:
        """Those that the model is shown."""
        if self._search_is_hosted:  # nothing here would ever find them
            self.load_deferred()
        if choice and choice.name:
            self.choose(choice.name)
        return self.offered(must_call=choice is not None and choice.type == "any")
