"""Tool calls and reasoning in chat completions, through OpenAI's SDK."""

import json
import re
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.server.sdk import HI, MODEL, THINKING_TEMPLATE, events, post, refusal, serving_sdk, writing

SCHEMAS = {
    "weather": {
        "$id": "urn:weather",
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 6}, "const": {"$ref": "#/$defs/Unit"}},
        "required": ["city", "const"],
        "$defs": {"Unit": {"enum": ["C", '"}]\\', {"$ref": "#/data"}]}},
    },
    "mesuré": {
        "properties": {"unit": {"$ref": "#/$defs/Unit"}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
        "required": ["unit", "next"],
        "$defs": {"Unit": {"enum": [1, 2]}},
    },
    "now": None,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
ECHO = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"text": {"type": "string"}}}}}]
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich", "const": "C"}}\n</tool_call>'
NOW = '<tool_call>{"name":"now","arguments":{}}</tool_call>'
COMPACT = {"json_whitespace": "compact"}
ZURICH = ("weather", '{"city": "Zürich", "const": "C"}')


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama) as served:
        yield served


def answers(served, **fields):
    """Each choice's content, calls and finish reason, which must be the same plain and as the SDK gathers a stream."""

    def gist(choice):
        calls = choice.message.tool_calls or []
        assert len({call.id for call in calls}) == len(calls) and all(call.type == "function" for call in calls)
        return choice.message.content, [(c.function.name, c.function.arguments) for c in calls], choice.finish_reason

    fields = {"model": MODEL, "messages": HI, "tools": TOOLS, "seed": 0} | fields
    plain = [gist(choice) for choice in served.sdk.chat.completions.create(**fields).choices]
    with served.sdk.chat.completions.stream(**fields) as stream:
        assert [gist(choice) for choice in stream.until_done().current_completion_snapshot.choices] == plain
    return plain


def check(name, arguments):
    schema = SCHEMAS[name] or {"properties": {}}
    jsonschema.validate(json.loads(arguments), schema | {"type": "object", "additionalProperties": False})


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_named_tool_is_called_once_with_arguments_that_fit(served, name):
    for content, [call], reason in answers(served, tool_choice=named(name), n=4):
        assert (content, call[0], reason) == (None, name, "tool_calls")
        check(*call)


def test_required_calls_fit_their_own_tools_schemas(served):
    choices = answers(served, tool_choice="required", n=16, extra_body={"finish_match": True})
    assert {(content, reason) for content, _, reason in choices} == {(None, "tool_calls")}
    assert {name for _, calls, _ in choices for name, _ in calls} == set(SCHEMAS)
    assert min(len(calls) for _, calls, _ in choices) == 1 < max(len(calls) for _, calls, _ in choices)
    for _, calls, _ in choices:
        for call in calls:
            check(*call)


def test_required_can_be_held_to_one_call_and_to_some_tools(served):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("now")]}}
    choices = answers(served, tool_choice=allowed, parallel_tool_calls=False, n=8, extra_body=COMPACT)
    assert choices == [(None, [("now", "{}")], "tool_calls")] * 8


@pytest.mark.parametrize("tool_choice", ["auto", "required", named("f")])
def test_a_call_that_the_budget_cuts_off_reports_length_and_can_be_sent_back(served, tool_choice):
    begun = '{"text": "' + "long " * 9
    written = '<tool_call>{"name": "f", "arguments": ' + begun
    fields = {"tools": ECHO, "tool_choice": tool_choice, "max_tokens": len(written)}
    with writing(served, written):
        assert answers(served, **fields) == [(None, [("f", begun)], "length")]
        cut = served.sdk.chat.completions.create(model=MODEL, messages=HI, **fields).choices[0].message
    history = [*HI, cut, {"role": "tool", "tool_call_id": cut.tool_calls[0].id, "content": "Bad JSON"}]
    with writing(served, "Sorry.") as prompts:
        assert answers(served, messages=history) == [("Sorry.", [], "stop")]
    assert "long " * 9 in prompts[0]


def test_the_sdk_parses_a_forced_call_and_can_send_it_back_with_its_result(served):
    class Query(pydantic.BaseModel):
        table: Literal["orders", "users"]
        limit: Annotated[int, pydantic.Field(ge=1, le=50)]

    fields = {"model": MODEL, "tools": [openai.pydantic_function_tool(Query)]}
    first = served.sdk.chat.completions.parse(messages=HI, tool_choice=named("Query"), **fields)
    [call] = (message := first.choices[0].message).tool_calls
    assert isinstance(call.function.parsed_arguments, Query)
    history = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "3 rows"}]
    with writing(served, "") as prompts:
        served.sdk.chat.completions.create(messages=history, **fields)
    assert f'"limit": {call.function.parsed_arguments.limit}' in prompts[0] and "tool: 3 rows" in prompts[0]


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        (WEATHER, None, [ZURICH]),
        (f"Let me see.\n\n{WEATHER}\n{NOW}\n", "Let me see.", [ZURICH, ("now", "{}")]),
        ("", "", []),
        (" 1 < 2 <tool_ \n", " 1 < 2 <tool_ \n", []),
    ],
)
@pytest.mark.parametrize("strict", [None, True])
def test_under_auto_the_model_writes_text_or_calls_as_it_likes(served, strict, written, content, calls):
    tools = [each | {"function": each["function"] | {"strict": strict}} for each in TOOLS]
    with writing(served, written):
        assert answers(served, tools=tools) == [(content, calls, "tool_calls" if calls else "stop")]


@pytest.mark.parametrize(
    "written", [WEATHER.replace("weather", "rm"), WEATHER.replace('"C"', "7"), WEATHER[:40], "<tool_call>[1]"]
)
def test_under_auto_a_call_that_has_opened_is_never_malformed(served, written):
    with writing(served, written):
        [(content, calls, reason)] = answers(served, max_tokens=200, extra_body={"finish_match": True})
    assert (content, reason) == (None, "tool_calls") and calls
    for call in calls:
        check(*call)


def test_without_parallel_calls_the_turn_ends_after_one_whole_call_whatever_its_arguments_hold(served):
    arguments = '{"text": "x</tool_call>y"}'
    with writing(served, f'<tool_call>{{"name": "f", "arguments": {arguments}}}</tool_call>' * 2):
        assert answers(served, tools=ECHO) == [(None, [("f", arguments)] * 2, "tool_calls")]
        assert answers(served, tools=ECHO, parallel_tool_calls=False) == [(None, [("f", arguments)], "tool_calls")]


def test_under_none_no_call_is_written_even_as_text(served):
    with writing(served, f"So: {NOW}"):
        [(content, calls, _)] = answers(served, tool_choice="none", max_tokens=30)
    assert content.startswith("So: ") and "<tool_call>" not in content and not calls


def test_beside_a_format_the_answer_is_calls_or_content_that_fits(served):
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [{"n": 1}]}}}
    with writing(served, NOW):
        assert answers(served, response_format=form) == [(None, [("now", "{}")], "tool_calls")]
    for written in ("Hello", '{"n": 2}'):
        with writing(served, written):
            [(content, calls, reason)] = answers(served, response_format=form)
        assert (json.loads(content), calls, reason) == ({"n": 1}, [], "stop")


def test_a_stop_string_ends_text_and_never_cuts_a_call(served):
    with writing(served, f"Oh Zürich! {WEATHER}"):
        assert answers(served, stop="rich") == [("Oh Zü", [], "stop")]
    with writing(served, f"Oh! {WEATHER}"):
        assert answers(served, stop="rich") == [("Oh!", [ZURICH], "tool_calls")]


def test_reasoning_has_its_own_field_a_budget_and_a_way_back(tiny_llama):
    def message(**fields):
        answer = served.sdk.chat.completions.create(**{"model": MODEL, "messages": HI} | fields)
        return answer.choices[0].message, answer.usage.completion_tokens_details.reasoning_tokens

    with serving_sdk(tiny_llama, chat_template=THINKING_TEMPLATE) as served:
        with writing(served, f"<think>Or <tool_call>?</think>{NOW}"):
            called, _ = message(tools=TOOLS)
            deltas = [chunk["choices"][0]["delta"] for chunk in events(served, {"messages": HI, "tools": TOOLS})]
        assert (called.reasoning_content, called.tool_calls[0].function.name) == ("Or <tool_call>?", "now")
        assert "".join(delta.get("reasoning_content", "") for delta in deltas) == called.reasoning_content
        with writing(served, "<think>12345Done") as prompts:
            result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "noon"}
            spent, count = message(messages=[*HI, called, result], extra_body={"thinking_token_budget": 5})
        assert (spent.reasoning_content, spent.content, count) == ("12345", "Done", 5)
        assert "<think>Or <tool_call>?</think>" in prompts[0]
        with writing(served, "Done") as prompts:
            assert message(reasoning_effort="none")[0].content == "Done"
        assert prompts[0].endswith("<think></think>")


def test_a_template_that_cannot_show_tools_refuses_auto_and_serves_a_forced_call(tiny_llama, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    with serving_sdk(tiny_llama, chat_template=str(template)) as served:
        param, message = refusal(served, {"messages": HI, "tools": TOOLS})
        assert param == "tool_choice" and "cannot show tools" in message
        assert answers(served, tool_choice=named("now"), extra_body=COMPACT) == [(None, [("now", "{}")], "tool_calls")]


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tools": [{"type": "web_search"}]}, "tool 0 must be"),
        ({"tools": tool(name='a"b')}, "name of 1 to 128"),
        ({"tools": tool() * 2}, "two tools"),
        ({"tools": tool() * 129}, "at most 128"),
        ({"tools": tool(parameters=[])}, "JSON Schema"),
        ({"tools": tool(strict=True, parameters={"properties": {"a": {"$ref": "other.json"}}})}, "f is strict"),
        ({"tools": tool(parameters={"type": "string"}), "tool_choice": "required"}, "type object"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any", "tools": tool()}, "must be none"),
        ({"tool_choice": named("g"), "tools": tool()}, "one of the tools"),
        ({"regex": "a", "tools": tool(), "tool_choice": "required"}, "combined with tools"),
    ],
)
def test_tools_that_cannot_be_served_are_refused_by_name(served, fields, problem):
    param, message = refusal(served, {"messages": HI} | fields)
    assert param == next(iter(fields)) and problem in message


def custom(name, **fields):
    return {"type": "custom", "custom": {"name": name} | fields}


def custom_calls(served, **fields):
    """Each call's type, name and input, which must be the same plain and as the SDK gathers a stream."""

    def gist(choice):
        calls = [(call["type"], call[call["type"]]) for call in choice.message.to_dict(warnings=False)["tool_calls"]]
        return [(kind, call["name"], call["input" if kind == "custom" else "arguments"]) for kind, call in calls]

    fields = {"model": MODEL, "messages": HI, "seed": 0} | fields
    plain = gist(served.sdk.chat.completions.create(**fields).choices[0])
    with served.sdk.chat.completions.stream(**fields) as stream:
        assert gist(stream.until_done().current_completion_snapshot.choices[0]) == plain
    return plain


def test_a_custom_tool_s_input_comes_back_as_text_beside_a_function_s_arguments_and_can_be_sent_again(served):
    code, tools = 'print("é\\n")\n', [custom("python", description="Runs code."), *TOOLS]
    call = f"<tool_call>{json.dumps({'name': 'python', 'arguments': {'input': code}}, ensure_ascii=False)}</tool_call>"
    with writing(served, call + NOW) as prompts:
        assert custom_calls(served, tools=tools) == [("custom", "python", code), ("function", "now", "{}")]
        said = served.sdk.chat.completions.create(model=MODEL, messages=HI, tools=tools).choices[0].message
        results = [{"role": "tool", "tool_call_id": each.id, "content": "Done"} for each in said.tool_calls]
        served.sdk.chat.completions.create(model=MODEL, messages=[*HI, said, *results], tools=tools)
    assert "Runs code." in prompts[0] and json.dumps(code, ensure_ascii=False) in prompts[-1]


@pytest.mark.parametrize(("syntax", "definition"), [("regex", r'"[0-9]\n"'), ("lark", r'start: "\"" /[0-9]/ "\n\""')])
@pytest.mark.parametrize(
    "choice", [custom("f"), {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [custom("f")]}}]
)
def test_a_custom_tool_s_input_follows_its_grammar(served, syntax, definition, choice):
    tool = custom("f", format={"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}})
    [(kind, name, text)] = custom_calls(served, tools=[tool, *TOOLS], tool_choice=choice, parallel_tool_calls=False)
    assert (kind, name) == ("custom", "f") and re.fullmatch(r'"[0-9]\n"', text)


@pytest.mark.parametrize("tool", [{"type": "custom"}, custom(["f"]), custom("f", format={"type": "grammar"})])
def test_a_malformed_custom_tool_is_refused(served, tool):
    assert refusal(served, {"messages": HI, "tools": [tool]})[0] == "tools"


def test_the_answer_says_what_part_of_a_tool_s_schema_was_not_enforced(served):
    schema = {
        "properties": {"unit": {"enum": ["C"]}, "x": {"type": "string", "minLength": 20000}},
        "required": ["unit"],
    }
    body = {"messages": HI, "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    body |= {"tool_choice": "required", "max_tokens": 8}
    assert "#/properties/x" in post(served, body).json()["warnings"][0] == events(served, body)[-1]["warnings"][0]
