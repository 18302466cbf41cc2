"""Writing a job's answers, whole or as server-sent events. A client that leaves stops its work."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tokenloom.engine.output import Output
from tokenloom.errors import TokenloomError
from tokenloom.server.errors import error_body, error_response
from tokenloom.server.service import Job

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
# Legal in JSON, but some clients split a stream into lines at these too.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class JobResponse(Response):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        writing, watching = asyncio.create_task(self.write(scope, receive, send)), asyncio.create_task(departure())
        try:
            await asyncio.wait([writing, watching], return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()
        finally:
            writing.cancel()
            watching.cancel()
            self.job.close()


class WholeResponse(JobResponse):
    """`render` turns the finished answers, in the order of their requests, into the JSON body."""

    def __init__(self, job: Job, render: Callable[[list[Output]], Any]) -> None:
        super().__init__(job)
        self.render_answers = render

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = Response(_encode(self.render_answers(await self.job.answers())), media_type="application/json")
        except TokenloomError as error:
            response = error_response(error)
        await response(scope, receive, send)


class EventResponse(JobResponse):
    """Sends each of `events`, which are drawn from the job's outputs, as JSON."""

    def __init__(self, job: Job, events: AsyncIterator[Any]) -> None:
        super().__init__(job)
        self.events = events

    async def write(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def emit(data: str, more: bool = True) -> None:
            data = data if data.isascii() else data.translate(_LINE_BREAKS)
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async for event in self.events:
                await emit(_encode(event))
        except TokenloomError as error:
            await emit(_encode(error_body(error)))
        await emit("[DONE]", more=False)
