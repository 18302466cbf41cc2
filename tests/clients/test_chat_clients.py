"""LangChain and huggingface_hub, with nothing changed but the base URL."""

import json
import re
from typing import Annotated, Literal

import pytest
from huggingface_hub import InferenceClient
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI
from pydantic import BaseModel, Field

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Weather(BaseModel):
    """Look up the weather in a city."""

    city: Literal["Paris", "Rome"]
    days: Annotated[int, Field(ge=1, le=7)]


WEATHER = Weather.model_json_schema() | {"additionalProperties": False}


@pytest.fixture
def langchain(url, model):
    return ChatOpenAI(base_url=f"{url}/v1", api_key="none", model=model, temperature=0, max_tokens=48, max_retries=0)


@pytest.fixture
def hub(url):
    return InferenceClient(base_url=url, api_key="none")


def streamed(runnable, given, **options):
    first, *rest = runnable.stream(given, **options)
    return sum(rest, first)


def test_langchain_chats_plain_and_streamed(langchain):
    plain, joined = langchain.invoke(QUESTION), streamed(langchain, QUESTION, stream_usage=True)
    assert "Paris" in plain.content and joined.content == plain.content
    assert joined.usage_metadata["total_tokens"] == plain.usage_metadata["total_tokens"]
    assert joined.usage_metadata["input_token_details"]["cache_read"] > 0


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_fills_a_pydantic_model(langchain, method):
    assert isinstance(langchain.with_structured_output(Weather, method=method).invoke("Rome, 3 days"), Weather)


def test_langchain_calls_a_tool_and_sends_back_its_result(langchain):
    asking = langchain.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    question = HumanMessage("What is the weather in Paris?")
    answer = asking.invoke([question])
    [call], [streamed_call] = answer.tool_calls, streamed(asking, [question]).tool_calls
    assert (call["name"], Weather(**call["args"])) == (streamed_call["name"], Weather(**streamed_call["args"]))
    reply = langchain.invoke([question, answer, ToolMessage("Sunny", tool_call_id=call["id"])], max_tokens=4)
    bare = langchain.invoke([question], max_tokens=1)  # the forced call's prompt also shows the tool
    assert (
        reply.usage_metadata["input_tokens"]
        > bare.usage_metadata["input_tokens"] + answer.usage_metadata["output_tokens"]
    )


def test_langchain_completes_a_batch_of_prompts(url, model):
    llm = OpenAI(base_url=f"{url}/v1", api_key="none", model=model, temperature=0, max_tokens=4, max_retries=0)
    france, italy = llm.batch(["The capital of France is", "The capital of Italy is"])
    assert "Paris" in france and "Rome" in italy


def test_huggingface_hub_chats_plain_and_streamed(hub, model):
    options = {"temperature": 0, "max_tokens": 12}
    plain = hub.chat_completion(MESSAGES, logprobs=True, top_logprobs=2, **options)
    *chunks, last = hub.chat_completion(
        MESSAGES, model=model, stream=True, stream_options={"include_usage": True}, **options
    )
    assert "Paris" in plain.choices[0].message.content
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain.choices[0].message.content
    assert last.usage.completion_tokens == len(plain.choices[0].logprobs.content)


def test_huggingface_hub_s_response_formats_and_tools_are_enforced(hub):
    def answer(**fields):
        return hub.chat_completion(MESSAGES, max_tokens=48, seed=0, **fields).choices[0].message

    assert re.fullmatch(r"\d{3}-[A-Z]", answer(response_format={"type": "regex", "value": r"\d{3}-[A-Z]"}).content)
    schema = {"type": "json_schema", "json_schema": {"name": "weather", "schema": WEATHER}}
    Weather.model_validate_json(answer(response_format=schema).content)
    tool = {"type": "function", "function": {"name": "weather", "parameters": WEATHER}}
    [call] = answer(tools=[tool], tool_choice={"type": "function", "function": {"name": "weather"}}).tool_calls
    Weather(**json.loads(call.function.arguments))
