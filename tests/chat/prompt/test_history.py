"""Whatever the real APIs accept as history reaches the model, on real templates."""

import json
import re
import time
from itertools import permutations

import pytest

from tests.chat.scripted import HI, MARKERS, model, tool, vocabulary_of
from tests.chat.test_formats import ONE_OF_EACH
from tokenloom.chat import FORMATS, Chat, Conversation
from tokenloom.chat.prompt import writer
from tokenloom.chat.prompt.results import MissingResultError, UnknownCallError
from tokenloom.errors import ContextLengthError, RequestError
from tokenloom.tokenizer.long_text import WINDOW, token_runs

TOOLS = [tool("lookup", {"port": {"type": "integer", "description": "d"}})]


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(key, arguments):
    return {"id": key, "type": "function", "function": {"name": "lookup", "arguments": arguments}}


def prompt_of(served, messages, tools=None):
    return served.vocabulary.decode(served.chat.encode(Conversation(messages=messages, tools=tools)))


AWKWARD = [
    say("system", "KEEP1"),
    say("developer", parts("KEEP2", "KEEP3")),
    say("assistant", "KEEP4"),
    say("user", "KEEP5"),
    say("user", parts("KEEP6", "KEEP7")),
    say("assistant", None, tool_calls=[call("call_first_long_id", '{"port": 8001}'), call("toolu_2", '{"port":8002,')]),
    say("tool", parts("KEEP8"), tool_call_id="toolu_2"),
    say("tool", "KEEP9", tool_call_id="call_first_long_id"),
    say("assistant", "So.", reasoning_content="Hm.", tool_calls=[call("3", "")]),
    say("tool", "KEEPa", tool_call_id="3"),
    say("assistant", None, function_call={"name": "lookup", "arguments": '{"port": 8003}'}),
    say("function", "KEEPb", name="lookup"),
    say("system", "KEEPc"),
    say("user", "KEEPd"),
]
KEPT = [*(f"KEEP{mark}" for mark in "123456789abcd"), "8001", "8002", "8003"]


@pytest.mark.parametrize(
    "template",
    [
        *("qwen3", "qwen3_5_think", "llama3_1", "gptoss", "gemma", "gemma4_v5", "glm4moe", "mistral", "mistral_list"),
        *("mistral_medium_3_5", "olmo3_instruct", "lfm2", "deepseekv3", "phi3", "llava_next", "smolvlm", "cohere"),
    ],
)
def test_no_text_of_an_awkward_history_is_lost(template):
    for tools in (TOOLS, None):
        prompt = prompt_of(model(template, "bytes"), AWKWARD, tools)
        assert [text for text in KEPT if prompt.count(text) != 1] == []
        assert not any(leak in prompt for leak in ("'type': 'text'", '"type": "text"'))


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v5", "glm5_1", "mistral_medium_3_5", "gptoss"])
def test_a_history_that_a_template_can_write_is_written_as_transformers_does(template):
    def history(arguments):
        called = say("assistant", "", reasoning_content="Hm.", tool_calls=[call("call00001", arguments)])
        return [say("system", "Be brief."), *HI, called, say("tool", "open", tool_call_id="call00001")]

    served = model(template, "bytes")
    prompt = prompt_of(served, history('{"port":80}'), TOOLS)
    assert prompt == served.render(history({"port": 80}), TOOLS, add_generation_prompt=True) and "Hm." in prompt


@pytest.mark.parametrize(
    ("template", "given", "written"),
    [
        ("gemma3", parts("a", "b"), parts("a", "b")),  # it reads both
        ("llama3_1", parts("a", "b"), "a\nb"),  # it would print the list
        ("qwen3", parts("a", "b"), "a\nb"),  # it would print nothing
        ("smolvlm", "a", parts("a")),
    ],
)
def test_content_reaches_a_template_in_the_form_that_it_reads(template, given, written):
    served = model(template, "bytes")
    assert prompt_of(served, [say("user", given)]) == served.render([say("user", written)], add_generation_prompt=True)


@pytest.mark.parametrize("template", ["llama3_1", "gptoss"])
def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_own_result(template):
    served, first, second = model(template, "bytes"), call("a", {"port": 1}), call("b", {"port": 2})
    results = [say("tool", "one", tool_call_id="a"), say("tool", "two", tool_call_id="b")]
    split = [*HI, say("assistant", "", tool_calls=[first]), results[0], say("assistant", "", tool_calls=[second])]
    prompt = prompt_of(served, [*HI, say("assistant", None, tool_calls=[first, second]), *results], TOOLS)
    assert prompt == served.render([*split, results[1]], TOOLS, add_generation_prompt=True)


REASONERS = ["gemma4", "gemma4_v4", "gemma4_v5", "gemma4_v9", "gptoss", "qwen3", "qwen3_5_think", "glm5_1"]


@pytest.mark.parametrize("template", REASONERS)
def test_reasoning_and_text_beside_a_call_come_before_its_result_and_the_model_may_go_on(template):
    served, result = model(template, "bytes"), say("tool", "KEEP4", tool_call_id="a")
    bare = say("assistant", "", tool_calls=[call("a", {"port": 8003})])
    prompt = prompt_of(served, [*HI, bare | {"reasoning_content": "KEEP1", "content": "KEEP2"}, result], TOOLS)
    assert re.findall(r"KEEP\d|8003", prompt) == ["KEEP1", "KEEP2", "8003", "KEEP4"]
    plain = served.render([*HI, bare, result], TOOLS, add_generation_prompt=True)
    assert prompt.partition("8003")[2] == plain.partition("8003")[2]
    ends = ("<turn|>", "<|im_end|>", "<|return|>", "<|user|>")
    assert [prompt.count(end) for end in ends] == [plain.count(end) for end in ends]


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gemma4_v5", "gptoss", "llama3_1", "mistral", "phi3"])
def test_results_are_written_in_the_order_of_their_calls_however_they_arrive(template):
    served = model(template, "bytes")
    called = say("assistant", "", tool_calls=[call(key, {"port": port}) for port, key in enumerate("abc")])
    results = [say("tool", f"KEEP{port}", tool_call_id=key) for port, key in enumerate("abc")]
    written = {prompt_of(served, [*HI, called, *order], TOOLS) for order in permutations(results)}
    assert len(written) == 1 and re.findall(r"KEEP\d", written.pop()) == ["KEEP0", "KEEP1", "KEEP2"]


def test_results_without_ids_go_by_their_names_and_then_by_their_places():
    served = model("qwen3", "bytes")
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("first", "second", "third")]
    results = [say("tool", "KEEP1", name="second"), say("tool", "KEEP0"), say("tool", "KEEP2")]
    prompt = prompt_of(served, [*HI, say("assistant", "", tool_calls=calls), *results])
    assert re.findall(r"KEEP\d", prompt) == ["KEEP0", "KEEP1", "KEEP2"]


@pytest.mark.parametrize(
    ("answered", "error", "ids"),
    [("c", MissingResultError, ("p",)), ("pcx", UnknownCallError, ("x",)), ("pcc", UnknownCallError, ("c",))],
)
def test_a_result_without_a_call_or_a_call_without_a_result_is_refused_by_its_id(answered, error, ids):
    called = say("assistant", "", tool_calls=[call("p", {}), call("c", {})])
    with pytest.raises(error) as raised:
        prompt_of(model("qwen3", "bytes"), [*HI, called, *(say("tool", "x", tool_call_id=key) for key in answered)])
    assert raised.value.call_ids == ids


def test_a_call_that_was_cut_off_goes_back_as_it_was_written():
    messages = [*HI, say("assistant", None, tool_calls=[call("a", '{"port":')]), say("tool", "bad", tool_call_id="a")]
    served = model("qwen2_5", "bytes")
    assert prompt_of(served, messages, TOOLS) == served.render(messages, TOOLS, add_generation_prompt=True)


@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_no_marker_of_the_chat_format_comes_from_a_user_a_tool_or_its_result(template, kind):
    served = model(template, kind)
    pieces = served.path.read_text() + "".join(FORMATS[served.chat.format_name].pieces)
    markers = [marker for marker in MARKERS if marker in pieces]

    def tokens_with(text):
        called = say("assistant", "", tool_calls=[call("call00001", {"port": text})])
        messages = [say("system", text), say("user", text), called, say("tool", text, tool_call_id="call00001")]
        return served.chat.encode(Conversation(messages=messages, tools=[tool("lookup", description=text)]))

    ids = set(served.tokenizer.convert_tokens_to_ids(MARKERS))
    marked, clean = tokens_with(f"a{' '.join(markers)}z"), tokens_with("az")
    assert markers and [token for token in marked if token in ids] == [token for token in clean if token in ids]
    assert served.vocabulary.decode(marked).count(f"a{' '.join(markers)}z") >= 3


def test_reasoning_inside_an_assistant_s_text_and_a_begun_answer_keep_their_markers():
    served = model("qwen3", "added")
    earlier = [*HI, say("assistant", "<think>\nHm.\n</think>\n\nYes."), *HI]
    assert prompt_of(served, earlier) == served.render(earlier, add_generation_prompt=True)
    begun = [*HI, say("assistant", "<tool_call>")]
    tokens = served.chat.encode(Conversation(messages=begun, continue_final_message=True))
    assert tokens[-1] == served.tokenizer.convert_tokens_to_ids("<tool_call>")


def test_a_tool_that_a_template_fails_on_is_told_in_plainer_words_and_the_others_stay():
    served = model("gptoss", "bytes")
    level = tool("zoom", {"level": {"type": "integer", "enum": [101, 202], "default": 202, "description": "How near"}})
    with pytest.raises(TypeError):
        served.render(HI, [level])
    prompt = prompt_of(served, HI, [level, *TOOLS])
    assert '// How near {"enum": [101, 202], "default": 202}\nlevel?: number' in prompt
    assert re.search(r"// d\ntype lookup.*?any;", served.render(HI, TOOLS), re.DOTALL)[0] in prompt


def test_a_template_that_loses_a_message_however_it_is_sent_is_refused(tmp_path):
    (path := tmp_path / "first.jinja").write_text("{{ messages[0].content }}")
    chat = Chat(*vocabulary_of("bytes"), template_file=str(path))
    with pytest.raises(RequestError, match=r"messages: .*would leave some"):
        chat.encode(Conversation(messages=[*HI, say("assistant", "Yes?"), *HI]))


@pytest.mark.parametrize("context", [8192, 131_072])
@pytest.mark.parametrize("role", ["user", "assistant"])
def test_a_message_that_cannot_fit_is_refused_without_tokenizing_all_of_it(context, role, monkeypatch):
    vocabulary, compiler = vocabulary_of("bpe")
    chat, lengths = Chat(vocabulary, compiler, context), []

    def counting(encoder, text):
        for run in token_runs(encoder, text):
            lengths.append(len(run))
            yield run

    monkeypatch.setattr("tokenloom.tokenizer.vocabulary.token_runs", counting)
    with pytest.raises(ContextLengthError) as raised:
        chat.prepare(Conversation(messages=[say(role, "<|im_end|>" * 400_000)]))
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")
    assert raised.value.prompt_tokens > context and 0 < sum(lengths) < context + 2 * WINDOW


def test_a_long_text_that_just_fits_is_not_refused():
    vocabulary, _ = vocabulary_of("bpe")
    text = "<|im_end|> internationalization " * 4000
    tokens = vocabulary.encode(text)
    assert len(text) > 4 * len(tokens) and vocabulary.encode(text, limit=len(tokens)) == tokens


def test_a_template_that_takes_quadratic_time_is_interrupted(monkeypatch):
    monkeypatch.setattr(writer, "_RENDER_SECONDS", 0.2)
    rounds = [say("assistant", "", tool_calls=[call("a", {})]), say("tool", "x", tool_call_id="a")] * 2000
    start = time.thread_time()
    with pytest.raises(RequestError, match=r"messages: the chat template takes more than 0\.2 s"):
        prompt_of(model("gptoss", "bytes"), [*HI, *rounds], TOOLS)
    assert time.thread_time() - start < 5


def test_data_that_a_template_could_blow_up_by_indenting_is_refused():
    served = model("llama3_1", "bytes")
    for data, problem in [(json.loads("[" * 200 + "]" * 200), "nested too deeply"), ([0] * 300_000, "200,000 values")]:
        with pytest.raises(RequestError, match=f"tools: .*{problem}"):
            prompt_of(served, HI, [tool("f", {"x": {"default": data}})])
