import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.playground.browsing import KEY, choose, fill, unlock, visiting
from tests.server.serving import serving

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
TEMPLATE = "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
TEMPLATE += "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{% endfor %}>"


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        pytest.skip("no Chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    settings = {"served_model_name": "<i>tiny</i>", "api_key": (KEY,), "key_max_requests": 1}
    with serving(tiny_llama, settings, chat_template=str(template), threads=1) as running:
        running.client.headers["Authorization"] = f"Bearer {KEY}"
        yield running


@pytest.fixture
def chat(browser, server):
    """The page, with the key typed in."""
    with visiting(browser, server) as page:
        unlock(page)
        yield page


@pytest.fixture
def page(chat):
    """On Completion, for short answers."""
    choose(chat, "Completion")
    fill(chat, {"Max new tokens": 12})
    return chat


@pytest.fixture
def slow(server, monkeypatch):
    monkeypatch.setattr(server.runtime.worker, "on_step", lambda rows: time.sleep(0.03))
