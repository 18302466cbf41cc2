"""The first moments of `tokenloom serve`, before the web stack is imported, which takes most of a quick start."""

import gc
import socket
from collections.abc import Callable
from importlib import import_module

from tokenloom.config import ServerConfig
from tokenloom.errors import StartupError
from tokenloom.runtime.offer import Offer

_SEND_BUFFER = 2**17  # left alone, the kernel takes megabytes for each client that stops reading


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        listener = socket.create_server((config.host, config.port), family=family, backlog=2048)
    except OSError as error:
        problem = str(error.strerror).partition(" (")[0]  # less the address, which follows in brackets
        raise StartupError(f"Cannot listen on {config.host}:{config.port}: {problem}.") from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    return listener


def launch(config: ServerConfig, offers: list[Offer], examine: Callable[[], None]) -> None:
    """Early clients wait in the port's queue, and a lone model's weights are read while the imports go on."""
    with listen(config) as listener:
        gc.disable()  # until the models have started
        try:
            if len(offers) == 1:
                offers[0].fetch_ahead()
            _import_fastapi()
            from tokenloom.server.run import run_server

            run_server(config, offers, examine, listener)
        finally:
            gc.enable()


def _import_fastapi() -> None:
    """It declares some forty models for the OpenAPI document. Their validators can wait until that is asked for."""
    from pydantic import BaseModel

    BaseModel.model_config["defer_build"] = True
    try:
        import_module("fastapi")
    finally:
        del BaseModel.model_config["defer_build"]
