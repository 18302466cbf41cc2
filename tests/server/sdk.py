"""OpenAI's own client, pointed at a server of ours."""

import json
import re
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import openai

from tests.server.serving import serving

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


@contextmanager
def writing(served, text):
    """Has the random model write this text, whatever it is asked. Yields the prompts that it was given, as text."""
    intake, prompts = served.runtime.intake, []
    prepare = intake.prepare

    def scripted(request, *rest):
        prompts.append(served.runtime.vocabulary.decode(list(request.prompt)))
        return prepare(replace(request, guide=None, json_schema=None, regex=re.escape(text)), *rest)

    with mock.patch.object(intake, "prepare", scripted):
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
