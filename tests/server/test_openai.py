"""Completions, chat and models, through OpenAI's SDK."""

import json
import re
from typing import Annotated, Literal

import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.server.sdk import HI, MODEL, events, post, serving_sdk
from tests.tiny import END, byte_tokenizer, tiny_network
from tests.tokenizers import sentencepiece_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of completions

PROMPT = "The quick brown fox jumps over the lazy dog"
GO_ON = {"ignore_eos": True}


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving_sdk(tiny_llama, step_tokens=256) as served:
        yield served


def complete(served, prompt=PROMPT, **fields):
    return served.sdk.completions.create(model=MODEL, prompt=prompt, **fields)


def chat(served, messages=HI, **fields):
    return served.sdk.chat.completions.create(model=MODEL, messages=messages, **fields)


def reference_logprobs(tokens):
    with torch.no_grad():
        return tiny_network()(torch.tensor([tokens])).logits[0].log_softmax(-1)


def test_the_model_is_listed_and_found_under_its_served_name_alone(served, tiny_llama):
    assert [(model.id, model.max_model_len) for model in served.sdk.models.list()] == [(MODEL, 1024)]
    assert served.sdk.models.retrieve(MODEL).id == complete(served, max_tokens=1).model == MODEL
    with pytest.raises(openai.NotFoundError):
        served.sdk.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="Tiny model") as raised:
        served.sdk.chat.completions.create(model=tiny_llama, messages=HI)
    assert (raised.value.param, raised.value.code) == ("model", "model_not_found")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.3},
        {"top_p": 0.3},
        {"top_k": 3},
        {"min_p": 0.6},
        {"presence_penalty": -2, "top_k": 5},
        {"frequency_penalty": -2, "top_k": 5},
        {"repetition_penalty": 0.2},
        {"logit_bias": {"70": 6}},
        {"regex": "[a-f]{9}"},
    ],
)
def test_both_routes_give_the_answer_of_generate(served, fields):
    tokens = served.client.post("/tokenize", json={"messages": HI}).json()["tokens"]
    body = {"prompt": tokens, "max_length": 16, "do_sample": True, "seed": 3} | fields
    native = served.client.post("/generate", json=body).json()
    assert complete(served, tokens, seed=3, extra_body=fields).choices[0].text == native["text"]
    answer = chat(served, max_completion_tokens=16, seed=3, extra_body=fields)
    assert answer.choices[0].message.content == native["text"]
    assert answer.choices[0].finish_reason == native["finish_reason"]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(tokens), len(native["token_ids"]))


def test_left_out_a_completion_has_16_tokens_and_a_chat_fills_the_context(served):
    assert complete(served, extra_body=GO_ON).usage.completion_tokens == 16
    assert chat(served, [{"role": "user", "content": "a" * 970}], extra_body=GO_ON).usage.total_tokens == 1024


def test_end_tokens_can_be_ignored_or_added(served):
    def length(token, **fields):
        return complete(served, max_tokens=5, logit_bias={str(token): 100}, extra_body=fields).usage.completion_tokens

    assert [length(END), length(END, ignore_eos=True), length(END, stop_token_ids=[7])] == [1, 5, 1]
    assert [length(7), length(7, stop_token_ids=[7])] == [5, 1]


def test_choice_i_of_each_prompt_is_the_answer_to_seed_plus_i(served):
    prompts = ["One", "Another"]
    alone = [complete(served, p, seed=10 + i, extra_body=GO_ON).choices[0].text for p in prompts for i in range(3)]
    assert len(set(alone)) == 6
    for form in (prompts, [byte_tokenizer().encode(prompt) for prompt in prompts]):
        answer = complete(served, form, n=3, seed=10, extra_body=GO_ON)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(alone))
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (10, 96)


def test_the_seed_of_an_unseeded_choice_brings_it_back(served):
    choice = chat(served, n=2, max_tokens=12).choices[1]
    assert chat(served, seed=choice.seed, max_tokens=12).choices[0].message == choice.message


def test_a_completion_stream_joins_to_the_plain_answer(served):
    fields = {"n": 2, "seed": 1, "echo": True, "logprobs": 2, "max_tokens": 30}
    plain = complete(served, ["Ünë", "Two"], **fields)
    *chunks, last = complete(served, ["Ünë", "Two"], **fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], plain.usage)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    for choice in plain.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        for name in ("tokens", "text_offset", "token_logprobs"):
            joined = [each for part in parts for each in getattr(part.logprobs, name)]
            assert joined == pytest.approx(getattr(choice.logprobs, name), abs=1e-4)


def test_the_sdk_gathers_a_chat_stream_into_the_plain_answer(served):
    fields = {"model": MODEL, "messages": HI, "n": 3, "seed": 2, "max_tokens": 30, "logprobs": True}
    with served.sdk.chat.completions.stream(**fields) as stream:
        gathered = stream.until_done().current_completion_snapshot

    def gist(answer):
        return [
            (each.message.role, each.message.content, each.finish_reason, [e.token for e in each.logprobs.content])
            for each in sorted(answer.choices, key=lambda each: each.index)
        ]

    assert gist(gathered) == gist(served.sdk.chat.completions.create(**fields))


def test_chat_answers_and_chunks_have_the_types_that_the_sdk_declares(served):
    body = {"messages": HI, "max_tokens": 6, "logprobs": True, "top_logprobs": 2, **GO_ON}
    ChatCompletion.model_validate(post(served, body).json(), strict=True)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = [ChatCompletionChunk.model_validate(e) for e in events(served, body | {"stream_options": options})]
    assert [bool(chunk.choices[0].delta.role) for chunk in chunks[:-1]] == [True] + [False] * (len(chunks) - 2)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and counts[0] < counts[-1] == 6
    assert all(chunk["choices"] and "usage" not in chunk for chunk in events(served, body))


def test_usage_reports_the_cached_part_of_a_prompt(served):
    salts = [{"cache_salt": salt} for salt in "aab"]
    answers = [complete(served, PROMPT * 8, max_tokens=1, extra_body=salt) for salt in salts]
    first, again, other = (answer.usage.prompt_tokens_details.cached_tokens for answer in answers)
    assert first == other == 0 and len(PROMPT) * 6 < again < len(PROMPT) * 8


def test_a_prompt_is_scored_as_transformers_scores_it_even_when_cached(served):
    prompt = PROMPT * 8
    tokens = byte_tokenizer().encode(prompt)
    expected = reference_logprobs(tokens)[:-1]
    for _ in range(2):
        choice = complete(served, prompt, echo=True, logprobs=1, max_tokens=0).choices[0]
        scores = choice.logprobs
        assert (choice.text, scores.tokens, scores.text_offset) == (prompt, list(prompt), list(range(len(prompt))))
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(expected)), tokens[1:]].tolist(), abs=1e-3)
        assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(
            expected[:, : END + 1].amax(1), abs=1e-3
        )
        assert [top[c] for c, top in zip(prompt[1:], scores.top_logprobs[1:], strict=True)] == scores.token_logprobs[1:]
        complete(served, prompt, max_tokens=1)


def test_scoring_a_long_prompt_holds_logits_for_one_step_s_rows_at_a_time(served, monkeypatch):
    extend, rows = served.runtime.model.extend, []

    def counting(chunks):
        rows.append(sum(chunk.outputs for chunk in chunks))
        return extend(chunks)

    monkeypatch.setattr(served.runtime.model, "extend", counting)
    complete(served, ["a" * 1000, "b" * 1000], echo=True, logprobs=5, max_tokens=0)
    assert sum(rows) == 1998 and max(rows) <= served.runtime.policy.step_tokens < 1000


def test_an_end_token_keeps_its_entry_and_adds_no_text(served):
    choice = complete(served, [64], echo=True, logprobs=0, logit_bias={str(END): 100}).choices[0]
    assert (choice.text, choice.logprobs.tokens) == ("a", ["a", "<|end|>"])
    assert choice.logprobs.top_logprobs == [None, {"<|end|>": choice.logprobs.token_logprobs[1]}]


def test_chat_log_probabilities_are_the_unfiltered_model_s_and_their_bytes_spell_the_content(served):
    prompt, text = served.client.post("/tokenize", json={"messages": HI}).json()["tokens"], "é🦩 ok"
    tokens = byte_tokenizer().encode(text)
    expected = reference_logprobs(prompt + tokens)[len(prompt) - 1 : -1]
    entries = chat(served, logprobs=True, top_logprobs=3, extra_body={"regex": text}).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == text
    assert entries[0].token == r"bytes:\xc3"
    for entry, token, row in zip(entries, tokens, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            row[: END + 1].topk(3)[0].tolist(), abs=1e-3
        )


def test_a_start_token_is_scored_from_but_not_echoed(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tiny_network(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with serving_sdk(tmp_path) as served:
        choice = complete(served, "The fox", n=2, echo=True, logprobs=0, extra_body={"regex": " dog"}).choices[1]
        bare = served.client.post("/tokenize", json={"prompt": "The fox", "add_special_tokens": False}).json()
        assert served.client.post("/tokenize", json={"prompt": "The fox"}).json()["tokens"] == [1, *bare["tokens"]]
    assert choice.text == "The fox dog"
    assert "".join(choice.logprobs.tokens) == "<s> The fox dog"
    for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[2:]:
        assert choice.text[offset:].startswith(token)


def test_parse_fills_a_pydantic_model(served):
    class Item(pydantic.BaseModel):
        name: Annotated[str, pydantic.Field(pattern="^[a-z]{2,5}$")]
        count: Annotated[int, pydantic.Field(ge=1, le=9)] | None

    class Order(pydantic.BaseModel):
        status: Literal["open", "paid"]
        items: Annotated[list[Item], pydantic.Field(min_length=1, max_length=3)]

    answer = served.sdk.chat.completions.parse(model=MODEL, messages=HI, response_format=Order, n=4, seed=0)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Order] * 4
    with pytest.raises(openai.LengthFinishReasonError):
        served.sdk.chat.completions.parse(model=MODEL, messages=HI, response_format=Order, max_tokens=20)


@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "1[23]"},
        {"response_format": {"type": "regex", "value": "1[23]"}},
        {"response_format": {"type": "json_object", "value": {"enum": [12, 13]}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [12, 13]}}}},
        {"structured_outputs": {"regex": "1[23]", "json": None}, "response_format": {"type": "text"}},
        {"structured_outputs": {"json": {"enum": [12, 13]}}},
        {"structured_outputs": {"json": '{"enum": [12, 13]}'}},
        {"structured_outputs": {"choice": ["12", "13"]}},
        {"structured_outputs": {"grammar": 'start: "12" | "13"'}},
        {"guided_json": {"enum": [12, 13]}},
        {"guided_regex": "1[23]"},
        {"guided_choice": ["12", "13"]},
        {"guided_grammar": 'start: "12" | "13"'},
    ],
)
def test_every_spelling_of_a_constraint_is_enforced(served, fields):
    fields = fields | {"json_whitespace": "compact"}
    assert complete(served, extra_body=fields).choices[0].text in ("12", "13")
    assert chat(served, extra_body=fields).choices[0].message.content in ("12", "13")


def test_a_constraint_is_cut_off_by_the_budget_unless_finish_match_is_asked_for(served):
    fields = {"regex": r"[a-z ]+\.", "logit_bias": {str(byte_tokenizer().encode(".")[0]): -100}}
    cut = complete(served, max_tokens=6, extra_body=fields).choices[0]
    assert cut.finish_reason == "length" and re.fullmatch("[a-z ]{6}", cut.text)
    ended = complete(served, max_tokens=6, extra_body=fields | {"finish_match": True}).choices[0]
    assert ended.finish_reason == "stop" and ended.steered and re.fullmatch(fields["regex"], ended.text)
    answer = chat(served, max_tokens=30, response_format={"type": "json_object"}, extra_body={"finish_match": True})
    assert isinstance(json.loads(answer.choices[0].message.content), dict)


def test_the_tokenizer_routes_agree_with_transformers(served):
    tokenizer, text = byte_tokenizer(), "é<|end|>" + "a" * 2000
    answer = served.client.post("/tokenize", json={"model": MODEL, "prompt": text, "return_token_strs": True}).json()
    expected = {"count": 2003, "max_model_len": 1024, "tokens": tokenizer.encode(text)}
    assert answer == expected | {"token_strs": tokenizer.tokenize(text)}
    assert served.client.post("/detokenize", json={"tokens": answer["tokens"]}).json() == {"prompt": text}
    info = served.client.get("/tokenizer_info").json()
    assert (info["eos_token"], info["pad_token"]) == ("<|end|>", None)
    body = {"messages": HI, "chat_template_kwargs": {"mood": "!"}}
    chatted = tokenizer.apply_chat_template(
        HI, chat_template=info["chat_template"], add_generation_prompt=True, mood="!"
    )
    assert served.client.post("/tokenize", json=body).json()["tokens"] == chatted["input_ids"]
