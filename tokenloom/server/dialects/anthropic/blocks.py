"""Messages, and the blocks that each role may send."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tokenloom.server.dialects.anthropic.tools import Tool
from tokenloom.server.dialects.parts import OpenPart, Part, Unsupported

Effort = Literal["low", "medium", "high", "xhigh", "max"]
_BY_TYPE = Field(discriminator="type")


class _Block(Part):
    IGNORED = frozenset({"cache_control", "caller"})


class TextBlock(_Block):
    # An earlier answer's notes on its own text, and the SDK's parsed copy of it.
    IGNORED = _Block.IGNORED | {"citations", "parsed_output"}

    type: Literal["text"]
    text: str


class Base64Source(Part):
    IGNORED = frozenset({"media_type"})  # a file's first bytes say what it is

    type: Literal["base64"]
    data: str


class UrlSource(Part):
    type: Literal["url"]
    url: str


class UploadedSource(OpenPart):
    type: Literal["file"]


class Transformations(Part):
    oversized_image: Literal["downsize"] | None = Field(None, description="Each model scales a picture as it needs.")


class ImageBlock(_Block):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource | UploadedSource, _BY_TYPE]
    transformations: Transformations | None = None


class Citations(Part):
    enabled: Unsupported = None


class TextSource(Part):
    IGNORED = frozenset({"media_type"})

    type: Literal["text"]
    data: str


class ContentSource(Part):
    type: Literal["content"]
    content: str | list[Annotated[TextBlock | ImageBlock, _BY_TYPE]]


class FileSource(OpenPart):
    type: Literal["base64", "url", "file"]


class DocumentBlock(_Block):
    type: Literal["document"]
    source: Annotated[TextSource | ContentSource | FileSource, _BY_TYPE]
    title: str | None = None
    context: str | None = None
    citations: Citations | None = None


class SearchResultBlock(_Block):
    type: Literal["search_result"]
    title: str | None = None
    source: str | None = None
    content: list[TextBlock]
    citations: Citations | None = None


class ToolReference(_Block):
    type: Literal["tool_reference"]
    tool_name: str


ContentBlock = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock


class ToolUse(_Block):
    """A hosted tool's, from a conversation that began elsewhere, reads as any other."""

    IGNORED = _Block.IGNORED | {"parsed_input"}

    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    name: str
    input: dict[str, Any] | str | None = None
    toolset_name: str | None = None
    server_name: str | None = None


class ToolResult(_Block):
    IGNORED = _Block.IGNORED | {"toolset_name"}  # its call has it

    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    content: str | list[Annotated[ContentBlock | ToolReference, _BY_TYPE]] | None = None
    is_error: bool | None = None
    status: Literal["completed", "failed"] | None = None


class HostedResult(_Block):
    type: Literal[
        "advisor_tool_result",
        "bash_code_execution_tool_result",
        "code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "web_fetch_tool_result",
        "web_search_tool_result",
    ]
    tool_use_id: str
    content: Any = Field(None, description="The model is shown it as JSON.")


class ThinkingBlock(_Block):
    type: Literal["thinking"]
    thinking: str
    signature: str | None = None


class UnreadBlock(OpenPart):
    """Only its maker can read the first, and the second is never part of a prompt."""

    type: Literal["redacted_thinking", "fallback"]


class NamedTool(Part):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Part):
    type: Literal["tool_definition"]
    definition: Tool


class ToolAddition(_Block):
    type: Literal["tool_addition"]
    tool: Annotated[NamedTool | DefinedTool, _BY_TYPE]


class ToolRemoval(_Block):
    type: Literal["tool_removal"]
    tool: NamedTool


UserBlock = ContentBlock | ToolResult
AssistantBlock = TextBlock | ThinkingBlock | UnreadBlock | ToolUse | ToolResult | HostedResult
SystemBlock = TextBlock | ToolAddition | ToolRemoval


class UserMessage(_Block):
    role: Literal["user"]
    content: str | list[Annotated[UserBlock, _BY_TYPE]]


class AssistantMessage(_Block):
    # Clients send a whole answer back as a message.
    IGNORED = _Block.IGNORED | {"id", "type", "model", "stop_reason", "stop_sequence", "usage"}

    role: Literal["assistant"]
    content: str | list[Annotated[AssistantBlock, _BY_TYPE]]


class TurnConfig(Part):
    effort: Effort | None = None


class SystemMessage(_Block):
    role: Literal["system"]
    content: str | list[Annotated[SystemBlock, _BY_TYPE]] | None = None
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: TurnConfig | None = None


Message = Annotated[UserMessage | AssistantMessage | SystemMessage, Field(discriminator="role")]
