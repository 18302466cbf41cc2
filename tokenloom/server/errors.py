"""One error shape for every route."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenloom.errors import RequestError, TokenloomError

Path = tuple[str | int, ...]

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}
_EXPECTED = {
    "string_type": "text",
    "int_type": "an integer",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "none_required": "null",
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), "an object"),
}


class HttpError(TokenloomError):
    """A refusal that is about HTTP, and not about a field."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


class _NestedError(RequestError):
    """Its message keeps the path that it was made with, whatever `param` becomes."""

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.problem}" if self.args[0] else self.problem


def error_body(error: TokenloomError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: TokenloomError) -> JSONResponse:
    headers = error.headers if isinstance(error, HttpError) else None
    return JSONResponse(error_body(error), error.status, headers or _HEADERS.get(error.status))


def error_at(path: Path, problem: str) -> RequestError:
    """The message spells the whole path, and `param` is its first field."""
    spelt = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in path).removeprefix(".")
    error = _NestedError(spelt or None, problem if path else f"The body {problem}")
    error.param = path[0][:80] if path and isinstance(path[0], str) else None
    return error


async def translate(request: Request, error: Exception) -> JSONResponse:
    """Raise the framework's errors again as ours, for the gate to answer."""
    if isinstance(error, RequestValidationError):
        raise _explain(error.errors(), error.body)
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        raise HttpError(404, "not_found", "There is no such route. /docs lists them.")
    raise HttpError(error.status_code, "invalid_request", f"{error.detail}.", dict(error.headers or {}))


def _explain(failures: Sequence[Any], body: Any) -> RequestError:
    """A union fails once for each member. The member that got deepest is the one that the caller meant."""
    # A misspelt field says more than the required one that it leaves missing.
    first = next((each for each in failures if each["type"] == "extra_forbidden"), failures[0])
    related = [each for each in failures if each["loc"][:2] == first["loc"][:2]]
    found = [(_locate(each, body), each) for each in related[:100]]
    path, failure = max(found, key=lambda pair: len(pair[0]))
    here = [each for place, each in found if place == path]
    if not path and failure["type"] == "missing":
        return error_at(path, "must be an object.")
    for each in here:
        if each["type"] not in (*_EXPECTED, "literal_error"):
            return error_at(path, _problem(each))
    expected = dict.fromkeys(_EXPECTED.get(each["type"]) or each["ctx"]["expected"] for each in here)
    return error_at(path, f"must be {' or '.join(expected)}.")


def _problem(failure: Any) -> str:
    context = failure.get("ctx", {})
    match failure["type"]:
        case "missing":
            return "is required."
        case "extra_forbidden":
            return "is not a field of this route."
        case "union_tag_invalid":
            return f"{context['discriminator']} must be one of {context['expected_tags']}, not {context['tag']!r:.40}."
        case "union_tag_not_found":
            return f"needs the field {context['discriminator']}."
    message: str = failure["msg"]
    return message.removeprefix("Value error, ").replace("Input should", "must").removesuffix(".") + "."


def _locate(failure: Any, body: Any) -> Path:
    """pydantic mixes the names of union members in with keys, so keep the parts that lead to the value at fault."""
    parts = tuple(failure["loc"][1:])
    parts, absent = (parts[:-1], parts[-1:]) if failure["type"] == "missing" else (parts, ())
    routes = list(_routes(body, parts))
    return next((path for path, value in routes if value is failure["input"]), routes[0][0]) + absent


def _routes(value: Any, parts: Path) -> Iterator[tuple[Path, Any]]:
    """Where each subsequence of `parts` leads, the greediest first."""
    for at, part in enumerate(parts):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        if isinstance(part, str if isinstance(value, dict) else int) and part in keys:
            yield from (((part, *path), end) for path, end in _routes(value[part], parts[at + 1 :]))
    yield (), value
