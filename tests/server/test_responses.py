"""OpenAI's Responses API, checked against its SDK's own types and against chat completions."""

import itertools
import json
from contextlib import ExitStack
from typing import Annotated, Literal, get_type_hints

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from tests.server.sdk import HI, MODEL, THINKING_TEMPLATE, named_events, serving_sdk, writing
from tests.server.watching import braked
from tests.tiny import END
from tokenloom.server import responses
from tokenloom.server.store import Store, Stored

CITY = {"type": "object", "properties": {"city": {"enum": ["Rome", "Zürich"]}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Today's.", "parameters": CITY, "strict": True}
TOOLS = [{"type": "function"} | FUNCTION]
ARGUMENTS = '{"city": "Zürich"}'
CALL = f'<tool_call>{{"name": "weather", "arguments": {ARGUMENTS}}}</tool_call>'
TURN = f"<think>Hm, é.</think>Let me see.{CALL}{CALL}"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama, {"api_key": "none,other"}, chat_template=THINKING_TEMPLATE) as served:
        served.client.headers["Authorization"] = "Bearer none"
        yield served


def create(served, given="Hi", **fields):
    return served.sdk.responses.create(model=MODEL, input=given, **fields)


def post(served, **body):
    return served.client.post("/v1/responses", json={"input": "Hi"} | body)


def prompt_of(served, given, **fields):
    with writing(served, "") as prompts:
        create(served, given, **fields)
    return prompts[0]


def asked(city):
    return {"type": "function_call", "call_id": city[0], "name": "weather", "arguments": json.dumps({"city": city})}


def result(call_id, output):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def without_ids(response):
    items = [{name: value for name, value in item.items() if not name.endswith("id")} for item in response["output"]]
    return items, response["status"], response["incomplete_details"], response["usage"]["output_tokens"]


@pytest.mark.parametrize(
    ("text", "limit", "kinds", "status"),
    [
        ("Hello 🦩", None, ["message"], "completed"),
        ("", None, ["message"], "completed"),
        (TURN, None, ["reasoning", "message", "function_call", "function_call"], "completed"),
        (TURN, 10, ["reasoning"], "incomplete"),
        (CALL, 50, ["function_call"], "incomplete"),
    ],
)
def test_a_stream_is_the_plain_response_in_the_sdks_own_types(served, text, limit, kinds, status):
    with writing(served, text):
        plain = post(served, tools=TOOLS, max_output_tokens=limit).json()
        events = named_events(post(served, tools=TOOLS, max_output_tokens=limit, stream=True).text)
    Response.model_validate(plain, strict=True)
    assert ([item["type"] for item in plain["output"]], plain["status"]) == (kinds, status)
    assert [EVENT.validate_python(event, strict=True).sequence_number for event in events] == list(range(len(events)))
    assert without_ids(events[-1]["response"]) == without_ids(plain)
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        whole = item["arguments"] if "arguments" in item else item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == whole
        assert own[-1]["item"] == item and {event.get("item_id", item["id"]) for event in own} == {item["id"]}


def test_events_come_in_the_protocols_order_and_the_sdk_gathers_them(served):
    with (
        writing(served, f"<think>Hm.</think>So.{CALL}"),
        served.sdk.responses.stream(model=MODEL, input="Hi", tools=TOOLS) as stream,
    ):
        names = [name.removeprefix("response.") for name, _ in itertools.groupby(event.type for event in stream)]
        response = stream.get_final_response()

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return "content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    middle = [*item(*part("reasoning_text")), *item(*part("output_text")), *call]
    assert names == ["created", "in_progress", *middle, "completed"]
    assert (response.output[0].content[0].text, response.output_text) == ("Hm.", "So.")
    assert response.output[2].parsed_arguments == {"city": "Zürich"}
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_response_has_the_text_usage_and_log_probabilities_of_the_same_chat(served):
    chat = served.sdk.chat.completions.create(
        model=MODEL,
        messages=[{"role": "system", "content": "Be brief."}, *HI],
        seed=3,
        max_tokens=20,
        temperature=0.7,
        logprobs=True,
        top_logprobs=2,
    )
    fields = {"max_output_tokens": 20, "temperature": 0.7, "top_logprobs": 2, "extra_body": {"seed": 3}}
    response = create(served, instructions="Be brief.", **fields)
    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.total_tokens) == (
        chat.usage.prompt_tokens,
        chat.usage.total_tokens,
    )
    assert [each.token for each in response.output[0].content[0].logprobs] == [
        each.token for each in chat.choices[0].logprobs.content
    ]
    counted = served.sdk.responses.input_tokens.count(model=MODEL, input="Hi", instructions="Be brief.")
    assert counted.input_tokens == chat.usage.prompt_tokens


def test_a_turn_sent_back_by_items_by_references_or_by_its_id_gives_the_prompt_of_the_same_chat(served):
    with writing(served, TURN):
        first = create(served, tools=TOOLS, instructions="For the first turn only.")
    calls = first.output[2:]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    turn = {"role": "assistant", "reasoning_content": "Hm, é.", "content": "Let me see."}
    turn["tool_calls"] = [{"id": c.call_id, "function": {"name": "weather", "arguments": ARGUMENTS}} for c in calls]
    messages = [*HI, turn, *({"role": "tool", "tool_call_id": c.call_id, "content": "Sunny"} for c in calls)]
    with writing(served, "Fine.") as prompts:
        tools = [{"type": "function", "function": FUNCTION}]
        served.sdk.chat.completions.create(model=MODEL, messages=messages, tools=tools)
        create(served, [*HI, *first.output, *results], tools=TOOLS)
        create(served, [*HI, *references, *results], tools=TOOLS)
        second = create(served, results, tools=TOOLS, previous_response_id=first.id)
        create(served, "Thanks", tools=TOOLS, previous_response_id=second.id)
    assert prompts[:4] == [prompts[0]] * 4 and TURN in prompts[0]
    assert prompts[4].startswith(prompts[0] + "Fine.") and "Thanks" in prompts[4]
    assert second.usage.input_tokens_details.cached_tokens > second.usage.input_tokens - 32


def test_history_from_elsewhere_is_accepted_and_no_text_is_dropped(served):
    items = [
        {
            "role": "developer",
            "content": [{"type": "input_text", "text": "one"}, {"type": "input_text", "text": "two"}],
        },
        {"type": "message", "role": "user", "content": "three"},
        {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": "four"}],
            "encrypted_content": "x",
        },
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "five"}},
        {"type": "function_call", "call_id": "c", "name": "gone", "arguments": '{"six":'},
        {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "seven"}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "eight"}]},
        {"role": "user", "content": "nine"},
    ]
    with writing(served, "") as prompts:
        create(served, items)
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    assert sorted(words, key=prompts[0].index) == words


def test_results_are_paired_with_their_calls_by_id(served):
    history, paris, cairo = [*HI, asked("Paris"), asked("Cairo")], result("P", "5 C"), result("C", "35 C")
    assert prompt_of(served, [*history, cairo, paris]) == prompt_of(served, [*history, paris, cairo])
    with pytest.raises(openai.BadRequestError, match=r"No tool output found for function call P\."):
        create(served, [*history, cairo])
    with pytest.raises(openai.BadRequestError, match=r"No tool call found for function call output with call_id R\."):
        create(served, [*history, paris, cairo, result("R", "")])


def test_the_model_is_told_that_a_picture_in_a_result_was_left_out(served):
    output = [{"type": "input_text", "text": "Here."}, {"type": "input_image", "image_url": "data:image/png,iVBOR"}]
    seen = prompt_of(served, [*HI, asked("Paris"), result("P", output)]).partition("tool:")[2]
    assert "Here." in seen and "picture" in seen and "iVBOR" not in seen


def test_a_hosted_tool_is_not_shown_and_the_answer_says_so(served):
    tools = [*TOOLS, {"type": "web_search", "external_web_access": False}]
    assert prompt_of(served, "Hi", tools=tools) == prompt_of(served, "Hi", tools=TOOLS)
    assert "web_search" in create(served, tools=tools, max_output_tokens=1).warnings[0]


def test_an_input_of_many_times_the_context_is_counted(served):
    short, far = (served.sdk.responses.input_tokens.count(model=MODEL, input="a" * n) for n in (1, 100_001))
    assert far.input_tokens == short.input_tokens + 100_000  # a token is a byte


def test_a_stored_response_is_its_keys_alone_and_one_that_is_gone_gets_the_protocols_error(served):
    kept, unkept = create(served, max_output_tokens=2), create(served, max_output_tokens=2, store=False)
    assert served.sdk.responses.retrieve(kept.id) == kept
    other = served.sdk.with_options(api_key="other")
    for sdk, name in [(other, kept.id), (served.sdk, unkept.id)]:
        with pytest.raises(openai.BadRequestError, match="Previous response with id") as raised:
            sdk.responses.create(model=MODEL, input="Hi", previous_response_id=name)
        assert (raised.value.param, raised.value.code) == ("previous_response_id", "previous_response_not_found")
        for ask in (sdk.responses.retrieve, sdk.responses.delete):
            with pytest.raises(openai.NotFoundError):
                ask(name)
    with pytest.raises(openai.NotFoundError, match="Item with id"):
        other.responses.create(model=MODEL, input=[{"type": "item_reference", "id": kept.output[0].id}])
    served.sdk.responses.delete(kept.id)
    assert post(served, previous_response_id=kept.id).status_code == 400


def test_the_store_is_bounded_and_a_busy_key_pushes_out_only_its_own():
    entry = Stored(b"r" * 500, b"h" * 500, {})
    store = Store(5 * entry.size)
    store.put("quiet", "first", entry)
    for number in range(20):
        store.put("busy", str(number), entry)
        assert store.get("busy", "0")
    assert store.get("quiet", "first")
    assert [number for number in range(20) if store.get("busy", str(number))] == [0, 17, 18, 19]


def test_the_sdk_parses_a_typed_output_and_a_forced_call(served):
    class Order(pydantic.BaseModel):
        status: Literal["open", "paid"]
        count: Annotated[int, pydantic.Field(ge=1, le=9)]

    quick = {"model": MODEL, "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(served.sdk.responses.parse(text_format=Order, **quick).output_parsed, Order)
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    for choice in ("required", {"type": "function", "name": "weather"}, allowed):
        [call] = served.sdk.responses.create(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **quick).output
        assert call.name == "weather" and json.loads(call.arguments)["city"] in ("Rome", "Zürich")


def test_a_limit_past_the_context_ends_with_it_and_a_longer_input_is_an_overflow(served):
    response = post(served, input="a" * 990, max_output_tokens=32_000, logit_bias={END: -100}).json()
    assert (response["usage"]["total_tokens"], response["status"]) == (1024, "incomplete")
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as raised:
        create(served, "a" * 1100)
    assert (raised.value.param, raised.value.code) == ("input", "context_length_exceeded")


def test_a_stream_that_fails_ends_with_the_protocols_events_and_the_sdk_raises(served):
    with braked(served):
        events = named_events(post(served, stream=True, timeout=0.3).text)
        with pytest.raises(openai.APIError, match="deadline"):
            list(create(served, stream=True, extra_body={"timeout": 0.3}))
    names = [EVENT.validate_python(event).type for event in events]
    assert names == ["response.created", "response.in_progress", "error", "response.failed"]


def test_a_silent_stream_gets_events_since_codex_does_not_count_comments(served, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.02)
    with ExitStack() as stack, writing(served, "Hello"):
        with braked(served):
            stream = stack.enter_context(
                served.sdk.responses.stream(model=MODEL, input="Hi", extra_body={"timeout": 60})
            )
            events = list(itertools.islice(stream, 4))
        events += stream
    assert [event.type for event in events[:4]] == ["response.created", *3 * ["response.in_progress"]]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output_text == "Hello"


def test_null_in_every_field_of_the_sdk_and_hints_change_nothing(served):
    body = {"input": "Hi", "seed": 1, "max_output_tokens": 8}
    nulls = dict.fromkeys(get_type_hints(response_create_params.ResponseCreateParamsBase))
    hints = {"include": ["reasoning.encrypted_content"], "truncation": "disabled", "background": False, "tools": []}
    hints |= {"text": {"format": {"type": "text"}, "verbosity": "low"}, "reasoning": {"summary": "auto"}, "user": "a"}
    first, *rest = [without_ids(post(served, **extra | body).json()) for extra in ({}, nulls, hints)]
    assert rest == [first] * 2


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tools": [*TOOLS, {"type": "local_shell"}]}, "not 'local_shell'"),
        ({"tool_choice": "required", "tools": [{"type": "web_search"}]}, "forces 'web_search'"),
        ({"input": [{"role": "assistant", "content": "a"}, {"role": "user", "content": []}]}, "input[1].content: is"),
        ({"input": [{"role": "user", "content": "a", "weight": 2}]}, "input[0].weight: is not a field"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0].name"),
        ({"tool_choice": {"type": "file_search"}, "tools": TOOLS}, "file_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]: a part of type"),
        ({"input": [{"type": "compaction"}]}, "compaction"),
        ({"input": [{"role": "tool", "content": "a"}]}, "role"),
        ({"input": []}, "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "pony"}}}}, "type"),
        ({"reasoning": {"effort": "some"}}, "minimal"),
        ({"max_output_tokens": -1}, "from 0"),
        ({"background": True}, "not supported"),
        ({"conversation": "conv_1"}, "not supported"),
        ({"messages": HI}, "not a field"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(served, fields, problem):
    response = post(served, **fields, stream=True)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["param"].partition(".")[0] == next(iter(fields)) and problem in error["message"]
