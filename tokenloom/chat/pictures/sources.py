"""Where a conversation's pictures are: in data URLs, at http URLs, or in a Python caller's own objects.

Text is never taken for a path, since it may come from anyone.
"""

import binascii
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from tokenloom.errors import RequestError
from tokenloom.models.vision.picture import Picture

PICTURE_TYPES = ("image_url", "image")  # of a content part: OpenAI's, and transformers'
MAX_PICTURES = 256
MAX_TOTAL_PIXELS = 2**30

_DETAILS = (None, "auto", "low", "high", "original")
_HTTP_URL = re.compile(r"\s{0,16}https?://", re.I)
_DATA_URL = re.compile(r"\s{0,16}data:[^,]{0,256}?(?P<base64>;\s?base64)?,", re.I)
_BARE_BASE64 = ("iVBOR", "/9j/", "_9j_", "UklGR", "R0lGOD")  # as PNG, JPEG, WebP and GIF begin
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
_SLICE = 2**20  # characters to decode before other threads get the interpreter
_WHOLE_ESCAPES = re.compile(rb".{1,8192}[^%]{0,2}", re.S)  # unquoting takes about 200 bytes of memory for each


@dataclass(frozen=True)
class Source:
    """One picture that has not been opened yet."""

    name: str  # what errors call it
    message: int
    part: int
    value: object
    detail: object

    @property
    def url(self) -> str | None:
        """If it has to be fetched."""
        return self.value.strip() if isinstance(self.value, str) and _HTTP_URL.match(self.value) else None

    @property
    def size(self) -> int:
        """The bytes that it took in the request."""
        return len(self.value) if isinstance(self.value, str) else 0


def picture_part(url: str | None, detail: str | None = None) -> dict[str, Any]:
    """A content part, from a data URL or an http URL."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def base64_part(data: str) -> dict[str, Any]:
    return picture_part(data if _DATA_URL.match(data) else f"data:;base64,{data}")


def sources_in(messages: object) -> list[Source]:
    """Of messages that have not been checked yet. What is no picture is left for those checks."""
    sources: list[Source] = []
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        content = message.get("content") if isinstance(message, Mapping) else None
        for at, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, Mapping) and (kind := part.get("type")) in PICTURE_TYPES:
                value = next((part[key] for key in (kind, "url", "path") if key in part), None)
                detail = part.get("detail")
                if isinstance(value, Mapping):
                    detail, value = value.get("detail"), value.get("url")
                if not isinstance(value, Picture):
                    sources.append(Source(f"picture {len(sources) + 1}", index, at, value, detail))
    return sources


def check_count(sources: Sequence[Source]) -> None:
    if len(sources) > MAX_PICTURES:
        raise RequestError("messages", f"holds {len(sources):,} pictures, and at most {MAX_PICTURES} are allowed.")


def urls_of(sources: Sequence[Source]) -> dict[str, str]:
    """Those to fetch, each with the name of its first picture."""
    return {url: source.name for source in reversed(sources) if (url := source.url)}


def open_all(messages: Sequence[Mapping[str, Any]], hosts: Collection[str]) -> Sequence[Mapping[str, Any]]:
    """The steps of this module in a row. A server takes them one by one, so that no thread waits for a host."""
    if not (sources := sources_in(messages)):
        return messages
    check_count(sources)
    fetched: dict[str, bytes] = {}
    if urls := urls_of(sources):
        from tokenloom.chat.pictures.fetching import fetch_and_wait

        fetched = fetch_and_wait(urls, hosts)
    return with_pictures(messages, sources, fetched)


def with_pictures(
    messages: Sequence[Mapping[str, Any]], sources: Sequence[Source], fetched: Mapping[str, bytes]
) -> list[Mapping[str, Any]]:
    """Copies of the messages with a `Picture` in each source's place. Only the files' heads are read."""
    contents = {index: list(messages[index]["content"]) for index in {source.message for source in sources}}
    pixels = 0
    for source in sources:
        if source.detail not in _DETAILS:
            raise RequestError("messages", f"the detail of {source.name} must be auto, low, high or original.")
        picture = _open(source, fetched)
        if (pixels := pixels + picture.width * picture.height) > MAX_TOTAL_PIXELS:
            problem = f"holds pictures of more than {MAX_TOTAL_PIXELS:,} pixels in all. Send fewer, or smaller ones."
            raise RequestError("messages", problem)
        contents[source.message][source.part] = {"type": "image", "image": picture, "detail": source.detail}
    return [{**each, "content": contents[index]} if index in contents else each for index, each in enumerate(messages)]


def _open(source: Source, fetched: Mapping[str, bytes]) -> Picture:
    from tokenloom.chat.pictures.files import adopt, read_file

    match value := source.value:
        case str():
            data = fetched[url] if (url := source.url) else _inline(value, source.name)
        case bytes() | bytearray():
            data = bytes(value)
        case os.PathLike():
            try:
                data = Path(value).read_bytes()
            except OSError as error:
                raise RequestError("messages", f"cannot read {os.fspath(value)!r}: {error.strerror}.") from None
        case None | bool() | int() | float() | list() | dict():
            raise RequestError("messages", f"{source.name} needs a URL, as text.")
        case _:
            return adopt(value, source.name)
    return read_file(data, source.name)


def _inline(text: str, name: str) -> bytes:
    head = _DATA_URL.match(text)
    if not head and not text.startswith(_BARE_BASE64):
        raise RequestError(
            "messages",
            f"{name} must be a data URL, such as data:image/png;base64,..., or an http URL on a host that --media-host "
            "names. Text is never opened as a path; in Python, give a pathlib.Path.",
        )
    data = text[head.end() if head else 0 :].encode(errors="replace")
    if b"%" in data:
        data = b"".join(unquote_to_bytes(each[0]) for each in _WHOLE_ESCAPES.finditer(data))
    if head and not head["base64"]:
        return data
    # Encoders differ in their line breaks, their padding and two of their letters.
    starts = range(0, len(data), _SLICE)
    data = b"".join(data[at : at + _SLICE].translate(_STANDARD_ALPHABET, b" \t\r\n=") for at in starts)
    slices = (data[at : at + _SLICE] for at in starts)
    try:
        return b"".join(binascii.a2b_base64(each + b"=" * (-len(each) % 4), strict_mode=True) for each in slices)
    except binascii.Error:
        raise RequestError("messages", f"{name} is not valid base64.") from None
