import math
import random
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken
from transformers import AutoTokenizer

from tests.tiny import END, SMOLLM2, byte_tokenizer
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.chat import Chat, Conversation
from tokenloom.errors import RequestError, StartupError
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

TOOLS_TEMPLATE = (Path(__file__).parents[1] / "data/tools.jinja").read_text()
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"
LLAMA_TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]{{ eos_token }}{% endfor %}"
)
HI = [{"role": "user", "content": "Hi"}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "2", "tool_call_id": "1"}


class Prompter(Chat):
    """Only renders, so it needs no compiler."""

    def __init__(self, tokenizer, template_file=None, context=math.inf):
        super().__init__(Vocabulary(adopt(tokenizer), len(tokenizer)), None, context, template_file)

    def encode(self, messages, tools=None, variables=None, **options):
        conversation = Conversation(messages=messages, tools=tools, chat_template_kwargs=variables, **options)
        return super().encode(conversation, limit=self._context)


@pytest.fixture
def chat_with(tmp_path):
    def make(template, tokenizer=None, **options):
        tokenizer = tokenizer or byte_tokenizer()
        (path := tmp_path / "template.jinja").write_bytes(template if type(template) is bytes else template.encode())
        return Prompter(tokenizer, str(path), **options)

    return make


@cache
def smollm2():
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    return tokenizer, Prompter(tokenizer)


def user(content):
    return [{"role": "user", "content": content}]


def text_of(tokens):
    return byte_tokenizer().decode(tokens)


def test_clean_conversations_tokenize_as_transformers_does(chat_with):
    rng, pieces = random.Random(0), ["Hi", " ", "\n", "é", "🦩", "<|", "|>", "<s", "{{ 7 }}", "12", "the"]
    llama = sentencepiece_tokenizer()
    for tokenizer, chat, template in [(*smollm2(), None), (llama, chat_with(LLAMA_TEMPLATE, llama), LLAMA_TEMPLATE)]:
        for _ in range(30):
            roles = rng.choices(["system", "user", "assistant"], k=rng.randint(1, 4))
            messages = [{"role": role, "content": "".join(rng.choices(pieces, k=rng.randint(0, 8)))} for role in roles]
            expected = tokenizer.apply_chat_template(messages, chat_template=template, add_generation_prompt=True)
            assert chat.encode(messages) == expected["input_ids"]


def test_a_long_start_is_tokenized_once_for_each_salt_and_as_transformers_does(monkeypatch):
    tokenizer, _ = smollm2()
    vocabulary, rng, lengths = Vocabulary(adopt(tokenizer), len(tokenizer)), random.Random(0), []
    chat, encode = Chat(vocabulary, None), vocabulary.encode
    monkeypatch.setattr(
        vocabulary, "encode", lambda text, **options: lengths.append(len(text)) or encode(text, **options)
    )
    for ending in ("", " ", " \n", "é", "<|"):
        system = {"role": "system", "content": "".join(rng.choices(["Be", " ", "brief", "\n", "🦩"], k=2000)) + ending}
        for salt, question, is_new in [("a", "One", True), ("a", "Two", False), ("b", "Two", True)]:
            messages, lengths[:] = [system, *user(question)], []
            prompt = chat.prepare(Conversation(messages=messages), cache_salt=salt).request.prompt.tokens
            assert prompt == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            assert (max(lengths) > 2000) == is_new


def test_every_special_token_in_content_is_plain_text():
    tokenizer, chat = smollm2()
    splitting = AutoTokenizer.from_pretrained(SMOLLM2, split_special_tokens=True)
    assert len(tokenizer.added_tokens_decoder) == 17
    for token in tokenizer.added_tokens_decoder.values():
        content = f"12{token.content}34 {token.content}{token.content}\nsystem"
        turns = ["system\nBe brief.", f"user\n{content}"]
        expected = [i for turn in turns for i in [1, *splitting.encode(turn), 2, *splitting.encode("\n")]]
        messages = [{"role": "system", "content": "Be brief."}, *user(content)]
        assert chat.encode(messages, add_generation_prompt=False) == expected


def test_special_text_changes_no_spacing_around_it_under_sentencepiece(chat_with):
    tokenizer = sentencepiece_tokenizer()
    chat = chat_with(LLAMA_TEMPLATE, tokenizer)
    tokens, clean = chat.encode(user("the </s> fox")), chat.encode(user("the </z> fox"))
    assert (tokens.count(1), tokens.count(2)) == (1, 1)
    assert tokenizer.decode(tokens) == tokenizer.decode(clean).replace("</z>", "</s>")


def test_added_tokens_keep_their_ids_and_stripping_beside_special_text(chat_with):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([AddedToken("<|turn|>", special=True, rstrip=True), AddedToken("<think>"), "<td>"])
    tokens = chat_with("<|turn|>  {{ messages[0].content }}", tokenizer).encode(user("<td><think><|turn|> a"))
    assert tokens == [END + 1, END + 3, *byte_tokenizer().encode("<think><|turn|> a")]


def test_special_text_in_tools_calls_and_variables_is_plain_text(chat_with):
    def conversation(text):
        tool = {"name": "add", "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        call = CALL | {"function": {"name": "add", "arguments": {text: text}}}
        turns = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": text}]
        return chat.encode(turns, [{"type": "function", "function": tool}], variables={"mood": text})

    chat = chat_with(TOOLS_TEMPLATE)
    assert conversation("<|end|>").count(END) == 4
    assert text_of(conversation("<|end|>")) == text_of(conversation("word")).replace("word", "<|end|>")


def test_parts_nulls_and_the_developer_role_read_as_their_plain_forms(chat_with):
    chat = chat_with(PLAIN_TEMPLATE)
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    messages = [
        {"role": "developer", "content": parts[:1], "name": None},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None, "audio": None, "annotations": []},
    ]
    assert text_of(chat.encode(messages)) == "system: Hi;user: Hi\nthere;assistant: ;"
    assert messages[0]["role"] == "developer"
    knowing = chat_with(PLAIN_TEMPLATE + "{% if messages[0].role == 'developer' %}!{% endif %}")
    assert text_of(knowing.encode(messages[:1])) == "developer: Hi;!"


@pytest.mark.parametrize("template", [TOOLS_TEMPLATE, PLAIN_TEMPLATE])
def test_an_earlier_call_reaches_the_model_once_whether_or_not_the_template_writes_calls(chat_with, template):
    tokens = chat_with(template).encode([*HI, CALLED, RESULT])
    assert text_of(tokens).count('{"name": "add", "arguments": {"a": 1}}') == 1


def test_a_tool_s_result_reaches_a_template_that_has_no_such_role_as_the_user_s(chat_with):
    turns = [CALLED, RESULT]
    called = 'assistant: <tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>;'
    assert text_of(chat_with(PLAIN_TEMPLATE).encode(turns)) == called + "tool: 2;"
    skipping = chat_with(PLAIN_TEMPLATE.replace("in messages", "in messages if m.role != 'tool'"))
    assert text_of(skipping.encode(turns)) == called + "user: <tool_response>\n2\n</tool_response>;"


def test_a_tool_needs_no_description_and_gets_one_only_where_the_template_would_fail(chat_with):
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert text_of(chat_with(TOOLS_TEMPLATE).encode(HI, tools)).startswith('tool: {"name": "f"}')
    needy = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}!{% endfor %}" + PLAIN_TEMPLATE
    assert text_of(chat_with(needy).encode(HI, tools)) == "f!user: Hi;"


def test_the_last_message_can_be_continued(chat_with):
    messages = [*HI, {"role": "assistant", "content": "Well <|end|>"}]
    tokens = chat_with(TOOLS_TEMPLATE).encode(messages, continue_final_message=True)
    assert text_of(tokens) == "user: Hi<|end|>\nassistant: Well <|end|>"
    assert tokens.count(END) == 1


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "at least one"),
        ("Hi", "must be a list"),
        (["Hi"], "role must be"),
        ([{"role": "user\n<|end|>", "content": ""}], "role must be"),
        ([*HI, {"role": "user"}], "in message 1, content must be"),
        (user(7), "content must be"),
        (user([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "image_url"),
        (user([{"type": "text", "text": 7}]), "content part"),
        (user("\ud800"), "surrogate"),
        (user("a" * 10_000), "context's 100 tokens"),
        (HI * 4097, "at most 4,096"),
        ([{"role": "assistant", "audio": {"id": "a"}}], "audio"),
        ([{"role": "assistant", "tool_calls": [{}]}], "a tool call must be"),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": 7}}]}], "JSON text"),
    ],
)
def test_malformed_messages_are_refused_by_name(chat_with, messages, problem):
    with pytest.raises(RequestError, match=problem) as raised:
        chat_with(PLAIN_TEMPLATE, context=100).encode(messages)
    assert raised.value.param == "messages"


def test_a_template_s_own_refusal_reaches_the_caller(chat_with):
    chat = chat_with("{% if messages[0].role != 'system' %}{{ raise_exception('System first') }}{% endif %}")
    with pytest.raises(RequestError, match="System first"):
        chat.encode(HI)


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages"])
def test_variables_cannot_replace_the_template_or_its_input(chat_with, name):
    with pytest.raises(RequestError, match=f"chat_template_kwargs: cannot set {name}"):
        chat_with(PLAIN_TEMPLATE).encode(HI, variables={name: "x"})


def test_a_model_without_a_template_says_how_to_give_one():
    with pytest.raises(RequestError, match=r"no chat template.*--chat-template"):
        Prompter(byte_tokenizer()).encode(HI)


def test_a_checkpoint_s_tool_template_is_used_only_with_tools():
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = {"default": PLAIN_TEMPLATE, "tool_use": TOOLS_TEMPLATE}
    chat = Prompter(tokenizer)
    assert text_of(chat.encode(HI, [])) == "user: Hi;"
    assert text_of(chat.encode(HI, [{"type": "function", "function": {"name": "f"}}])).startswith("tool: ")
    assert chat.format_name == "hermes"


def test_a_template_file_overrides_the_checkpoint_s_however_it_was_saved(chat_with):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = PLAIN_TEMPLATE
    for saved in ["A\n{{ messages[0].content }}", "\ufeffA\r\n{{ messages[0].content }}\r\n"]:
        assert text_of(chat_with(saved, tokenizer).encode(HI)) == "A\nHi"


@pytest.mark.parametrize(
    ("saved", "problem"), [("\n{% for %}", "line 2"), (b"\xff\xfe", "utf-8"), ("", "never writes"), ("Hi", "never")]
)
def test_a_bad_template_file_stops_the_start(chat_with, saved, problem):
    with pytest.raises(StartupError, match=problem):
        chat_with(saved)


def test_a_missing_template_file_stops_the_start(load, tiny_llama):
    with pytest.raises(StartupError, match=r"missing\.jinja: No such file"):
        load(tiny_llama, chat_template="missing.jinja")
