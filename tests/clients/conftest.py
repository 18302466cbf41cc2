"""These tests run in the clients' own environment, against `tokenloom serve` from the project's."""

import os
from contextlib import contextmanager

import pytest

from tests.commands import ROOT, client_for, free_port, running, wait_for

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "no_proxy": "127.0.0.1"}


@contextmanager
def serve(model, *flags):
    port, program = free_port(), os.environ.get("SERVER_PROGRAM", ROOT / ".venv/bin/tokenloom")
    command = [program, "serve", model, "--port", str(port), "--device", "cpu", "--threads", "1", *flags]
    with running(*command, "--cache-tokens", "8192") as process, client_for(port) as client:
        wait_for(lambda: client.get("/ready").is_success, process)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def url(model):
    with serve(model, "--dtype", "float32") as url:
        yield url
