"""A request's log line says why it failed and how it went, and holds none of its text."""

import logging
import subprocess
import sys

import pytest

from tests.server.sdk import serving_sdk
from tests.server.watching import braked, post, until

PROMPT = "private " * 8


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving_sdk(tiny_llama) as server:
        yield server


@pytest.fixture
def line(caplog):
    """Waits for the line of the request with this id."""
    caplog.set_level(logging.INFO, "tokenloom")

    def find(name):
        lines = until(lambda: [r.fields for r in caplog.records if getattr(r, "fields", {}).get("request_id") == name])
        assert "private" not in f"{lines} {caplog.text}"
        return lines[0]

    return find


@pytest.mark.parametrize(
    ("path", "body", "code", "param"),
    [
        ("/generate", {"prompt": PROMPT, "colour": "private"}, "invalid_request", "colour"),
        ("/generate", {"prompt": "a", PROMPT: 1}, "invalid_request", "?"),
        ("/generate", {"prompt": "a", "a\nstatus=200": 1}, "invalid_request", "?"),
        ("/generate", {"prompt": "a", "logit_bias": {"private": "a"}}, "invalid_request", "logit_bias"),
        ("/generate", {"prompt": PROMPT * 100}, "context_length_exceeded", "prompt"),
        ("/v1/completions", {"prompt": "a", "model": "private"}, "model_not_found", "model"),
        ("/v1/messages", {"messages": [{"role": "private"}], "max_tokens": 1}, "invalid_request", "messages"),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": -5}, "invalid_request", "max_output_tokens"),
    ],
)
def test_a_refusal_is_logged_with_its_code_and_the_field_as_the_client_named_it(server, line, path, body, code, param):
    logged = line(server.client.post(path, json=body).headers["x-request-id"])
    assert (logged["code"], logged["param"]) == (code, param)


def test_an_answer_is_logged_with_the_cached_tokens_and_the_finish_reason_that_the_client_got(server, line):
    reasons = []
    for fields in ({"max_length": 2, "eos": []}, {"regex": "a"}):
        response = server.client.post("/generate", json={"prompt": PROMPT} | fields)
        answer, logged = response.json(), line(response.headers["x-request-id"])
        assert answer["usage"].items() <= logged.items() and logged["finish_reason"] == answer["finish_reason"]
        assert "code" not in logged
        reasons.append(logged["finish_reason"])
    assert reasons == ["length", "stop"] and logged["cached_tokens"] > 0


def test_a_client_that_gives_up_waiting_still_leaves_what_was_cached_in_the_log(server, line):
    body = {"prompt": "Waiting. " * 8, "max_length": 1}
    usage = [server.client.post("/generate", json=body).json()["usage"] for _ in range(2)][-1]
    with braked(server) as brake:
        with post(server, body, headers="X-Request-Id: gone\r\n"):
            until(lambda: brake.entered)
        logged = line("gone")
    assert (logged["outcome"], logged["cached_tokens"]) == ("aborted", usage["cached_tokens"])
    assert "finish_reason" not in logged


def test_a_picture_with_damaged_exif_data_writes_nothing_to_the_log():
    script = r"""
import io, struct
from PIL import Image
from tokenloom.chat.pictures.files import read_file
from tokenloom.server.logs import configure_logging

configure_logging("text")
tags = b"".join(struct.pack("<HHII", 1000 + each, 7, 10**6, 8) for each in range(50))
Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG", exif=b"II*\0\x08\0\0\0\x32\0" + tags)
print(read_file(file.getvalue(), "it").width)
"""
    assert subprocess.check_output([sys.executable, "-c", script], stderr=subprocess.STDOUT, text=True) == "8\n"
