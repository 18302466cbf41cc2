"""Reading a request's body, and refusing what is not plain JSON of a sane size."""

import asyncio
import json
import string
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from tokenloom.chat.pictures.sources import MAX_PICTURES
from tokenloom.config import ServerConfig
from tokenloom.errors import DeadlineError, RequestError
from tokenloom.server.errors import HttpError, Path, error_at, explain

Model = TypeVar("Model", bound=BaseModel)

MAX_DEPTH = 128
MAX_KEYS = 8192  # of one object
MAX_VALUES = 100_000  # a list of integers counts as one, so that token ids are limited by the context alone

_BLOCK = 1024
_IN_BASE64 = (string.ascii_letters + string.digits + "+/-_=%\\").encode()  # with its escapes in JSON and in a URL


def too_large(config: ServerConfig, pictures: bool) -> HttpError:
    more = f", with {config.max_picture_bytes:,} more for pictures" if pictures else ""
    return HttpError(413, "too_large", f"The body is over the limit of {config.max_body_bytes:,} bytes{more}.")


async def read_body(request: Request, config: ServerConfig, hold: Callable[[int], None] | None = None) -> bytes:
    """With `hold`, it may have pictures. That is told of the bytes past the limit for text, and may refuse them.

    Blocks of nothing but base64 are quick to parse, and other JSON is not. So that keeps to the limit for text as it
    arrives, but for the blocks at a picture's two ends. `open_pictures` holds it to that exactly.
    """
    most_text = config.max_body_bytes
    most = most_text + (config.max_picture_bytes if hold else 0)
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large(config, bool(hold))
    body, checked, text = bytearray(), 0, 0
    try:
        async with asyncio.timeout(config.client_timeout):
            async for chunk in request.stream():
                body += chunk
                if hold and len(body) > most_text:
                    hold(min(len(chunk), len(body) - most_text))
                    starts = range(checked, len(body) - _BLOCK + 1, _BLOCK)
                    text += sum(_BLOCK for at in starts if body[at : at + _BLOCK].translate(None, _IN_BASE64))
                    checked += len(starts) * _BLOCK
                if len(body) > most or text > most_text + 2 * _BLOCK * MAX_PICTURES:
                    raise too_large(config, bool(hold))
    except TimeoutError:
        raise DeadlineError(f"The body did not arrive within {config.client_timeout:g} s.") from None
    return bytes(body)


def parse_body(body: bytes, model: type[Model], ignored: Collection[str] = ()) -> Model:
    """`ignored` names unknown fields to pass over."""
    value = check_json(body) if body else None
    if not isinstance(value, dict):
        raise error_at((), "must be an object.")
    try:
        return model.model_validate(value, context=ignored)
    except ValidationError as error:
        raise explain(error.errors(include_url=False), value) from None


def check_json(body: bytes) -> Any:
    """The body's value, in which every string is text and every number is finite."""
    try:
        value = json.loads(body, object_pairs_hook=_object)
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise error_at((), f"is not JSON: {problem} at line {error.lineno}, column {error.colno}.") from None
    except UnicodeDecodeError as error:
        raise error_at((), f"is not UTF-8 at byte {error.start:,}.") from None
    except RecursionError:
        raise error_at((), f"is nested more than {MAX_DEPTH} levels deep.") from None
    except ValueError:
        raise error_at((), "holds a number that is too large.") from None
    _check(value, (), MAX_VALUES)
    return value


def _check(value: Any, path: Path, room: int) -> int:
    """Returns how many more values the body may hold."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise error_at(path, f"holds a lone surrogate, {value[error.start]!r}, which is not text.") from None
    elif not isinstance(value, dict | list):
        if value is not None and not abs(value) <= sys.float_info.max:
            raise error_at(path, "is not a finite number.")
    elif len(path) >= MAX_DEPTH:
        raise error_at(path[:1], f"is nested more than {MAX_DEPTH} levels deep.")
    elif isinstance(value, dict) or not {int}.issuperset(map(type, value)):
        if (room := room - len(value)) < 0:
            raise error_at(path[:1], f"takes the request past {MAX_VALUES:,} JSON values.")
        if isinstance(value, dict):
            if len(value) > MAX_KEYS:
                raise error_at(path, f"has {len(value):,} keys, and no object may have more than {MAX_KEYS:,}.")
            _check("".join(value), path, room)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            room = _check(item, (*path, key), room)
    return room


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins."""
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise error_at((), f"gives the key {key!r:.80} twice in one object.")
        fields[key] = value
    return fields
