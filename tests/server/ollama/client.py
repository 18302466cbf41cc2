"""Ollama's own client, pointed at a server of ours."""

from contextlib import contextmanager

import ollama

from tests.server.serving import serving


@contextmanager
def serving_ollama(model, server=None, **engine):
    """As `serving`, with `sdk` added."""
    with (
        serving(model, server, threads=1, **engine) as served,
        ollama.Client(served.url, trust_env=False) as served.sdk,
    ):
        yield served
