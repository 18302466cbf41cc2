"""Writing a job's answers, whole or as a stream of events. Errors rise to the gate, which writes them."""

import asyncio
from collections.abc import Callable
from itertools import starmap
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.output import Output
from tokenloom.server.events import body_part, encode
from tokenloom.server.job import Job

KEEP_ALIVE_SECONDS = 5.0
WRITER = "tokenloom.writer"  # in an ASGI scope: our own server's way to write part of a body without awaiting

_UNBUFFERED = ((b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no"))


def json_response(value: Any) -> Response:
    return Response(encode(value), media_type="application/json")


class WholeResponse(Response):
    """`render` turns the finished answers, in the order of their requests, into the JSON body."""

    def __init__(self, job: Job, render: Callable[[list[Output]], Any]) -> None:
        super().__init__()
        self.job = job
        self.render_answers = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.job.render(lambda answers: json_response(self.render_answers(answers)))
        await response(scope, receive, send)


class EventResponse(Response):
    """`write` turns an output, given with its answer's index, into events. `end` gives those that follow the last.

    While the client keeps up, each step's events go straight to its socket. Otherwise outputs wait in the job, and
    this task sends them when it can. `heartbeat` gives what is sent after a silence.
    """

    def __init__(
        self,
        job: Job,
        write: Callable[[int, Output], bytes],
        end: Callable[[], bytes],
        heartbeat: Callable[[], bytes] = lambda: b": keep-alive\n\n",
        media_type: str = "text/event-stream; charset=utf-8",
    ) -> None:
        super().__init__()
        self._head = [(b"content-type", media_type.encode()), *_UNBUFFERED]
        self.job, self._write, self._end, self._heartbeat = job, write, end, heartbeat
        self._backlog = b""
        self._silent = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, self._writer = self.job, scope.get(WRITER)
        await send({"type": "http.response.start", "status": 200, "headers": self._head})
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._keep_alive)
        try:
            while not job.over:
                job.on_output = job.wake  # so that nothing overtakes what is being sent
                if events := self._take():
                    await send(body_part(events))
                    continue
                job.on_output = self._write_now if self._writer else job.wake
                await job.wait()
        finally:
            self._timer.cancel()
            job.on_output = None
        if job.error:
            await send(body_part(self._take()))
            raise job.error
        await send(body_part(self._take() + self._end(), more=False))

    def _take(self) -> bytes:
        events, self._backlog = self._backlog, b""
        events += b"".join(starmap(self._write, self.job.take()))
        if events:
            self._silent = False
        return events

    def _write_now(self) -> None:
        try:
            events = self._take()
        except Exception as error:  # raised here, it would cost other jobs their outputs
            self.job.fail(error)
            return
        if events and not self._writer(events):  # type: ignore[misc]
            self._backlog = events
            self.job.on_output = self.job.wake
            self.job.wake()

    def _keep_alive(self) -> None:
        if self._silent and not self._backlog:
            self._backlog = self._heartbeat()
            self.job.wake()
        self._silent = True
        self._timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._keep_alive)
