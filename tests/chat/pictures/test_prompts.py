"""Pictures in real templates, which say where each belongs."""

from functools import cache

import pytest

from tests.chat.pictures.drawing import Eyes, asking, plain
from tests.chat.scripted import template_path
from tests.tiny import byte_tokenizer
from tokenloom.chat import Chat, Conversation
from tokenloom.errors import RequestError
from tokenloom.tokenizer.foreign import adopt
from tokenloom.tokenizer.vocabulary import Vocabulary

PLACEHOLDERS = {"smolvlm": "<image>", "gemma3": "<start_of_image>", "gemma4_v5": "<|image|>"}
PLACEHOLDERS |= {"mistral_medium_3_5": "[IMG]"}
PLACEHOLDERS |= dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5_think"], "<|image_pad|>")
COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255), (9, 9, 9)]
RED, GREEN, BLUE, DARK = ({"type": "image", "image": plain(colour)} for colour in COLOURS)


@cache
def model(template, special=True):
    tokenizer, eyes = byte_tokenizer(), Eyes(PLACEHOLDERS.get(template, "<image>"))
    tokenizer.add_tokens([eyes.placeholder], special_tokens=special)
    vocabulary = Vocabulary(adopt(tokenizer), len(tokenizer))
    return Chat(vocabulary, None, template_file=str(template_path(template)), vision=eyes), tokenizer, eyes


def said(role, *parts, **fields):
    return asking(*parts)[0] | {"role": role} | fields


@pytest.mark.parametrize("template", PLACEHOLDERS)
@pytest.mark.parametrize("as_text", [False, True])
def test_the_prompt_is_what_transformers_writes_with_each_picture_s_tokens_in_its_place(template, as_text):
    chat, tokenizer, eyes = model(template)
    messages = [said("system", "Be brief."), said("user", RED, "Or", GREEN), said("assistant", "Red.")]
    messages += asking("And this?", BLUE)
    plainer = [m if m["role"] == "user" else m | {"content": m["content"][0]["text"]} for m in messages]
    written = plainer if as_text and template != "smolvlm" else messages  # which reads only parts
    messages = plainer if as_text else messages
    options = {"chat_template": chat.template, "add_generation_prompt": True, "tokenize": False}
    expected = tokenizer.apply_chat_template(written, **options).replace(eyes.placeholder, eyes.text(None))
    counted = chat.encode(Conversation(messages=messages))
    assert not eyes.shown
    prompt = chat.prepare(Conversation(messages=messages)).request.prompt
    assert prompt.tokens == counted == tokenizer.encode(expected, add_special_tokens=False)
    assert eyes.take_colours() == COLOURS[:3] and len(prompt.spans) == 3


@pytest.mark.parametrize("template", PLACEHOLDERS)
def test_pictures_from_the_system_and_from_tools_are_all_seen_and_no_text_is_lost(template):
    chat, tokenizer, eyes = model(template)
    calls = [{"id": name * 9, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    messages = [said("system", "alpha", RED), said("user", "beta", GREEN, name="Ada")]
    messages += [{"role": "assistant", "tool_calls": calls}]
    messages += [said("tool", DARK, tool_call_id="b" * 9), said("tool", "gamma", BLUE, "delta", tool_call_id="a" * 9)]
    text = tokenizer.decode(chat.prepare(Conversation(messages=messages)).request.prompt.tokens)
    assert eyes.take_colours() == COLOURS
    assert all(word in text for word in ("alpha", "beta", "Ada", "gamma", "delta")), text


@pytest.mark.parametrize("template", PLACEHOLDERS)
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("pictures", [0, 1])
def test_no_text_becomes_a_placeholder_even_in_pieces(template, special, pictures):
    chat, tokenizer, eyes = model(template, special)
    name = eyes.placeholder
    for pieces in ([name], [name[:3], name[3:]], [name[:1] + " ", name[1:3], " " + name[3:]]):
        messages = [said("user", *[RED] * pictures, *pieces), said("assistant", name)]
        tokens = chat.encode(Conversation(messages=messages, continue_final_message=True))
        assert tokens.count(tokenizer.convert_tokens_to_ids(name)) == 2 * pictures
        assert tokenizer.decode(tokens).endswith(name)


def test_a_template_that_cannot_write_a_picture_is_refused():
    with pytest.raises(RequestError, match=r"pictures, out|refuses"):
        model("qwen2_5")[0].encode(Conversation(messages=asking("Look.", RED)))
