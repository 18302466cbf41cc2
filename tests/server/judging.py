"""What the tests of the agents' protocols share, in giving each field of an SDK a verdict."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.server.sdk import THINKING_TEMPLATE, serving_sdk, writing
from tests.server.sdk_types import Harmless

CITY = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}}
CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'

Hint = partial(Harmless, inside=True)


def judge(path, wrap, sample, **verdicts):
    """Verdicts for the fields of one kind of object. Each is given just its field's value, and `wrap` makes a body."""
    return {
        f"{path}.{name}".removeprefix("."): replace(verdict, given=wrap(sample | {name: verdict.given}))
        for name, verdict in verdicts.items()
    }


@contextmanager
def observing(model, folder, route, gist):
    """Yields `observe`. A body's `script` is what the model writes, and None leaves that to its weights."""
    template = folder / "template.jinja"
    template.write_text("{{ reasoning_effort }}" + Path(THINKING_TEMPLATE).read_text())
    with serving_sdk(model, chat_template=str(template)) as served:

        def observe(body):
            body = {"script": "", "seed": 1} | body
            script = body.pop("script")
            with nullcontext() if script is None else writing(served, script) as prompts:
                response = served.client.post(route, json=body)
            if not response.is_success:
                return response.status_code, response.json()["error"]["message"]
            return 200, (prompts, "a stream" if body.get("stream") else gist(response.json()))

        yield observe
