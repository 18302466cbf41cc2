"""Every released flag, route, field, metric and Python name is still there.

data/released.txt holds the lines that `surface` gave for release 0.1.0. A later release adds its own.
"""

import argparse
import inspect
from dataclasses import fields
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import tokenloom
from tests.server.sdk import HI, events, serving_sdk
from tests.server.watching import stream
from tokenloom.cli import _parser
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.library.arguments import GENERATE_FIELDS

TOOL = {"type": "function", "function": {"name": "now"}}
SCORED = {"max_tokens": 2, "ignore_eos": True, "stream_options": {"include_usage": True}}
POSTS = [
    ("/generate", {"prompt": "a", "max_length": 3, "logprobs": True, "regex": "[a-z]+0", "logit_bias": {"15": -100}}),
    ("/generate", {"prompt": 1}),
    ("/v1/completions", {"prompt": "a", "logprobs": 0} | SCORED),
    ("/v1/chat/completions", {"messages": HI, "logprobs": True, "top_logprobs": 1} | SCORED),
    ("/v1/chat/completions", {"messages": HI, "tools": [TOOL], "tool_choice": TOOL}),
    ("/tokenize", {"prompt": "a"}),
    ("/detokenize", {"tokens": [1]}),
]


def command_line():
    [commands] = [action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction)]
    for command, parser in commands.choices.items():
        yield from (f"flag {command} {flag}" for action in parser._actions for flag in action.option_strings)
    for each in (*fields(EngineConfig), *fields(ServerConfig)):
        yield f"setting {each.name} = {each.default!r}"
        yield from (f"setting {each.name} may be {choice}" for choice in each.metadata["choices"])


def python():
    def parameters(name, function):
        yield f"python {name}"
        for at, each in enumerate(inspect.signature(function).parameters.values()):
            place = at if each.kind == each.POSITIONAL_OR_KEYWORD else each.kind.description
            yield f"python {name} takes {each.name} ({place})" + f" = {each.default!r}" * (each.default != each.empty)

    for name in tokenloom.__all__:
        value = getattr(tokenloom, name)
        if not inspect.isclass(value):
            yield from parameters(name, value)
            continue
        yield from (f"python {name} is a {base.__name__}" for base in value.__mro__)
        for member, inner in vars(value).items():
            if inspect.isfunction(inner) and (member.endswith("__") or not member.startswith("_")):
                yield from parameters(f"{name}.{member}", inner)
            elif not member.startswith("_"):
                yield f"python {name}.{member}"
    yield from (f"python field {name}" for name in GENERATE_FIELDS)


def declared(document, schema, path):
    """The fields and literal values that a schema allows."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} may be {value}" for value in schema.get("enum", ()))
    for option in schema.get("anyOf", ()):
        yield from declared(document, option, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from declared(document, inner, f"{path}.{name}")


def found(value, path):
    """The fields that an answer has. The keys of a completion's top_logprobs are tokens."""
    if isinstance(value, list):
        for item in value:
            yield from found(item, path)
    elif isinstance(value, dict) and not path.endswith("choices.logprobs.top_logprobs"):
        for name, inner in value.items():
            yield f"{path}.{name}"
            yield from found(inner, f"{path}.{name}")


def http(served):
    document = served.client.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            if body := operation.get("requestBody"):
                yield from declared(document, body["content"]["application/json"]["schema"], f"field {path} body")
    for method, path in [("GET", "/"), ("GET", "/docs"), ("HEAD", "/"), ("HEAD", "/health"), ("HEAD", "/ready")]:
        if served.client.request(method, path).is_success:
            yield f"route {method} {path}"
    for path in ("/health", "/ready", "/info", "/v1/models", "/tokenizer_info"):
        yield from found(served.client.get(path).json(), f"field {path} answer")
    for path, body in POSTS:
        response = served.client.post(path, json=body)
        yield from found(response.json(), f"field {path} answer")
        if response.is_success and "tokenize" not in path:
            chunks = stream(served, **body) if path == "/generate" else events(served, body)
            yield from found(chunks, f"field {path} event")
    for family in text_string_to_metric_families(served.client.get("/metrics").text):
        for sample in family.samples:
            labels = "".join(f" {name}" + f"={value}" * (name != "le") for name, value in sample.labels.items())
            yield f"metric {family.type} {sample.name}{labels}"


def surface(model):
    with serving_sdk(model) as served:
        return {*command_line(), *python(), *http(served)}


def test_everything_that_was_released_is_still_there(tiny_llama):
    released = (Path(__file__).parent / "data/released.txt").read_text().splitlines()
    assert sorted(set(released) - surface(tiny_llama)) == []
