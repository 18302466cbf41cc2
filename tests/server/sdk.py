"""OpenAI's own client, pointed at a server of ours."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import openai

from tests.server.serving import serving
from tests.tiny import END, WIDTH
from tokenloom.engine.generation import Generation

TEMPLATE = str(Path(__file__).parents[1] / "data/tools.jinja")
THINKING_TEMPLATE = str(Path(__file__).parents[1] / "data/thinking.jinja")
MODEL = "team/Tiny model:v1 é"
HI = [{"role": "user", "content": "Hi"}]


@contextmanager
def serving_sdk(model, server=None, **engine):
    """As `serving`, with `sdk` added."""
    settings = {"served_model_name": MODEL} | (server or {})
    with serving(model, settings, **{"chat_template": TEMPLATE} | engine) as served:
        options = {"api_key": "none", "max_retries": 0, "http_client": openai.DefaultHttpxClient(trust_env=False)}
        with openai.OpenAI(base_url=f"{served.url}/v1", **options) as served.sdk:
            yield served


class _Wanting:
    """Makes a random model want these tokens. The request's own guide, if it has one, keeps the last word."""

    steered, warnings = False, ()

    def __init__(self, guide, tokens):
        self._guide, self._wanted = guide, tokens

    @property
    def finished(self):
        return bool(self._guide and self._guide.finished)

    def begin(self):
        return self._guide.begin() if self._guide else []

    def may_stop(self, offset):
        return not self._guide or self._guide.may_stop(offset)

    def mask(self):
        mask, wanted = self._guide and self._guide.mask(), self._wanted[0] if self._wanted else END
        only = np.packbits(np.arange(-(-WIDTH // 32) * 32) == wanted, bitorder="little").view(np.int32)
        return only if mask is None or (mask & only).any() else mask

    def masks(self, draft):
        return [self.mask()]

    def draft(self, most):
        return []

    def advance(self, token):
        del self._wanted[:1]
        return self._guide.advance(token) if self._guide else [token]


@contextmanager
def writing(served, *texts):
    """Has the tiny model write these in turn, as far as it may, and then the last. Yields its prompts, as text."""
    vocabulary, prompts = served.runtime.vocabulary, []

    def scripted(tokens, guide, **fields):
        text = texts[min(len(prompts), len(texts) - 1)]
        prompts.append(vocabulary.decode(tokens))
        return Generation(tokens=tokens, guide=_Wanting(guide, vocabulary.encode(text, start=False)), **fields)

    with mock.patch("tokenloom.engine.intake.Generation", scripted):
        yield prompts


def named_events(text):
    """The events of a stream in which each is named after its type."""
    blocks = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n") if not block.startswith(":")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event['type']}" for event in events]
    return events


def post(served, body):
    return served.client.post("/v1/chat/completions" if "messages" in body else "/v1/completions", json=body)


def events(served, body):
    """A stream's chunks, as they are on the wire."""
    response = post(served, body | {"stream": True})
    *chunks, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", ""), response.text
    return [json.loads(chunk.removeprefix("data: ")) for chunk in chunks if not chunk.startswith(":")]


def refusal(served, body):
    """The field at fault, and the message."""
    response = post(served, body)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["message"].startswith(error["param"])
    return error["param"], error["message"]
