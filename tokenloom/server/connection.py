"""Limits on a connection, which an ASGI application cannot see: on a request's head, and on clients that stall."""

import asyncio
import re
from functools import partial
from typing import Any

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tokenloom.server.errors import ErrorFormat, HttpError
from tokenloom.server.responses import WRITER

MAX_HEAD_BYTES = 65_536

_MOST_PIPELINED_BYTES = 2**20
_MOST_PIPELINED = 64
_CHECKS = 10  # in one timeout
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    timeout: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head: int | None = None  # bytes so far, while a head is arriving
        self._answering: RequestResponseCycle | None = None  # `cycle` is the last to arrive, which may be a later one
        self._unsent = self._strikes = self._pipelined_bytes = 0
        self._timer = self.loop.call_later(self.timeout / _CHECKS, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._answering and not self._answering.response_complete:
            self._answering.disconnected = True
            self._answering.message_event.set()
        self._answering = None
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._serving:
            # Java's HttpClient offers HTTP/2 this way by default, and the parser would then skip the body.
            data = _H2C_OFFER.sub(b"", data, 1)
        super().data_received(data)
        # uvicorn stops reading behind a pipelined request, and so would not see the client leave.
        self._pipelined_bytes = self._pipelined_bytes + len(data) if self.pipeline else 0
        if 0 < len(self.pipeline) < _MOST_PIPELINED and self._pipelined_bytes < _MOST_PIPELINED_BYTES:
            self.flow.resume_reading()
        if self._head is not None and not self.transport.is_closing():
            self._head += len(data)
            if self._head > MAX_HEAD_BYTES:
                self._refuse(HttpError(431, "too_large", f"The headers are over {MAX_HEAD_BYTES:,} bytes."))

    def on_message_begin(self) -> None:
        self._head = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head, self._strikes = None, 0
        super().on_headers_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        cycle.scope[WRITER] = partial(_write_chunk, self.transport, self.flow)  # type: ignore[literal-required]
        super()._start_asgi_task(cycle, app)

    def send_400_response(self, msg: str) -> None:
        self._refuse(HttpError(400, "invalid_request", "This is not a valid HTTP/1.1 request."))

    def _refuse(self, error: HttpError) -> None:
        response = ErrorFormat().response(error)
        headers = [b"%b: %b\r\n" % pair for pair in (*response.raw_headers, (b"connection", b"close"))]
        self.transport.write(b"".join([STATUS_LINE[error.status], *headers, b"\r\n", response.body]))
        self.transport.close()

    @property
    def _serving(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        """One slow timer for a connection, so that a write costs nothing extra."""
        if unsent := self.transport.get_write_buffer_size():
            stalled = unsent >= self._unsent
        else:
            stalled = not self._serving and self.timeout_keep_alive_task is None
        self._unsent, self._strikes = unsent, self._strikes + 1 if stalled else 0
        if self._strikes > _CHECKS:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(self.timeout / _CHECKS, self._check)

    def resume_writing(self) -> None:
        self._strikes = 0
        super().resume_writing()


def _write_chunk(transport: asyncio.Transport, flow: FlowControl, data: bytes) -> bool:
    """Add to a chunked body that has begun, unless the client is behind or gone."""
    if flow.write_paused or transport.is_closing():
        return False
    transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True
