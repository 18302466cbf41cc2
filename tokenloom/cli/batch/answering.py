"""Answering a batch's lines. Each goes to the server's own application, called as a function, with no socket."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message
from tqdm import tqdm
from uvicorn.loops.auto import auto_loop_factory

from tokenloom.cli.batch.files import InputFile, Line, OutputFile
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.errors import OverloadedError, RequestError, UnavailableError
from tokenloom.runtime.registry import load_runtime
from tokenloom.server.app import create_app
from tokenloom.server.body import check_json
from tokenloom.server.run import load_first
from tokenloom.server.service import Service

URLS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/embeddings",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
)

_TEXT_UNDER_WAY = 16 * 2**20  # characters of input, past which no further line is begun


def answer_all(engine: EngineConfig, server: ServerConfig, source: InputFile, output: OutputFile) -> None:
    """Write a result for each line that the output lacks, in the order in which they finish."""

    async def answer(line: Line) -> None:
        output.write(line, *await _answer(app, line))
        bar.update()

    service = Service(server)
    with closing(service.registry):
        runtime = load_first(service, service.offer(engine.model, partial(load_runtime, engine)))
        app = create_app(service)
        bar = tqdm(total=output.results + len(output.pending), initial=output.results, unit="request", mininterval=0.5)
        with bar, asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
            while output.pending:
                bar.total = output.results + len(output.pending)
                runner.run(_keep_full(answer, source.lines(output.pending), 2 * runtime.policy.max_running))
                output.catch_up(source)


async def _keep_full(answer: Callable[[Line], Coroutine[Any, Any, None]], lines: Iterator[Line], places: int) -> None:
    sizes: dict[asyncio.Task[None], int] = {}  # of the lines under way

    async def wait_for_some() -> None:
        done, _ = await asyncio.wait(sizes, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.gather(*done)
        for task in done:
            del sizes[task]

    for line in lines:
        sizes[asyncio.create_task(answer(line))] = len(line.text)
        while len(sizes) >= places or sum(sizes.values()) >= _TEXT_UNDER_WAY:
            await wait_for_some()
    while sizes:
        await wait_for_some()


async def _answer(app: ASGIApp, line: Line) -> tuple[bytes, dict[str, Any] | None]:
    """The `response` and the `error` of a line's result."""
    try:
        url, body = _request(line)
    except RequestError as error:
        return b"null", {"code": error.code, "message": str(error), "param": error.param, "line": line.number}
    while (reply := await _post(app, url, body, line.id))[0] == OverloadedError.status:
        await asyncio.sleep(0.05)  # lines with many answers each have filled the queue
    status, answer = reply
    failure = None
    if status != 200:
        refusal = json.loads(answer)["error"]
        if status == UnavailableError.status:  # no fault of the line's, so the next run must try it again
            raise UnavailableError(refusal["message"])
        failure = {name: refusal.get(name) for name in ("code", "message", "param")} | {"line": line.number}
    if not answer.isascii():  # some readers end a line at U+2028, and some assume another encoding
        answer = json.dumps(json.loads(answer), separators=(",", ":")).encode()
    return b'{"status_code":%d,"request_id":"%b","body":%b}' % (status, line.id.encode(), answer), failure


def _request(line: Line) -> tuple[str, bytes]:
    """The line's URL and body."""
    if line.problem:
        raise RequestError(None, f"The line {line.problem}")
    check_json(line.text.encode(errors="surrogateescape"))
    method, url, body = line.request.get("method", "POST"), line.request.get("url"), line.request.get("body")
    if line.custom_id is None:
        raise RequestError("custom_id", "is required, and must be text.")
    if method not in ("POST", "post"):
        raise RequestError("method", "must be POST.")
    if url not in URLS:
        raise RequestError("url", f"must be one of {', '.join(URLS)}.")
    if not isinstance(body, dict):
        raise RequestError("body", "must be an object.")
    if body.get("stream"):
        raise RequestError("stream", "has no meaning in a batch; leave it out.")
    if url == "/v1/responses" and body.get("store") in (None, True):  # no later line could know its id
        body = body | {"store": False}
    return url, json.dumps(body).encode()


async def _post(app: ASGIApp, url: str, body: bytes, request_id: str) -> tuple[int, bytes]:
    """The status and the body of the application's reply."""
    received: asyncio.Queue[Message] = asyncio.Queue()
    received.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"content-type", b"application/json"), (b"x-request-id", request_id.encode())]
    scope = {"type": "http", "method": "POST", "path": url, "query_string": b"", "headers": headers}
    await app(scope, received.get, send)
    if not sent:  # the application takes a cancellation for a client that has left
        raise asyncio.CancelledError
    return sent[0]["status"], b"".join(message.get("body", b"") for message in sent[1:])
