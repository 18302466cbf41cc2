"""A request's messages as the history and the tools that `chat` reads."""

import re
from collections.abc import Sequence
from typing import Any

from tokenloom.chat.pictures.sources import base64_part, picture_part
from tokenloom.chat.prompt.results import UnknownCallError, UnpairedError
from tokenloom.errors import RequestError
from tokenloom.server.dialects.anthropic import blocks
from tokenloom.server.dialects.anthropic.signatures import reasoning_in
from tokenloom.server.dialects.anthropic.tools import Tools
from tokenloom.server.dialects.history import FAILED, History, json_part, left_out, text_part
from tokenloom.server.dialects.toolbox import qualified
from tokenloom.server.errors import Path, error_at
from tokenloom.server.events import Json

# Claude Code begins its system prompt with this line, which differs in every request and is not meant for the model.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?: *[\w-]+=[^;\s]*;?)*\s*")


class Transcript:
    def __init__(self, tools: Tools, sees: bool) -> None:
        self.history, self.tools, self._sees = History(), tools, sees
        self.effort: str | None = None  # the last that a system message set

    def read(self, system: str | list[blocks.TextBlock] | None, messages: Sequence[blocks.Message]) -> None:
        for block in _listed(system):
            self._instruct(block.text)
        last_user = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        for index, message in enumerate(messages):
            path: Path = ("messages", index, "content")
            if isinstance(message, blocks.SystemMessage):
                self._read_system(message, path, is_past=index < last_user)
            elif message.content == [] and message.role == "user":
                raise error_at(path, "is empty; a user's message must have non-empty content.")
            else:
                for at, block in enumerate(_listed(message.content or "")):
                    self._read_block(message.role, block, (*path, at))

    def _read_system(self, message: blocks.SystemMessage, path: Path, is_past: bool) -> None:
        effort = message.output_config.effort if message.output_config else None
        if not effort and message.content in (None, []):
            raise error_at(path, "is required in a system message that has no output_config.")
        self.effort = effort or self.effort
        for at, block in enumerate(_listed(message.content)):
            if not isinstance(block, blocks.TextBlock):
                self._change_tools(block, (*path, at, "tool"))
            elif not (is_past and message.clear_at == "next_user_message"):
                self._instruct(block.text)

    def _instruct(self, text: str) -> None:
        header = _BILLING_HEADER.match(text)
        if text := text[header.end() :] if header else text:
            self.history.say("system", [text_part(text)], joined=True)

    def _change_tools(self, change: blocks.ToolAddition | blocks.ToolRemoval, path: Path) -> None:
        tool = change.tool
        if isinstance(tool, blocks.DefinedTool):
            self.tools.add(tool.definition, replaces=True)
        elif tool.name in self.tools:
            (self.tools.load if isinstance(change, blocks.ToolAddition) else self.tools.remove)(tool.name)
        elif tool.name not in self.tools.hosted:
            raise error_at((*path, "name"), f"no tool is named {tool.name!r:.80}.")

    def _read_block(self, role: str, block: blocks.UserBlock | blocks.AssistantBlock, path: Path) -> None:
        history = self.history
        match block:
            case blocks.UnreadBlock():
                pass
            case blocks.ThinkingBlock():
                history.reason(block.thinking or reasoning_in(block.signature))
            case blocks.ToolUse():
                history.call(block.id, qualified(block.toolset_name or block.server_name, block.name), block.input)
            case blocks.ToolResult():
                parts = self._parts(block.content, (*path, "content"), in_result=True)
                history.result(
                    block.tool_use_id, [FAILED, *parts] if block.is_error or block.status == "failed" else parts
                )
            case blocks.HostedResult():
                history.result(block.tool_use_id, [json_part(block.content)])
            case _:
                history.say(role, self._block_parts(block, path, in_result=False), joined=True)

    def _parts(self, content: str | Sequence[Any] | None, path: Path, in_result: bool) -> list[Json]:
        listed = enumerate(_listed(content))
        return [part for at, block in listed for part in self._block_parts(block, (*path, at), in_result)]

    def _block_parts(
        self, block: blocks.ContentBlock | blocks.ToolReference, path: Path, in_result: bool
    ) -> list[Json]:
        match block:
            case blocks.TextBlock():
                return [text_part(block.text)]
            case blocks.ToolReference():
                if block.tool_name in self.tools:
                    self.tools.load(block.tool_name)
                return [text_part(block.tool_name)]
            case blocks.SearchResultBlock():
                return _headings(block.title, block.source) + self._parts(block.content, path, in_result)
            case blocks.DocumentBlock(source=blocks.TextSource(data=body) | blocks.ContentSource(content=body)):
                parts = self._parts(body, (*path, "source", "content"), in_result)
                return _headings(block.title, block.context) + parts
            case blocks.DocumentBlock() if in_result:
                return [*_headings(block.title, block.context), left_out("a file")]
            case blocks.ImageBlock() if not (self._sees or in_result):
                raise error_at(path, "this block of type 'image' is a picture, and this model cannot see pictures.")
            case blocks.ImageBlock(source=blocks.Base64Source(data=data)):
                return [base64_part(data)]
            case blocks.ImageBlock(source=blocks.UrlSource(url=url)):
                return [picture_part(url)]
            case blocks.ImageBlock() if in_result:
                return [left_out("a picture by its file's id")]
            case blocks.ImageBlock():
                raise error_at((*path, "source"), "cannot be a file, since this server stores none. Send it as base64.")
        raise error_at(
            path, f"this block of type {block.type!r} is not supported; this server reads text and pictures."
        )


def _listed(content: str | Sequence[Any] | None) -> Sequence[Any]:
    return [blocks.TextBlock(type="text", text=content)] if isinstance(content, str) else content or ()


def _headings(*texts: str | None) -> list[Json]:
    return [text_part(text) for text in texts if text]


def reworded(error: UnpairedError, messages: Sequence[blocks.Message]) -> RequestError:
    """In the words of Anthropic's own server, by which agents know to mend their history."""
    unknown = isinstance(error, UnknownCallError)
    field, call_id, ids = "tool_use_id" if unknown else "id", error.call_ids[0], f"{', '.join(error.call_ids):.400}"
    places = [
        (index, at)
        for index, message in enumerate(messages)
        for at, block in enumerate(_listed(message.content))
        if getattr(block, field, None) == call_id
    ]
    if not places:
        return error
    index, at = places[-1]
    if unknown:
        problem = f"messages.{index}.content.{at}: unexpected `tool_use_id` found in `tool_result` blocks: {ids}. "
        problem += "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
    else:
        problem = f"messages.{index}: `tool_use` ids were found without `tool_result` blocks immediately after: {ids}. "
        problem += "Each `tool_use` block must have a corresponding `tool_result` block in the next message."
    return RequestError(None, problem)
