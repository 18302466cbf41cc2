"""A request's items as the history and the tools that `chat` reads."""

from typing import Any

from tokenloom.chat.pictures.sources import base64_part, picture_part
from tokenloom.server.dialects.history import UNFINISHED, History, json_part, left_out, text_part
from tokenloom.server.dialects.responses import items
from tokenloom.server.dialects.responses.tools import SEARCH, Tools
from tokenloom.server.dialects.toolbox import qualified
from tokenloom.server.errors import Path, error_at
from tokenloom.server.events import Json

_RESULT_FIELDS = ("status", "error", "output", "outputs", "result", "results")  # of a hosted call
_PICTURE_FIELDS = {"image_generation_call": "result", "computer_call_output": "output"}
_MEDIA = {"input_file": "a file", "input_audio": "a sound", "input_video_reference": "a video"}


class Transcript:
    def __init__(self, tools: Tools, sees: bool) -> None:
        self.history, self.tools, self._sees = History(), tools, sees
        self.effort: str | None = None  # the last that an item set

    def read(self, item: items.Item, path: Path) -> None:
        history = self.history
        match item:
            case items.Message():
                history.say(item.role, self._parts(item.content, (*path, "content"), in_result=False), joined=False)
            case items.Reasoning():
                history.reason("\n\n".join(part.text for part in item.content or item.summary or ()))
            case items.FunctionCall():
                history.call(item.call_id, qualified(item.namespace, item.name), item.arguments)
            case items.CustomCall():
                history.call(item.call_id, qualified(item.namespace, item.name), {"input": item.input})
            case items.CallOutput():
                self._read_output(item, path)
            case items.SearchCall():
                history.call(item.call_id, SEARCH, item.arguments)
            case items.SearchOutput():
                found = self.tools.add(item.tools, replaces=True, found=True)
                history.result(item.call_id, [json_part({"tools": found})])
            case items.AdditionalTools():
                self.tools.add(item.tools, replaces=True)
            case items.ConfigurationUpdate():
                self.effort = (item.reasoning.effort if item.reasoning else None) or self.effort
            case items.HostedCall() | items.BuiltInCall() | items.BuiltInOutput():
                self._read_built_in(item)

    def _read_output(self, item: items.CallOutput, path: Path) -> None:
        call_id, parts = item.call_id, self._parts(item.output, (*path, "output"), in_result=True)
        if not call_id:
            if not item.name:
                raise error_at((*path, "call_id"), "is required, unless the item names its tool.")
            call_id = "unasked"  # templates write a result only after a call
            self.history.call(call_id, qualified(item.namespace, item.name), {})
        self.history.result(call_id, parts if item.status in (None, "completed") else [UNFINISHED, *parts])

    def _read_built_in(self, item: items.HostedCall | items.BuiltInCall | items.BuiltInOutput) -> None:
        call_id, fields = item.call_id or item.id, dict(item.model_extra or {})
        pictures = [_built_in_picture(given)] if (given := fields.pop(_PICTURE_FIELDS.get(item.type, ""), None)) else []
        if isinstance(item, items.BuiltInOutput):
            self.history.result(call_id, [json_part(fields), *pictures])
            return
        result = {name: fields.pop(name) for name in _RESULT_FIELDS if name in fields}
        self.history.call(call_id, item.type.removesuffix("_call"), fields)
        if isinstance(item, items.HostedCall):
            self.history.result(call_id, [json_part(result), *pictures])

    def _parts(self, content: items.Content, path: Path, in_result: bool) -> list[Json]:
        if isinstance(content, str):
            return [text_part(content)]
        return [self._part(part, (*path, at), in_result) for at, part in enumerate(content)]

    def _part(self, part: items.ContentPart, path: Path, in_result: bool) -> Json:
        match part:
            case items.TextPart(text=text) | items.RefusalPart(refusal=text):
                return text_part(text)
            case items.ImagePart() if not (self._sees or in_result):
                raise error_at(path, "a part of type 'input_image' is a picture, and this model cannot see pictures.")
            case items.ImagePart(image_url=str()):
                return picture_part(part.image_url, part.detail)
            case items.ImagePart() if in_result:
                return left_out("a picture by its file's id")
            case items.ImagePart():
                raise error_at((*path, "image_url"), "is required, since this server stores no files for file_id.")
            case _ if in_result:
                return left_out(_MEDIA[part.type])
        problem = f"a part of type {part.type!r} is {_MEDIA[part.type]}, which is not supported"
        raise error_at(path, f"{problem}; this server reads text and pictures.")


def _built_in_picture(given: Any) -> Json:
    """A generated picture is bare base64, and a screenshot has a URL."""
    match given:
        case str():
            return base64_part(given)
        case {"image_url": str(url)}:
            return picture_part(url)
    return left_out("a picture by its file's id")
