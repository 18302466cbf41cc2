"""Namespaced, custom and deferred tools stream, come back in their own form, and can be sent again as history."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.sdk import HI, MODEL, named_events, serving_sdk, writing

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TEXT = 'print("é\\n")\n\t🦩'
READ, RUN = {"type": "function", "name": "read"}, {"type": "custom", "name": "run"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [READ, RUN]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama) as served:
        yield served


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def create(served, given=HI, **fields):
    return served.sdk.responses.create(model=MODEL, input=given, **fields)


def gist(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id", "status")} for item in items]


def test_calls_come_back_in_their_tools_form_and_are_read_again_as_the_model_wrote_them(served):
    tools, calls = [READ, RUN, FILES], [call("files.read"), call("run", input=TEXT), call("files.run", input="")]
    body = {"input": HI, "tools": tools}
    with writing(served, "".join(calls)):
        plain = served.client.post("/v1/responses", json=body).json()
        events = named_events(served.client.post("/v1/responses", json=body | {"stream": True}).text)
    assert gist(plain["output"]) == [
        {"type": "function_call", "namespace": "files", "name": "read", "arguments": "{}"},
        {"type": "custom_tool_call", "name": "run", "input": TEXT},
        {"type": "custom_tool_call", "namespace": "files", "name": "run", "input": ""},
    ]
    assert gist(events[-1]["response"]["output"]) == gist(plain["output"])
    typed = [EVENT.validate_python(event, strict=True) for event in events]
    deltas = [event.delta for event in typed if event.type == "response.custom_tool_call_input.delta"]
    assert len(deltas) > 1 and "".join(deltas) == TEXT
    assert [event.input for event in typed if event.type == "response.custom_tool_call_input.done"] == [TEXT, ""]

    first = Response.model_validate(plain, strict=True)
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"} for item in first.output]
    with writing(served, "") as prompts:
        create(served, [*HI, *first.output, *results], tools=tools)
        create(served, results, tools=tools, previous_response_id=first.id)
    assert prompts[0] == prompts[1] and "".join(calls) in prompts[0] and "On disk." in prompts[0]


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", r'("[ab]"\n){2}'), ("lark", 'start: line line\nline: "\\"" /[ab]/ "\\"\\n"')]
)
def test_a_custom_tool_s_input_follows_its_grammar_whatever_the_model_wants(served, syntax, definition):
    tool = RUN | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}
    for seed in range(3):
        [item] = create(served, tools=[FILES | {"tools": [tool]}], tool_choice=RUN, extra_body={"seed": seed}).output
        assert (item.namespace, item.input.replace("b", "a")) == ("files", '"a"\n"a"\n')


def test_a_deferred_tool_is_shown_and_can_be_called_once_the_client_s_search_has_found_it(served):
    tools = [SEARCH, READ | {"defer_loading": True}]
    with writing(served, call("tool_search", query="files"), call("read")) as prompts:
        [search] = create(served, tools=tools).output
        found = {"type": "tool_search_output", "call_id": search.call_id, "execution": "client", "tools": tools[1:]}
        [read] = create(served, [*HI, search, found], tools=tools).output
    assert (search.type, search.arguments, read.name) == ("tool_search_call", {"query": "files"}, "read")
    assert ['tool: {"name": "read"' in prompt for prompt in prompts] == [False, True]
