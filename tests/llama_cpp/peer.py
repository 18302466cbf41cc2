"""llama.cpp's files and programs, in the folder that LLAMA_CPP names."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tokenloom.cli.served import free_port, launched
from tokenloom.models.checkpoints.gguf.file import read_parts

FOLDER = Path(os.environ.get("LLAMA_CPP", "")).resolve()
CONTEXT = 1024

if not (FOLDER / "build/bin/llama-server").exists():
    pytest.exit("Set LLAMA_CPP to llama.cpp's source, with llama-server and llama-quantize built in build/bin.")


def vocabulary_path(name):
    return FOLDER / f"models/ggml-vocab-{name}.gguf"


def vocabulary(name):
    return {key: value for key, value in read_parts([vocabulary_path(name)])[0].items() if key.startswith("tokenizer.")}


def template(name):
    return (FOLDER / f"models/templates/{name}.jinja").read_text()


def vectors(name):
    """The texts of llama.cpp's own test of a vocabulary, each with the tokens that the model's tokenizer gave."""
    texts, tokens = (Path(f"{vocabulary_path(name)}.{suffix}").read_bytes().decode() for suffix in ("inp", "out"))
    separator = "\n__ggml_vocab_test__\n"
    cases = zip(texts.removesuffix(separator).split(separator), tokens.splitlines(), strict=True)
    return [(text, list(map(int, line.split()))) for text, line in cases]


def quantize(source, kind):
    target = source.with_name(f"{source.stem}-{kind}.gguf")
    command = [FOLDER / "build/bin/llama-quantize", "--allow-requantize", source, target, kind, "1"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return target


@contextmanager
def llama_server(path, *more):
    """A function that posts to llama-server, which keeps keys and values in float32."""

    def post(route, **body):
        status, answer = server.call(route, json.dumps(body))
        assert status == 200, answer
        return json.loads(answer)

    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} -c {CONTEXT} -np 1 -t 1 -fa off -ctk f32 -ctv f32 --no-warmup --fit off"
    command = [str(FOLDER / "build/bin/llama-server"), "-m", str(path), *flags.split(), *more]
    try:
        with launched(f"http://127.0.0.1:{port}", command, "/health") as server:
            yield post
    except SystemExit as failure:  # which would leave a fixture broken for all later models
        pytest.fail(str(failure))
