"""A real server on a loopback port, inside the test's process so that tests can see into it."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx

from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.runtime.runtime import Runtime
from tokenloom.server.run import Server, listen
from tokenloom.server.service import Service


@contextmanager
def serving(model, server=None, **engine):
    """Yields `url`, `port`, an httpx `client`, the `service` and its `runtime`. `server` holds ServerConfig fields."""
    config = ServerConfig(**{"port": 0, "shutdown_grace": 0} | (server or {}))
    runtime = Runtime(EngineConfig(model=str(model), **{"device": "cpu", "cache_tokens": 4096} | engine))
    service = Service(config)
    service.registry.load(service.offer(str(model), lambda: runtime))
    listener, web = listen(config), Server(service)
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
        runtime.close()
