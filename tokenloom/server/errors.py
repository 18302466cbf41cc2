"""Errors as HTTP answers, and pydantic's findings as errors."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenloom.errors import ContextLengthError, OverloadedError, RequestError, TokenloomError
from tokenloom.server.events import DONE, Json, event

Path = tuple[str | int, ...]

PASS_OVER = "An operator can have it passed over, with --ignore-field."
UNKNOWN_FIELD = f"is not a field of this route. {PASS_OVER}"

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# Left to themselves, OpenAI's and Anthropic's SDKs ask twice more after a 408, and wait out the deadline each time.
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"X-Should-Retry": "false"}, 503: {"Retry-After": "1"}}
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


class NotFoundError(RequestError):
    """A field or a path names something that is not here."""

    status = 404

    def __init__(self, param: str | None, problem: str, *, code: str = "not_found") -> None:
        super().__init__(param, problem)
        self.code = code


class _NestedError(RequestError):
    """Its message keeps the path that it was made with, whatever `param` becomes."""

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.problem}" if self.args[0] else self.problem


class ErrorFormat:
    """How a protocol writes an error. This is OpenAI's way, which the native routes share."""

    def __init__(self, request_id: str | None = None) -> None:
        self.request_id = request_id

    def message(self, error: TokenloomError) -> str:
        if isinstance(error, ContextLengthError):  # agents look for these words, to know that they must compact
            return f"{error} This model's maximum context length is {error.context} tokens."
        return str(error)

    def body(self, error: TokenloomError) -> Json:
        kind = "server_error" if error.status >= 500 else _TYPES.get(error.status, "invalid_request_error")
        return {"error": {"message": self.message(error), "type": kind, "param": error.param, "code": error.code}}

    def response(self, error: TokenloomError) -> JSONResponse:
        headers = _HEADERS.get(error.status)
        if isinstance(error, OverloadedError):
            headers = {"Retry-After": str(error.retry_after)}
        elif isinstance(error, HttpError):
            headers = error.headers or headers
        return JSONResponse(self.body(error), error.status, headers)

    def last_events(self, error: TokenloomError) -> bytes:
        """The end of a stream that fails after its status has been sent."""
        return event(self.body(error)) + DONE


def error_at(path: Path, problem: str) -> RequestError:
    """The message spells the whole path, and `param` is its first field."""
    spelt = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in path).removeprefix(".")
    error = _NestedError(spelt or None, problem if path else f"The body {problem}")
    error.param = path[0][:80] if path and isinstance(path[0], str) else None
    return error


async def translate(request: Request, error: Exception) -> JSONResponse:
    """Raise the framework's errors again as ours, for the gate to answer."""
    assert isinstance(error, HTTPException)
    if error.status_code == 404:
        raise HttpError(404, "not_found", "There is no such route. /docs lists them.")
    raise HttpError(error.status_code, "invalid_request", f"{error.detail}.", dict(error.headers or {}))


def explain(failures: Sequence[Any], body: Any) -> RequestError:
    """A union fails once for each member. The member that got furthest is the one that the caller meant."""
    # A misspelt field says more than the required one that it leaves missing.
    first = next((each for each in failures if each["type"] == "extra_forbidden"), failures[0])
    related = [each for each in failures if each["loc"][:1] == first["loc"][:1]]
    found = [(_locate(each, body), each) for each in related[:100]]
    path = max((place for place, _ in found), key=lambda place: (len(place), [at for at in place if type(at) is int]))
    here = [each for place, each in found if place == path]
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
            return UNKNOWN_FIELD
        case "union_tag_invalid":
            return f"{context['discriminator']} must be one of {context['expected_tags']}, not {context['tag']!r:.40}."
        case "union_tag_not_found":
            return f"needs the field {context['discriminator']}."
    message: str = failure["msg"]
    return message.removeprefix("Value error, ").replace("Input should", "must").removesuffix(".") + "."


def _locate(failure: Any, body: Any) -> Path:
    """pydantic mixes the names of union members in with keys, so keep the parts that lead to the value at fault."""
    parts = tuple(failure["loc"])
    parts, absent = (parts[:-1], parts[-1:]) if failure["type"] == "missing" else (parts, ())
    routes = list(_routes(body, parts))
    return next((path for path, value in routes if value == failure["input"]), routes[0][0]) + absent


def _routes(value: Any, parts: Path) -> Iterator[tuple[Path, Any]]:
    """Where each subsequence of `parts` leads, the greediest first."""
    for at, part in enumerate(parts):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        if isinstance(part, str if isinstance(value, dict) else int) and part in keys:
            yield from (((part, *path), end) for path, end in _routes(value[part], parts[at + 1 :]))
    yield (), value
