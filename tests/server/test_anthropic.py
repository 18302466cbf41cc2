"""Anthropic's Messages API, checked against its SDK's own types and against chat completions."""

from itertools import islice
from typing import Literal, get_type_hints

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from anthropic.types.beta.message_create_params import MessageCreateParamsBase

from tests.server.sdk import HI, MODEL, THINKING_TEMPLATE, named_events, serving_sdk, writing
from tests.server.watching import braked
from tests.tiny import END
from tokenloom.server import responses

CITY = {"type": "object", "properties": {"city": {"enum": ["Rome", "Zürich"]}}, "required": ["city"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "description": "Today's.", "input_schema": CITY} | CACHED]
WEB = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Zürich"}}</tool_call>'
TURN = f"<think>Hm, é.</think>Let me see.{CALL}{CALL}"
BODY = {"model": MODEL, "messages": HI, "max_tokens": 300}
LETTERS = {str(token): 100 for token in range(64, 90)}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBOR"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama, {"api_key": "none"}, chat_template=THINKING_TEMPLATE) as served:
        served.client.headers["x-api-key"] = "none"
        options = {"max_retries": 0, "timeout": 120, "http_client": anthropic.DefaultHttpxClient(trust_env=False)}
        with anthropic.Anthropic(base_url=served.url, api_key="none", **options) as served.anthropic:
            yield served


def create(served, **fields):
    return served.anthropic.messages.create(**BODY | fields)


def post(served, **body):
    return served.client.post("/v1/messages", json=BODY | body)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def asked(*cities):
    calls = [{"type": "tool_use", "id": city[0], "name": "weather", "input": {"city": city}} for city in cities]
    return {"role": "assistant", "content": calls}


def result(call_id, content=None, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content} | fields


def prompt_of(served, *messages, **fields):
    with writing(served, "") as prompts:
        create(served, messages=list(messages), **fields)
    return prompts[0]


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


def answer(served, **fields):
    """A message, which must be the same plain and as the SDK gathers a stream."""
    plain = create(served, **fields)
    with served.anthropic.messages.stream(**BODY | fields) as stream:
        assert gist(stream.get_final_message()) == gist(plain)
    return plain


@pytest.mark.parametrize(
    ("text", "limit", "kinds", "reason"),
    [
        ("Hello 🦩", 300, ["text"], "end_turn"),
        ("", 300, [], "end_turn"),
        (TURN, 300, ["thinking", "text", "tool_use", "tool_use"], "tool_use"),
        (TURN, 10, ["thinking"], "max_tokens"),
        (CALL, 56, ["tool_use"], "max_tokens"),
    ],
)
def test_a_stream_is_the_plain_message_in_the_sdks_own_types(served, text, limit, kinds, reason):
    fields = {"tools": TOOLS, "max_tokens": limit}
    with writing(served, text):
        message = answer(served, **fields)
        Message.model_validate(post(served, **fields).json(), strict=True)
        events = named_events(post(served, **fields, stream=True).text)
    assert ([block.type for block in message.content], message.stop_reason) == (kinds, reason)
    outline = [(EVENT.validate_python(e, strict=True).type, e.get("index")) for e in events]
    blocks = [(f"content_block_{edge}", index) for index in range(len(kinds)) for edge in ("start", "stop")]
    expected = [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert [each for each in outline if each[0] != "content_block_delta"] == expected


def test_a_message_has_the_text_and_usage_of_the_same_chat(served):
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    chat = served.sdk.chat.completions.create(model=MODEL, messages=messages, seed=3, max_tokens=20, temperature=0.7)
    system = [{"type": "text", "text": "Be brief."} | CACHED]
    hints = {"metadata": {"user_id": "a"}, "service_tier": "auto"} | CACHED
    message = answer(served, system=system, max_tokens=20, extra_body={"seed": 3, "temperature": 0.7}, **hints)
    assert (message.content[0].text, message.usage.output_tokens) == (chat.choices[0].message.content, 20)
    counted = served.anthropic.messages.count_tokens(model=MODEL, messages=HI, system="Be brief.")
    assert counted.input_tokens == prompt_tokens(message) == chat.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens > 0 and message._request_id


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_turn_sent_back_gives_the_prompt_of_the_same_chat_and_hits_the_cache(served, display):
    with writing(served, TURN):
        first = answer(served, tools=TOOLS, thinking={"type": "adaptive", "display": display})
    thinking, _, *calls = first.content
    assert thinking.thinking == ("" if display == "omitted" else "Hm, é.") and calls[0].input == {"city": "Zürich"}
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]
    history = [*HI, {"role": "assistant", "content": first.content}]
    history += [{"role": "user", "content": [*results, {"type": "text", "text": "Well?"}]}]
    turn = {"role": "assistant", "reasoning_content": "Hm, é.", "content": "Let me see."}
    turn["tool_calls"] = [{"id": c.id, "function": {"name": "weather", "arguments": c.input}} for c in calls]
    messages = [*HI, turn, *({"role": "tool", "tool_call_id": c.id, "content": "Sunny"} for c in calls)]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}]
    with writing(served, "Fine.") as prompts:
        second = create(served, messages=history, tools=TOOLS)
        served.sdk.chat.completions.create(
            model=MODEL, messages=[*messages, {"role": "user", "content": "Well?"}], tools=tools
        )
    assert prompts[0] == prompts[1] and TURN in prompts[0]
    assert second.usage.cache_read_input_tokens > prompt_tokens(first) + first.usage.output_tokens - 17


def test_history_from_elsewhere_is_accepted_and_no_text_is_dropped(served):
    document = {
        "type": "document",
        "title": "two",
        "source": {"type": "text", "media_type": "text/plain", "data": "three"},
    }
    found = {"type": "search_result", "title": "six", "source": "seven", "content": [{"type": "text", "text": "eight"}]}
    searched = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "four"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"title": "five"}]}
    called = {"type": "tool_use", "id": "t", "name": "lost", "input": {}}
    messages = [
        {"role": "user", "content": "one"},
        {"role": "user", "content": [document]},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, searched, result, called]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "t", "content": [found], "is_error": True}],
        },
    ]
    with writing(served, "") as prompts:
        create(served, messages=messages)
    words = ["one", "two", "three", "four", "five", "six", "seven", "eight"]
    assert sorted(words, key=prompts[0].rindex) == words and prompts[0].count("user:") == 1


def test_results_are_paired_with_their_calls_by_id(served):
    history, paris, cairo = [*HI, asked("Paris", "Cairo")], result("P", "5 C"), result("C", "35 C")
    assert prompt_of(served, *history, user(cairo, paris)) == prompt_of(served, *history, user(paris, cairo))
    with pytest.raises(
        anthropic.BadRequestError, match=r"messages\.1: `tool_use` ids were found without .* after: P\."
    ):
        prompt_of(served, *history, user(cairo))
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.2\.content\.1: unexpected `tool_use_id` .*: R\."):
        served.anthropic.messages.count_tokens(model=MODEL, messages=[*history, user(paris, result("R"), cairo)])


def test_the_model_is_told_of_a_failure_and_of_a_picture_in_a_result(served):
    results = user(result("P", is_error=True), result("C", [PICTURE]))
    failed, seen = prompt_of(served, *HI, asked("Paris", "Cairo"), results).split("tool:")[1:]
    assert "failed" in failed and "failed" not in seen
    assert "picture" in seen and "iVBOR" not in seen


def test_a_system_message_is_cleared_by_the_next_user_message_only_if_it_asks_for_that(served):
    def system(text, **fields):
        return {"role": "system", "content": text} | fields

    brief = {"clear_at": "next_user_message"}
    messages = [*HI, system("ONE", **brief), system("TWO"), {"role": "assistant", "content": "a"}, *HI]
    prompt = prompt_of(served, *messages, system("THREE", **brief))
    assert [word for word in ("ONE", "TWO", "THREE") if word in prompt] == ["TWO", "THREE"]


def test_context_management_clears_old_results_and_says_how_much(served):
    turns = [message for city in "ABC" for message in (asked(city), user(result(city, 100 * city)))]
    uses = {"type": "tool_uses", "value": 1}
    edits = {"edits": [{"type": "clear_tool_uses_20250919", "trigger": uses, "keep": uses}]}
    messages, body = served.anthropic.beta.messages, {"model": MODEL, "messages": [*HI, *turns]}
    with writing(served, "") as prompts:
        message = messages.create(**body, max_tokens=1, context_management=edits)
    assert [city for city in "ABC" if 100 * city in prompts[0]] == ["C"]
    whole, counted = messages.count_tokens(**body).input_tokens, messages.count_tokens(**body, context_management=edits)
    [edit] = message.context_management.applied_edits
    assert (edit.cleared_tool_uses, edit.cleared_input_tokens) == (2, whole - prompt_tokens(message))
    assert (counted.input_tokens, counted.context_management.original_input_tokens) == (prompt_tokens(message), whole)


def test_a_request_in_claude_code_s_shape_is_served_and_its_billing_header_leaves_the_cache_whole(served):
    def turn(stamp, *more):
        header = f"x-anthropic-billing-header: cc_version=2.1.101.e51; cc_entrypoint=cli; cch={stamp};"
        cached = {"cache_control": {"type": "ephemeral", "ttl": "1h", "scope": "global"}}
        schema = CITY | {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False}
        tool = {"name": "weather", "input_schema": schema, "input_examples": [{"city": "Rome"}]}
        return served.anthropic.beta.messages.create(
            model=MODEL,
            max_tokens=32_000,
            betas=["claude-code-20250219", "interleaved-thinking-2025-05-14"],
            system=[{"type": "text", "text": header}, {"type": "text", "text": "You write code."} | cached],
            messages=[user({"type": "text", "text": "Hi"} | cached), *more],
            tools=[tool | {"eager_input_streaming": True}, tool | {"name": "later", "defer_loading": True}, WEB],
            thinking={"type": "enabled", "budget_tokens": 31_999},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
            metadata={"user_id": stamp},
        )

    with writing(served, f"<think>Hm.</think>{CALL}") as prompts:
        first = turn("a5145")
        second = turn(
            "0bc9e", {"role": "assistant", "content": first.content}, user(result(first.content[1].id, "Sun"))
        )
    assert "system:You write code." in prompts[0] and not any(word in prompts[0] for word in ("cch", "later", "web_"))
    assert second.usage.cache_read_input_tokens > prompt_tokens(first)
    assert "web_search" in first.warnings[0]


def test_a_prompt_of_many_times_the_context_is_counted_and_refused_with_its_true_count(served):
    far = {"messages": [{"role": "user", "content": "Hi" + "a" * 100_000}]}
    count, short = (served.anthropic.messages.count_tokens(**{"model": MODEL} | m) for m in (far, {"messages": HI}))
    assert count.input_tokens == short.input_tokens + 100_000  # a token is a byte
    with pytest.raises(anthropic.BadRequestError, match=f"too long: {count.input_tokens} tokens > 1024 maximum"):
        create(served, **far)


def test_every_one_of_many_thinking_blocks_is_read(served):
    def count(thoughts):
        said = [*({"type": "thinking", "thinking": text} for text in thoughts), {"type": "text", "text": "So."}]
        body = {"messages": [*HI, {"role": "assistant", "content": said}, *HI]}
        return served.client.post("/v1/messages/count_tokens", json=body).json()["input_tokens"]

    assert count(30_000 * "a") == count(["\n\n".join(30_000 * "a")]) > 30_000


def test_an_answer_goes_on_with_the_assistants_last_message(served):
    with writing(served, " is 4") as prompts:
        message = create(served, messages=[*HI, {"role": "assistant", "content": "The sum"}])
    assert prompts[0].endswith("assistant:The sum") and message.content[0].text == " is 4"


def test_a_stop_sequence_ends_the_answer_and_is_named(served):
    fields = {"max_tokens": 40, "extra_body": {"seed": 1, "logit_bias": LETTERS}}
    whole = create(served, **fields).content[0].text
    message = answer(served, stop_sequences=["!!", whole[20:25]], **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        whole[:20],
        "stop_sequence",
        whole[20:25],
    )


def test_the_sdk_gets_a_typed_output_and_a_forced_call(served):
    class Order(pydantic.BaseModel):
        paid: bool
        status: Literal["open", "closed"]

    quick = {"thinking": {"type": "disabled"}, "extra_body": {"seed": 0}}
    assert isinstance(served.anthropic.messages.parse(output_format=Order, **BODY, **quick).parsed_output, Order)
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        message = answer(served, tools=TOOLS, tool_choice=choice, **quick)
        [call] = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather") and call.input["city"] in ("Rome", "Zürich")


def test_a_limit_past_the_context_ends_with_it_and_a_longer_prompt_gets_the_protocols_words(served):
    nearly = [{"role": "user", "content": "a" * 990}]
    message = create(served, messages=nearly, max_tokens=32_000, extra_body={"logit_bias": {END: -100}})
    assert prompt_tokens(message) + message.usage.output_tokens == 1024
    assert message.stop_reason == "model_context_window_exceeded"
    over = [{"role": "user", "content": "a" * 1100}]
    count = served.anthropic.messages.count_tokens(model=MODEL, messages=over).input_tokens
    with pytest.raises(anthropic.BadRequestError, match=f"prompt is too long: {count} tokens > 1024 maximum"):
        create(served, messages=over)


def test_errors_have_the_protocols_shape_before_a_stream_and_in_one(served):
    with braked(served):
        failures = [
            served.client.post("/v1/messages", json=BODY, headers={"x-api-key": "wrong"}),
            served.client.post("/v1/messages", content=b"{"),
            served.client.post("/v1/messages/batches", json={}),
            post(served, model="other"),
            post(served, timeout=0.05),
        ]
        with pytest.raises(anthropic.APIStatusError, match="deadline"):
            list(create(served, stream=True, extra_body={"timeout": 0.3}))
    assert [(each.status_code, ErrorResponse.model_validate(each.json()).error.type) for each in failures] == [
        (401, "authentication_error"),
        (400, "invalid_request_error"),
        (404, "not_found_error"),
        (404, "not_found_error"),
        (408, "timeout_error"),
    ]


def test_a_silent_stream_begins_and_gets_pings(served, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.02)
    with braked(served), served.client.stream("POST", "/v1/messages", json=BODY | {"stream": True}) as stream:
        assert list(islice(stream.iter_lines(), 0, 9, 3)) == ["event: message_start", "event: ping", "event: ping"]


def test_the_sdks_tool_runner_is_refused_a_thread_and_goes_on_without_one(served):
    def weather(city: str) -> str:
        """Today's."""
        return f"Sunny in {city}"

    runner = served.anthropic.beta.messages.tool_runner(**BODY, tools=[anthropic.beta_tool(weather)], max_iterations=2)
    with writing(served, CALL) as prompts:
        runner.until_done()
    assert len(prompts) == 2 and "Sunny in Zürich" in prompts[1]


def test_null_in_every_field_of_the_sdk_changes_nothing(served):
    body = BODY | {"seed": 1, "max_tokens": 8}
    nulls = dict.fromkeys(get_type_hints(MessageCreateParamsBase))
    assert post(served, **nulls | body).json()["content"] == post(served, **body).json()["content"]


def test_the_sdk_lists_the_model(served):
    [model] = served.anthropic.models.list()
    assert ModelInfo.model_validate(model.to_dict()).id == MODEL


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type: a tool of type 'bash_20250124'"),
        ({"tool_choice": {"type": "tool", "name": "web_search"}, "tools": [*TOOLS, WEB]}, "forces 'web_search'"),
        ({"tool_choice": {"type": "any"}, "tools": [WEB]}, "forces 'web_search'"),
        ({"messages": [*HI, {"role": "assistant", "content": "a"}, user()]}, "messages[2].content: is empty"),
        ({"messages": [user({"type": "text", "text": "a", "weight": 2})]}, "content[0].weight: is not a field"),
        ({"tools": [{"name": "f"}]}, "input_schema"),
        ({"tool_choice": {"type": "tool", "name": "other"}, "tools": TOOLS}, "one of the tools"),
        ({"messages": [{"role": "user", "content": [PICTURE]}]}, "messages[0].content[0]: this block"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]: 'role' must be one of"),
        ({"messages": []}, "at least one"),
        ({"max_tokens": None}, "an integer"),
        ({"stop_sequences": [""]}, "empty"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "pony"}}}}, "type"),
        ({"mcp_servers": [{"type": "url"}]}, "not supported"),
        ({"n": 2}, "not a field"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(served, fields, problem):
    response = post(served, **fields, stream=True)
    assert response.status_code == 400, response.text
    message = response.json()["error"]["message"]
    assert message.startswith(next(iter(fields))) and problem in message
