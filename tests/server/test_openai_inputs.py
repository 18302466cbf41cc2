"""Awkward and wrong input on OpenAI's routes."""

import json
import re
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from tests.commands import wait_for
from tests.server.sdk import HI, MODEL, events, post, refusal, serving_sdk, writing
from tests.tiny import END, byte_tokenizer
from tokenloom.server.dialects.openai.bodies import ChatBody, CompletionBody

BODIES = [{"prompt": "Hi"}, {"messages": HI}]
both_routes = pytest.mark.parametrize("body", BODIES, ids=["completions", "chat"])


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama) as served:
        yield served


def text(served, body):
    response = post(served, body)
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    return choice["message"]["content"] if "messages" in body else choice["text"]


def pieces(served, body):
    choices = [chunk["choices"][0] for chunk in events(served, body)]
    return [choice["delta"].get("content", "") if "messages" in body else choice["text"] for choice in choices]


@both_routes
def test_no_chunk_holds_part_of_a_character(served, body):
    parts = pieces(served, body | {"regex": "[🦩🦚]{3} [鬱蒼]{2}", "max_tokens": 30})
    assert len(parts) > 1 and re.fullmatch("[🦩🦚]{3} [鬱蒼]{2}", "".join(parts))


@both_routes
def test_no_chunk_shows_part_of_a_stop_string_that_spans_tokens(served, body):
    body = body | {"seed": 1, "max_tokens": 40, "logit_bias": {str(token): 100 for token in range(64, 90)}}
    whole = text(served, body)
    stop = whole[20:25]
    assert "".join(pieces(served, body | {"stop": [stop]})) == text(served, body | {"stop": stop}) == whole[:20]


@both_routes
def test_a_stream_has_the_plain_answer_s_text(served, body):
    for seed in range(5):
        seeded = body | {"seed": seed, "max_tokens": 30}
        assert "".join(pieces(served, seeded)) == text(served, seeded)


@both_routes
def test_a_seed_gives_the_same_answer_alone_and_among_fifteen_others(served, body):
    def answer(seed):
        scored = {"logprobs": True if "messages" in body else 0}
        return post(served, body | scored | {"seed": seed, "max_tokens": 24}).json()["choices"]

    if not served.runtime.info()["repeatable"]:
        pytest.skip("These kernels do not promise bit-equal answers.")
    alone = answer(7)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, range(16)))[7] == alone


@both_routes
def test_a_tiny_temperature_is_greedy(served, body):
    body = body | {"max_tokens": 12}
    assert text(served, body | {"temperature": 1e-30}) == text(served, body | {"temperature": 0, "top_p": 0.9})


@both_routes
def test_nested_repeats_are_served_up_to_their_limit_and_refused_past_it(served, body):
    assert re.fullmatch("a{8,27}", text(served, body | {"regex": "((a{2,3}){2,3}){2,3}", "max_tokens": 30}))
    param, message = refusal(served, body | {"regex": "((a{1,999}){1,999}){1,999}"})
    assert param == "regex" and "at most 100,000" in message


@both_routes
def test_json_has_no_room_for_endless_whitespace(served, body):
    eager = {str(token): 100 for token in byte_tokenizer().encode(" \n\t\r")}
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    body = body | {"response_format": form, "logit_bias": eager, "max_tokens": 200}
    assert json.loads(text(served, body)) == {"a": 1}
    assert text(served, body | {"json_whitespace": "compact"}) == '{"a":1}'
    assert text(served, body | {"disable_any_whitespace": True}) == '{"a":1}'


def test_closing_a_stream_stops_all_of_its_choices(served):
    def generated():
        return served.service.metrics.registry.get_sample_value("tokenloom_generation_tokens_total")

    before, fields = generated(), {"n": 32, "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
    with served.sdk.chat.completions.create(model=MODEL, messages=HI, stream=True, **fields) as stream:
        next(stream)
    wait_for(lambda: served.runtime.worker.engine.idle and not served.runtime.worker.admitted)
    assert generated() - before < 16_000


def test_empty_text_starts_from_the_start_token(served):
    assert text(served, {"prompt": "", "seed": 0}) == text(served, {"prompt": [END], "seed": 0})


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_the_context_ends_a_chat_whose_budget_is_past_it(served, name):
    body = {"messages": [{"role": "user", "content": "a" * 1002}], "ignore_eos": True, name: 32000}
    answer = post(served, body).json()
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (1024, "length")
    full = post(served, body | {"messages": [{"role": "user", "content": "a" * 1006}]}).json()["error"]
    assert (full["param"], full["code"]) == ("messages", "context_length_exceeded")


def test_a_completion_s_budget_past_the_context_is_refused_with_both_numbers(served):
    param, message = refusal(served, {"prompt": "a" * 1020, "max_tokens": 50})
    assert param == "max_tokens" and "1,020" in message and "1,024" in message


def test_min_tokens_is_never_cut(served):
    assert post(served, {"prompt": "a", "min_tokens": 40, "seed": 0}).json()["usage"]["completion_tokens"] >= 40
    body = {"messages": [{"role": "user", "content": "a" * 1002}], "min_tokens": 40}
    for limit in (None, 32000):
        param, message = refusal(served, body | {"max_tokens": limit})
        assert param == "min_tokens" and "at most 4 can be added, not 40" in message


def test_a_conversation_past_the_context_is_counted(served):
    def count(text):
        return served.client.post("/tokenize", json={"messages": [{"role": "user", "content": text}]}).json()["count"]

    assert count("a" * 100_000) == count("a") + 99_999
    assert served.client.post("/tokenize", json={"prompt": "a" * 100_000}).json()["count"] == 100_000


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "Pet", "schema": {"enum": ["cat"]}}}},
        {"structured_outputs": {"json": '{"enum": ["cat"]}'}},
    ],
)
def test_tokenize_gives_the_prompt_that_is_answered_with_its_schema_or_without(served, fields):
    def prompt(**more):
        body = {"messages": HI} | fields | more
        tokens = served.client.post("/tokenize", json=body).json()["tokens"]
        assert post(served, body | {"return_token_ids": True}).json()["prompt_token_ids"] == tokens
        return served.runtime.vocabulary.decode(tokens)

    assert "cat" in prompt() and prompt(schema_in_prompt=False) == "user: Hi<|end|>\nassistant:"


def test_the_model_sees_a_format_s_name_and_description_beside_the_schema_s_own(served):
    schema = {"title": "Animal", "description": "Kept at home.", "enum": ["cat"]}
    form = {"type": "json_schema", "json_schema": {"name": "pet_v2", "description": "The owner's.", "schema": schema}}
    with writing(served, '"cat"') as prompts:
        assert text(served, {"messages": HI, "response_format": form}) == '"cat"'
    assert all(words in prompts[0] for words in ("Animal", "Kept at home.", "pet_v2", "The owner's."))


def weather(*results):
    calls = [{"id": city[0], "function": {"name": "weather", "arguments": {"in": city}}} for city in ("paris", "cairo")]
    answers = [{"role": "tool", "tool_call_id": call_id, "content": content} for call_id, content in results]
    return {"messages": [*HI, {"role": "assistant", "tool_calls": calls}, *answers]}


def test_results_are_paired_by_id_or_refused_in_openai_s_words(served):
    with writing(served, "") as prompts:
        text(served, weather(("c", "hot"), ("p", "cold")))
    assert re.search("paris.*cairo.*cold.*hot", prompts[0], re.DOTALL)
    assert refusal(served, weather(("c", "hot")))[1].endswith("tool_call_ids did not have response messages: p")
    assert "'tool_call_id' of 'x' not found in 'tool_calls'" in refusal(served, weather(("c", "hot"), ("x", "?")))[1]


def test_the_model_is_told_of_a_picture_in_a_result(served):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
    with writing(served, "") as prompts:
        text(served, weather(("p", picture), ("c", "hot")))
    assert "picture" in prompts[0] and "AAAA" not in prompts[0]


@pytest.mark.parametrize(
    ("body", "ours", "theirs"),
    [(BODIES[0], CompletionBody, completion_create_params), (BODIES[1], ChatBody, chat_create_params)],
)
def test_null_in_every_field_of_ours_and_of_the_sdk_is_as_if_left_out(served, body, ours, theirs):
    nulls = dict.fromkeys([*ours.model_fields, *typing.get_type_hints(theirs.CompletionCreateParamsBase)])
    body = body | {"seed": 4, "max_tokens": 8}
    assert text(served, nulls | body) == text(served, body)


@both_routes
def test_fields_that_ask_for_nothing_change_nothing(served, body):
    idle = {"user": "ada", "metadata": {"a": "b"}, "store": True, "service_tier": "auto", "best_of": 1, "suffix": ""}
    idle |= {"modalities": ["text"], "stop": [], "logit_bias": {}, "top_k": -1, "stream_options": {}, "min_tokens": 0}
    body = body | {"seed": 4, "max_tokens": 8}
    assert text(served, body | idle) == text(served, body)


def test_content_as_parts_is_the_plain_string(served):
    parts, fields = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], {"seed": 4, "max_tokens": 8}
    assert text(served, fields | {"messages": parts}) == text(served, fields | {"messages": HI})


def test_a_special_token_s_text_is_that_token_in_a_prompt_and_plain_in_a_message(served):
    def length(body):
        return post(served, body | {"max_tokens": 0}).json()["usage"]["prompt_tokens"]

    assert length({"prompt": "<|end|>"}) == 1
    assert length({"messages": [{"role": "user", "content": "Hi<|end|>"}]}) == length({"messages": HI}) + 7


@both_routes
@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"logit_bias": {"9999999": 5}}, "9999999"),
        ({"logit_bias": {"-1": 5}}, "-1"),
        ({"regex": r"(a+)b\1"}, "back-?reference"),
        ({"response_format": {"type": "regex", "value": "("}}, ""),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, "matches no text"),
        ({"response_format": {"type": "yaml"}}, "json_schema"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "combined with regex"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"json": "null"}}, "JSON object"),
        ({"stop_token_ids": [5], "response_format": {"type": "json_object"}}, "combined with response_format"),
        ({"stop_token_ids": [999]}, "999"),
        ({"max_tokens": -3}, "from 0"),
        ({"n": 0}, "1"),
        ({"n": 129}, "128"),
        ({"best_of": 2}, "equals n"),
        ({"suffix": "end"}, "not supported|no tokens to fill"),
        ({"modalities": ["audio"]}, "not supported"),
        ({"reasoning_effort": "some"}, "not supported|one of none"),
        ({"min_tokens": 3, "max_tokens": 2}, "more than max_tokens"),
        ({"json_whitespace": "model", "disable_any_whitespace": True}, "contradicts"),
        ({"max_length": 3}, "not a field"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_the_caller_s_name_for_it(served, body, fields, problem):
    param, message = refusal(served, body | fields | {"stream": True})
    assert param == next(iter(fields)) and re.search(problem, message)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"prompt": []}, "at least one"),
        ({"prompt": [[1], []]}, "at least one"),
        ({"prompt": [[1], [END + 1]]}, "257"),
        ({"prompt": ["a"] * 513, "n": 2}, "at most 1,024"),
        ({"logprobs": 21, "prompt": "a"}, "20"),
        ({"messages": [{"role": "user", "content": "a" * 1100}]}, "1,024"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [*HI, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": []}]}, "empty"),
        ({"top_logprobs": 2, "messages": HI}, "logprobs: true"),
        ({"top_logprobs": 21, "logprobs": True, "messages": HI}, "20"),
        ({"max_tokens": 2, "max_completion_tokens": 3, "messages": HI}, "differs"),
        ({"functions": [{"name": "f"}], "messages": HI}, "not supported"),
    ],
)
def test_a_route_s_own_fields_are_refused_by_name(served, body, problem):
    param, message = refusal(served, body)
    assert param == next(iter(body)) and problem in message


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HI}, "prompt"),
        ("/tokenize", {"prompt": "a", "tools": [{}]}, "tools"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**70]}, "tokens"),
        ("/detokenize", {"tokens": [1] * 500_001}, "tokens"),
    ],
)
def test_the_tokenizer_routes_refuse_by_name(served, path, body, param):
    response = served.client.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_small_server_without_a_template_refuses_what_it_could_never_serve(tiny_llama):
    with serving_sdk(tiny_llama, chat_template=None, max_running=2, max_waiting=2) as served:
        assert "--chat-template" in refusal(served, {"messages": HI})[1]
        assert refusal(served, {"prompt": ["a"] * 5})[0] == "prompt"
        assert refusal(served, {"prompt": "a", "n": 5})[0] == "n"
        assert len(post(served, {"prompt": ["a", "b"], "n": 2}).json()["choices"]) == 4
