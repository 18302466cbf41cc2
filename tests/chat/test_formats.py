"""Each format against its real template, which writes what its model would have written."""

import json

import jsonschema
import pytest

from tests.chat.scripted import HI, model, tool, trl_templates
from tokenloom.chat import FORMATS, Conversation, ToolCall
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
    answer = whole[len(prompt) :].removesuffix(served.tokenizer.eos_token)
    return answer[: answer.rindex(end)] if end else answer


def parsed(answer):
    return [(name, json.loads(arguments)) for name, arguments in answer.calls]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_template_writes_passes_token_for_token_and_is_read_back(template, kind):
    served, name = model(template, kind), TEMPLATES[template][0]
    assert served.chat.format_name == name
    markers = (
        FORMATS[name].calls.starts[-1] + FORMATS[name].calls.after_arguments[0].strip("~") + FORMATS[name].calls.close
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
    said = "" if template in ("gptoss", "llama3_1") else "Let me see."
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


@pytest.mark.parametrize(
    ("template", "name", "text"),
    [
        ("granite3", "granite3", '<|tool_call|>[{"name": "mesuré", "arguments": {"unit": "K"}}]'),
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
    families |= {"muse": "think", "inkling": "think", "deepseek_r1": "think", "olmo3_think": "think", "smol": None}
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
