import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tests.server.serving import serving
from tokenloom.cli.bench import summarize
from tokenloom.cli.load import Reply, send_all

SMALL = ["--requests", 6, "--clients", 3, "--prompt-tokens", 4, "--max-length", 5]
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2}}\n\ndata: [DONE]\n\n'


@pytest.fixture(scope="module")
def server(tiny_llama, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    settings = {"served_model_name": "tiny", "api_key": ("sesame",)}
    with serving(tiny_llama, settings, chat_template=str(template), threads=1) as running:
        running.client.headers["Authorization"] = "Bearer sesame"
        yield running


@contextmanager
def scripted(answer):
    """Another make of server, where `answer` turns a request's body into a status and a stream."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, stream = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(stream)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{web.server_port}"
        finally:
            web.shutdown()


def test_replies_hold_what_the_plain_routes_answer(server):
    common = {"model": "tiny", "max_tokens": 8, "temperature": 0}
    bodies = [common | {"prompt": "one"}, common | {"messages": [{"role": "user", "content": "another"}]}]
    seconds, replies = send_all(f"{server.url}/v1/", bodies, 2, "sesame")
    plain = server.client.post("/v1/completions", json=bodies[0]).json()
    chat = server.client.post("/v1/chat/completions", json=bodies[1]).json()
    assert [reply.text for reply in replies] == [plain["choices"][0]["text"], chat["choices"][0]["message"]["content"]]
    assert [reply.usage for reply in replies] == [plain["usage"], chat["usage"]]
    for reply in replies:
        assert reply.start < reply.events[0] <= reply.events[-1] <= reply.end < reply.start + seconds


def test_exactly_as_many_requests_are_under_way_as_there_are_clients():
    barrier, under_way, seen = threading.Barrier(3), [], []

    def answer(body):
        under_way.append(body)
        seen.append(len(under_way))
        barrier.wait(30)
        under_way.pop()
        return 200, b'data: {"choices": [{"text": "%s"}]}\n\n' % body["prompt"].encode() + USAGE

    with scripted(answer) as url:
        _, replies = send_all(url, [{"prompt": str(index)} for index in range(9)], 3)
    assert [reply.text for reply in replies] == [str(index) for index in range(9)]
    assert max(seen) == 3


def test_a_role_or_a_comment_does_not_count_as_a_first_token():
    opening = b': keep-alive\r\n\r\ndata:{"choices": [{"delta": {"role": "assistant", "content": ""}}]}\r\n\r\n'
    with scripted(lambda _: (200, opening + b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n' + USAGE)) as url:
        _, [reply] = send_all(url, [{"messages": []}], 1)
    assert (reply.text, len(reply.events), reply.error) == ("a", 1, None)


@pytest.mark.parametrize(
    ("status", "stream", "said"),
    [
        (429, b'{"error": {"message": "Full."}}', "429: Full."),
        (200, b'data: {"error": {"message": "Broke."}}\n\ndata: [DONE]\n\n', "Broke."),
        (200, b'data: {"choices": [{"text": "a"}]}\n\n', "without reporting its usage"),
        (200, b"data: <html>\n\n", "OpenAI's API"),
    ],
)
def test_failures_are_counted_and_add_no_tokens(command, status, stream, said):
    answers = iter([(200, USAGE), (200, USAGE), (status, stream), (200, USAGE)])
    with scripted(lambda _: next(answers)) as url:
        result = command("bench", "--url", url, "--model", "any", "--requests", 3, "--clients", 1, "--json")
    report = json.loads(result.out)
    assert (result.code, report["failed"], report["output_tokens"]) == (1, 1, 4)
    assert result.err.startswith("tokenloom: 1 of 3 requests failed")
    assert said in result.err


def test_prompts_share_just_the_prefix_and_repeat_only_under_a_seed(command):
    def prompts(*flags):
        seen = []
        with scripted(lambda body: (seen.append(body["prompt"].split()), (200, USAGE))[1]) as url:
            command("bench", "--url", url, "--model", "any", "--requests", 2, "--clients", 1, *flags)
        return seen[1:]

    first, second = prompts("--shared-tokens", 10, "--prompt-tokens", 20)
    assert (len(first), first[:10]) == (30, second[:10])
    assert first[10:] != second[10:]
    assert prompts("--seed", 1) == prompts("--seed", 1)
    assert prompts() != prompts()


def test_percentiles_are_numpys():
    times = np.random.default_rng(0).exponential(size=(40, 5)).cumsum(1)
    usage = {"prompt_tokens": 3, "completion_tokens": 7}
    report = summarize(20, [Reply(row[0], list(row[1:4]), row[4], "", usage) for row in times])
    for name, seconds in {
        "time_to_first_token_ms": times[:, 1] - times[:, 0],
        "inter_token_latency_ms": np.diff(times[:, 1:4]),
        "time_per_output_token_ms": (times[:, 4] - times[:, 1]) / 6,
        "request_latency_ms": times[:, 4] - times[:, 0],
    }.items():
        expected = {f"p{rank}": 1000 * np.percentile(seconds, rank) for rank in (50, 95, 99)}
        assert report[name] == pytest.approx(expected, abs=0.01)
    assert (report["requests_per_second"], report["output_tokens_per_second"]) == (2, 14)


@pytest.mark.parametrize("route", [[], ["--chat"]])
def test_the_report_counts_the_tokens_that_the_server_counts(command, server, monkeypatch, route):
    def counted():
        return server.service.metrics.registry.get_sample_value("tokenloom_generation_tokens_total")

    monkeypatch.setenv("TOKENLOOM_API_KEY", "sesame, other")
    before = counted()
    result = command("bench", "--url", server.url, "--json", *SMALL, *route)
    report, warm_up = json.loads(result.out), 2
    assert (result.code, report["model"], report["failed"]) == (0, "tiny", 0)
    assert report["output_tokens"] == counted() - before - warm_up == 30


def test_the_table_has_throughput_and_percentiles_even_for_a_single_token(command, server):
    out = command("bench", "--url", server.url, "--api-key", "sesame", "--requests", 1, "--max-length", 1).out
    rows = {line[:24].strip(): line[24:].split() for line in out.splitlines()}
    assert rows["latency in ms"] == ["p50", "p95", "p99"]
    assert len(rows["time to first token"]) == len(rows["whole request"]) == 3
    assert rows["output tokens"][0] == "1"


def test_what_cannot_be_measured_is_one_line(command, server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for flags, said in [
            (["--url", f"http://127.0.0.1:{deaf.getsockname()[1]}"], "No answer from"),
            (["--url", server.url.removeprefix("http://")], "must start with http://"),
            (["--url", server.url], "401"),
            (["--url", server.url, "--api-key", "sesame", "--model", "other"], "404"),
            (["--url", server.url, "--api-key", "sesame", "--max-length", 5000], "32 of 32 requests failed"),
            (["--url", server.url, "--clients", 0], "from 1 to 4,096"),
        ]:
            result = command("bench", *flags)
            [line] = result.err.splitlines()
            assert said in line
            assert (result.code > 0, result.out) == (True, "")
