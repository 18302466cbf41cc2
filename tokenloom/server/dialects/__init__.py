"""Other makers' protocols. A dialect turns a body into a request and events into the wire's shapes, and no more."""

from collections.abc import Mapping

from tokenloom.server.dialects.openai import routes, tokenizer
from tokenloom.server.errors import ErrorFormat

ROUTERS = (routes.router, tokenizer.router)


def error_format(path: str, headers: Mapping[str, str], request_id: str | None = None) -> ErrorFormat:
    """The errors that this request's client expects."""
    return ErrorFormat(request_id)
