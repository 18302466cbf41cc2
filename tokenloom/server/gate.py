"""What every request goes through: an id, the key, the site, the body, one ending and one log line."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote

from pydantic import BaseModel
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.errors import TokenloomError, UnavailableError
from tokenloom.server.access import PROBES
from tokenloom.server.body import parse_body, read_body
from tokenloom.server.dialects import error_format
from tokenloom.server.events import body_part
from tokenloom.server.job import Ticket, current_ticket
from tokenloom.server.metrics import failure_reason
from tokenloom.server.responses import json_response
from tokenloom.server.service import Service

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_FIELD_NAME = re.compile(r"[\w.\[\]-]{1,80}", re.ASCII)  # an unknown field's name is the client's, and may be any text
_SMALL_BODY = 16_384  # bytes that are quicker to check than to hand to a thread


class Endpoint(NamedTuple):
    """A POST route. `answer` takes the body and the service, and returns a Response or a value to send as JSON."""

    body: type[BaseModel]
    answer: Callable[[Any, Service], Awaitable[Any]]


class Gate:
    """Calls POST routes itself. FastAPI would parse each body a second time, on the event loop."""

    def __init__(self, app: ASGIApp, service: Service, endpoints: Mapping[str, Endpoint]) -> None:
        self.app, self.service, self.endpoints = app, service, endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _Exchange(self, scope, receive, send).run()
        else:
            await self.app(scope, receive, send)


class _Exchange:
    def __init__(self, gate: Gate, scope: Scope, receive: Receive, send: Send) -> None:
        self.gate, self.service, self.scope, self._receive, self._send = gate, gate.service, scope, receive, send
        self.headers = Headers(scope=scope)
        self.path: str = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        offered = self.headers.get("x-request-id", "")
        self.id = offered if _REQUEST_ID.fullmatch(offered) else secrets.token_hex(16)
        self.errors = error_format(self.path, self.headers, self.id)
        self.ticket = Ticket(self.errors.last_events)
        self.status: int | None = None
        self.error: TokenloomError | None = None
        self.complete = self.gone = False

    async def run(self) -> None:
        outcome, token = "aborted", current_ticket.set(self.ticket)
        try:
            await self._serve()
            outcome = "aborted" if self.gone else "ok"  # writes to a closed connection do not fail
        except ClientDisconnect:
            pass
        except Exception as error:
            if not isinstance(error, TokenloomError):
                logger.exception("Request %s met a bug", self.id)
                error = TokenloomError(f"The server failed on this request. Its log has the cause, under {self.id}.")
            outcome, self.error = failure_reason(error), error
            self.ticket.abort()
            if self.status is None:
                await self.errors.response(error)(self.scope, self._receive, self.send)
            elif not self.complete:
                await self.send(body_part(self.ticket.last_events(error), more=False))
            # An error from a thread is in a cycle with its future, so its frames would keep the body for long.
            error.__traceback__ = error.__context__ = error.__cause__ = None
        finally:
            current_ticket.reset(token)
            self.ticket.close()
            self._record(outcome)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
            if self.path.startswith("/v1/messages"):  # where Anthropic's SDKs look
                message["headers"].append((b"request-id", self.id.encode()))
            if self.service.draining:
                message["headers"].append((b"connection", b"close"))
        await self._send(message)
        self.complete = message["type"] == "http.response.body" and not message.get("more_body")

    async def _serve(self) -> None:
        ticket, service = self.ticket, self.service
        ticket.key = service.keys.check(self.path, self.headers)
        service.sites.check(self.scope, self.headers)
        if self.scope["method"] != "POST" or not (endpoint := self.gate.endpoints.get(self.path)):
            await self.gate.app(self.scope, self._receive, self.send)
            return
        if ticket.key:
            ticket.held.enter_context(ticket.key.request())
        data = await read_body(Request(self.scope, self._receive), service.config)
        ticket.body_bytes = len(data)
        try:
            async with asyncio.timeout(None) as presence:
                watcher = asyncio.create_task(self._watch(presence))
                try:
                    parse = partial(parse_body, data, endpoint.body, service.config.ignore_field)
                    body = await service.offload(parse) if len(data) > _SMALL_BODY else parse()
                    answer = await endpoint.answer(body, service)
                    response = answer if isinstance(answer, Response) else json_response(answer)
                    await response(self.scope, self._receive, self.send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if presence.expired():
                raise ClientDisconnect from None
            raise
        except asyncio.CancelledError:
            if service.draining:  # uvicorn has stopped waiting, for work on a thread that cannot be stopped
                raise UnavailableError("The server is shutting down.") from None
            raise

    async def _watch(self, presence: asyncio.Timeout) -> None:
        """A client that leaves stops its work, however far that has come."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.complete:
            self.gone = True
            presence.reschedule(0)

    def _record(self, outcome: str) -> None:
        if self.path in PROBES and self.scope["method"] != "POST":
            return
        job, method = self.ticket.job, self.scope["method"]
        if method == "POST":
            self.service.metrics.ended(outcome, job.finishes if job else [])
        fields: dict[str, Any] = {
            "request_id": self.id,
            "client": quote((self.scope.get("client") or ["-"])[0], safe=":"),
            "method": method,
            "path": quote(self.path[:100], errors="replace"),
            "status": self.status or 499,
            "outcome": outcome,
            "duration_ms": round(1000 * (time.monotonic() - self.ticket.arrived), 1),
        }
        if self.ticket.key:
            fields["key"] = self.ticket.key.label
        if error := self.error:
            fields["code"] = error.code
            if error.param:
                fields["param"] = error.param if _FIELD_NAME.fullmatch(error.param) else "?"
        if job:
            fields |= job.summary()
        logger.info("%s %s %s", method, fields["path"], fields["status"], extra={"fields": fields})
