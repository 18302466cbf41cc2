"""The server's life: listen, load, serve, stop."""

import asyncio
import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from types import FrameType

import uvicorn

from tokenloom.config import ServerConfig
from tokenloom.engine.cache.disk.background import CLOSING_SECONDS
from tokenloom.errors import UnavailableError
from tokenloom.host import Activity
from tokenloom.runtime.offer import Offer
from tokenloom.server.app import create_app
from tokenloom.server.connection import Connection
from tokenloom.server.launch import listen as listen
from tokenloom.server.service import Service
from tokenloom.server.sites import is_loopback

logger = logging.getLogger(__name__)

_IDLE_SECONDS = 75  # more than the 60 of common load balancers, which must be the side that closes
_FLUSH_SECONDS = 3
_QUICK_START_SECONDS = 0.25  # for so long, a client that has come early is kept waiting rather than refused


class Server(uvicorn.Server):
    """uvicorn closes its port on a signal. This keeps answering probes until admitted requests have ended."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            http=type("Connection", (Connection,), {"timeout": service.config.client_timeout}),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_FLUSH_SECONDS,
        )
        super().__init__(config)
        self.service = service

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        self.service.sites.address = sockets[0].getsockname()[0]
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            os._exit(128 + sig)
        self.should_exit = self.service.draining = True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or not self.service.healthy

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if not self.service.healthy:
            await asyncio.sleep(1)  # for clients to get their errors, and probes to see why
        elif self.service.draining:
            logger.info("Shutting down once admitted requests have ended. A second signal exits at once.")
        await self.service.drain()
        await super().shutdown(sockets)


def run_server(
    config: ServerConfig,
    offers: list[Offer],
    examine: Callable[[], None] = lambda: None,
    listener: socket.socket | None = None,
) -> None:
    """Serve until told to stop. The port opens first, so that probes are answered while the model loads."""
    service = Service(config, offers)
    listener, server = listener or listen(config), Server(service)
    warn_if_exposed(listener.getsockname()[0], service)
    _allow_many_sockets()
    started: Future[None] = Future()

    def start() -> None:
        try:
            several = service.registry.several
            logger.info(
                "%s", f"Reading {len(offers)} models' files" if several else f"Loading {offers[0].config.model}"
            )
            start_models(service, examine)
            _announce(service, listener)
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
            server.should_exit = True

    loading = threading.Thread(target=start, name="tokenloom-load", daemon=True)
    loading.start()
    loading.join(_QUICK_START_SECONDS)
    server.run([listener])
    # Python can neither stop a thread that is inside a download, a kernel or a tokenizer, nor exit cleanly around it.
    if not started.done():
        os._exit(0)
    started.result()
    failure = next((worker.failure for worker in service.workers if worker.failure), None)
    saving = not failure and any(offer.config.prefix_cache_dir for offer in offers)
    if not (service.registry.join(1 + saving * CLOSING_SECONDS) and service.lanes.idle):
        os._exit(1 if failure else 0)
    if failure:
        raise UnavailableError(failure)


def start_models(service: Service, examine: Callable[[], None] = lambda: None) -> None:
    """Survey several models, or load the only one, in a process that is tuned for serving."""
    gc.disable()  # collections during the imports take most of a second, and find next to nothing
    try:
        import_module("tokenloom.runtime.runtime")
        examine()
        # A full collection would walk every library while the worker waits. No model is there yet to be frozen too.
        gc.freeze()
        service.registry.start()
    finally:
        gc.enable()
    Activity.is_generating = service.registry.is_busy
    gc.set_threshold(5000)  # at the default of 700, one step's outputs are enough to start a collection
    sys.setswitchinterval(0.0005)  # the worker needs the interpreter back as soon as a pass ends


def warn_if_exposed(address: str, service: Service) -> None:
    if not service.keys and not is_loopback(address):
        logger.warning("Listening on %s with no --api-key: anyone who can reach the port can use the model.", address)


def _allow_many_sockets() -> None:
    """The usual soft limit of 1,024 files is less than the default queue."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS reports no hard limit, and has one
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240 if hard < 0 else hard), hard))


def _announce(service: Service, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    if service.registry.several:
        for offer in service.registry.offers.values():
            if offer.surveyed and not offer.fault:
                sizes = offer.surveyed.weight_bytes / 1e9, offer.footprint / 1e9
                logger.info(
                    "Offering %s to %s: %.2f GB, and %.2f GB with a full cache.", offer.name, offer.task, *sizes
                )
    else:
        about = service.offer.about
        logger.info(
            "Serving %(model)s in %(dtype)s on %(device)s, by the %(backend)s, with %(kernels)s kernels.", about
        )
    logger.info("Ready at %s", address)
    key = ' -H "Authorization: Bearer $KEY"' if service.keys else ""
    route, body = {
        "generate": ("/generate", '{"prompt": "The capital of France is", "max_length": 8}'),
        "embed": ("/v1/embeddings", '{"input": "A cat sleeps."}'),
        "rerank": ("/v1/rerank", '{"query": "Where is Rome?", "documents": ["Cats purr.", "Rome is in Italy."]}'),
    }[service.find(None).task or "generate"]
    logger.info("Try: curl %s%s%s -d '%s'", address, route, key, body)
