"""The command as a process of its own, where imports, stray warnings and exit codes show."""

import json
import math
import os
import socket
import subprocess
import sys

import pytest

from tests.tiny import byte_tokenizer, tiny_network

COMMAND = [sys.executable, "-m", "tokenloom"]
# The same, in an interpreter where importing torch fails.
TORCHLESS = [sys.executable, "-c", "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tokenloom')"]


def run(command, *arguments, **options):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [*command, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, env=environment, **options)


def one_line(result):
    """The complaint of a failed command, which may have said that it was loading and nothing else."""
    assert result.returncode in (1, 2)
    assert result.stdout == ""
    [line] = [line for line in result.stderr.splitlines() if "Loading " not in line]
    assert line.startswith("tokenloom: ")
    return line


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ([], "generate"),
        (["--help"], "bench"),
        (["--version"], "tokenloom 0."),
        (["serve", "--help"], "--cache-tokens"),
        (["generate", "--help"], "--regex"),
        (["bench", "--help"], "--clients"),
        (["selftest", "--help"], "--only"),
    ],
)
def test_help_needs_no_torch(arguments, shown):
    result = run(TORCHLESS, *arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert shown in result.stdout


def test_a_busy_port_is_one_line_before_torch_is_imported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = one_line(run(TORCHLESS, "serve", "--port", port))
    assert f"127.0.0.1:{port}" in line
    assert "in use" in line


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "hi", "--top-p", "2"], "--top-p: must be from 0 to 1"),
        (["generate", "hi", "--regex", "a", "--choice", "b"], "--choice: cannot be combined with --regex"),
        (["generate", "hi", "--temp", "1"], "--temp"),
        (["serve", "--port", "70000"], "--port"),
        (["sevre"], "sevre"),
    ],
)
def test_a_bad_flag_is_one_line_before_torch_is_imported(arguments, named):
    assert named in one_line(run(TORCHLESS, *arguments))


def test_a_wrong_model_name_is_one_line():
    assert "no-such/model" in one_line(run(COMMAND, "serve", "no-such/model", "--port", 0))


def test_weights_too_large_for_memory_are_one_line(command, tmp_path):
    tiny_network().config.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    # Holes in a file take no disk.
    shape, names = [2**15, 2**15], [f"part{index}.safetensors" for index in range(1024)]
    size = 4 * math.prod(shape)
    for name in names:
        header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}}).encode()
        with open(tmp_path / name, "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + size)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {name: name for name in names}}))
    result = command("generate", "hi", "--model", tmp_path, "--device", "cpu")
    assert result.code == 1
    [line] = result.err.splitlines()
    assert "need 4398.0 GB" in line.replace(",", "")


def test_a_prompt_comes_through_a_pipe_and_only_the_answer_is_printed(tiny_llama):
    flags = ["--model", tiny_llama, "--device", "cpu", "--threads", 1, "--echo", "--regex", "🦩{2}"]
    result = run(COMMAND, "generate", *flags, input="\ufeffhé\r\nyou\r\n")
    assert (result.returncode, result.stdout, result.stderr) == (0, "hé\nyou🦩🦩\n", "")


def test_a_reader_that_leaves_ends_the_command_quietly(tiny_llama):
    flags = ["--model", tiny_llama, "--device", "cpu", "--threads", "1", "--echo"]
    with subprocess.Popen(
        [*COMMAND, "generate", "a", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141
