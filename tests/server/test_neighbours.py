"""No request stops the others: heavy ones, pipelined ones, and a step that stalls."""

import json
import logging
import socket
import threading
from contextlib import contextmanager
from unittest import mock

import openai
import pytest

from tests.embeddings.tiny import save_embedder
from tests.server.sdk import HI, MODEL, serving_sdk
from tests.server.serving import serving
from tests.server.watching import (
    ENDLESS,
    braked,
    connect,
    events,
    generate,
    metrics,
    post,
    read,
    refusal,
    until,
    until_idle,
)
from tokenloom.engine.pooler import Pooler
from tokenloom.tokenizer import long_text

SHORT = {"prompt": "a", "max_length": 3, "eos": []}


@pytest.fixture
def server(tiny_llama):
    with serving_sdk(tiny_llama) as server:
        yield server


@contextmanager
def long_texts_held(server):
    """Tokenizing a long text waits until the block ends. Yields the list of those that have begun."""
    encode, begun, go = server.runtime.vocabulary.encode, [], threading.Event()

    def held(text, **options):
        if len(text) > 10_000:
            begun.append(text)
            go.wait(60)
        return encode(text[:10_000], **options)

    with mock.patch.object(server.runtime.vocabulary, "encode", held):
        try:
            yield begun
        finally:
            go.set()


def test_large_texts_are_tokenized_one_at_a_time_and_smaller_requests_pass_them(server):
    with long_texts_held(server) as begun:
        heavy = [post(server, {"prompt": "a" * 1_500_000}, "/tokenize") for _ in range(4)]
        until(lambda: begun)
        assert generate(server, prompt="a", regex="b{3}")["text"] == "bbb"
        agent = {"messages": HI, "max_tokens": 1, "user": "x" * 60_000}
        assert server.client.post("/v1/chat/completions", json=agent).status_code == 200
        assert len(begun) == 1
    assert [read(connection)[0] for connection in heavy] == [200] * 4


@pytest.mark.parametrize(("size", "count"), [(11_000, 5), (20_000, 2), (140_000, 2)])
def test_one_keys_bodies_do_not_hold_up_another_keys_of_the_same_size(tiny_llama, size, count):
    with serving(tiny_llama, {"api_key": "ada,bob"}) as server:
        with long_texts_held(server) as begun:
            heavy = [post(server, {"prompt": "a" * size}, "/tokenize", "x-api-key: ada\r\n") for _ in range(count)]
            until(lambda: begun and metrics(server)["key_requests_open:flag:1"] == count)
            content = json.dumps({"prompt": "a", "regex": "b"}) + " " * size
            assert server.client.post("/generate", content=content, headers={"x-api-key": "bob"}).json()["text"] == "b"
            assert metrics(server)["key_requests_open:flag:1"] == count
        assert [read(connection)[0] for connection in heavy] == [200] * count


def test_a_large_answer_is_written_while_the_server_goes_on_answering(tmp_path):
    begun, go, vector = threading.Event(), threading.Event(), Pooler.vector

    def held(*arguments):
        begun.set()
        assert go.wait(20)
        return vector(*arguments)

    with serving(save_embedder(tmp_path, "bert")) as server, mock.patch.object(Pooler, "vector", held):
        many = post(server, {"input": ["a"] * 600}, "/v1/embeddings")
        assert begun.wait(30) and server.client.get("/health").status_code == 200
        go.set()
        assert len(json.loads(read(many)[1])["data"]) == 600


def test_a_small_constraint_passes_four_slow_ones(server):
    compiler, go = server.runtime.intake.compiler(), threading.Event()
    compile_now = compiler.compile

    def slow(constraint, **options):
        assert constraint.value == "b" or go.wait(60)
        return compile_now(constraint, **options)

    with mock.patch.object(compiler, "compile", side_effect=slow) as compiling:
        heavy = [post(server, {"prompt": "a", "regex": "c"}) for _ in range(4)]
        until(lambda: compiling.call_count == 4)
        assert generate(server, prompt="a", regex="b")["text"] == "b"
        go.set()
        assert [read(connection)[0] for connection in heavy] == [200] * 4


def test_a_message_that_cannot_fit_is_refused_before_it_is_tokenized(server):
    with mock.patch.object(long_text, "_Window", wraps=long_text._Window) as read:
        body = {"messages": [{"role": "user", "content": "<|end|>" * 400_000}]}
        assert refusal(server.client.post("/v1/chat/completions", json=body))["code"] == "context_length_exceeded"
    assert 0 < max(call.args[2] for call in read.call_args_list) < 2 * long_text.WINDOW


def raw(body):
    data = json.dumps(body)
    return f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


@pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])
@pytest.mark.parametrize("together", [True, False], ids=["in one write", "in two"])
def test_a_pipelining_client_that_leaves_is_aborted_within_a_step(server, caplog, stream, together):
    request = raw(ENDLESS | {"stream": stream})
    with braked(server) as brake:
        with connect(server, request * (1 + together)) as connection:
            brake.step()
            connection.sendall(request * (not together))
            connection.shutdown(socket.SHUT_WR)
            until(lambda: not server.runtime.worker.admitted)
        brake.release()
        until_idle(server)
        assert brake.entered == 2
    assert metrics(server)["request_failure_total:aborted"] == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_pipelined_requests_are_answered_in_order(server):
    bodies = [SHORT | {"max_length": length, "stream": length == 2} for length in (3, 2, 1)]
    last = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    with connect(server, b"".join(map(raw, bodies)) + last) as connection, connection.makefile("rb") as reply:
        answers = reply.read().split(b"HTTP/1.1 200 OK")[1:]
    assert len(answers) == 4
    assert all(
        b'"completion_tokens":%d' % length in answer for length, answer in zip((3, 2, 1), answers[:3], strict=True)
    )


def test_a_client_that_falls_behind_gets_every_event_in_order(server):
    server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    body = {"prompt": "a", "max_tokens": 400, "ignore_eos": True, "logprobs": 20, "seed": 1}
    connection = post(server, body | {"stream": True}, "/v1/completions", receive_buffer=4096)
    until(lambda: metrics(server)["generation_tokens_total"] == 400)
    scores = [s for event in events(read(connection)[1]) for s in event["choices"][0]["logprobs"]["token_logprobs"]]
    whole = server.client.post("/v1/completions", json=body).json()["choices"][0]
    assert scores == pytest.approx(whole["logprobs"]["token_logprobs"], abs=1e-4)


def test_the_sdk_does_not_ask_again_after_a_deadline(server):
    patient = server.sdk.with_options(max_retries=2)
    with braked(server), pytest.raises(openai.APIStatusError) as raised:
        patient.chat.completions.create(model=MODEL, messages=HI, extra_body={"timeout": 0.05})
    assert raised.value.status_code == 408
    assert metrics(server)["request_failure_total:timeout"] == 1


def test_health_tells_of_a_stall_long_before_the_worker_is_given_up_and_then_recovers(tiny_llama):
    with serving(tiny_llama, {"step_timeout": 5}) as server:
        with braked(server):
            waiting = post(server, SHORT)
            stalled = until(lambda: (response := server.client.get("/health")).is_error and response)
            assert "stalled" in refusal(stalled, 503)["message"]
        assert read(waiting)[0] == server.client.get("/health").status_code == 200
