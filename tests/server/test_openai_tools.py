"""Tool calls: forced by a constraint, or read from what the model chose to write."""

import json
import random
from typing import Annotated, Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest

from tests.server.sdk import HI, MODEL, refusal, serving_sdk
from tests.tiny import END, WIDTH, byte_tokenizer
from tokenloom.server.dialects.openai.calls import ListReader, TagReader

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
WEATHER = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
NOW = '<tool_call>{"arguments": {}, "name": "now"}</tool_call>'
ZURICH = ("weather", '{"city": "Zürich"}')


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama) as served:
        yield served


class Script:
    """A guide that has a random model write a given text, a token a step."""

    finished = steered = False

    def __init__(self, text):
        self.tokens = [*byte_tokenizer().encode(text), END]

    def mask(self):
        allowed = np.arange(-(-WIDTH // 32) * 32) == self.tokens[0]
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        return [self.tokens.pop(0)]


@pytest.fixture
def script(served, monkeypatch):
    prepare = served.runtime.intake.prepare

    def install(text):
        def scripted(*arguments):
            sequence = prepare(*arguments)
            sequence.guide = Script(text)
            return sequence

        monkeypatch.setattr(served.runtime.intake, "prepare", scripted)

    return install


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
    choices = answers(served, tool_choice=allowed, parallel_tool_calls=False, n=8)
    assert choices == [(None, [("now", "{}")], "tool_calls")] * 8


@pytest.mark.parametrize(("tool_choice", "budget"), [(named("weather"), 5), ("required", 36)])
def test_a_call_that_the_budget_cuts_off_reports_length(served, tool_choice, budget):
    choices = answers(served, tools=TOOLS[:1], tool_choice=tool_choice, max_tokens=budget)
    assert choices == [(None, [("weather", '{"cit')], "length")]


def test_the_sdk_parses_a_forced_call_and_can_send_it_back_with_its_result(served):
    class Query(pydantic.BaseModel):
        table: Literal["orders", "users"]
        limit: Annotated[int, pydantic.Field(ge=1, le=50)]

    fields = {"model": MODEL, "tools": [openai.pydantic_function_tool(Query)]}
    first = served.sdk.chat.completions.parse(messages=HI, tool_choice=named("Query"), **fields)
    [call] = (message := first.choices[0].message).tool_calls
    assert isinstance(call.function.parsed_arguments, Query)
    history = [*HI, message, {"role": "tool", "tool_call_id": call.id, "content": "3 rows"}]
    second = served.sdk.chat.completions.create(messages=history, tool_choice="none", max_tokens=1, **fields)
    assert second.usage.prompt_tokens > first.usage.total_tokens + len("3 rows")


@pytest.mark.parametrize(
    ("written", "content", "calls"),
    [
        (WEATHER, None, [ZURICH]),
        (f"Let me see.\n\n{WEATHER}\n{NOW}\n", "Let me see.", [ZURICH, ("now", "{}")]),
        (WEATHER.removesuffix("</tool_call>"), None, [ZURICH]),
        (WEATHER.replace("Zürich", "</tool_call>"), None, [("weather", '{"city": "</tool_call>"}')]),
        (WEATHER.replace('"}}', "}}") + NOW, WEATHER.replace('"}}', "}}"), [("now", "{}")]),
        *(
            (text, text, [])
            for text in (
                "",
                " 1 < 2 <tool_ \n",
                WEATHER[:40],
                WEATHER.replace("weather", "rm"),
                WEATHER.replace("Zürich", r"\ud800"),
                "<tool_call>[1]</tool_call>",
            )
        ),
    ],
)
def test_auto_takes_well_formed_calls_and_leaves_the_rest_as_content(served, script, written, content, calls):
    script(written)
    assert answers(served) == [(content, calls, "tool_calls" if calls else "stop")]


def test_auto_ends_at_the_first_call_without_parallel_calls_and_none_reads_no_call(served, script):
    script(WEATHER + NOW)
    assert answers(served, parallel_tool_calls=False) == [(None, [ZURICH], "tool_calls")]
    assert answers(served, tool_choice="none") == [(WEATHER + NOW, [], "stop")]


def test_what_is_read_does_not_depend_on_where_the_text_is_cut():
    def read(reader, text, cuts):
        content, calls = "", {}
        for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
            more, deltas = reader.read(text[start:stop], stop is None)
            content += more
            for delta in deltas:
                calls[delta["index"]] = calls.get(delta["index"], "") + "".join(delta["function"].values())
        return content, list(calls.values())

    rng = random.Random(0)
    parts = [WEATHER, NOW, "<tool_call>", "</tool_call>", "<tool", "<", " ", "\n", "a", '"', "\\", "{", "}", ":"]
    for _ in range(2000):
        text = "".join(rng.choices(parts, k=rng.randint(1, 8)))
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30)))
        assert read(TagReader(SCHEMAS), text, cuts) == read(TagReader(SCHEMAS), text, [])
        arguments = json.dumps({"name": text, "arguments": [{text: {}}]}, separators=(",", ":"))
        listed = f'[{{"name":"a:b","arguments":{arguments}}},{{"name":"c","arguments":{{}}}}]'
        assert read(ListReader(), listed, cuts) == ("", [f"a:b{arguments}", "c{}"])


def test_a_template_that_cannot_show_tools_refuses_auto_and_serves_a_forced_call(tiny_llama, tmp_path):
    (template := tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    with serving_sdk(tiny_llama, chat_template=str(template)) as served:
        param, message = refusal(served, {"messages": HI, "tools": TOOLS})
        assert param == "tool_choice" and "cannot show tools" in message
        assert answers(served, tool_choice=named("now")) == [(None, [("now", "{}")], "tool_calls")]


def tool(**function):
    return [{"type": "function", "function": {"name": "f"} | function}]


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tool 0 must be"),
        ({"tools": tool(name='a"b')}, "name of 1 to 128"),
        ({"tools": tool() * 2}, "two tools"),
        ({"tools": tool() * 129}, "at most 128"),
        ({"tools": tool(parameters=[])}, "JSON Schema"),
        ({"tools": tool(strict=True)}, "strict"),
        ({"tools": tool(parameters={"type": "string"}), "tool_choice": "required"}, "type object"),
        ({"tools": tool(parameters={"not": {}}), "tool_choice": "required"}, "keyword not"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any", "tools": tool()}, "must be none"),
        ({"tool_choice": named("g"), "tools": tool()}, "one of the tools"),
        ({"response_format": {"type": "json_object"}, "tools": tool()}, "auto"),
        ({"regex": "a", "tools": tool(), "tool_choice": "required"}, "combined with tools"),
    ],
)
def test_tools_that_cannot_be_served_are_refused_by_name(served, fields, problem):
    param, message = refusal(served, {"messages": HI} | fields)
    assert param == next(iter(fields)) and problem in message
