"""Answering a batch's lines. Each goes to the server's own application, called as a function, with no socket."""

import asyncio
import json
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing, nullcontext, suppress
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message
from tqdm import tqdm
from uvicorn.loops.auto import auto_loop_factory

from tokenloom.cli.batch.files import InputFile, Line, OutputFile
from tokenloom.cli.batch.origin import ADVICE, origin_of, refuse_mixing, refuse_other_names
from tokenloom.config import ServerConfig
from tokenloom.errors import LoadError, OverloadedError, RequestError, TokenloomError, UnavailableError
from tokenloom.runtime.catalog import Catalog
from tokenloom.runtime.offer import Offer
from tokenloom.server.app import create_app
from tokenloom.server.body import check_json
from tokenloom.server.borrowing import find_offer
from tokenloom.server.run import start_models
from tokenloom.server.service import Service

URLS = {  # each with the task of its model
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), "generate"),
    "/v1/embeddings": "embed",
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), "rerank"),
}

_TEXT_UNDER_WAY = 16 * 2**20  # characters of input, past which no further line is begun


def answer_all(catalog: Catalog, server: ServerConfig, source: InputFile, output: OutputFile) -> None:
    """Write a result for each line that the output lacks, as they finish. Each model's lines run together."""
    catalog.examine()
    origins = {offer: origin_of(offer.config) for offer in catalog.offers if not offer.fault}
    refuse_other_names(output, catalog.offers)
    for offer, ids in _by_model(catalog.offers, source, set(output.origin_of)).items():
        _check_earlier(output, ids, offer, origins)
    output.mend()
    if not output.pending:
        return

    async def answer(origin: dict[str, Any], line: Line) -> None:
        response, error = await _answer(app, line)
        output.write(line, response, error, origin)
        bar.update()

    async def answer_for(offer: Offer | None, ids: set[str]) -> None:
        async with service.registry.acquire(offer.name) if offer else nullcontext() as runtime:
            places = 2 * runtime.policy.max_running if runtime else 1
            origin = (origins.get(offer) or origin_of(offer.config)) if offer else {}
            await _keep_full(partial(answer, origin), source.lines(ids), places)

    service, faults, left = Service(server, catalog.offers), [], set[str]()
    with closing(service.registry):
        start_models(service)
        app = create_app(service)
        bar = tqdm(total=output.results + len(output.pending), initial=output.results, unit="request", mininterval=0.5)
        with bar, asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
            while output.pending - left:
                bar.total = output.results + len(output.pending)
                for offer, ids in _by_model(catalog.offers, source, output.pending - left).items():
                    try:
                        runner.run(answer_for(offer, ids))
                    except LoadError as error:  # no fault of the lines', so the next run must try them again
                        faults.append(error)
                        left |= ids
                output.catch_up(source)
    if faults:
        raise TokenloomError(f"{faults[0]} That leaves {len(left):,} lines for the next run; all others are answered.")


def _by_model(offers: list[Offer], source: InputFile, ids: set[str]) -> dict[Offer | None, set[str]]:
    """The lines that each model answers. Those that are for none are refused with nothing loaded."""
    if len(offers) == 1:
        return {offers[0]: set(ids)}
    named, groups = {offer.name: offer for offer in offers}, defaultdict[Offer | None, set[str]](set)
    for line in source.lines(ids):
        offer, body, task = None, line.request.get("body"), URLS.get(str(line.request.get("url")))
        if task and isinstance(body, dict) and isinstance(model := body.get("model"), str | None):
            with suppress(RequestError):
                offer = find_offer(named, model, task)
        groups[offer].add(line.id)
    return groups


def _check_earlier(
    output: OutputFile, ids: set[str], offer: Offer | None, origins: dict[Offer, dict[str, Any]]
) -> None:
    """The model that would answer these lines now must be the one that did."""
    earlier = {id(origin): origin for origin in map(output.origin_of.__getitem__, ids)}
    for origin in earlier.values():
        if offer in origins:
            refuse_mixing(output, origin, origins[offer], offer.config)
        elif not offer and not any(origin.get("model") == each["model"] for each in origins.values()):
            raise TokenloomError(f"--output: {output.path} holds answers of a model that is not offered. {ADVICE}")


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
    if not isinstance(url, str) or url not in URLS:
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
