"""vLLM's extra fields, the makers' settings and adapters, over HTTP."""

import json
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoTokenizer

from tests.checkpoints.test_adapters import by_peft, train
from tests.models.steps import expected_logits
from tests.server.sdk import HI, MODEL, events, post, serving_sdk, writing
from tests.server.watching import braked
from tests.tiny import END, WIDTH, byte_tokenizer, generate, save, tiny_network
from tests.tokenizers import sentencepiece_tokenizer
from tokenloom.errors import StartupError

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's view of completions

both_routes = pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HI}], ids=["completions", "chat"])
TOOLS = [{"type": "function", "function": {"name": "now"}}]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return train(tiny_network(), tmp_path_factory.mktemp("adapter"), target_modules="all-linear")


@pytest.fixture(scope="module")
def served(tiny_llama, adapter):
    with serving_sdk(tiny_llama, lora=[f"tuned={adapter}"]) as served:
        yield served


def choice_of(served, body):
    """The answer's one choice, with its `text` whichever the route. A stream must have the same text."""

    def text(choice):
        return choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content") or ""

    body = {"seed": 0} | body
    response = post(served, body)
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    assert "".join(text(chunk["choices"][0]) for chunk in events(served, body)) == text(choice)
    return choice | {"text": text(choice)}


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HI}, {"messages": HI, "tools": TOOLS}])
def test_no_end_token_comes_before_min_tokens(served, body):
    body = body | {"logit_bias": {END: 100}, "return_token_ids": True}
    assert choice_of(served, body)["token_ids"] == [END]
    assert choice_of(served, body | {"min_tokens": 5})["token_ids"].index(END) == 5


@both_routes
def test_a_stop_string_counts_after_min_tokens_and_can_be_kept(served, body):
    with writing(served, "ab.cd.ef"):
        assert choice_of(served, body | {"stop": "."})["text"] == "ab"
        assert choice_of(served, body | {"stop": ".", "min_tokens": 3})["text"] == "ab.cd"
        assert choice_of(served, body | {"stop": ".c", "include_stop_str_in_output": True})["text"] == "ab.c"


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HI}, {"messages": HI, "tools": TOOLS}])
def test_a_special_token_is_skipped_unless_asked_for_and_can_be_a_stop(served, body):
    body = body | {"ignore_eos": True, "max_tokens": 3}
    with writing(served, "a<|end|>b"):
        assert choice_of(served, body)["text"] == "ab"
        assert choice_of(served, body | {"skip_special_tokens": False})["text"] == "a<|end|>b"
        stopped = choice_of(served, body | {"stop": "<|end|>"})
    assert (stopped["text"], stopped["finish_reason"]) == ("a", "stop")


@both_routes
def test_token_ids_are_those_of_the_prompt_and_of_the_text(served, body):
    prompt = served.client.post("/tokenize", json=body).json()["tokens"]
    expected = [*byte_tokenizer().encode("é!"), END]
    with writing(served, "é!"):
        whole = post(served, body | {"return_token_ids": True}).json()
        chunks = events(served, body | {"return_token_ids": True})
    assert whole["choices"][0]["token_ids"] == expected
    assert [token for chunk in chunks for token in chunk["choices"][0].get("token_ids", ())] == expected
    for answer in (whole, chunks[0]):
        assert (answer if "messages" in body else answer["choices"][0])["prompt_token_ids"] == prompt


def test_the_start_token_is_added_to_a_prompt_and_not_to_a_chat_unless_asked_otherwise(tmp_path):
    tokenizer = sentencepiece_tokenizer()
    tiny_network(vocab_size=len(tokenizer), bos_token_id=1, eos_token_id=2).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    marked = AutoTokenizer.from_pretrained(tmp_path).encode("The fox")

    def prompt(body):
        answer = post(served, body | {"max_tokens": 0, "return_token_ids": True}).json()
        return answer.get("prompt_token_ids") or answer["choices"][0]["prompt_token_ids"]

    with serving_sdk(tmp_path) as served:
        for n in (1, 2):
            assert prompt({"prompt": "The fox", "n": n}) == marked
            assert prompt({"prompt": "The fox", "n": n, "add_special_tokens": False}) == marked[1:]
        assert prompt({"messages": HI, "add_special_tokens": True}) == [marked[0], *prompt({"messages": HI})]


def test_the_sdk_does_not_ask_again_after_a_timeout(served):
    with braked(served), writing(served, "") as prompts, pytest.raises(openai.APIStatusError, match="deadline"):
        patient = served.sdk.with_options(max_retries=2)
        patient.chat.completions.create(model=MODEL, messages=HI, extra_body={"timeout": 1})
    assert len(prompts) == 1


def test_a_message_past_the_context_gets_openais_code_and_words(served):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens") as raised:
        served.sdk.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "a" * 1100}])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize("name", [MODEL, "tuned"])
def test_every_route_picks_an_adapter_by_name_and_answers_as_peft_does(served, adapter, name):
    def answer(path, **body):
        whole = served.client.post(path, json={"model": name, "messages": HI, "temperature": 0} | body).json()
        assert whole["model"] == name
        return whole

    prompt = served.client.post("/tokenize", json={"messages": HI, "model": name}).json()["tokens"]
    body = {"prompt": prompt, "max_length": 12, "logprobs": True, "adapter": None if name == MODEL else name}
    native = served.client.post("/generate", json=body).json()
    tokens, text = prompt + native["token_ids"], native["text"]
    logits = expected_logits(tiny_network(), tokens) if name == MODEL else by_peft(tiny_network(), adapter, tokens)
    expected = logits[len(prompt) - 1 : -1].log_softmax(-1).gather(1, torch.tensor(native["token_ids"])[:, None])
    assert native["logprobs"] == pytest.approx(expected[:, 0].tolist(), abs=1e-3)
    assert answer("/v1/chat/completions", max_tokens=12)["choices"][0]["message"]["content"] == text
    assert answer("/v1/messages", max_tokens=12)["content"][0]["text"] == text
    assert (
        served.sdk.completions.create(model=name, prompt=prompt, temperature=0, max_tokens=12).choices[0].text == text
    )
    assert served.sdk.responses.create(model=name, input=HI, temperature=0, max_output_tokens=12).output_text == text


def test_adapters_are_listed_after_the_model_and_another_name_is_told_them(served):
    assert [(model.id, model.parent) for model in served.sdk.models.list()] == [(MODEL, None), ("tuned", MODEL)]
    assert served.client.get("/info").json()["adapters"] == ["tuned"]
    with pytest.raises(openai.NotFoundError, match="adapters are 'tuned'"):
        served.sdk.chat.completions.create(model="other", messages=HI)


def with_generation_config(folder, **settings):
    save(tiny_network(), folder)
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": END} | settings))
    return folder


def test_model_defaults_fill_in_only_what_a_request_leaves_out(served, tmp_path):
    def tokens(server, **fields):
        body = {"messages": HI, "return_token_ids": True, "ignore_eos": True} | fields
        return choice_of(server, body)["token_ids"]

    sampling = {"temperature": 0.4, "top_k": 9, "repetition_penalty": 1.5}
    folder = with_generation_config(tmp_path, do_sample=True, max_new_tokens=20, **sampling)
    with serving_sdk(folder, model_defaults=True) as filling, serving_sdk(folder, model_defaults=False) as ignoring:
        assert tokens(filling) == tokens(served, max_tokens=20, **sampling) != tokens(served, max_tokens=20)
        assert tokens(ignoring, max_tokens=20) == tokens(served, max_tokens=20)
        own = {"temperature": 2, "max_tokens": 30}
        assert tokens(filling, **own) == tokens(served, **sampling | own)
        assert tokens(filling, temperature=0) == tokens(served, temperature=0, repetition_penalty=1.5, max_tokens=20)
        for limit in (30, 100):
            body = {"messages": HI, "max_tokens": limit, "logit_bias": {END: -100}}
            assert filling.client.post("/v1/messages", json=body).json()["usage"]["output_tokens"] == limit


def test_a_checkpoint_that_is_greedy_makes_a_chat_so_unless_it_asks_to_sample(served, tmp_path):
    body = {"messages": HI, "max_tokens": 12}
    with serving_sdk(with_generation_config(tmp_path, do_sample=False)) as greedy:
        assert choice_of(greedy, body) == choice_of(served, body | {"temperature": 0})
        assert choice_of(greedy, body | {"temperature": 1}) == choice_of(served, body)


def test_by_default_other_protocols_sample_as_the_makers_say_and_no_answer_is_cut_short(served, tmp_path):
    sampling = {"temperature": 0.4, "top_k": 9, "repetition_penalty": 1.5}
    folder = with_generation_config(tmp_path, do_sample=True, max_new_tokens=3, **sampling | {"top_k": 9.0})
    chat, native = {"messages": HI, "min_tokens": 2, "stop": "e"}, {"prompt": "Hi", "eos": []}
    with serving_sdk(folder) as default:
        assert default.client.get("/info").json()["model_defaults"] == sampling
        assert default.sdk.responses.create(model=MODEL, input="Hi", max_output_tokens=1).temperature == 0.4
        assert len(choice_of(default, chat)["text"]) > 3
        for body in (chat, {"prompt": "Hi"}):
            assert choice_of(default, body) == choice_of(served, body | sampling) != choice_of(served, body)
        ours, greedy = (each.client.post("/generate", json=native).json()["token_ids"] for each in (default, served))
        assert ours == greedy


def test_a_suppressed_token_is_written_only_where_a_constraint_allows_no_other(load, tmp_path):
    network, prompt = tiny_network(), [5, 6, 7]

    def by_transformers(*suppressed):
        options = {"max_new_tokens": 8, "eos_token_id": None, "suppress_tokens": [*suppressed, *range(END + 1, WIDTH)]}
        return network.generate(torch.tensor([prompt]), **options)[0, 3:].tolist()

    first, letter = by_transformers()[0], byte_tokenizer().encode("q")[0]
    folder = with_generation_config(tmp_path, suppress_tokens=[first, letter, 10**6])
    fields = {"prompt": prompt, "max_length": 8, "eos": []}
    plain, biased, forced = generate(
        load(folder), [fields, fields | {"logit_bias": {first: 100}}, fields | {"regex": "q", "temperature": 1e-5}]
    )
    assert list(plain.token_ids) == list(biased.token_ids) == by_transformers(first, letter)
    assert forced.text == "q"
    assert generate(load(folder, model_defaults=False), [fields])[0].token_ids[0] == first


@pytest.mark.parametrize("stated", [{"top_p": 7}, {"do_sample": "no"}, {"suppress_tokens": ["<image>"]}])
def test_model_defaults_that_no_request_could_give_stop_the_start(load, tmp_path, stated):
    with pytest.raises(StartupError, match=rf"generation_config\.json.*{next(iter(stated))}.*--no-model-defaults"):
        load(with_generation_config(tmp_path, **stated))
    load(tmp_path, model_defaults=False)


@both_routes
def test_the_models_own_end_token_may_stand_beside_a_format(served, body):
    body = body | {"regex": "[a-c]{2,5}", "max_tokens": 9}
    assert choice_of(served, body | {"stop_token_ids": [END]}) == choice_of(served, body)
