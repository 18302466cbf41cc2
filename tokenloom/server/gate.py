"""What every request goes through: an id, the key, the site, one ending and one log line."""

import asyncio
import logging
import re
import secrets
import time
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenloom.errors import TokenloomError, UnavailableError
from tokenloom.server.access import PROBES
from tokenloom.server.dialects import error_format
from tokenloom.server.events import body_part
from tokenloom.server.job import Ticket, current_ticket
from tokenloom.server.metrics import failure_reason
from tokenloom.server.playground import MARKDOWN_PATH
from tokenloom.server.service import Service

logger = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_FIELD_NAME = re.compile(r"[\w.\[\]-]{1,80}", re.ASCII)  # an unknown field's name is the client's, and may be any text


class Gate:
    """The middleware around all routes."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app, self.service = app, service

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
        self._presence = asyncio.timeout(None)  # expires when the client leaves
        self._watcher: asyncio.Task[None] | None = None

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
            await self.ticket.close()
            self._record(outcome)

    async def receive(self) -> Message:
        """Once a body has come in full, the next message can only say that the client has left."""
        message = await self._receive()
        if self.scope["method"] == "POST" and message["type"] == "http.request" and not message.get("more_body"):
            self._watcher = asyncio.create_task(self._watch())
        return message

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
        try:
            async with self._presence:
                await self.gate.app(self.scope, self.receive, self.send)
        except TimeoutError:
            if self._presence.expired():
                raise ClientDisconnect from None
            raise
        except asyncio.CancelledError:
            if service.draining:  # uvicorn has stopped waiting, for work on a thread that cannot be stopped
                raise UnavailableError("The server is shutting down.") from None
            raise
        finally:
            if self._watcher:
                self._watcher.cancel()

    async def _watch(self) -> None:
        """A client that leaves stops its work, however far that has come."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        if not self.complete:
            self.gone = True
            self._presence.reschedule(0)

    def _record(self, outcome: str) -> None:
        if self.path in PROBES and self.scope["method"] != "POST":
            return
        if self.path == MARKDOWN_PATH and not self.error:  # several a second, for one answer
            return
        job, method = self.ticket.job, self.scope["method"]
        if method == "POST":
            self.service.metrics.of(self.ticket.offer).ended(outcome, job.finishes if job else [])
        fields: dict[str, Any] = {
            "request_id": self.id,
            "client": quote((self.scope.get("client") or ["-"])[0], safe=":"),
            "method": method,
            "path": quote(self.path[:100], errors="replace"),
            "status": self.status or 499,
            "outcome": outcome,
            "duration_ms": round(1000 * (time.monotonic() - self.ticket.arrived), 1),
        }
        if self.ticket.offer and self.service.registry.several:
            fields["model"] = quote(self.ticket.offer.name, safe="/:@+")
        if self.ticket.key:
            fields["key"] = self.ticket.key.label
        if error := self.error:
            fields["code"] = error.code
            if error.param:
                fields["param"] = error.param if _FIELD_NAME.fullmatch(error.param) else "?"
        if job:
            fields |= job.summary()
        logger.info("%s %s %s", method, fields["path"], fields["status"], extra={"fields": fields})
