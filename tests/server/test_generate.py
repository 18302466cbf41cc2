"""The contract of /generate, against transformers, `re` and jsonschema."""

import json
import re

import jsonschema
import pytest
import torch

from tests.server.serving import serving
from tests.server.watching import content, generate, metrics, refusal, stream, together
from tests.tiny import DISTILGPT2, END, WIDTH, byte_tokenizer, tiny_network
from tokenloom.server.schemas import GenerateBody

PROMPT = {"prompt": "Hello there", "max_length": 12, "eos": []}
TOKENIZER = byte_tokenizer()
IDS = TOKENIZER.encode("Hello there")


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama) as server:
        yield server


@pytest.fixture(scope="module")
def gpt2():
    with serving(DISTILGPT2) as server:
        yield server


@pytest.fixture(scope="module")
def logits():
    """transformers' logits at each new token, given the tokens before it."""
    network = tiny_network()
    return lambda new: network(torch.tensor([IDS + new])).logits[0, len(IDS) - 1 : -1].detach()


def test_the_default_is_greedy_and_reports_usage_timing_and_log_probabilities(server, logits):
    answer = generate(server, **PROMPT, logprobs=True)
    tokens, rows = answer["token_ids"], logits(answer["token_ids"])
    assert set(answer) == {"text", "token_ids", "logprobs", "finish_reason", "seed", "usage", "timing"}
    assert tokens == rows[:, : END + 1].argmax(-1).tolist()
    assert answer["text"] == TOKENIZER.decode(tokens, skip_special_tokens=True)
    assert answer["finish_reason"] == "length"
    assert answer["usage"] == {"prompt_tokens": 11, "completion_tokens": 12, "cached_tokens": 0}
    assert 0 <= answer["timing"]["queue_ms"] <= answer["timing"]["first_token_ms"] <= answer["timing"]["total_ms"]


def test_log_probabilities_are_those_of_the_unfiltered_model(gpt2):
    from transformers import AutoModelForCausalLM

    prompt = [464, 3139, 286, 4881, 318]
    answer = generate(gpt2, prompt=prompt, max_length=4, temperature=3, top_k=5, seed=1, logprobs=True)
    rows = AutoModelForCausalLM.from_pretrained(DISTILGPT2)(torch.tensor([prompt + answer["token_ids"]])).logits[0]
    expected = rows[4:-1].log_softmax(-1)[range(4), answer["token_ids"]]
    assert answer["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_token_ids_are_the_same_prompt_as_their_text(server):
    for echo in (False, True):
        body = PROMPT | {"echo": echo}
        assert content(generate(server, **body | {"prompt": IDS})) == content(generate(server, **body))


def test_echo_puts_the_prompt_first(server):
    assert generate(server, **PROMPT, echo=True)["text"] == "Hello there" + generate(server, **PROMPT)["text"]


def test_max_length_is_100_or_what_the_context_has_room_for_and_may_be_0(server):
    assert len(generate(server, prompt="a", eos=[])["token_ids"]) == 100
    assert len(generate(server, prompt="a" * 1020, eos=[])["token_ids"]) == 4
    nothing = generate(server, prompt="a", max_length=0)
    assert (nothing["text"], nothing["token_ids"], nothing["finish_reason"]) == ("", [], "length")


def test_a_request_past_the_context_is_refused_with_both_numbers(server):
    error = refusal(server.client.post("/generate", json={"prompt": "a" * 1020, "max_length": 50, "stream": True}))
    assert error["param"] == "max_length"
    assert "1,020" in error["message"] and "1,024" in error["message"]
    assert generate(server, prompt="a" * 1020, max_length=4, eos=[])["usage"]["completion_tokens"] == 4


def test_an_empty_prompt_begins_from_the_start_token(server):
    assert content(generate(server, prompt="", max_length=5)) == content(generate(server, prompt=[END], max_length=5))


def test_a_special_tokens_text_in_a_prompt_is_that_token(server):
    assert generate(server, prompt="a<|end|>", max_length=0)["usage"]["prompt_tokens"] == 2


def test_the_models_end_token_is_in_the_ids_and_not_in_the_text(server):
    answer = generate(server, prompt="a", logit_bias={END: 100})
    assert (answer["text"], answer["token_ids"], answer["finish_reason"]) == ("", [END], "stop")
    endless = generate(server, prompt="a", logit_bias={END: 100}, eos=[], max_length=3)
    assert (endless["text"], endless["token_ids"], endless["finish_reason"]) == ("", [END] * 3, "length")


@pytest.mark.parametrize("eos", [0, "!", [5, "!"]])
def test_an_end_token_can_be_given_by_id_or_text(server, eos):
    answer = generate(server, prompt="a", logit_bias={0: 100}, eos=eos)
    assert (answer["text"], answer["token_ids"], answer["finish_reason"]) == ("", [0], "stop")


def test_the_returned_seed_gives_the_answer_again(server):
    first, second = (generate(server, **PROMPT, do_sample=True) for _ in range(2))
    assert 0 <= first["seed"] < 2**53
    assert first["token_ids"] != second["token_ids"]
    assert content(generate(server, **PROMPT, do_sample=True, seed=first["seed"])) == content(first)


@pytest.mark.parametrize("fields", [{"temperature": 1e-30}, {"temperature": 0, "do_sample": False}, {"top_k": 1}])
def test_sampling_without_any_room_is_greedy(server, fields):
    assert content(generate(server, **PROMPT, **fields)) == content(generate(server, **PROMPT))


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({"top_k": 3}, lambda p: 3),
        ({"filter_thres": 0.98}, lambda p: int(0.02 * WIDTH)),
        ({"top_p": 0.3}, lambda p: int((p.cumsum(0) < 0.3).sum()) + 1),
        ({"min_p": 0.4}, lambda p: int((p >= 0.4 * p[0]).sum())),
    ],
)
def test_a_filter_implies_sampling_and_keeps_only_the_best_tokens(server, logits, fields, kept):
    tokens = generate(server, **PROMPT | {"max_length": 40}, **fields, seed=3)["token_ids"]
    ranked, order = logits(tokens)[:, : END + 1].softmax(-1).sort(descending=True)
    ranks = [row.tolist().index(token) for row, token in zip(order, tokens, strict=True)]
    assert any(ranks)
    assert all(rank < kept(row) for rank, row in zip(ranks, ranked, strict=True))


def test_the_bias_comes_before_the_penalties(server, logits):
    fields = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.7, "logit_bias": {7: 6.0}}
    tokens = generate(server, **PROMPT | {"max_length": 30}, **fields)["token_ids"]
    for index, row in enumerate(logits(tokens)[:, : END + 1]):
        row[7] += 6
        for seen in {*IDS, *tokens[:index]}:
            row[seen] = row[seen] / 1.3 if row[seen] > 0 else row[seen] * 1.3
        for new in set(tokens[:index]):
            row[new] -= 0.4 + 0.7 * tokens[:index].count(new)
        assert tokens[index] == row.argmax()


@pytest.mark.parametrize("fields", [{}, {"echo": True, "logprobs": True}, {"regex": "[a-z ]+\\."}, {"max_length": 0}])
def test_a_stream_joins_to_the_plain_answer(gpt2, fields):
    body = {"prompt": "Once upon a", "max_length": 6, "temperature": 0.9, "seed": 5} | fields
    whole, parts = generate(gpt2, **body), stream(gpt2, **body)
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert [score for part in parts for score in part.get("logprobs", [])] == pytest.approx(whole.get("logprobs", []))
    assert set(parts[-1]) == set(whole)
    assert all(set(part) <= {"text", "token_ids", "logprobs"} for part in parts[:-1])


def test_a_stop_string_split_over_tokens_never_shows(gpt2):
    body = {"prompt": "one two three one two three one two three", "max_length": 4}
    assert generate(gpt2, **body)["text"].startswith(" one two three")
    parts = stream(gpt2, **body, stop=["o thr"])
    assert "".join(part["text"] for part in parts) == " one tw"
    assert parts[-1]["finish_reason"] == "stop"
    assert generate(gpt2, **body, stop="two")["text"] == " one "


def test_a_seeded_answer_is_the_same_alone_and_among_15_others(server):
    body = PROMPT | {"temperature": 1.0, "logprobs": True, "seed": 7}
    alone = generate(server, **body)
    answers = together(server, [body | {"prompt": "x" * seed, "seed": seed} for seed in range(15)] + [body])
    crowded = json.loads(answers[-1][1])
    assert crowded["token_ids"] == alone["token_ids"]
    tolerance = 0 if server.client.get("/info").json()["repeatable"] else 1e-4
    assert crowded["logprobs"] == pytest.approx(alone["logprobs"], abs=tolerance, rel=0)


def test_a_repeated_prompt_is_found_in_the_cache_under_the_same_salt_only(server):
    body = {"prompt": "A prompt that is long enough to fill some blocks.", "max_length": 1}
    before = metrics(server)["prefix_cache_hits_total"]
    found = [generate(server, **body, cache_salt=salt)["usage"]["cached_tokens"] for salt in "aab"]
    assert found == [0, 48, 0]
    assert metrics(server)["prefix_cache_hits_total"] - before == 48


def test_null_means_left_out(server):
    nulls = dict.fromkeys(GenerateBody.model_fields)
    assert content(generate(server, **nulls | {"prompt": "a"})) == content(generate(server, prompt="a"))


@pytest.mark.parametrize("pattern", ["🦩{3} 鬱蒼", "[а-я]{4} \\w{3}", "a\u2028b\x85c"])
def test_no_event_holds_part_of_a_character_or_a_line_break(gpt2, pattern):
    response = gpt2.client.post("/generate", json={"prompt": "Say:", "regex": pattern, "stream": True})
    parts = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    assert re.fullmatch(pattern, "".join(part["text"] for part in parts))
    assert not any("\ufffd" in part["text"] for part in parts)
    assert parts[-1]["finish_reason"] == "stop"


def test_a_match_is_finished_within_the_budget_unless_finish_match_is_off(gpt2):
    body = {"prompt": "Once upon a time there was", "regex": "[a-z ]+\\.", "max_length": 6, "logit_bias": {13: -100}}
    steered, cut = generate(gpt2, **body), generate(gpt2, **body, finish_match=False)
    assert re.fullmatch(body["regex"], steered["text"])
    assert (steered["finish_reason"], steered["steered"]) == ("stop", True)
    assert len(steered["token_ids"]) <= 6
    assert re.fullmatch("[a-z ]+", cut["text"])
    assert cut["finish_reason"] == "length" and "steered" not in cut


def test_a_choice_ends_without_spending_an_end_token(server):
    answers = [generate(server, prompt="a", choice=["red", "green", "blue"], temperature=5, seed=i) for i in range(12)]
    assert {answer["text"] for answer in answers} == {"red", "green", "blue"}
    assert all(answer["finish_reason"] == "stop" and END not in answer["token_ids"] for answer in answers)


def test_answers_fit_their_json_schema(server):
    fields = {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 3, "maximum": 9}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for seed in range(5):
        answer = generate(server, prompt="a", json_schema=schema, do_sample=True, seed=seed, max_length=40)
        jsonschema.validate(json.loads(answer["text"]), schema)


def test_whitespace_never_runs_on_in_json(gpt2):
    for layout, too_much in [("model", r"(\n\s*){3}|[ \t]{33}"), ("compact", r"\s")]:
        body = {"prompt": "JSON:", "json_schema": {"type": "object"}, "json_whitespace": layout, "max_length": 20}
        text = generate(gpt2, **body)["text"]
        assert isinstance(json.loads(text), dict)
        assert not re.search(too_much, re.sub(r'"(\\.|[^"\\])*"', '""', text))


def test_answers_fit_their_grammar(server):
    grammar = 'start: "(" start ")" | "x"'
    for seed in range(5):
        text = generate(server, prompt="a", grammar=grammar, temperature=5, seed=seed, max_length=30)["text"]
        assert text == "(" * text.index("x") + "x" + ")" * text.index("x")


def test_token_healing_lets_a_url_go_on(gpt2):
    body = {"prompt": 'The link is <a href="http:', "max_length": 3}
    assert not generate(gpt2, **body)["text"].startswith("//")
    assert generate(gpt2, **body, token_healing=True)["text"].startswith("//")
    assert generate(gpt2, **body, token_healing=True, echo=True)["text"].startswith(body["prompt"] + "//")


def test_a_pattern_that_would_take_forever_is_refused(server):
    response = server.client.post("/generate", json={"prompt": "a", "regex": "((a{1,999}){1,999}){1,999}"})
    assert refusal(response)["param"] == "regex"


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": None}, "prompt", "prompt: must be text or a list."),
        ({"prompt": []}, "prompt", "at least one"),
        ({"prompt": [1, "b"]}, "prompt", "prompt[1]: must be an integer."),
        ({"prompt": [END + 1]}, "prompt", "0 to 256"),
        ({"prompt": "a" * 1025}, "prompt", "1,024"),
        ({"max_tokens": 5}, "max_tokens", "max_tokens: is not a field"),
        ({"max_length": -1}, "max_length", "from 0"),
        ({"max_length": "5"}, "max_length", "max_length: must be an integer."),
        ({"stream": 1}, "stream", "stream: must be true or false."),
        ({"eos": 1.5}, "eos", "eos: must be an integer or text or a list."),
        ({"eos": [1, {}]}, "eos", "eos[1]: must be an integer or text."),
        ({"eos": "two"}, "eos", "3 tokens"),
        ({"temperature": -1}, "temperature", "from 0"),
        ({"top_p": 1.5}, "top_p", "0 to 1"),
        ({"top_k": 5, "do_sample": False}, "top_k", "do_sample"),
        ({"filter_thres": 0.5, "do_sample": False}, "filter_thres", "do_sample"),
        ({"timeout": 0}, "timeout", "timeout: must be greater than 0."),
        ({"logit_bias": {"9999999": 5}}, "logit_bias", "0 to 256"),
        ({"logit_bias": {"-1": 5}}, "logit_bias", "0 to 256"),
        ({"logit_bias": {"3": "up"}}, "logit_bias", "logit_bias.3: must be a number."),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "logit_bias", "4,096"),
        ({"stop": ["a"] * 65}, "stop", "64"),
        ({"stop": "a" * 1025}, "stop", "1,024"),
        ({"stop": ""}, "stop", "empty"),
        ({"regex": "(a+)b\\1"}, "regex", "reference"),
        ({"regex": "a" * 20_001}, "regex", "20,000"),
        ({"regex": "a", "choice": ["a"]}, "choice", "regex"),
        ({"regex": "a", "eos": 5}, "eos", "regex"),
        ({"json_schema": {"type": "pony"}}, "json_schema", "type"),
        ({"choice": []}, "choice", "choice"),
        ({"grammar": "start: missing"}, "grammar", "missing"),
    ],
)
def test_a_bad_field_is_refused_by_name_before_any_stream_starts(server, fields, param, words):
    error = refusal(server.client.post("/generate", json={"prompt": "a", "stream": True} | fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert words in error["message"]


def test_info_describes_the_model_and_the_limits(tiny_llama):
    with serving(tiny_llama, {"served_model_name": "mine"}, max_waiting=5, context_length=200) as server:
        info = server.client.get("/info").json()
    assert (info["model"], info["device"], info["dtype"], info["attention"]) == ("mine", "cpu", "float32", "causal")
    assert info["kernels"] in ("avx512", "avx512f", "avx2", "neon", "reference")
    assert isinstance(info["repeatable"], bool)
    assert info["limits"].items() >= {"context_length": 200, "max_waiting": 5, "max_body_bytes": 4 * 2**20}.items()
