"""The server's life: listen, load, serve, stop."""

import gc
import logging
import socket
import sys
import threading
from collections.abc import Callable

import uvicorn

from tokenloom.config import ServerConfig
from tokenloom.engine.runtime import Runtime
from tokenloom.errors import StartupError
from tokenloom.server.app import create_app
from tokenloom.server.service import Service

logger = logging.getLogger(__name__)


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"Cannot listen on {config.host}:{config.port}: {error.strerror}.") from None


def build_server(service: Service) -> uvicorn.Server:
    return uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, log_level="warning", access_log=False))


def run_server(config: ServerConfig, load: Callable[[], Runtime]) -> None:
    """Serve until told to stop. The port opens first, so that probes are answered while the model loads."""
    listener = listen(config)
    service = Service(config)
    server = build_server(service)
    failures: list[BaseException] = []

    def start() -> None:
        try:
            runtime = load()
            runtime.intake.compiler()  # so that the first constraint does not pay for its tables
            # The worker needs the interpreter back as soon as a pass ends, and must not wait for a full collection.
            sys.setswitchinterval(0.0005)
            gc.freeze()
            service.attach(runtime)
            _announce(runtime, listener)
        except BaseException as error:
            failures.append(error)
            server.should_exit = True

    threading.Thread(target=start, name="tokenloom-load", daemon=True).start()
    server.run([listener])
    if failures:
        raise failures[0]


def _announce(runtime: Runtime, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("Serving %(model)s in %(dtype)s on %(device)s, with %(kernels)s kernels.", runtime.info())
    logger.info("Ready at %s", address)
    body = '{"prompt": "The capital of France is", "max_length": 8}'
    logger.info("Try: curl %s/generate -H 'Content-Type: application/json' -d '%s'", address, body)
