"""What people type for vLLM, llama-server and Ollama leads them to our flag and the command's own help."""

import pytest

from tokenloom.cli.peers import OURS


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("serve --model X", ["--model: ", "'tokenloom serve MODEL'"]),
        ("serve X --max-model-len 4096", ["--max-model-len: use --context-length"]),
        ("serve X --max_num_seqs=8 -tp 2", ["use --max-running", "-tp: a model runs on one device"]),
        ("serve -hf a/b:Q4_0 -c 4096 --jinja", ["serve MODEL", "-c: use --context-length", "--jinja: leave it out"]),
        ("serve X --temp 0.7 --novel", ["in each request", "--novel: unknown"]),
        ("serve --context_length 9", ["use --context-length"]),
        ("serve --contxt-length=9 X", ["perhaps --context-length"]),
        ("generate X Y", ["unrecognized arguments: Y"]),
        ("generate -m X -n 5 --temp 0", ["-m: use --model", "use --max-length", "use --temperature"]),
        ("batch --model X --input-file a -o b", ["'tokenloom batch MODEL'", "use --input"]),
        ("bench --novel", ["--novel: unknown"]),
    ],
)
def test_a_flag_that_is_not_ours_is_answered_in_one_line(command, typed, said):
    result = command(*typed.split())
    [line] = result.err.splitlines()
    assert result.code == 2
    assert [part for part in said if part not in line] == []
    assert line.endswith(f"See 'tokenloom {typed.split()[0]} --help'.")


def test_a_peers_secret_is_not_repeated(command):
    assert "secret" not in command("serve", "--hf-token", "secret", "--admin-key=secret").err


@pytest.mark.parametrize(("typed", "said"), [("run llama3", "generate --chat"), ("-m x.gguf", "serve MODEL")])
def test_a_peers_way_to_start_leads_to_a_command(command, typed, said):
    assert f"'tokenloom {said}" in command(*typed.split()).err


def test_a_prompt_may_look_like_a_peers_flag(command, tiny_llama):
    flags = ["--model", tiny_llama, "--device", "cpu", "--echo", "--max-length", 0]
    assert command("generate", *flags, "--stop=-c", "--", "-n").out == "-n\n"


def test_each_flag_that_is_advised_exists(command):
    helps = " ".join(command(name, "--help").out for name in ("serve", "generate", "batch"))
    assert set(OURS) <= set(helps.replace(",", " ").split())
