"""One error shape for every route."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenloom.errors import RequestError, TokenloomError


def error_body(error: TokenloomError) -> dict[str, Any]:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: TokenloomError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status in (429, 503) else None
    return JSONResponse(error_body(error), error.status, headers)


def _translate(error: Exception) -> TokenloomError:
    if isinstance(error, TokenloomError):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        field = first["loc"][1] if len(first["loc"]) > 1 else None
        problem = "is not a field of this route" if first["type"] == "extra_forbidden" else first["msg"]
        return RequestError(field if isinstance(field, str) else None, f"{problem}.")
    assert isinstance(error, HTTPException)
    translated = TokenloomError(error.detail)
    translated.status, translated.code = error.status_code, "http_error"
    return translated


def install_error_handlers(app: FastAPI) -> None:
    async def handle(request: Request, error: Exception) -> JSONResponse:
        return error_response(_translate(error))

    for kind in (TokenloomError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, handle)
