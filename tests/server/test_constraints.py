"""Constraints as a client meets them. Trained models show that an answer keeps its facts."""

import json
from unittest import mock

import pytest

from tests.server.sdk import HI, serving_sdk
from tests.server.serving import serving
from tests.server.watching import generate, metrics, refusal
from tests.tiny import GRANITE
from tokenloom.constraints import arguments, lark_writer

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving_sdk(tiny_llama) as server:
        yield server


def chat(server, **body):
    response = server.client.post(CHAT, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def tool(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def test_an_extraction_gives_the_facts_that_the_model_gives_when_free():
    question = 'Account of Bob: the balance is -7 USD. Answer only with JSON with the keys "name" (string) and '
    messages = [{"role": "user", "content": question + '"balance" (number).'}]
    account = tool("account", name={"type": "string"}, balance={"type": "number"})["function"]["parameters"]
    with serving("HuggingFaceTB/SmolLM2-360M-Instruct") as server:
        free, *held = (
            chat(server, messages=messages, temperature=0, max_tokens=40, **fields)["choices"][0]["message"]["content"]
            for fields in ({}, with_schema(account), {"response_format": {"type": "json_object"}})
        )
    assert json.loads(free) == {"name": "Bob", "balance": -7}
    assert held == [free, free]


def test_forced_calls_have_the_arguments_that_the_model_gives_by_choice():
    body = {"messages": [{"role": "user", "content": "What is the weather in Paris?"}], "max_tokens": 60}
    with serving(GRANITE) as server:
        tools = [tool("get_weather", city={"type": "string"})]
        choices = chat(server, **body, tools=tools, tool_choice="required", n=8, seed=0)["choices"]
    arguments = [json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) for choice in choices]
    assert arguments == [{"city": "Paris"}] * 8


def test_a_stop_string_beside_a_schema_never_cuts_the_json_short(server):
    fields = with_schema({"const": {"a": "x END y"}}) | {"json_whitespace": "compact"}
    (choice,) = chat(server, messages=HI, stop=["END", '"'], **fields)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ('{"a":"x END y"}', "stop")


def test_a_stop_string_ends_a_constrained_answer_where_that_leaves_a_match(server):
    answer = generate(server, prompt="a", regex="a;b(;c)?", stop=";", eos=[])
    assert (answer["text"], answer["finish_reason"]) == ("a;b", "stop")


def test_a_schema_that_says_nothing_is_served_with_a_warning(server):
    (warning,) = generate(server, prompt="a", json_schema={"name": "string"}, max_length=5)["warnings"]
    assert '"name" is not a keyword' in warning
    assert chat(server, messages=HI, max_tokens=5, **with_schema({"name": "string"}))["warnings"] == [warning]


def test_a_grammar_that_proves_too_costly_in_mid_answer_is_the_callers_fault(server, caplog):
    body = {"prompt": "a", "grammar": "start: start start | /[a-z ]/", "max_length": 1000, "eos": []}
    before, error = metrics(server), refusal(server.client.post("/generate", json=body))
    assert error["param"] == "grammar" and "too complex" in error["message"]
    grown = [name for name, count in metrics(server).items() if count > before.get(name, 0)]
    assert [name for name in grown if name.startswith("request_failure_total")] == [
        "request_failure_total:invalid_request"
    ]
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_128_tools_are_served_and_each_is_translated_once(tiny_llama, tmp_path):
    template = tmp_path / "plain.jinja"  # which shows no tools, as the context has no room for them
    template.write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    fields = {"path": {"type": "string", "maxLength": 200}, "mode": {"enum": ["read", "write"]}}
    tools = [tool(f"tool_{n}", **fields, limit={"type": "integer", "maximum": 1000 + n}) for n in range(129)]
    body = {"messages": HI, "tool_choice": "required", "max_tokens": 100, "finish_match": True}
    body["schema_in_prompt"] = False  # nor may the server show them in the template's place
    with (
        serving(tiny_llama, chat_template=str(template)) as server,
        mock.patch.object(arguments, "_translate", wraps=arguments._translate) as translated,
        mock.patch.object(lark_writer, "write", wraps=lark_writer.write) as compiled,
    ):
        for sent, counts in ((tools[:128], (128, 1)), (tools[:128], (128, 1)), (tools[1:], (129, 2))):
            call = chat(server, **body, tools=sent)["choices"][0]["message"]["tool_calls"][0]["function"]
            assert json.loads(call["arguments"]).keys() == {"path", "mode", "limit"}
            assert (translated.call_count, compiled.call_count) == counts
