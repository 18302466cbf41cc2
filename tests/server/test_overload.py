"""Full queues, deadlines, and clients that leave or stall."""

import json
import socket
import threading
from unittest import mock

import pytest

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
from tokenloom.server import responses

SHORT = {"prompt": "a", "max_length": 3, "eos": []}


@pytest.fixture
def server(tiny_llama):
    with serving(tiny_llama, max_running=1, max_waiting=3, step_tokens=16) as server:
        yield server


def test_a_full_queue_answers_429_without_tokenizing_and_probes_still_answer(server):
    with braked(server) as brake:
        admitted = [post(server, SHORT) for _ in range(4)]
        until(lambda: brake.entered and len(server.service.jobs) == 4)
        with mock.patch.object(server.runtime.vocabulary, "encode") as encode:
            for path in ("/generate", "/v1/completions"):
                response = server.client.post(path, json={"prompt": "a", "stream": True})
                assert refusal(response, 429)["code"] == "overloaded"
                assert response.headers["retry-after"] == "1"
        encode.assert_not_called()
        counts = metrics(server)
        assert (counts["num_requests_running"], counts["num_requests_waiting"]) == (1, 3)
        assert counts["request_failure_total:overloaded"] == 2 and 0 < counts["kv_cache_usage_perc"] < 1
        assert server.client.get("/health").status_code == server.client.get("/ready").status_code == 200
    assert [read(connection)[0] for connection in admitted] == [200] * 4
    generate(server, **SHORT)


def test_n_and_prompt_lists_count_for_their_answers_and_what_could_never_fit_gets_400(server):
    with braked(server):
        first = post(server, {"prompt": "a", "n": 3, "max_tokens": 1}, "/v1/completions")
        until(lambda: server.service.jobs)
        for fields, status in [({"n": 2}, 429), ({"prompt": ["a", "b"]}, 429), ({"n": 5}, 400), ({"n": 10**6}, 400)]:
            refusal(server.client.post("/v1/completions", json={"prompt": "a"} | fields), status)
    assert read(first)[0] == 200
    assert metrics(server)["e2e_request_latency_seconds_count"] == 3


def test_plain_requests_do_not_wait_behind_constraint_compiles(tiny_llama):
    with serving(tiny_llama) as server:
        compiler, go = server.runtime.intake.compiler(), threading.Event()
        compile_now = compiler.compile
        with mock.patch.object(
            compiler, "compile", side_effect=lambda *a, **k: go.wait(60) and compile_now(*a, **k)
        ) as slow:
            stuck = [post(server, {"prompt": "a", "regex": "b"}) for _ in range(12)]
            until(lambda: server.runtime.worker.admitted == 12 and slow.call_count == 8)
            assert server.client.post("/generate", json=SHORT, timeout=20).status_code == 200
            late = server.client.post("/generate", json={"prompt": "a", "regex": "b", "timeout": 0.05})
            assert refusal(late, 408)["code"] == "timeout"
            for connection in stuck[1:]:
                connection.close()
            until(lambda: server.runtime.worker.admitted == 1)
            go.set()
            assert json.loads(read(stuck[0])[1])["text"] == "b"
            assert slow.call_count <= 9  # those who left while waiting cost nothing


@pytest.mark.parametrize(
    ("body", "steps"),
    [(ENDLESS | {"stream": True}, 3), (ENDLESS, 3), ({"prompt": "a" * 900, "stream": True}, 1)],
    ids=["mid-stream", "plain", "mid-prompt"],
)
def test_a_client_that_leaves_stops_its_work_within_a_step(server, body, steps):
    with braked(server) as brake:
        with post(server, body):
            for _ in range(steps):
                brake.step()
        until(lambda: not server.runtime.worker.admitted)
        brake.release()
        until_idle(server)
        assert brake.entered == steps + 1
    counts = metrics(server)
    assert (counts["request_failure_total:aborted"], counts["request_success_total:length"]) == (1, 0)


def test_a_client_that_leaves_the_queue_never_runs(server):
    with braked(server) as brake:
        first = post(server, SHORT)
        until(lambda: brake.entered)
        with post(server, ENDLESS):
            until(lambda: metrics(server)["num_requests_waiting"] == 1)
        until(lambda: metrics(server)["num_requests_waiting"] == 0)
    assert read(first)[0] == 200
    until_idle(server)
    assert metrics(server)["prefix_cache_queries_total"] == 1


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
def test_a_deadline_ends_a_request_whether_running_or_queued(server, path):
    with braked(server):
        running = post(server, {"prompt": "a", "timeout": 1, "stream": True}, path)
        until(lambda: server.service.jobs)
        error = refusal(server.client.post(path, json={"prompt": "a", "timeout": 0.1}), 408)
        assert (error["code"], "0.1 s" in error["message"]) == ("timeout", True)
        status, text = read(running)
        assert (status, events(text)[-1]["error"]["code"]) == (200, "timeout")
    until_idle(server)
    assert metrics(server)["request_failure_total:timeout"] == 2


def test_a_request_cannot_outlast_the_servers_deadline(tiny_llama):
    with serving(tiny_llama, {"request_timeout": 0.1}) as server, braked(server):
        for fields in ({}, {"timeout": 1e300}):
            assert "0.1 s" in refusal(server.client.post("/generate", json=SHORT | fields), 408)["message"]


def test_a_waiting_stream_gets_its_headers_and_keep_alives(server, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_SECONDS", 0.02)
    with braked(server) as brake, server.client.stream("POST", "/generate", json=SHORT | {"stream": True}) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["x-accel-buffering"] == "no" and "no-cache" in response.headers["cache-control"]
        text = response.iter_text()
        assert next(text).startswith(": keep-alive\n\n")
        brake.release()
        assert events("".join(text))[-1]["finish_reason"] == "length"


@pytest.fixture
def impatient(tiny_llama):
    with serving(tiny_llama, {"client_timeout": 0.3}) as server:
        server.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        yield server


@pytest.mark.parametrize("length", [900, 5], ids=["mid-answer", "once it is all computed"])
def test_a_client_that_stops_reading_is_dropped(impatient, length):
    body = {"prompt": "a" * 120, "n": 8, "max_tokens": length, "ignore_eos": True, "stream": True}
    body |= {"echo": True, "logprobs": 20}
    with post(impatient, body, "/v1/completions", receive_buffer=4096):
        until(lambda: impatient.service.jobs)
        generate(impatient, **SHORT)
        until_idle(impatient)
    assert metrics(impatient)["request_failure_total:aborted"] == 1


def test_a_client_that_stops_sending_is_dropped_but_one_that_waits_for_us_is_not(impatient):
    with braked(impatient):
        patient = post(impatient, SHORT)
        with connect(impatient) as silent, connect(impatient, b"POST /generate HTTP/1.1\r\nHo") as halting:
            assert silent.recv(1) == halting.recv(1) == b""
        assert read(connect(impatient, b"POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{"))[0] == 408
    assert read(patient)[0] == 200
