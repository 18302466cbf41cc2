import json
import sys

import jsonschema
import pytest

import tokenloom
from tests.server.sdk import TEMPLATE
from tokenloom.cli import generate as module
from tokenloom.library.arguments import GENERATE_FIELDS

SCHEMA = {"type": "object", "properties": {"é": {"enum": [1, 2]}}, "required": ["é"], "additionalProperties": False}


@pytest.fixture
def generate(command, tiny_llama):
    return lambda *flags: command("generate", "--model", tiny_llama, "--device", "cpu", "--threads", 1, *flags)


@pytest.fixture(scope="module")
def model(tiny_llama):
    with tokenloom.load(tiny_llama, device="cpu", threads=1) as loaded:
        yield loaded


def test_every_field_that_shapes_an_answer_has_a_flag():
    assert {*module._FIELDS, *module._SWITCHES, "cache_salt", "priority"} == GENERATE_FIELDS


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("", {}),
        ("--temperature 0.8 --top-k 9 --max-length 7", {"temperature": 0.8, "top_k": 9, "max_length": 7}),
        ("--do-sample --stop e --stop t --ignore-eos", {"do_sample": True, "stop": ["e", "t"], "eos": []}),
        ("--logit-bias 70=100 --logit-bias 71=-1 --eos 70", {"logit_bias": {70: 100, 71: -1}, "eos": 70}),
        ("--choice yes --choice no", {"choice": ["yes", "no"]}),
        ("--regex [a-z]+! --max-length 4", {"regex": "[a-z]+!", "max_length": 4}),
        ("--regex a{9} --max-length 4 --no-finish-match", {"regex": "a{9}", "max_length": 4, "finish_match": False}),
    ],
)
def test_the_text_is_that_of_the_same_fields_in_python(generate, model, flags, fields):
    result = generate("Hello", "--seed", 3, *flags.split())
    assert (result.code, result.out, result.err) == (0, model.generate("Hello", seed=3, **fields)["text"] + "\n", "")


def test_log_probabilities_come_in_the_whole_answer_as_json(generate, model):
    answer, expected = json.loads(generate("Hi", "--logprobs").out), model.generate("Hi", logprobs=True)
    assert answer.keys() == expected.keys()
    assert answer["logprobs"] == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.parametrize("saved", ["é\n two", "\ufeffé\r\n two\r\n", "é\r two\r", "é\n two\n\n"])
def test_a_prompt_file_reads_the_same_however_it_was_saved(generate, tmp_path, saved):
    (path := tmp_path / "prompt.txt").write_bytes(saved.encode())
    assert generate("--file", path, "--echo", "--max-length", 0).out == "é\n two\n"


def test_a_prompt_given_as_an_argument_is_left_as_it_is(generate):
    assert generate(" a\n", "--echo", "--max-length", 0).out == " a\n\n"


def test_a_schema_may_be_inline_or_in_a_file_and_a_grammar_in_a_file(generate, tmp_path):
    (path := tmp_path / "schema.json").write_text(json.dumps(SCHEMA, ensure_ascii=False), encoding="utf-8-sig")
    for given in (path, json.dumps(SCHEMA)):
        jsonschema.validate(json.loads(generate("a", "--json-schema", given).out), SCHEMA)
    (path := tmp_path / "grammar.lark").write_bytes(b'start: "<" word ">"\r\nword: "ok"\r\n')
    assert generate("a", "--grammar", path).out == "<ok>\n"


def test_chat_goes_through_the_template(generate, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}>"
    )
    flags = ["Hi", "--chat-template", template, "--echo", "--max-length", 0]
    assert generate(*flags, "--chat").out == "[user]Hi>\n"
    assert generate(*flags, "--system", "Be brief.").out == "[system]Be brief.[user]Hi>\n"


def test_a_terminal_gets_no_escape_codes_from_the_model_and_is_told_why_the_answer_ended(generate, monkeypatch):
    assert generate("a", "--regex", r"\x1b\[2J\n").out == "\x1b[2J\n\n"
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True)
    assert generate("a", "--regex", r"\x1b\[2J\n").out == "\\x1b[2J\n\n"
    assert "reached --max-length, seed 4" in generate("a", "--ignore-eos", "--max-length", 2, "--seed", 4).err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--file", "missing.txt"], "No such file"),
        (["--file", "latin.txt"], "not UTF-8"),
        (["--file", "wide.txt"], "not UTF-8"),
        (["--file", "empty.txt"], "is empty"),
        (["a", "--file", "null.json"], "not allowed with"),
        (["a", "--json-schema", "{oops"], "not JSON"),
        (["a", "--json-schema", "null.json"], "must be a JSON object"),
        (["a", "--logit-bias", "5"], "ID=BIAS"),
        (["a", "--eos", "5", "--ignore-eos"], "--ignore-eos"),
        (["a", "--regex", "("], "--regex: "),
        (["a", "--max-length", 5000], "--max-length: the prompt has 1 token"),
        (["a", "--chat"], "no chat template"),
        (["a", "--cache-tokens", 2**30], "GB is free"),
    ],
)
def test_what_cannot_be_done_is_one_line(generate, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 10**10}))
    (tmp_path / "latin.txt").write_bytes("café au lait".encode("latin-1"))
    (tmp_path / "wide.txt").write_bytes("cafe".encode("utf-16"))
    (tmp_path / "empty.txt").write_text("\n")
    (tmp_path / "null.json").write_text("null")
    result = generate(*flags)
    [line] = result.err.splitlines()
    assert named in line
    assert (result.code > 0, result.out) == (True, "")


def test_a_terminal_with_no_prompt_is_not_waited_on(generate, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: True)
    assert "give it as an argument" in generate().err


def test_a_call_is_printed_as_a_line_of_json(generate):
    tools = json.dumps([{"type": "function", "function": {"name": "pick", "parameters": SCHEMA}}])
    flags = ["Hi", "--chat-template", TEMPLATE, "--tools", tools, "--tool-choice", "required"]
    printed = [json.loads(line) for line in generate(*flags).out.splitlines()]
    assert printed == [call["function"] for call in json.loads(generate(*flags, "--json").out)["message"]["tool_calls"]]
    assert printed[0]["name"] == "pick"
    jsonschema.validate(json.loads(printed[0]["arguments"]), SCHEMA)
