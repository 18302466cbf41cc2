"""Runs Codex and OpenCode as a new user would: an empty home folder, a base URL and a model's name."""

import json
import os
import socketserver
import tempfile
import threading
from pathlib import Path

import pytest

from tests.commands import ROOT, run

CODEX_CONFIG = """
model = "{model}"
model_provider = "tokenloom"

check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false
features.daemon_auto_start = false

[model_providers.tokenloom]
name = "tokenloom"
base_url = "{url}/v1"
wire_api = "responses"
"""
OPENCODE_OFF = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"]


@pytest.fixture
def dead_end():
    """A proxy for every host but loopback. It forwards nothing, and a test fails if it is asked to."""
    asked = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline())

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
    assert not asked


@pytest.fixture
def home():
    """Codex will not put its helper programs under the system's temporary folder."""
    (ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        yield Path(folder)


@pytest.fixture
def events_of(home, dead_end, tmp_path):
    """Runs an agent in `tmp_path`, and returns the lines of JSON that it prints."""
    env = {"HOME": str(home), "PATH": os.environ["PATH"], "no_proxy": "127.0.0.1", "NO_PROXY": "127.0.0.1"}
    env |= dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], dead_end)

    def events_of(*command, **more):
        return list(map(json.loads, run(*command, env=env | more, cwd=tmp_path, input="").splitlines()))

    return events_of


@pytest.fixture
def codex(home, events_of):
    """Its commands run in its own sandbox, which is read-only by default."""

    def codex(served, task, *flags):
        (home / ".codex").mkdir(exist_ok=True)
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=served.service.model_name, url=served.url))
        return events_of("codex", "exec", "--json", "--skip-git-repo-check", *flags, task)

    return codex


@pytest.fixture
def opencode(events_of):
    """It has no sandbox, so it may only read. With nobody to ask, it turns every other call down."""

    def opencode(served, task):
        model = served.service.model_name
        provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{served.url}/v1"}}
        config = {"model": f"tokenloom/{model}", "provider": {"tokenloom": provider | {"models": {model: {}}}}}
        config |= {"share": "disabled", "permission": {"*": "ask", "read": "allow"}}
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in OPENCODE_OFF} | {"npm_config_offline": "true"}
        return events_of("opencode", "run", "--format", "json", task, OPENCODE_CONFIG_CONTENT=json.dumps(config), **env)

    return opencode
