"""Writing a job's answers, whole or as server-sent events. Errors rise to the gate, which writes them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Message, Receive, Scope, Send

from tokenloom.engine.output import Output
from tokenloom.server.job import Job

KEEP_ALIVE_SECONDS = 5.0

_FEW_SCORES = 256  # spelling out more log-probabilities than this on the event loop would hold up other streams
# Legal in JSON, but some clients split a stream into lines at these too.
_LINE_BREAKS = {chr(code).encode(): rb"\u%04x" % code for code in (0x85, 0x2028, 0x2029)}
_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
)


class WholeResponse(Response):
    """`render` turns the finished answers, in the order of their requests, into the JSON body."""

    def __init__(self, job: Job, render: Callable[[list[Output]], Any]) -> None:
        super().__init__()
        self.job = job
        self.render_answers = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def write() -> bytes:
            return _encode(self.render_answers(answers))

        answers = await self.job.answers()
        scores = sum(len(answer.scores or ()) + len(answer.prompt_scores or ()) for answer in answers)
        body = await asyncio.to_thread(write) if scores > _FEW_SCORES else write()
        await Response(body, media_type="application/json")(scope, receive, send)


class EventResponse(Response):
    """Sends each of `events`, which are drawn from the job's outputs, as JSON."""

    def __init__(self, job: Job, events: AsyncIterator[Any]) -> None:
        super().__init__()
        self.job = job
        self.events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def keep_alive() -> None:
            while True:
                before = sent
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if sent == before:
                    await send(_part(b": keep-alive\n\n"))

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        sent, keeper = 0, asyncio.create_task(keep_alive())
        try:
            async for event in self.events:
                sent += 1
                await send(_part(_event(event)))
        finally:
            keeper.cancel()
        await end_events(send)


async def end_events(send: Send, *last: Any) -> None:
    await send(_part(b"".join(map(_event, last)) + b"data: [DONE]\n\n", more=False))


def _encode(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _event(value: Any) -> bytes:
    data = _encode(value)
    if not data.isascii():
        for raw, escaped in _LINE_BREAKS.items():
            data = data.replace(raw, escaped)
    return b"data: %b\n\n" % data


def _part(body: bytes, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": more}
