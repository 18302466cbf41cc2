"""One constraint over a whole turn: reasoning, then text or calls."""

import json
import random
import re

import jsonschema
import pytest

from tests.chat.scripted import HI, model, tool
from tokenloom.errors import RequestError

WEATHER = tool("weather", {"city": {"type": "string"}, "days": {"type": "integer"}}, required=["city"])
TOOLS = [WEATHER, tool("now")]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
ZURICH = ("weather", '{"city": "Zürich"}')
PERSON = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
PERSON |= {"additionalProperties": False}
KINDS = ["special", "bytes", "bpe"]


def unchanged(served, turn, text):
    answer = served.wanting(turn, text)
    assert answer.tokens == served.vocabulary.encode(text, start=False)
    return answer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        ("", "", "", []),
        (" 1 < 2 <tool_ \n", "", " 1 < 2 <tool_ \n", []),
        ('{"name": "weather"}', "", '{"name": "weather"}', []),
        (f"Let me see.\n\n{CALL}\n{CALL}\n", "", "Let me see.", [ZURICH, ZURICH]),
        ("<think>\nHm.\n\nYes.\n</think>\n\nHello", "Hm.\n\nYes.", "Hello", []),
        (f"<think>I could use <tool_call></think>{CALL}", "I could use <tool_call>", "", [ZURICH]),
        ("<think>Never closed", "Never closed", "", []),
        (CALL.replace('"Zürich"', '"x</tool_call>y"'), "", "", [("weather", '{"city": "x</tool_call>y"}')]),
        (CALL.replace('{"city"', '{"days": 2,"city"'), "", "", [("weather", '{"days": 2,"city": "Zürich"}')]),
    ],
)
def test_under_auto_a_well_formed_answer_keeps_its_tokens(kind, text, reasoning, content, calls):
    served = model("qwen3", kind)
    answer = unchanged(served, served.turn(tools=TOOLS), text)
    assert (answer.reasoning, answer.content, answer.calls) == (reasoning, content, calls)
    assert answer.end.reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "text", [CALL.replace("weather", "rm"), CALL.replace('"Zürich"', "7"), "<tool_call>[1]", "<tool_call>.", CALL[:30]]
)
def test_once_a_call_opens_it_names_a_tool_and_fits_its_schema(kind, text):
    served = model("qwen2_5", kind)
    answer = served.wanting(served.turn(tools=[WEATHER], fields={"finish_match": True}), text, budget=90)
    [(name, arguments)] = answer.calls
    assert (name, answer.content, answer.end.reason) == ("weather", "", "tool_calls")
    jsonschema.validate(json.loads(arguments), WEATHER["function"]["parameters"])


def test_spelling_out_a_special_marker_opens_no_call():
    served = model("qwen3", "special")
    spelled = [
        token for character in "<think><tool_call>" for token in served.vocabulary.encode(character, start=False)
    ]
    assert served.wanting(served.turn(tools=TOOLS), spelled).content == "<think><tool_call>"


@pytest.mark.parametrize("before", ["\ufdd0".encode(), b"\xff", b"\xfe"])
@pytest.mark.parametrize("text", ["<think>a</think>b", f"So {CALL}", "a"])
def test_no_bytes_before_a_special_marker_s_name_make_it_one_or_are_lost(before, text):
    served = model("qwen3", "special")
    data = text.encode().replace(b"<", before + b"<") + before
    tokens = [served.vocabulary.pieces.index(bytes([byte])) for byte in data]
    answer = served.wanting(served.turn(tools=TOOLS), tokens)
    assert (answer.tokens, answer.reasoning, answer.calls) == (tokens, "", [])
    assert answer.content == data.decode(errors="replace")


def test_llama_s_json_is_a_call_only_if_it_names_a_tool():
    served = model("llama3_2", "bpe")
    for fields in ({}, {"json_schema": PERSON}):
        turn = served.turn(tools=TOOLS, fields=fields)
        assert unchanged(served, turn, '{"name": "weathers"}').content == '{"name": "weathers"}'
        assert unchanged(served, turn, '{"name": "weather", "parameters": {"city": "Zürich"}}').calls == [ZURICH]


@pytest.mark.parametrize("kind", KINDS)
def test_without_parallel_calls_the_turn_ends_after_one_whole_call(kind):
    served = model("qwen2_5", kind)
    text = CALL.replace("Zürich", "x</tool_call>y") + "\n" + CALL
    answer = served.wanting(served.turn(tools=TOOLS, parallel_tool_calls=False), text)
    assert (answer.calls, answer.content) == ([("weather", '{"city": "x</tool_call>y"}')], "")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("template", "start"), [("qwen3", "<tool_call>"), ("gptoss", "<|channel|>commentary to=")])
def test_under_none_no_call_opens(template, start, kind):
    served = model(template, kind)
    turn = served.turn(tools=TOOLS, tool_choice="none")
    assert turn.request.prompt.tokens == served.turn(tools=TOOLS).request.prompt.tokens
    for text in (start, f"So: {start}")[: 1 if template == "gptoss" else 2]:
        answer = served.wanting(turn, text, budget=60)
        assert not answer.calls and start not in served.vocabulary.decode(answer.tokens)


@pytest.mark.parametrize("kind", KINDS)
def test_beside_a_format_a_turn_is_calls_or_content_that_fits(kind):
    served = model("qwen3", kind)
    turn = served.turn(tools=TOOLS, fields={"json_schema": PERSON, "finish_match": True})
    assert unchanged(served, turn, f"<think>\nHm.\n</think>\n\n{CALL}").calls == [ZURICH]
    assert unchanged(served, turn, '<think>\nHm.\n</think>\n\n{"name": "Ada"}').content == '{"name": "Ada"}'
    assert unchanged(served, turn, '{\n  "name": "Ada"\n}').content == '{\n  "name": "Ada"\n}'
    kinds = set()
    for seed in range(12):
        answer = served.at_random(turn, seed, 70, liked=["<think>", "<tool_call>", "{"])
        assert bool(answer.calls) != bool(answer.content)
        kinds.add(bool(answer.calls))
        if answer.content:
            jsonschema.validate(json.loads(answer.content), PERSON)
    assert kinds == {True, False}


@pytest.mark.parametrize("kind", [*KINDS, "sentencepiece"])
@pytest.mark.parametrize(
    ("template", "before"), [("qwen2_5", ""), ("qwen2_5", "\n"), ("qwen3", "<think>Hm.</think>\n\n"), ("llama3_2", "")]
)
def test_a_model_that_would_answer_in_words_gives_the_object_and_is_not_pushed_into_a_call(template, before, kind):
    served = model(template, kind)
    turn = served.turn(tools=TOOLS, fields={"json_schema": PERSON, "finish_match": True})
    assert turn.request.compiled.guide(60, served.vocabulary.end_tokens).mask() is None
    for text in (before + "The name is Ada.", before):
        answer = served.wanting(turn, text, budget=60)
        assert not answer.calls
        jsonschema.validate(json.loads(answer.content), PERSON)


@pytest.mark.parametrize("kind", ["special", "bytes", "sentencepiece"])
@pytest.mark.parametrize("template", ["qwen3", "qwen3_thinking_2507", "gptoss", "smollm2"])
@pytest.mark.parametrize("pattern", ["(yes|no)!", " (the|fox)", r"[a-z<\n]{3}"])
def test_content_matches_its_pattern_after_any_reasoning(template, kind, pattern):
    served = model(template, kind)
    turn = served.turn(fields={"regex": pattern, "finish_match": True})
    for seed in range(5):
        answer = served.at_random(turn, seed, 120, liked=["<think>", "</think>", "\n", " ", "<|channel|>analysis"])
        assert re.fullmatch(pattern, answer.content) and answer.end.reason == "stop"


def test_a_lark_grammar_begins_after_the_reasoning():
    served = model("qwen3_thinking_2507", "bpe")
    turn = served.turn(fields={"grammar": 'start: "yes" | "no"'})
    answer = unchanged(served, turn, "Maybe.\n</think>\n\nno")
    assert (answer.reasoning, answer.content) == ("Maybe.", "no")


def test_a_model_that_ends_its_turn_while_reasoning_still_gives_the_content_that_is_due():
    served = model("qwen3", "special")
    answer = served.wanting(served.turn(fields={"choice": ["yes"]}), "<think>Hm.")
    assert (answer.reasoning, answer.content) == ("Hm.", "yes")


@pytest.mark.parametrize("kind", ["special", "bytes"])
@pytest.mark.parametrize(
    ("template", "start", "header"),
    [
        ("qwen3", "<think>", ""),
        ("qwen3_thinking_2507", "", ""),
        ("gemma4_v5", "<|channel>thought", ""),
        ("gptoss", "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
    ],
)
def test_a_spent_budget_closes_the_reasoning_and_an_answer_follows(template, start, header, kind):
    served = model(template, kind)
    answer = served.wanting(served.turn(thinking_token_budget=5), f"{start}12345{header}Done")
    assert (answer.reasoning, answer.content, answer.end.reasoning_tokens) == ("12345", "Done", 5)
    if template != "qwen3":  # whose prompt closes the reasoning itself
        answer = served.wanting(served.turn(reasoning_effort="none"), f"{start}{header}Done")
        assert (answer.reasoning, answer.content, answer.end.reasoning_tokens) == ("", "Done", 0)


@pytest.mark.parametrize(
    ("template", "effort", "variables"),
    [
        ("qwen3", "none", {"enable_thinking": False}),
        ("gemma4_v5", "low", {"enable_thinking": True}),
        ("gptoss", "high", {"reasoning_effort": "high"}),
        ("gptoss", "none", {"reasoning_effort": "low"}),
        ("qwen3_8", "high", {"reasoning_effort": "xhigh"}),
        ("mistral_medium_3_5", "minimal", {"reasoning_effort": "high"}),
        ("mistral_medium_3_5", "none", {"reasoning_effort": "none"}),
        ("smollm2", "none", {}),
    ],
)
def test_an_effort_becomes_the_nearest_setting_that_the_template_has(template, effort, variables):
    served = model(template, "bytes")
    prompt = served.vocabulary.decode(served.turn(reasoning_effort=effort).request.prompt.tokens)
    assert prompt == served.render(HI, add_generation_prompt=True, **variables)


def test_an_answer_that_continues_a_message_goes_on_in_that_message_s_phase():
    served = model("deepseek_r1_distill_v2", "bytes")
    for begun, text, expected in [("<think>So", " a</think>b", ("a", "b")), ("Well", " <think>b", ("", " <think>b"))]:
        turn = served.turn([*HI, {"role": "assistant", "content": begun}], continue_final_message=True)
        answer = served.wanting(turn, text)
        assert (answer.reasoning.strip(), answer.content) == expected


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_strict():
    served, parameters = model("qwen2_5", "bytes"), {"properties": {"city": {"$ref": "other.json"}}}
    assert unchanged(served, served.turn(tools=[tool("weather", parameters=parameters)]), CALL).calls == [ZURICH]
    with pytest.raises(RequestError, match=r"tools: weather is strict.*\$ref"):
        served.turn(tools=[tool("weather", parameters=parameters, strict=True)])
    strict = served.turn(tools=[{"type": "function", "function": WEATHER["function"] | {"strict": True}}])
    assert (unchanged(served, strict, "Hi").content, unchanged(served, strict, CALL).calls) == ("Hi", [ZURICH])


def test_a_budget_that_only_the_arguments_fit_in_is_enough_for_a_forced_call():
    served, named = model("qwen2_5", "bytes"), {"type": "function", "function": {"name": "weather"}}
    turn = served.turn(tools=TOOLS, tool_choice=named, fields={"finish_match": True, "max_length": 12})
    assert list(json.loads(served.at_random(turn, 0, 12).calls[0][1])) == ["city"]
    with pytest.raises(RequestError, match="max_length: the shortest answer"):
        turn.request.compiled.guide(8, frozenset())


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, "\n[1]\n", "\n[1]\n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "Nonetheless", "Nonetheless"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": ["string", "number"]}, "1.5", 1.5),
        ({"type": ["string", "number"]}, "3.10", "3.10"),
        ({"enum": ["auto", 1.5]}, "1.5", 1.5),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "5", "5"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}, "50", 50),
        ({"$ref": "#/$defs/Count"}, "12", 12),
        ({}, "{'a': [True]}", {"a": [True]}),
        ({}, "1e999", "1e999"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
    ],
)
def test_a_bare_value_has_the_type_that_its_schema_gives_it(schema, written, value):
    served = model("qwen3_coder", "added")
    parameters = {"properties": {"x": schema}, "$defs": {"Count": {"type": "integer"}}}
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>\n</function>\n</tool_call>"
    [(_, arguments)] = unchanged(served, served.turn(tools=[tool("f", parameters=parameters)]), text).calls
    assert json.loads(arguments) == {"x": value}


@pytest.mark.parametrize("template", ["qwen3", "gptoss"])
def test_the_masks_of_a_draft_are_those_that_its_tokens_would_meet(template):
    served, rng = model(template, "bytes"), random.Random(0)
    for seed, choice in enumerate(["auto", "none", "required"] * 2):
        fields = {"json_schema": PERSON} if seed == 3 else {}
        turn = served.turn(tools=TOOLS, tool_choice=choice, thinking_token_budget=9, fields=fields)
        tokens = served.at_random(turn, seed, 80, liked=["<think>", "<tool_call>"]).tokens
        guide = turn.request.compiled.guide(80, served.vocabulary.end_tokens)
        at, promised = len(guide.begin()), {}
        while at < len(tokens):
            for offset, mask in enumerate(guide.masks(tokens[at : at + rng.randint(0, 6)])):
                promised.setdefault(at + offset, mask)
            mask = guide.mask()
            assert promised[at] is mask or (promised[at] == mask).all()
            at += len(guide.advance(tokens[at]))


@pytest.mark.parametrize(
    ("conversation", "fields", "problem"),
    [
        ({"reasoning_effort": "extreme"}, {}, "reasoning_effort: must be one of none"),
        ({"thinking_token_budget": -1}, {}, "thinking_token_budget: must be from 0"),
        ({"tool_choice": "required"}, {}, "tool_choice: .*no tools"),
        ({"tool_choice": "any", "tools": TOOLS}, {}, "tool_choice: must be none"),
        ({"tool_choice": "required", "tools": TOOLS}, {"regex": "a"}, "regex: cannot be combined with tools"),
        ({"tools": [tool("f", parameters={"type": "string"}, strict=True)]}, {}, "tools: .*type object"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(conversation, fields, problem):
    with pytest.raises(RequestError, match=problem):
        model("qwen3", "bytes").turn(fields=fields, **conversation)
