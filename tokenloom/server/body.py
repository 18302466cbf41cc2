"""Reading a request's body, and refusing what is not plain JSON of a sane size."""

import asyncio
import json
import sys
from typing import Any

from starlette.requests import Request

from tokenloom.config import ServerConfig
from tokenloom.errors import DeadlineError, RequestError
from tokenloom.server.errors import HttpError, Path, error_at

MAX_DEPTH = 128
MAX_VALUES = 100_000  # a list of integers counts as one, so that token ids are limited by the context alone


async def read_body(request: Request, config: ServerConfig) -> bytes:
    def check_size(size: int) -> None:
        if size > config.max_body_bytes:
            raise HttpError(413, "too_large", f"The body is over the limit of {config.max_body_bytes:,} bytes.")

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(config.client_timeout):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body))
    except TimeoutError:
        raise DeadlineError(f"The body did not arrive within {config.client_timeout:g} s.") from None
    return bytes(body)


def check_json(body: bytes) -> None:
    """After this, every string in the body is text and every number is finite."""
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
    pending: list[tuple[Path, Any]] = [((), value)]
    for path, value in pending:
        if not isinstance(value, dict | list):
            _check_scalar(path, value)
        elif len(path) >= MAX_DEPTH:
            raise error_at(path[:1], f"is nested more than {MAX_DEPTH} levels deep.")
        elif isinstance(value, dict) or not {int}.issuperset(map(type, value)):
            if len(pending) + len(value) > MAX_VALUES:
                raise error_at(path[:1], f"takes the request past {MAX_VALUES:,} JSON values.")
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                _check_scalar(path, key)
                pending.append(((*path, key), item))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on which of two equal keys wins."""
    fields = {}
    for key, value in pairs:
        if key in fields:
            raise error_at((), f"gives the key {key!r:.80} twice in one object.")
        fields[key] = value
    return fields


def _check_scalar(path: Path, value: Any) -> None:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise error_at(path, f"holds a lone surrogate at character {error.start:,}, which is not text.") from None
    elif value is not None and not abs(value) <= sys.float_info.max:
        raise error_at(path, "is not a finite number.")
