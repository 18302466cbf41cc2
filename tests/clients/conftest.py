"""These tests run in the clients' own environment, against `tokenloom serve` from the project's."""

import os
from contextlib import contextmanager

import pytest

from tests.commands import ROOT, client_for, free_port, running, wait_for

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "LANGSMITH_TRACING": "false", "no_proxy": "127.0.0.1"}
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


@pytest.fixture(scope="session")
def model():
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def url(model):
    with served(model, "--dtype", "float32") as url:
        yield url


@contextmanager
def served(model, *more):
    port, program = free_port(), os.environ.get("SERVER_PROGRAM", ROOT / ".venv/bin/tokenloom")
    flags = f"--port {port} --device cpu --threads 1 --cache-tokens 8192"
    with running(program, "serve", model, *flags.split(), *more) as process, client_for(port) as client:
        wait_for(lambda: client.get("/ready").is_success, process)
        yield f"http://127.0.0.1:{port}"
