"""Filling in the middle, through OpenAI's `suffix` and with the bodies of llama.cpp's editor plug-ins."""

import json
import shutil

import pytest

from tests.server.sdk import post, refusal, serving_sdk, writing
from tests.tiny import GRANITE, byte_tokenizer

GAP = {"input_prefix": "def f(a):\n", "prompt": "    ret", "input_suffix": "\nprint(f(1))\n"}
PROMPT = "<fim_prefix>def f(a):\n    ret<fim_suffix>\nprint(f(1))\n<fim_middle>"
EXTRA = {"input_extra": [{"text": "import math\n" * 20, "time": [1, 2], "filename": "a.py"}]}
PLUG_IN = {"id_slot": 0, "n_predict": 128, "top_k": 40, "top_p": 0.9, "samplers": ["top_k", "top_p", "infill"]}
PLUG_IN |= {"stream": False, "cache_prompt": True, "t_max_prompt_ms": 500, "t_max_predict_ms": 60_000, "stop": []}


@pytest.fixture(scope="module")
def served(tiny_llama, tmp_path_factory):
    folder, tokenizer = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("infill") / "model"), byte_tokenizer()
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"])
    tokenizer.save_pretrained(folder)
    with serving_sdk(folder) as served:
        yield served


def infill(served, body):
    response = served.client.post("/infill", json=body)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("end", ["<|end|>", "<fim_pad>", "<fim_prefix>"])
def test_both_routes_write_the_same_prompt_and_stop_at_the_end_of_the_gap(served, end):
    fields = {"prompt": GAP["input_prefix"] + GAP["prompt"], "suffix": GAP["input_suffix"]}
    with writing(served, f"urn a{end}more") as prompts:
        [choice] = post(served, fields).json()["choices"]
        answer = infill(served, GAP)
    assert prompts == [PROMPT] * 2
    assert (choice["text"], choice["finish_reason"]) == ("urn a", "stop")
    assert (answer["content"], answer["stop_type"]) == ("urn a", "eos")


@pytest.mark.parametrize(
    ("gap", "overrun", "suffix"),
    [
        ("a + b", "\n\nprint(1)", "\n\nprint(1)\n"),
        ("a + b", "\n\ndef g():\n    pass", "\n\n\ndef g():\n    return 1\n"),
        ("radius", " ** 2\nmore", " ** 2\n"),
        ("if (a) {\n    b();\n  }\n} else {\n  c();", "\n}\nmore", "\n}\n"),
        ("() => {\n  a()\n}", ")\nnext()\nmore", ")\nnext()\n"),
        ("if a:\n        return b", "\n    return b", "\n    return b\n"),
        ("f(a)\ng(b", "", ")"),
    ],
)
def test_a_model_that_writes_on_into_the_suffix_is_stopped_at_the_gap_s_end(served, gap, overrun, suffix):
    with writing(served, gap + overrun):
        answer = infill(served, {"input_prefix": "a", "input_suffix": suffix})
        [choice] = post(served, {"prompt": "a", "suffix": suffix, "max_tokens": 80}).json()["choices"]
    assert (answer["content"], answer["stop_type"], answer["stopping_word"], choice["text"]) == (gap, "eos", "", gap)


def test_a_trained_model_fills_gaps_from_both_of_their_sides():
    gaps = [("def total(numbers):\n    ", "result = 0", "\n    for n in numbers:\n        result += n\n")]
    gaps += [("def area(radius):\n    return math.pi * ", "radius", " ** 2\n")]
    with serving_sdk(GRANITE, chat_template=None, threads=1, cache_tokens=512, context_length=512) as granite:
        for prefix, middle, suffix in gaps:
            body = {"prompt": prefix, "suffix": suffix, "temperature": 0}
            assert post(granite, body).json()["choices"][0]["text"] == middle


def test_a_suffix_goes_with_several_prompts_token_ids_and_a_constraint(served):
    body = {"prompt": ["a", [65]], "suffix": "c", "n": 2, "regex": "[0-9]{3}", "return_token_ids": True}
    choices = post(served, body).json()["choices"]
    prompts = [served.runtime.vocabulary.decode(choice["prompt_token_ids"]) for choice in choices]
    assert prompts == [f"<fim_prefix>{prefix}<fim_suffix>c<fim_middle>" for prefix in "aabb"]
    assert all(choice["text"].isdecimal() for choice in choices)


def test_llama_vim_finds_its_fields_under_their_paths(served):
    paths = ["content", "timings/prompt_n", "timings/predicted_per_second", "truncated", "tokens_cached"]
    with writing(served, "urn (a\n      + 1)\nprint()"):
        answer = infill(served, GAP | EXTRA | PLUG_IN | {"n_indent": 4, "response_fields": [*paths, "content/a", "b"]})
    assert list(answer) == paths and answer["content"] == "urn (a\n      + 1)\n"


def test_llama_vscode_gets_a_list_of_answers(served):
    answers = infill(served, GAP | PLUG_IN | {"n_cmpl": 3, "n_predict": 4, "ignore_eos": True, "return_tokens": True})
    assert [(each["index"], len(each["tokens"]), each["stop_type"]) for each in answers] == [
        (index, 4, "limit") for index in range(3)
    ]


def test_the_other_files_are_read_ahead_and_the_next_keystroke_reuses_the_cache(served):
    warming = {"input_prefix": "", "input_suffix": "", "prompt": "", "n_predict": 0, "temperature": 0.0, "samplers": []}
    body = GAP | EXTRA | PLUG_IN | {"input_prefix": "x = 1\n" * 40, "n_predict": 2, "cache_salt": "typing"}
    assert infill(served, body | warming | {"t_max_predict_ms": 1, "response_fields": [""]}) == {}
    nothing = infill(served, body | warming)
    assert (nothing["content"], nothing["tokens_predicted"]) == ("", 0)
    first, second = infill(served, body), infill(served, body | {"prompt": "    retu"})
    assert first["tokens_cached"] >= 240
    assert second["timings"]["prompt_n"] < len(GAP["input_suffix"]) + 3 + 16


def test_a_stream_adds_up_to_the_whole_answer(served):
    body = GAP | {"seed": 3, "n_predict": 30, "ignore_eos": True, "return_tokens": True}
    whole, response = infill(served, body), served.client.post("/infill", json=body | {"stream": True})
    *parts, last = [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n") if line[:1] == "d"]
    assert "".join(part["content"] for part in parts) == whole["content"] and not any(part["stop"] for part in parts)
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert (last["stop"], last["content"], last["tokens_predicted"]) == (True, "", 30)


def test_a_stop_string_is_named(served):
    with writing(served, "urn a; b"):
        answer = infill(served, GAP | {"stop": [";"]})
    assert (answer["content"], answer["stop_type"], answer["stopping_word"]) == ("urn a", "word", ";")


def test_a_long_file_is_cut_for_an_editor_and_refused_on_openai_s_route(served):
    answer = infill(served, {"input_prefix": "a" * 5000, "input_suffix": "b" * 5000, "ignore_eos": True})
    assert answer["truncated"] and answer["tokens_predicted"] == 1024 - answer["tokens_evaluated"] >= 256
    error = post(served, {"prompt": "a" * 600, "suffix": "b" * 600}).json()["error"]
    assert error["code"] == "context_length_exceeded" and "1,203 tokens" in error["message"]


@pytest.mark.parametrize(
    "fields",
    [
        {"input_suffix": None},
        {"input_extra": [{"filename": "a"}]},
        {"n_predict": -3},
        {"n_indent": 2, "regex": "a"},
        {"n_probs": 3},
        {"n_cmpl": 2, "n": 3},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, fields):
    response = served.client.post("/infill", json=GAP | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(fields)))


def test_a_gap_is_not_echoed(served):
    assert refusal(served, {"prompt": "a", "suffix": "b", "echo": True})[0] == "echo"


def test_a_model_without_such_tokens_says_so(served, tiny_llama):
    with serving_sdk(tiny_llama) as plain:
        assert "no tokens to fill in the middle" in plain.client.post("/infill", json=GAP).json()["error"]["message"]
        assert [each.client.get("/info").json()["infill_format"] for each in (plain, served)] == [None, "starcoder"]
