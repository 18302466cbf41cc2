"""Chat, generate and embed, through Ollama's own client."""

import json
from collections import Counter

import numpy as np
import ollama
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.chat.pictures.drawing import plain, saved
from tests.server.ollama.client import serving_ollama
from tests.server.sdk import HI, writing
from tests.server.watching import braked
from tokenloom.server import responses

SEEDED = {"seed": 3, "temperature": 0.9, "top_k": 30, "num_predict": 12}
CALLS = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": "2"}}</tool_call><tool_call>{"name": "now", "arguments": {}}</tool_call>'  # noqa: E501


def add(a: int, b: int | str) -> int:
    """Add two numbers.

    Args:
        a: The first
        b: The second
    """


def now() -> str:
    """The time."""


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def test_a_chat_is_the_answer_of_chat_completions_whole_or_streamed(served):
    body = {"messages": HI, "seed": 3, "temperature": 0.9, "top_k": 30, "max_tokens": 12, "logprobs": True}
    expected = served.client.post("/v1/chat/completions", json=body | {"top_logprobs": 2}).json()
    [choice], usage = expected["choices"], expected["usage"]
    whole = served.sdk.chat("tiny:latest", HI, options=SEEDED, logprobs=True, top_logprobs=2)
    *pieces, last = served.sdk.chat("tiny", HI, options=SEEDED, logprobs=True, top_logprobs=2, stream=True)
    assert whole.message.content == "".join(each.message.content for each in pieces) == choice["message"]["content"]
    assert (whole.model, last.message.content, any(each.done for each in pieces)) == ("tiny:latest", "", False)
    assert whole.logprobs == [score for each in pieces for score in each.logprobs]
    assert [[top.logprob for top in each.top_logprobs] for each in whole.logprobs] == [
        [top["logprob"] for top in each["top_logprobs"]] for each in choice["logprobs"]["content"]
    ]
    for each in (whole, last):
        assert (each.done, each.done_reason) == (True, "length")
        assert (each.prompt_eval_count, each.eval_count) == (usage["prompt_tokens"], 12)
        assert 0 < each.load_duration + each.eval_duration < each.total_duration and each.prompt_eval_duration > 0


def test_a_stream_is_the_default_and_every_line_of_it_is_json_even_in_a_silence(served, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.01)
    with (
        braked(served) as brake,
        served.client.stream("POST", "/api/chat", json={"messages": HI, "options": SEEDED}) as r,
    ):
        lines = r.iter_lines()
        waiting = json.loads(next(lines))
        brake.release()
        rest = [json.loads(line) for line in lines]
    assert r.headers["content-type"] == "application/x-ndjson"
    assert (waiting["message"]["content"], waiting["done"], rest[-1]["eval_count"]) == ("", False, 12)


def test_an_error_in_mid_stream_is_raised_by_the_client(served):
    with braked(served), served.client.stream("POST", "/api/chat", json={"messages": HI, "timeout": 0.3}) as response:
        [line] = response.iter_lines()
    assert "deadline" in json.loads(line)["error"]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_whole_calls_come_apart_and_go_back_as_the_client_returns_them(served, stream):
    with writing(served, f"<think>Hm.</think>{CALLS}", "3") as prompts:
        answer = served.sdk.chat("tiny", HI, tools=[add, now], think=True, stream=stream)
        pieces = list(answer) if stream else [answer]
        calls = [call for each in pieces for call in each.message.tool_calls or ()]
        thinking = "".join(each.message.thinking or "" for each in pieces)
        results = [{"role": "tool", "tool_name": name, "content": f"{name}!"} for name in ("now", "add")]
        turn = ollama.Message(role="assistant", thinking=thinking, tool_calls=calls)
        assert served.sdk.chat("tiny", [*HI, turn, *results], tools=[add, now]).message.content == "3"
    assert [(call.function.name, call.function.arguments) for call in calls] == [
        ("add", {"a": 1, "b": "2"}),
        ("now", {}),
    ]
    assert (thinking, pieces[-1].done_reason) == ("Hm.", "stop")
    assert '"type": ["integer", "string"]' in prompts[0]
    assert "<think>Hm.</think>" in prompts[1] and prompts[1].index("add!") < prompts[1].index("now!")


def test_a_call_that_is_cut_off_is_left_out_with_a_warning(served):
    tools = [
        {"type": "", "function": {"name": n, "parameters": {"type": "", "properties": None}}} for n in ("add", "now")
    ]
    body = {"messages": HI, "tools": tools, "stream": False, "options": {"num_predict": CALLS.rindex("}}")}}
    with writing(served, CALLS):
        answer = served.client.post("/api/chat", json=body).json()
    assert [call["function"]["name"] for call in answer["message"]["tool_calls"]] == ["add"]
    assert answer["done_reason"] == "length" and "now" in answer["warnings"][0]


def test_what_a_model_cannot_do_is_refused_in_the_words_that_applications_look_for(sighted, served):
    for call, status, words in [
        (lambda: sighted.sdk.chat("tiny", HI, tools=[add]), 400, "does not support tools"),
        (lambda: sighted.sdk.generate("tiny", "a", think=True), 400, "does not support thinking"),
        (lambda: sighted.sdk.generate("tiny", "a", suffix="b"), 400, "suffix: "),
        (lambda: sighted.sdk.embed("tiny", "a"), 400, "cannot make embeddings"),
        (lambda: list(sighted.sdk.chat("llama3.2", HI, stream=True)), 404, "model not found"),
        (lambda: served.sdk.generate("tiny", "a", images=[saved(plain("red"))]), 400, "cannot see"),
        (lambda: served.sdk.generate("tiny", "a", raw=True, system="b"), 400, "system: cannot be combined with raw"),
        (lambda: served.sdk.generate("tiny", "a", options={"top_p": 2}), 400, "options.top_p: "),
        (lambda: served.sdk.generate("tiny", "a", options={"top_q": 1}), 400, "options.top_q: "),
    ]:
        with pytest.raises(ollama.ResponseError, match=words) as raised:
            call()
        assert raised.value.status_code == status
    assert sighted.sdk.chat("tiny", HI, think=False, options=SEEDED).done


def test_a_format_is_kept_to(served):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    options = SEEDED | {"num_predict": 60}
    chatted = served.sdk.chat("tiny", HI, format=schema, think=False, options=options)
    assert json.loads(chatted.message.content)["a"] in (1, 2)
    with writing(served, 'no {"b": 1}'):
        assert served.sdk.generate("tiny", "a", format="json", raw=True, options=options).response.lstrip()[0] == "{"


def test_pictures_come_before_their_text(sighted):
    red, blue = saved(plain("red")), saved(plain("blue"), "WEBP", lossless=True)
    sighted.eyes.take_colours()
    with writing(sighted, "ok") as prompts:
        sighted.sdk.chat(
            "tiny", [user("a") | {"images": [red, blue]}, assistant("b"), {"role": "user", "images": [red]}]
        )
        sighted.sdk.generate("tiny", "c", images=[blue])
    assert [each.replace("<image>", "#") for each in prompts] == ["user:####aassistant:buser:##>", "user:##c>"]
    assert sighted.eyes.take_colours() == [(255, 0, 0), (0, 0, 255), (255, 0, 0), (0, 0, 255)]


def test_a_last_message_of_the_assistants_is_continued_unless_it_is_empty(served):
    with writing(served, "ok") as prompts:
        for messages in ([*HI, assistant("It is")], [*HI, assistant("")], HI):
            served.sdk.chat("tiny", messages)
    assert prompts[0].endswith("assistant:It is") and prompts[1] == prompts[2]


def test_generate_writes_a_chat_a_raw_prompt_or_a_gap(served):
    with writing(served, "ok") as prompts:
        served.sdk.chat("tiny", [{"role": "system", "content": "S"}, user("P")])
        answers = [
            served.sdk.generate("tiny", "P", **fields)
            for fields in ({"system": "S"}, {"raw": True}, {"template": "{{ .Prompt }}"}, {"suffix": "X"})
        ]
    assert prompts[1:] == [prompts[0], "P", "P", "<fim_prefix>P<fim_suffix>X<fim_middle>"]
    assert [(each.response, each.done_reason) for each in answers] == [("ok", "stop")] * 4


def test_a_context_goes_on_with_its_conversation_as_a_chat_would(served):
    with writing(served, "<think>Hm.</think>één 🦩", "two") as prompts:
        first = served.sdk.generate("tiny", "A", system="S")
        *_, second = served.sdk.generate("tiny", "B", system="S", context=first.context, stream=True)
        served.sdk.generate("tiny", "C", context=second.context)
        served.sdk.generate("tiny", "C", context=second.context[5:])
        turns = [user("A"), assistant("één 🦩"), user("B"), assistant("two"), user("C")]
        served.sdk.chat("tiny", [{"role": "system", "content": "S"}, *turns])
        served.sdk.chat("tiny", turns[2:])
    assert first.thinking == "Hm." and prompts[2:4] == prompts[4:]
    with pytest.raises(ollama.ResponseError, match="context: "):
        served.sdk.generate("tiny", "A", context=[1, 2, 3])


def test_without_a_chat_template_generate_continues_its_prompt(tiny_llama):
    with serving_ollama(tiny_llama) as served, writing(served, "a" * 120) as prompts:
        assert (served.sdk.generate(str(tiny_llama), "P").response, prompts) == ("a" * 120, ["P"])
        with pytest.raises(ollama.ResponseError, match="system: needs a chat template"):
            served.sdk.generate(str(tiny_llama), "P", system="S")


def test_a_chat_that_outgrows_the_context_loses_its_oldest_turns_and_says_so(served):
    turns = [each for at in range(8) for each in (user(f"Q{at}" + "." * 80), assistant(f"A{at}" + "." * 80))]
    body = {"messages": [{"role": "system", "content": "RULES"}, *turns, user("Last")], "stream": False}
    with writing(served, "ok") as prompts:
        answer = served.client.post("/api/chat", json=body).json()
    assert [at for at in range(8) if f"Q{at}" in prompts[0]] == [4, 5, 6, 7] and "A3" not in prompts[0]
    assert 768 - 160 < answer["prompt_eval_count"] <= 768  # a quarter is free, and one more turn would not fit
    assert "RULES" in prompts[0] and "8 oldest messages" in answer["warnings"][0]
    for refused in (body | {"truncate": False}, {"messages": [*turns, user("." * 1100)]}):
        assert "the context" in served.client.post("/api/chat", json=refused).json()["error"]


@pytest.mark.parametrize("window", [None, 0, 5, -1])
def test_penalties_count_the_last_tokens_of_the_prompt_and_the_answer(served, able, window):
    """As llama.cpp's sampler defines them, on transformers' logits."""
    prompt, penalties = (
        "abcdefghij" + "klm" * 20,
        {"repeat_penalty": 0.7, "presence_penalty": -1, "frequency_penalty": 0.3},
    )
    options = penalties | {"temperature": 0, "num_predict": 16, "repeat_last_n": window}
    answer = served.sdk.generate("tiny", prompt, raw=True, options=options, logprobs=True)
    network, tokens = AutoModelForCausalLM.from_pretrained(able), served.runtime.vocabulary.encode(prompt)
    for score in answer.logprobs:
        with torch.no_grad():
            logits = network(torch.tensor([tokens])).logits[0, -1]
        edited = logits[: served.runtime.vocabulary.size].clone()
        for token, count in Counter({None: tokens[-64:], 0: [], 5: tokens[-5:], -1: tokens}[window]).items():
            edited[token] = (logits[token] * 0.7 if logits[token] <= 0 else logits[token] / 0.7) + 1 - 0.3 * count
        tokens.append(int(edited.argmax()))
        assert score.logprob == pytest.approx(float(logits.log_softmax(0)[tokens[-1]]), abs=1e-3)


def test_embeddings_are_transformers_own_with_length_1_and_long_texts_are_cut(embedding, embedder):
    texts = ["A cat.", "A dog. " * 200]
    tokenizer, network = AutoTokenizer.from_pretrained(embedder), AutoModel.from_pretrained(embedder)
    inputs = [tokenizer(text, truncation=True, return_tensors="pt") for text in texts]
    means = np.stack([network(**each).last_hidden_state[0].mean(0).detach().numpy() for each in inputs])
    for width in (None, 8):
        answer, kept = embedding.sdk.embed("tiny:latest", texts, dimensions=width), means[:, :width]
        assert np.allclose(answer.embeddings, kept / np.linalg.norm(kept, axis=1, keepdims=True), atol=1e-4)
    assert answer.prompt_eval_count == sum(each["input_ids"].numel() for each in inputs)
    assert np.allclose(embedding.sdk.embeddings("tiny", texts[0]).embedding, means[0], atol=1e-4)
    assert (embedding.sdk.embed("tiny").embeddings, embedding.sdk.embeddings("tiny").embedding) == ([], [])
    with pytest.raises(ollama.ResponseError, match="prompt: "):
        embedding.sdk.embeddings("tiny", texts[1])
