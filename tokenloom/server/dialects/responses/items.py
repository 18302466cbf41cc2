"""The items of `input`, and their parts."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenloom.server.dialects.parts import OpenPart, Part, Unsupported
from tokenloom.server.dialects.responses.tools import Tool

Status = Literal["in_progress", "completed", "incomplete"]


class TextPart(Part):
    # A hint, an earlier answer's notes on its own text, and the SDK's parsed copy of it.
    IGNORED = frozenset({"prompt_cache_breakpoint", "annotations", "logprobs", "parsed"})

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Part):
    type: Literal["refusal"]
    refusal: str


class ImagePart(Part):
    IGNORED = frozenset({"prompt_cache_breakpoint"})

    type: Literal["input_image"]
    image_url: str | None = Field(None, description="A data URL, or one on a host that --media-host names.")
    file_id: str | None = Field(None, description="This server stores no files.")
    detail: Literal["auto", "low", "high", "original"] | None = Field(None, description="low fits it in 512 by 512.")


class MediaPart(OpenPart):
    type: Literal["input_file", "input_audio", "input_video_reference"]


ContentPart = TextPart | RefusalPart | ImagePart | MediaPart
Content = str | list[Annotated[ContentPart, Field(discriminator="type")]]


class _Item(Part):
    IGNORED = frozenset({"id", "caller", "created_by", "internal_chat_message_metadata_passthrough"})

    agent: Unsupported = None


class Message(_Item):
    IGNORED = _Item.IGNORED | {"status", "phase"}  # a template tells the phase by whether calls follow

    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class Reasoning(_Item):
    IGNORED = _Item.IGNORED | {"status", "encrypted_content"}  # only its maker can read that

    type: Literal["reasoning"]
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = Field(None, description="It stands in for the content, if that is left out.")


class _Call(_Item):
    IGNORED = _Item.IGNORED | {"status", "parsed_arguments"}

    call_id: str
    name: str
    namespace: str | None = None
    runs_async: Unsupported = Field(None, alias="async")


class FunctionCall(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = Field(None, description="Left out, the tool in `name` reports without being called.")
    name: str | None = None
    namespace: str | None = None
    output: Content
    status: Status | None = None


class SearchCall(_Item):
    IGNORED = _Item.IGNORED | {"status", "execution"}

    type: Literal["tool_search_call"]
    call_id: str | None = None
    arguments: Any = None


class SearchOutput(_Item):
    IGNORED = _Item.IGNORED | {"status", "execution"}

    type: Literal["tool_search_output"]
    call_id: str | None = None
    tools: list[Tool]


class AdditionalTools(_Item):
    type: Literal["additional_tools"]
    role: Literal["developer"] | None = None
    tools: list[Tool]


class EffortUpdate(Part):
    effort: str | None = None
    experimental: Unsupported = None


class ConfigurationUpdate(_Item):
    type: Literal["configuration_update"]
    reasoning: EffortUpdate | None = None
    text: Unsupported = None
    tools: Unsupported = None


class _BuiltIn(OpenPart):
    """The work of a built-in tool, from a conversation that began elsewhere. The model is shown its fields as JSON."""

    IGNORED = _Item.IGNORED - {"id"}

    id: str | None = None
    call_id: str | None = None
    agent: Unsupported = None


class HostedCall(_BuiltIn):
    """It holds its own result."""

    type: Literal["code_interpreter_call", "file_search_call", "image_generation_call", "mcp_call", "web_search_call"]


class BuiltInCall(_BuiltIn):
    IGNORED = _BuiltIn.IGNORED | {"status"}

    type: Literal["apply_patch_call", "clock_call", "computer_call", "local_shell_call", "shell_call"]


class BuiltInOutput(_BuiltIn):
    type: Literal[
        "apply_patch_call_output",
        "clock_call_output",
        "computer_call_output",
        "local_shell_call_output",
        "shell_call_output",
    ]


class Reference(Part):
    type: Literal["item_reference"]
    id: str
    agent: Unsupported = None


def _typed(item: Any) -> Any:
    """A message and a reference may leave their type out."""
    if not isinstance(item, dict) or item.get("type") is not None:
        return item
    return item | {"type": "item_reference" if "id" in item and "role" not in item else "message"}


Item = Annotated[
    Message
    | Reasoning
    | FunctionCall
    | CustomCall
    | CallOutput
    | SearchCall
    | SearchOutput
    | AdditionalTools
    | ConfigurationUpdate
    | HostedCall
    | BuiltInCall
    | BuiltInOutput
    | Reference,
    Field(discriminator="type"),
    BeforeValidator(_typed),
]
