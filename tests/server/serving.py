"""A real server on a loopback port, inside the test's process so that tests can see into it."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.runtime.catalog import Catalog
from tokenloom.runtime.offer import Offer
from tokenloom.server.run import Server, listen
from tokenloom.server.service import Service


def unstarted(**settings):
    """A service whose model is never loaded."""
    return Service(ServerConfig(**settings), [Offer("unloaded", EngineConfig())])


@contextmanager
def serving(model, server=None, **engine):
    """Yields `url`, `port`, an httpx `client`, the `service` and its `runtime`. `server` holds ServerConfig fields.

    `model` may be a list of several, of which none is loaded yet.
    """
    config = ServerConfig(**{"port": 0, "shutdown_grace": 0} | (server or {}))
    flags = EngineConfig(model=str(model), **{"device": "cpu", "cache_tokens": 4096} | engine)
    catalog = Catalog(flags, config, list(map(str, model)) if isinstance(model, list) else ())
    catalog.examine()
    service = Service(config, catalog.offers)
    service.registry.start()
    listener, web, runtime = listen(config), Server(service), catalog.offers[0].runtime
    port = listener.getsockname()[1]
    thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
    thread.start()
    url = f"http://127.0.0.1:{port}"
    try:
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
            yield SimpleNamespace(
                url=url, port=port, client=client, service=service, runtime=runtime, listener=listener, web=web
            )
    finally:
        web.should_exit = True
        thread.join(30)
        service.registry.close()
