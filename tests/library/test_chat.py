"""Chat with tools from Python, against the chat route and on a model that really calls them."""

import json
import re
from types import SimpleNamespace

import pytest

import tokenloom
from tests.server.sdk import HI, THINKING_TEMPLATE, post, serving_sdk, writing
from tests.tiny import GRANITE

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def model(tiny_llama):
    with tokenloom.load(tiny_llama, chat_template=THINKING_TEMPLATE, device="cpu", threads=1) as loaded:
        yield loaded


def functions(message):
    return [call["function"] for call in message.get("tool_calls") or ()]


@pytest.mark.parametrize(
    "fields",
    [{}, {"tools": TOOLS, "tool_choice": "required"}, {"reasoning_effort": "none", "regex": "[a-z]{5}"}],
)
def test_a_turn_is_that_of_the_chat_route(model, tiny_llama, fields):
    fields = {"messages": HI, "temperature": 0.9, "seed": 3, "finish_match": True} | fields
    with serving_sdk(tiny_llama, chat_template=THINKING_TEMPLATE, threads=1) as server:
        (expected,) = post(server, fields | {"max_tokens": 120}).json()["choices"]
    answer = model.chat(**fields, max_length=120)
    assert answer["finish_reason"] == expected["finish_reason"]
    assert answer["message"]["content"] == expected["message"]["content"]
    assert functions(answer["message"]) == functions(expected["message"])
    assert bool(functions(answer["message"])) == ("tools" in fields)


def test_reasoning_text_and_calls_come_apart_whole_or_streamed(model):
    with writing(SimpleNamespace(runtime=model._loaded), f"<think>Hmm.</think>Looking.{CALL}"):
        whole = model.chat(HI, tools=TOOLS)
        *events, end = model.stream_chat(HI, tools=TOOLS)
    for answer in (whole, end):
        message = answer["message"]
        assert (message["reasoning_content"], message["content"], answer["text"]) == ("Hmm.", "Looking.", "Looking.")
        assert functions(message) == [{"name": "get_weather", "arguments": '{"city": "Oslo"}'}]
        assert answer["finish_reason"] == "tool_calls"
    joined = dict.fromkeys(("reasoning", "text", "tool_call"), "")
    for event in events:
        joined[event["type"]] += event.get("text", "") + event.get("arguments", "")
    assert list(joined.values()) == ["Hmm.", "Looking.", '{"city": "Oslo"}']


def test_many_conversations_are_answered_in_order_and_a_bad_one_is_named(model):
    chats = [[{"role": "user", "content": text}] for text in ("one", "another")]
    answers = model.chat(chats, max_length=6, progress=False)
    assert [each["token_ids"] for each in answers] == [model.chat(each, max_length=6)["token_ids"] for each in chats]
    with pytest.raises(tokenloom.RequestError, match=r"^messages.*index 2"):
        model.chat([*chats, [{"role": "nobody", "content": "Hi"}]])


@pytest.mark.parametrize(
    "bad",
    [
        {"messages": "Hi"},
        {"messages": [{"content": "Hi"}]},
        {"tools": TOOLS[0]},
        {"tools": [len]},
        {"tool_choice": "always"},
        {"reasoning_effort": "lots"},
        {"echo": True},
    ],
)
def test_bad_input_is_refused_by_name(model, bad):
    with pytest.raises(tokenloom.RequestError, match=f"^{next(iter(bad))}"):
        model.chat(**{"messages": HI, "tools": TOOLS, "max_length": 4} | bad)


def test_a_trained_model_calls_a_tool_and_answers_from_its_result():
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with tokenloom.load(GRANITE, device="cpu", threads=1, cache_tokens=1024, context_length=1024) as model:
        message = model.chat(messages, tools=TOOLS)["message"]
        (call,) = message["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "get_weather",
            {"city": "Paris"},
        )
        messages += [message, {"role": "tool", "tool_call_id": call["id"], "content": "18 degrees and sunny"}]
        assert re.search("18.*sunny|sunny.*18", model.chat(messages, tools=TOOLS, max_length=24)["text"])
