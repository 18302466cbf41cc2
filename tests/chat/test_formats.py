"""Each format against its real template, which writes what its model would have written."""

import json
import re

import jsonschema
import pytest

from tests.chat.scripted import HI, model, tool, trl_templates
from tokenloom.chat import FORMATS, Conversation, ToolCall
from tokenloom.chat.markup import pattern, written
from tokenloom.errors import RequestError, StartupError

# Each template's format, and what ends its turn.
TEMPLATES = {
    "qwen2_5": ("hermes", "<|im_end|>"),
    "qwen3": ("hermes", "<|im_end|>"),
    "qwen3_thinking_2507": ("hermes", "<|im_end|>"),
    "qwen3_coder": ("qwen3-coder", "<|im_end|>"),
    "qwen3_coder_v2": ("qwen3-coder", "<|im_end|>"),
    "qwen3_5_think": ("qwen3-coder", "<|im_end|>"),
    "nemotron_3_nano": ("qwen3-coder", "<|im_end|>"),
    "llama3_1": ("llama3", "<|eot_id|>"),
    "gemma4_v5": ("gemma4", "<|tool_response>"),
    "gptoss": ("gpt-oss", "<|call|>"),
    "glm4moe": ("glm", None),
    "glm5_1": ("glm", None),
    "mistral_medium_3_5": ("mistral", None),
    "mistral_list": ("mistral-v3", "</s>"),
    "olmo3_instruct": ("olmo3", None),
    "lfm2_2_5_v4": ("lfm2", "<|im_end|>"),
    "deepseekv4_1_flash": ("deepseek-v4.1", "<｜end▁of▁sentence｜>"),
    "llama.cpp/deepseek-ai-DeepSeek-V4": ("deepseek-v4", "<｜end▁of▁sentence｜>"),
    "llama.cpp/moonshotai-Kimi-K2": ("kimi-k2", "<|im_end|>"),
    "llama.cpp/Kimi-K3": ("kimi-k3", "<|end_of_msg|>"),
    "llama.cpp/MiniMax-M1": ("minimax-m1", "<end_of_sentence>"),
    "llama.cpp/MiniMax-M2": ("minimax-m2", "[e~["),
}
ONE_OF_EACH = list({name: template for template, (name, _) in TEMPLATES.items()}.values())
ONE_OF_EACH_NOTATION = ["qwen3_thinking_2507", "nemotron_3_nano", "glm5_1", "gemma4_v5", "olmo3_instruct"]
ONE_CALL = ("llama3_1", "gptoss")
KINDS = ["special", "added", "bytes", "bpe"]

PLACE = {"type": "object", "properties": {"at": {"type": "array"}, "name": {"type": "string"}}, "required": ["at"]}
BOOK = tool(
    "book",
    {
        "code": {"type": "string"},
        "nights": {"type": "integer", "minimum": 1},
        "note": {"type": ["string", "null"]},
        "paid": {"type": "boolean"},
        "place": PLACE,
    },
    required=["code", "nights"],
)
TOOLS = [BOOK, tool("book.now"), tool("mesuré", {"unit": {"enum": ["°C", "K"], "type": "string"}}, required=["unit"])]
ARGUMENTS = {
    "code": "007",
    "nights": 12,
    "note": 'it\'s "x"\n\\ é 🦩 {(',
    "paid": False,
    "place": {"at": [1.5, -2, None, True, "]"], "name": "a, b: c"},
}
CALLS = [("book.now", {}), ("book", {"code": "", "nights": 1, "note": None})]


def assistant(calls, **fields):
    calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def written_by(template, kind, *messages):
    """The text between a template's prompt and the end of the turn."""
    served, (_, end) = model(template, kind), TEMPLATES[template]
    prompt, whole = served.render(HI, TOOLS, add_generation_prompt=True), served.render([*HI, *messages], TOOLS)
    assert whole.startswith(prompt)
    answer = whole[len(prompt) :]
    return answer[: answer.rindex(end)] if end else answer.removesuffix(served.tokenizer.eos_token)


def parsed(answer):
    return [(name, json.loads(arguments)) for name, arguments in answer.calls]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_template_writes_passes_token_for_token_and_is_read_back(template, kind):
    served, name = model(template, kind), TEMPLATES[template][0]
    assert served.chat.format_name == name
    markers = (
        FORMATS[name].calls.starts[-1]
        + FORMATS[name].calls.after_arguments[0].strip("~")
        + FORMATS[name].calls.close[0]
    )
    calls = [("book", ARGUMENTS | {"note": ARGUMENTS["note"] + markers}), *CALLS][: 1 if template in ONE_CALL else 3]
    reasoning = f"I could use {FORMATS[name].calls.starts[-1]} here."
    text = written_by(template, kind, assistant(calls, reasoning_content=reasoning))
    for choice in ("auto", "required"):
        answer = served.wanting(served.turn(tools=TOOLS, tool_choice=choice, fields={"max_length": 2000}), text)
        assert answer.tokens == served.vocabulary.encode(text, start=False)
        assert (parsed(answer), answer.content, answer.end.reason) == (calls, "", "tool_calls")
        assert answer.reasoning == (reasoning if "I could" in text else "")


@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "mistral_list"])  # it writes our ids
def test_an_answer_that_is_sent_back_begins_the_next_prompt(template):
    served = model(template, "special")
    calls = [("book", ARGUMENTS | {"note": "é\n"}), ("book.now", {})][: 1 if template in ONE_CALL else 2]
    said = "" if template in ("gptoss", "llama3_1", "llama.cpp/MiniMax-M1") else "Let me see."
    turn = served.turn(tools=TOOLS)
    messages = [assistant(calls, content=said, reasoning_content="Hm.")]
    if template == "gemma4_v5":  # it writes text before a call only as a message of its own
        messages = [{"role": "assistant", "content": said, "reasoning_content": "Hm."}, assistant(calls)]
    answer = served.wanting(turn, written_by(template, "special", *messages))
    assert answer.content == said
    results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in answer.message.tool_calls]
    following = served.turn([*HI, answer.message.as_json(), *results], tools=TOOLS).request.prompt.tokens
    before = [*turn.request.prompt.tokens, *answer.tokens]
    assert following[: len(before)] == before


@pytest.mark.parametrize("kind", ["special", "bytes"])
@pytest.mark.parametrize(
    ("template", "name"),
    [
        *((f"deepseekv3{version}", "deepseek-v3") for version in ("", "_v2", "_v4")),
        *((f"deepseekv3{version}", "deepseek-v3.1") for version in ("_v5", "_v6")),
        ("llama.cpp/deepseek-ai-DeepSeek-V3.1", "deepseek-v3.1"),
        ("llama.cpp/deepseek-ai-DeepSeek-V3.2", "deepseek-v3.2"),
        ("llama.cpp/MiniMax-M3", "minimax-m3"),
        ("llama.cpp/NVIDIA-Nemotron-Nano-v2", "nemotron"),
    ],
)
def test_calls_are_read_and_written_again_where_a_past_turn_is_not_opened_as_a_new_one_is(template, name, kind):
    served, calls = model(template, kind), FORMATS[name].calls
    made = [("book", ARGUMENTS | {"place": {"at": [1.5, True, "]", ["a"], {"b": 2}], "name": "7"}}), CALLS[0]]
    given = [(tool, json.dumps(arguments, ensure_ascii=False)) for tool, arguments in made]
    whole = served.render([*HI, assistant(given if template.startswith("deepseekv3") else made)], TOOLS)
    text = re.search(rf"(?s).*({pattern(*calls.starts)}.*{pattern(*calls.close)})", whole)[1]
    turn = served.turn(tools=TOOLS)
    thought = "Hm.</think>" * served.vocabulary.decode(turn.request.prompt.tokens).rstrip().endswith("<think>")
    answer = served.wanting(turn, thought + text)
    assert answer.tokens == served.vocabulary.encode(thought + text, start=False)
    assert (served.chat.format_name, parsed(answer), answer.content) == (name, made, "")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "8001"} for call in answer.message.tool_calls]
    following = served.turn([*HI, answer.message.as_json(), *results], tools=TOOLS).request.prompt.tokens
    assert served.vocabulary.decode(following).partition(text)[2].count("8001") == 2


@pytest.mark.parametrize("template", ["deepseekv3_v3", "deepseekv3_v5", "deepseek_r1_distill", "phi4_mini"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_tools_reach_a_model_whose_template_leaves_them_to_the_system_message(template, system):
    served = model(template, "special")
    marker = FORMATS[served.chat.format_name].calls.starts[0]
    tools = [BOOK, tool("f", description=f"Says {marker}")]
    tokens = served.turn([*system, *HI], tools=tools).request.prompt.tokens
    prompt = served.vocabulary.decode(tokens)
    assert json.dumps(BOOK["function"]["parameters"]) in prompt and f"Says {marker}" in prompt
    assert ("Be brief." in prompt) == bool(system)
    # Only our own example of a call has the token, and Phi-4-mini needs none.
    assert tokens.count(served.tokenizer.convert_tokens_to_ids(marker)) == (template != "phi4_mini")
    assert served.vocabulary.decode(served.turn().request.prompt.tokens) == served.render(
        HI, add_generation_prompt=True
    )


@pytest.mark.parametrize("template", ["ids_as_names", "llama.cpp/Kimi-K2-Instruct", "llama.cpp/Kimi-K2-Thinking"])
def test_kimi_knows_each_call_and_result_by_a_name_and_a_number_whatever_id_the_client_has(template):
    served, messages = model(template, "special"), list(HI)
    for calls in (CALLS, CALLS[:1]):
        messages += [assistant(calls), *({"role": "tool", "content": name} for name, _ in calls)]
    prompt = served.vocabulary.decode(served.turn(messages, tools=TOOLS).request.prompt.tokens)
    assert served.chat.format_name == "kimi-k2"
    assert re.findall(r"functions\.([\w.:]+)", prompt) == ["book.now:0", "book:1"] * 2 + ["book.now:2"] * 2


UNCLEAR = {
    "a": {"type": "array", "prefixItems": [{"type": "string"}], "items": {"type": ["integer", "null"]}, "minItems": 2},
    "b": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "array", "items": {"type": "boolean"}}]},
    "c": {"type": "object", "properties": {"item": {"type": "string"}}, "additionalProperties": {"type": "number"}},
    "d": {"type": "array", "items": {"anyOf": [{"enum": ["5", "true"]}, {"type": "integer", "minimum": 10}]}},
}


@pytest.mark.parametrize(
    "name", [name for name in FORMATS if name.startswith(("deepseek", "kimi", "mini", "nemo", "phi"))]
)
def test_a_random_model_s_values_have_their_types_in_each_notation(name):
    served, function = model("qwen2_5", "special", name), tool("f", UNCLEAR, required=UNCLEAR)
    fields = {"finish_match": True, "max_length": 600}
    turn = served.turn(tools=[function], tool_choice="required", parallel_tool_calls=False, fields=fields)
    liked = [*map(written, FORMATS[name].calls.pieces), "]<]minimax[>[</", "]<]minimax[>[<item>", "5", "true", "null"]
    for seed in range(8 if name == "minimax-m3" else 1):
        [(_, arguments)] = parsed(served.at_random(turn, seed, 600, liked=liked))
        jsonschema.validate(arguments, function["function"]["parameters"])


@pytest.mark.parametrize(
    ("template", "name", "text"),
    [
        ("granite3", "granite3", '<|tool_call|>[{"name": "mesuré", "arguments": {"unit": "K"}}]'),
        ("phi4_mini", "phi4-mini", '<|tool_call|>[{"name": "mesuré", "arguments": {"unit": "K"}}]<|/tool_call|>'),
        ("lfm2", "lfm2", '<|tool_call_start|>[mesuré(unit="K")]<|tool_call_end|>'),
        ("lfm2_v3", "lfm2", '<|tool_call_start|>[mesuré(unit="K")]<|tool_call_end|>'),
    ],
)
def test_a_template_that_never_writes_a_call_is_known_by_its_prompt_and_given_the_call_as_text(template, name, text):
    served = model(template, "special")
    turn = served.turn(tools=TOOLS)
    answer = served.wanting(turn, text)
    assert (served.chat.format_name, parsed(answer)) == (name, [("mesuré", {"unit": "K"})])
    following = served.turn([*HI, answer.message.as_json(), {"role": "tool", "content": "3"}], tools=TOOLS)
    before = [*turn.request.prompt.tokens, *answer.tokens]
    assert following.request.prompt.tokens[: len(before)] == before


@pytest.mark.parametrize(
    ("template", "text", "content"),
    [
        ("qwen2_5", 'So:<tool_call>{"name":"mesuré","arguments":{"unit":"K"}}</tool_call>\n', "So:"),
        ("qwen3_coder", "<tool_call><function=mesuré><parameter=unit>\nK</parameter></function></tool_call>", ""),
        ("llama3_1", '<|python_tag|>{"type": "function", "name": "mesuré", "parameters": {"unit": "K"}}', ""),
        ("llama3_1", '{"name":"mesuré","parameters":{"unit":"K"}}', ""),
        ("gptoss", '<|channel|>commentary to=functions.mesuré <|constrain|>json<|message|>{"unit":"K"}', ""),
        (
            "gptoss",
            "<|channel|>commentary<|message|>So:<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.mesuré<|message|>{"unit":"K"}',
            "So:",
        ),
        ("mistral_list", '[TOOL_CALLS][{"name": "mesuré", "arguments": {"unit": "K"}}]', ""),
        ("mistral_medium_3_5", '[TOOL_CALLS]mesuré[CALL_ID]a1B2c3D4e[ARGS]{"unit": "K"}', ""),
        ("phi4_mini", '[{"name": "mesuré", "arguments": {"unit": "K"}}]', ""),
        ("olmo3_instruct", "<function_calls>\nmesuré(unit='K')\n</function_calls>", ""),
        ("granite3", '<tool_call>[\n  {\n    "name": "mesuré",\n    "arguments": {"unit": "K"}\n  }\n]', ""),
    ],
)
def test_other_spellings_that_models_use_are_calls_too(template, text, content):
    served = model(template, "special")
    answer = served.wanting(served.turn(tools=TOOLS), text)
    assert answer.tokens == served.vocabulary.encode(text, start=False)
    assert (parsed(answer), answer.content) == ([("mesuré", {"unit": "K"})], content)


@pytest.mark.parametrize("kind", ["special", "bytes", "sentencepiece"])
@pytest.mark.parametrize("template", [*ONE_OF_EACH, "granite3", "smollm2"])
def test_a_random_model_s_calls_fit_their_schemas_and_end_in_time(template, kind):
    served, schemas = (
        model(template, kind),
        {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS},
    )
    openers = FORMATS[served.chat.format_name].calls.starts if served.chat.format_name else ()
    called = 0
    for seed in range(6):
        choice = "auto" if seed % 2 and openers else "required"
        budget, parallel = 150 + 40 * seed, seed < 4
        fields = {"finish_match": True, "max_length": budget}
        turn = served.turn(tools=TOOLS, tool_choice=choice, parallel_tool_calls=parallel, fields=fields)
        answer = served.at_random(turn, seed, budget, liked=(*openers, "book", "note", "place"))
        assert choice == "auto" or (answer.calls and not answer.content)
        assert not answer.calls or answer.end.reason == "tool_calls"
        assert parallel or len(answer.calls) < 2
        for name, arguments in parsed(answer):
            jsonschema.validate(arguments, schemas[name] | {"additionalProperties": False})
            called += 1
    assert called >= 3


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_long_argument_streams_as_it_is_written(template):
    served = model(template, "added")
    text = written_by(
        template, "added", assistant([("book", {"code": "x" * 80, "nights": 1})], reasoning_content="Hm.")
    )
    events = served.wanting(served.turn(tools=TOOLS), text).events
    assert sum(isinstance(event, ToolCall) and event.arguments == "x" for event in events) > 75


def test_every_real_template_is_read_or_refused_by_name_under_auto_and_serves_a_forced_call():
    families = {"qwen2_5": "hermes", "qwen3_coder": "qwen3-coder", "qwen3_5": "qwen3-coder", "qwen3_6": "qwen3-coder"}
    families |= {"llama3_2": "llama3", "gemma4": "gemma4", "glm": "glm", "laguna": "glm", "lfm2": "lfm2"}
    families |= {"mistral_large": "mistral", "olmo3_instruct": "olmo3", "nemotron": "qwen3-coder"}
    families |= {"muse": "think", "inkling": "think", "olmo3_think": "think", "smol": None}
    for prefix, name in families.items():
        # One template of each name; the rest are its revisions.
        served = model(min(trl_templates().glob(f"{prefix}*.jinja"), key=lambda path: len(path.stem)).stem, "bytes")
        assert served.chat.format_name == name, served.path
        if name in (None, "think"):
            with pytest.raises(RequestError, match=r"tool_choice: auto.*(cannot show tools|cannot read)"):
                served.turn(tools=TOOLS)
        turn = served.turn(
            tools=TOOLS[1:2], tool_choice="required", parallel_tool_calls=False, fields={"finish_match": True}
        )
        assert parsed(served.at_random(turn, 0, 200)) == [("book.now", {})]


def test_chat_format_overrides_what_the_template_shows():
    served = model("qwen2_5", "bytes", "QWEN3_coder")
    text = "<think>a</think><tool_call>\n<function=book.now>\n</function>\n</tool_call>"
    answer = served.wanting(served.turn(tools=TOOLS), text)
    assert (served.chat.format_name, answer.reasoning, parsed(answer)) == ("qwen3-coder", "a", [("book.now", {})])
    plain = model("qwen3", "bytes", "plain")
    assert plain.wanting(plain.turn(), "<think>a</think>b").content == "<think>a</think>b"
    with pytest.raises(StartupError, match=r"--chat-format must be one of .*hermes.*not 'qwen9'"):
        model("qwen3", "bytes", "qwen9")


def test_a_format_that_cannot_be_read_still_tokenizes():
    served = model("muse_glimmer", "bytes")
    tokens = served.chat.encode(Conversation(messages=HI, tools=TOOLS))
    assert served.vocabulary.decode(tokens) == served.render(HI, TOOLS, add_generation_prompt=True)
