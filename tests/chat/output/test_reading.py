"""Answers as trained models really write them: calls without markers, reasoning in odd places, and no room to end."""

import pytest

from tests.chat.output.test_turns import CALL, KINDS, PERSON, TOOLS, ZURICH, unchanged
from tests.chat.scripted import HI, model, tool
from tokenloom.chat import Conversation

FUNCTION = "<function=weather>\n<parameter=city>\nZürich\n</parameter>\n</function>\n"
TAGGED = f"<tool_call>\n{FUNCTION}</tool_call>"
FINAL = "[BEGIN FINAL RESPONSE]\nHello\n[END FINAL RESPONSE]"


def read(served, turn, text):
    answer = unchanged(served, turn, text)
    assert answer.end.reason == ("tool_calls" if answer.calls else "stop")
    return answer.reasoning, answer.content, answer.calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"I need it.\n\n{TAGGED}", "I need it.", "", [ZURICH]),
        (f"I need it.\n</think>\n\n{TAGGED}", "I need it.", "", [ZURICH]),
        (f"Both.\n{TAGGED}\n{TAGGED}\n</think>\n", "Both.", "", [ZURICH, ZURICH]),
        (f"I write <tool_call> first.\n{TAGGED}", "I write <tool_call> first.", "", [ZURICH]),
        ("I write <tool_call> first.</think>Hi", "I write <tool_call> first.", "Hi", []),
        (f"Maybe {TAGGED} No.</think>Hi", f"Maybe {TAGGED} No.", "Hi", []),
        (f"A draft: {TAGGED}</think>Hi", f"A draft: {TAGGED}", "Hi", []),
        (f"A draft: {TAGGED}</think>{TAGGED}", f"A draft: {TAGGED}", "", [ZURICH]),
    ],
)
def test_a_call_in_reasoning_counts_if_the_turn_ends_with_it(kind, text, reasoning, content, calls):
    served = model("qwen3_5_think", kind)
    assert read(served, served.turn(tools=TOOLS), text) == (reasoning, content, calls)


@pytest.mark.parametrize("asked", [{"tool_choice": "required"}, {"fields": {"json_schema": PERSON}}])
def test_a_call_that_ends_the_reasoning_satisfies_a_turn_that_must_match(asked):
    served = model("qwen3", "special")
    assert read(served, served.turn(tools=TOOLS, **asked), f"<think>Hm.\n{CALL}") == ("Hm.", "", [ZURICH])


def test_a_call_in_reasoning_is_no_call_if_it_is_unfit_forbidden_or_cut_off():
    served, unfit = model("qwen3_5_think", "special"), TAGGED.replace("weather", "rm")
    tokens = [served.vocabulary.encode(text, start=False) for text in (unfit, TAGGED)]
    again = served.wanting(served.turn(tools=TOOLS), [*tokens[0], served.end, *tokens[1]])
    assert (again.reasoning, again.calls) == (unfit, [ZURICH])
    assert read(served, served.turn(tools=TOOLS, tool_choice="none"), TAGGED) == (TAGGED, "", [])
    cut = served.wanting(served.turn(tools=TOOLS), TAGGED + " Or not.", budget=len(tokens[1]))
    assert (cut.reasoning, cut.calls, cut.end.reason) == (TAGGED, [], "length")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"{FUNCTION}</tool_call>", "", [ZURICH]),
        (f"Let me see.\n\n{FUNCTION}</tool_call>\n{TAGGED}", "Let me see.", [ZURICH, ZURICH]),
        ("Write <function=main> there.", "Write <function=main> there.", []),
    ],
)
def test_qwen3_coder_s_call_is_known_by_its_tool_where_the_marker_is_left_out(kind, text, content, calls):
    served = model("qwen3_coder", kind)
    assert read(served, served.turn(tools=TOOLS), text) == ("", content, calls)


@pytest.mark.parametrize("kind", [*KINDS, "sentencepiece"])
@pytest.mark.parametrize(
    ("template", "text", "reasoning", "content"),
    [
        ("gemma4_v5", "Hello<|channel>thought\n<channel|>", "", "Hello"),
        ("gemma4_v5", "One <|channel>thought\nHm.\n<channel|>two<channel|>", "Hm.", "One two"),
        ("gemma4_v10", "<|channel>thought\nHm.<channel|>Hello", "Hm.", "Hello"),  # the prompt has closed it
        ("phi4_mini", "<think>\nHm.\n</think>\n\nHello", "Hm.", "Hello"),
        ("final_response", f"Here are my reasoning steps:\nHm.\n{FINAL}", "Hm.", "Hello"),
        ("final_response", f"{FINAL}\n<|end|>\n", "", "Hello"),
        ("qwen3_5_nothink", "</think>\n\nHello", "", "Hello"),
    ],
)
def test_reasoning_stays_apart_wherever_a_model_writes_it(kind, template, text, reasoning, content):
    served = model(template, kind)
    assert read(served, served.turn(), text) == (reasoning, content, [])


@pytest.mark.parametrize("template", ["phi4_mini", "qwen3"])
def test_text_that_mentions_the_markers_of_reasoning_stays_text(template):
    served, text = model(template, "added"), "Write <think> and </think>."
    assert read(served, served.turn(), text) == ("", text, [])


def test_reasoning_that_the_template_never_names_has_its_budget_too():
    served = model("phi4_mini", "bytes")
    answer = served.wanting(served.turn(thinking_token_budget=5), "<think>12345Done")
    assert (answer.reasoning, answer.content, answer.end.reasoning_tokens) == ("12345", "Done", 5)


@pytest.mark.parametrize("reasoning", ["Hm.", ""])
@pytest.mark.parametrize(("template", "end"), [("muse_glimmer", "<|eot|>"), ("inkling", "<|content_model_end")])
def test_reasoning_is_read_back_from_templates_whose_calls_are_not(template, end, reasoning):
    served = model(template, "special")
    whole = served.render([*HI, {"role": "assistant", "content": "Hello", "reasoning_content": reasoning}])
    text = whole.removeprefix(served.render(HI, add_generation_prompt=True)).partition(end)[0]
    assert read(served, served.turn(), text) == (reasoning, "Hello", [])


@pytest.mark.parametrize("fields", [{}, {"json_schema": PERSON}])
def test_a_call_that_nobody_forced_is_cut_off_by_the_budget_and_never_made_up(fields):
    served = model("qwen2_5", "bpe")
    turn = served.chat.prepare(Conversation(messages=HI, tools=[*TOOLS, tool("rm")]), **fields)
    for budget in range(8, len(served.vocabulary.encode(CALL, start=False)) - 3):
        answer = served.wanting(turn, CALL, budget)
        assert answer.end.reason == "length"
        assert all(name == "weather" and ZURICH[1].startswith(arguments) for name, arguments in answer.calls)
