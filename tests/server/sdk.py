"""OpenAI's own client, pointed at a server of ours."""

import json
from contextlib import contextmanager
from pathlib import Path

import openai

from tests.server.serving import serving

TEMPLATE = str(Path(__file__).parents[1] / "data/tools.jinja")
MODEL = "team/Tiny model:v1 é"
HI = [{"role": "user", "content": "Hi"}]


@contextmanager
def serving_sdk(model, **engine):
    """As `serving`, with `sdk` added."""
    with serving(model, {"served_model_name": MODEL}, **{"chat_template": TEMPLATE} | engine) as served:
        options = {"api_key": "none", "max_retries": 0, "http_client": openai.DefaultHttpxClient(trust_env=False)}
        with openai.OpenAI(base_url=f"{served.url}/v1", **options) as served.sdk:
            yield served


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
