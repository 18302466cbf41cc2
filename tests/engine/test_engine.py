import json
import re

import pytest
import torch

from tests.tiny import PYTHIA, SMOLLM2, byte_tokenizer, generate, save, tiny_network
from tokenloom.errors import RequestError, StartupError


def answer(runtime, **fields):
    (output,) = generate(runtime, [fields])
    assert output.error is None
    return output


@pytest.mark.parametrize("family", ["llama", "bloom"])
@pytest.mark.parametrize(
    "fields",
    [
        {"max_length": 0, "prompt_logprobs": True},
        {"max_length": 9, "prompt_logprobs": True, "do_sample": True},
        {"max_length": 40, "regex": "The answer is (yes|no), surely"},
        {"max_length": 6, "regex": r"[a-z]+\.\.\.", "logit_bias": {"70": 50}},
    ],
    ids=["prompt", "sampled", "forced", "steered"],
)
def test_every_reported_log_probability_is_the_models(load, tmp_path, family, fields):
    network = tiny_network(family)
    runtime, prompt = load(save(network, tmp_path), step_tokens=16), list(range(40, 90))
    answer(runtime, prompt=prompt, max_length=1)  # so that the prompt is cached
    output = answer(runtime, prompt=prompt, logprobs=True, seed=1, **fields)
    tokens = torch.tensor(prompt + output.token_ids)
    with torch.inference_mode():
        expected = network(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0].tolist()
    scores = (output.prompt_scores or []) + output.scores
    assert [score.token for score in scores] == tokens[1 if "prompt_logprobs" in fields else 50 :].tolist()
    assert [score.logprob for score in scores] == pytest.approx(expected[-len(scores) :], abs=2e-4)
    assert output.finish.usage.completion_tokens == len(output.token_ids)
    assert output.finish.steered == ("logit_bias" in fields)
    if "regex" in fields:
        assert output.token_ids == answer(runtime, prompt=prompt, seed=1, **fields).token_ids


def test_forced_text_takes_a_handful_of_steps(load, tiny_llama):
    runtime, steps = load(tiny_llama), []
    runtime.worker.on_step = steps.append
    pattern = r"After long thought about this question, my answer is (yes|no)\."
    output = answer(runtime, prompt="Well?", regex=pattern)
    assert re.fullmatch(pattern, output.text)
    assert len(steps) == 2  # the model tries a token of its own, and once that does not fit the rest is written for it


def test_the_next_turn_of_a_chat_reuses_the_last_prompt_and_its_answer(load, tiny_llama):
    runtime, prompt = load(tiny_llama), list(range(20))
    first = answer(runtime, prompt=prompt, max_length=30, eos=[])
    second = {"prompt": prompt + first.token_ids + [1, 2, 3], "max_length": 1}
    assert answer(runtime, **second).finish.usage.cached_tokens == 48
    assert answer(runtime, **second, cache_salt="another tenant").finish.usage.cached_tokens == 0


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_pythias_padding_ids_are_never_picked_and_a_regex_works(load, kernels):
    runtime = load(PYTHIA, kernels=kernels, dtype="float32")
    assert (runtime.vocabulary.size, runtime.model.width) == (50_277, 50_304)
    assert re.fullmatch(r"\d{3}-[a-z]+", answer(runtime, prompt="Code:", regex=r"\d{3}-[a-z]+", max_length=8).text)
    with pytest.raises(RequestError, match="logit_bias"):
        answer(runtime, prompt="a", logit_bias={"50277": 100})


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_a_flat_distribution_reaches_every_token_but_the_padding(load, tiny_llama, kernels):
    requests = [{"prompt": "a", "temperature": 1000, "eos": [], "seed": seed} for seed in range(40)]
    outputs = generate(load(tiny_llama, kernels=kernels), requests)
    assert {token for output in outputs for token in output.token_ids} == set(range(257))


def test_token_healing_lets_a_prompt_end_inside_a_token(load):
    runtime, prompt = load(SMOLLM2), 'The link is <a href="http:'
    healed = answer(runtime, prompt=prompt, max_length=3, token_healing=True, echo=True)
    assert healed.text.startswith(prompt + "//")
    assert runtime.vocabulary.decode(healed.token_ids[:1]) == "://"
    assert answer(runtime, prompt=prompt, max_length=9, token_healing=True, regex="[/a-z]{5}").text == "//www"


def test_token_healing_leaves_an_end_token_in_the_prompt(load, tiny_llama):
    runtime, fields = load(tiny_llama), {"prompt": "Q: hi\n", "eos": "\n", "max_length": 5}
    assert answer(runtime, **fields, token_healing=True).text == answer(runtime, **fields).text != ""


def test_an_end_token_that_the_model_cannot_write_is_refused(load, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(99)], special_tokens=True)  # others would stop the start
    save(tiny_network(), tmp_path)
    tokenizer.save_pretrained(tmp_path)
    with pytest.raises(RequestError, match="0 to 299"):
        answer(load(tmp_path), prompt="a", eos="<98>")


def test_requests_in_one_batch_keep_their_own_settings(load, tiny_llama):
    runtime = load(tiny_llama)
    free = answer(runtime, prompt="abc", max_length=12, eos=[])
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1}
    ended, short, listed, chosen = generate(
        runtime,
        [
            {"prompt": "abc", "eos": free.token_ids[4]},
            {"prompt": "abc", "max_length": 2, "eos": []},
            {"prompt": "abc", "json_schema": schema, "do_sample": True, "max_length": 20},
            {"prompt": "abc", "choice": ["left", "right"]},
        ],
    )
    assert ended.token_ids == free.token_ids[: free.token_ids.index(free.token_ids[4]) + 1]
    assert (short.token_ids, short.finish.finish_reason) == (free.token_ids[:2], "length")
    assert {type(item) for item in json.loads(listed.text)} == {bool}
    assert chosen.text in ("left", "right")


def test_a_small_cache_shortens_the_context_with_a_notice(load, tiny_llama, caplog):
    runtime = load(tiny_llama, cache_tokens=64)
    assert "holds 64 tokens" in caplog.text
    assert len(answer(runtime, prompt=[1] * 10, eos=[]).token_ids) == 54
    with pytest.raises(StartupError, match="--cache-tokens"):
        load(tiny_llama, cache_tokens=64, context_length=65)
