"""Ray Serve: each Replica runs the ordinary app and engine, and Gateways hand them requests through Ray's router.

Ray's own proxy routes before it has read a body. The Gateway exists so that the router can see the prompt.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import ray
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.errors import OverloadedError, StartupError, TokenloomError, UnavailableError
from tokenloom.runtime.catalog import Catalog, models_in_environment
from tokenloom.server.access import Keys
from tokenloom.server.app import create_app
from tokenloom.server.body import read_body
from tokenloom.server.dialects import error_format
from tokenloom.server.errors import ErrorFormat, HttpError
from tokenloom.server.events import body_part
from tokenloom.server.job import Ticket
from tokenloom.server.logs import configure_logging
from tokenloom.server.metrics import merged
from tokenloom.server.picture_memory import PictureMemory
from tokenloom.server.run import start_models
from tokenloom.server.service import Service
from tokenloom.server.sites import Sites

__all__ = ["app"]


_SCOPE: tuple[str, ...] = (
    "type",
    "asgi",
    "http_version",
    "method",
    "scheme",
    "path",
    "root_path",
    "query_string",
    "headers",
)
_SCOPE += ("client", "server")
_PROMPT_FIELDS = ("prompt", "system", "instructions", "messages", "input", "content", "text")
_ROUTED_CHARACTERS = 8192
_SCRAPE_SECONDS = 4


class Replica:
    def __init__(self) -> None:
        engine, server = EngineConfig.from_environment(), ServerConfig.from_environment()
        configure_logging(server.log_format)
        # Ray's share of a node is not enforced, so the cores that this process can see say nothing about it.
        cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
        engine = replace(engine, threads=engine.threads or max(1, cores))
        catalog = Catalog(engine, server, models_in_environment())
        if len(catalog.offers) > 1:
            raise StartupError(
                "Ray Serve runs one model in an application, since its router does not know what a replica has loaded, "
                f"and TOKENLOOM_MODEL, _MODELS_FILE and _MODELS_DIR name {len(catalog.offers)}. Deploy one for each."
            )
        self.service = Service(server, catalog.offers)
        start_models(self.service, catalog.examine)
        self.app = create_app(self.service)

    async def respond(self, *_routing: object, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's answer, as ASGI messages. Those that are ready travel together, since each trip is costly."""
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        serving = asyncio.create_task(self.app(scope, incoming.get, outgoing.put))
        serving.add_done_callback(lambda _: outgoing.put_nowait({}))
        try:
            while True:
                messages = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                if sent := list(filter(None, messages)):
                    yield sent
                if not messages[-1]:
                    break
            await serving
        finally:
            serving.cancel()

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self.service.metrics.registry.collect())

    async def check_health(self) -> None:
        if not self.service.healthy:
            raise UnavailableError("The worker has stopped.")


class Gateway:
    def __init__(self, replicas: Any) -> None:
        self.replicas = replicas
        self.config = ServerConfig.from_environment()
        self.keys = Keys(self.config)
        self.picture_memory = PictureMemory(self.config)
        self.sites = Sites(self.config, bool(self.keys))

    async def __call__(self, request: Request) -> Response:
        path = request.scope["path"].removeprefix(request.scope["root_path"])
        errors = error_format(path, request.headers)
        try:
            if request.method == "GET" and path == "/metrics":
                self.sites.check(request.scope, request.headers)
                return await self._metrics()
            body, routing = await self._read(request, path)
        except TokenloomError as error:
            return errors.response(error)
        except ClientDisconnect:
            return Response(status_code=499)
        scope = {key: request.scope[key] for key in _SCOPE}
        answer = self.replicas.options(stream=True).respond.remote(*routing, scope=scope, body=body)
        return _Relay(answer, errors)

    async def _read(self, request: Request, path: str) -> tuple[bytes, list[SimpleNamespace]]:
        """The body, and what to route it by."""
        try:
            key = self.keys.check(path, request.headers)
        except HttpError:
            return b"", []  # unread: a replica refuses it too, and logs and counts that
        ticket = Ticket(error_format(path, request.headers).last_events, key=key)
        async with ticket.held:  # a replica refuses pictures on a route that takes none
            body = await read_body(request, self.config, partial(self.picture_memory.hold, ticket))
        return body, _routing(body, key.tenant if key else "")

    async def _metrics(self) -> Response:
        scrape = self.replicas.broadcast("metrics")
        try:
            results = await scrape.results_async(timeout_s=_SCRAPE_SECONDS, return_exceptions=True)
        except (TimeoutError, DeploymentUnavailableError):
            raise UnavailableError(f"No replica is up, or one gave no answer within {_SCRAPE_SECONDS} s.") from None
        registry = CollectorRegistry()
        registry.register(_Fleet(dict(result for result in results if not isinstance(result, BaseException))))
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)


class _Relay(Response):
    """Writes a replica's answer, or the usual error if it breaks off. Ray cancels this when the client leaves."""

    def __init__(self, answer: Any, errors: ErrorFormat) -> None:
        super().__init__()
        self.answer, self.errors = answer, errors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False
        try:
            async for messages in self.answer:
                for message in messages:
                    if message["type"] == "http.response.start":
                        started = True
                        # Ray's proxy adds the same id.
                        message["headers"] = [pair for pair in message["headers"] if pair[0] != b"x-request-id"]
                    await send(message)
                if messages[-1]["type"] == "http.response.body" and not messages[-1].get("more_body"):
                    return
        except BackPressureError:
            refusal = self.errors.response(OverloadedError("No replica has room. Try again shortly."))
            await refusal(scope, receive, send)
        except (RayError, DeploymentUnavailableError):
            error = UnavailableError("The replica for this request has stopped. Try again.")
            # A plain answer's status and body travel together, so only a stream can have started.
            if started:
                await send(body_part(self.errors.last_events(error), more=False))
            else:
                await self.errors.response(error)(scope, receive, send)
        except asyncio.CancelledError:
            self.answer.cancel()
            raise


class _Fleet(Collector):
    """Every replica's metrics, told apart by a label."""

    def __init__(self, replicas: dict[str, list[Metric]]) -> None:
        self.replicas = replicas

    def collect(self) -> Iterator[Metric]:
        yield from merged("replica", self.replicas)


def _routing(body: bytes, tenant: str) -> list[SimpleNamespace]:
    """What the prefix router matches on. It fails on empty text; given no argument, it goes by load alone."""
    with suppress(ValueError, RecursionError):  # the replica says what is wrong with such a body
        fields = json.loads(body)
        text = "".join(islice(_pieces(fields), _ROUTED_CHARACTERS))[:_ROUTED_CHARACTERS]
        if text and isinstance(fields, dict):
            mark = _scope_mark(tenant, fields.get("cache_salt") or "")
            return [SimpleNamespace(prompt=mark + text.encode(errors="replace").decode())]
    return []


def _scope_mark(tenant: str, salt: object) -> str:
    """The router remembers prompts, so where a request lands would tell of another tenant's, as a cache hit does.

    The mark is short, or the router would take it for a shared prefix and send all of a tenant's work one way.
    """
    digest = hashlib.sha256(json.dumps([tenant, salt]).encode()).digest()
    return "".join(chr(0x10000 + int.from_bytes(digest[at : at + 3]) % 0x100000) for at in (0, 3))


def _pieces(value: Any) -> Iterator[str]:
    """The text, or token ids, of a prompt in any route's form."""
    if isinstance(value, dict):
        yield from _pieces([value.get(key) for key in _PROMPT_FIELDS])
    elif isinstance(value, list):
        for item in value:
            yield from _pieces(item)
    else:
        yield "" if value is None else str(value)


# Ray's default of 5 requests at a time would starve a batch. The engine has its own limit.
_replicas = serve.deployment(Replica, max_ongoing_requests=4096).bind()
app = serve.deployment(Gateway, max_ongoing_requests=4096, ray_actor_options={"num_cpus": 0}).bind(_replicas)
