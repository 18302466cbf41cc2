"""Two replicas on two nodes, through Ray's proxy. The tests with keys share one cluster."""

import json
import random
import socket
import string
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.commands import wait_for
from tests.ray.cluster import cluster
from tests.server.serving import serving
from tests.tiny import save, tiny_network

pytestmark = pytest.mark.timeout(900)

CONTEXT = 65536
ENDLESS = {"max_length": 30_000, "eos": [], "do_sample": True}
RUNNING, WAITING = 16, 4
OTHER_KEYS = [f"key-{number}" for number in range(8)]
chance = random.Random(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save(tiny_network(max_position_embeddings=CONTEXT), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def fleet(model):
    keys = ",".join(["sesame", *OTHER_KEYS])
    variables = {"TOKENLOOM_MODEL": model, "TOKENLOOM_API_KEY": keys, "TOKENLOOM_MAX_WAITING": str(WAITING)}
    with cluster(variables) as fleet:
        fleet.client.headers["Authorization"] = "Bearer sesame"
        yield fleet


@pytest.fixture
def client(fleet):
    wait_for(lambda: idle(fleet.client), seconds=60)
    return fleet.client


def metric(client, name, **labels):
    """By replica, summed over the labels that are not given."""
    values = {}
    for family in text_string_to_metric_families(client.get("/metrics").raise_for_status().text):
        for sample in family.samples:
            if sample.name == f"tokenloom_{name}" and labels.items() <= sample.labels.items():
                values[sample.labels["replica"]] = values.get(sample.labels["replica"], 0) + sample.value
    return values


def idle(client):
    return not any([*metric(client, "num_requests_running").values(), *metric(client, "num_requests_waiting").values()])


def served_since(client, before):
    return sorted(count - before.get(replica, 0) for replica, count in metric(client, "request_success_total").items())


def text(length=64):
    return "".join(chance.choices(string.ascii_letters, k=length))


def events(response):
    return (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))


def open_stream(stack, client, **fields):
    response = stack.enter_context(client.stream("POST", "/generate", json=ENDLESS | {"stream": True} | fields))
    stream = events(response.raise_for_status())
    stack.callback(stream.close)  # holds on to it, since dropping it would disconnect
    assert "text" in json.loads(next(stream))
    return stream


def send_and_hold(stack, port, **fields):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", port), 60))
    body = json.dumps(ENDLESS | fields)
    head = f"POST /generate HTTP/1.1\r\nHost: ray\r\nAuthorization: Bearer sesame\r\nContent-Length: {len(body)}"
    connection.sendall(f"{head}\r\n\r\n{body}".encode())
    return connection


def test_with_no_key_the_fleet_answers_only_to_its_own_names(model):
    """First, so that the two clusters never run at once."""
    with cluster({"TOKENLOOM_MODEL": model}, nodes=1) as keyless:
        for host, status in [("localhost", 200), ("rebound.example", 403)]:
            body, headers = {"prompt": "a", "max_length": 1}, {"Host": host, "Origin": f"http://{host}"}
            assert keyless.client.post("/generate", json=body, headers=headers).status_code == status
            assert keyless.client.get("/metrics", headers=headers).status_code == status


def test_both_replicas_serve_unrelated_prompts(client):
    before = metric(client, "request_success_total")
    for _ in range(10):
        client.post("/generate", json={"prompt": text(), "max_length": 4}).raise_for_status()
    fewer, more = served_since(client, before)
    assert fewer > 0 and fewer + more == 10


@pytest.mark.parametrize("form", ["text", "ids"])
def test_requests_that_share_a_prefix_meet_the_same_cache(client, form):
    prefixes = [text(256) for _ in range(4)]
    for turn in range(5):
        for prefix in chance.sample(prefixes, len(prefixes)):
            prompt = prefix + text(8)
            body = {"prompt": prompt if form == "text" else list(prompt.encode()), "max_length": 1}
            cached = client.post("/generate", json=body).json()["usage"]["cached_tokens"]
            assert cached >= 192 if turn else cached == 0


def test_another_keys_prompt_is_not_found_in_the_cache_and_does_not_decide_where_a_request_goes(client):
    before, body = metric(client, "request_success_total"), {"prompt": text(2048), "max_length": 1}

    def cached(key):
        answer = client.post("/generate", json=body, headers={"Authorization": f"Bearer {key}"})
        return answer.json()["usage"]["cached_tokens"]

    assert not any(map(cached, OTHER_KEYS))
    assert served_since(client, before)[0] > 0
    assert all(map(cached, OTHER_KEYS))


def test_a_request_without_a_key_is_refused_before_its_body_is_looked_at_and_is_counted(client):
    before = sum(metric(client, "request_failure_total", reason="unauthorized").values())
    response = client.post("/generate", content=b" " * (4 * 2**20 + 1), headers={"Authorization": "Bearer no"})
    assert response.status_code == 401
    assert sum(metric(client, "request_failure_total", reason="unauthorized").values()) == before + 1


def test_a_seeded_answer_is_the_same_from_either_replica_and_from_a_single_server(client, model):
    body = {"prompt": text(), "max_length": 200, "eos": [], "do_sample": True, "seed": 7, "logprobs": True}
    with serving(model, threads=1) as single:
        expected = single.client.post("/generate", json=body).json()

    def ask():
        answer = client.post("/generate", json=body).json()
        assert (answer["token_ids"], answer["logprobs"]) == (expected["token_ids"], expected["logprobs"])

    before = metric(client, "request_success_total")
    ask()
    with ExitStack() as stack:
        # Load on the replica that has the prefix, until the router turns to the other.
        for _ in range(RUNNING):
            open_stream(stack, client, prompt=body["prompt"])
            ask()
            if min(served_since(client, before)):
                break
    assert min(served_since(client, before)) > 0


def test_a_stream_joins_to_the_plain_answer(client):
    body = {"prompt": text(), "max_length": 300, "eos": [], "do_sample": True, "seed": 3}
    with client.stream("POST", "/generate", json=body | {"stream": True}) as response:
        *parts, done = events(response)
    assert done == "[DONE]" and len(response.headers.get_list("x-request-id")) == 1
    assert "".join(json.loads(part)["text"] for part in parts) == client.post("/generate", json=body).json()["text"]


def test_the_other_routes_pass_through(client):
    assert "<html" in client.get("/").text
    assert client.get("/ready").is_success and client.get("/info").json()["limits"]["max_running"] == 16
    body = {"model": client.get("/v1/models").json()["data"][0]["id"], "prompt": "a", "regex": "[0-9]{5}"}
    assert client.post("/v1/completions", json=body).json()["choices"][0]["text"].isdigit()
    assert client.post("/generate", json={"prompt": "", "max_length": 1}).is_success
    assert client.post("/generate", json={"prompt": "a"}, headers={"Authorization": "Bearer no"}).status_code == 401
    assert client.get("/nowhere").json()["error"]["code"] == "not_found"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        *((body, 400) for body in (b"", b"{", b"\xff", b"7", b'{"prompt": []}', b'{"prompt": {"text": 1}}')),
        (b'{"prompt": "\\ud800"}', 400),
        pytest.param(b"[" * 900 + b"]" * 900, 400, id="deep"),
        pytest.param(b"[" * 100_000, 400, id="deeper"),
        pytest.param(b" " * (4 * 2**20 + 1), 413, id="large"),
    ],
)
def test_a_bad_body_gets_the_usual_error(client, body, status):
    response = client.post("/generate", content=body, timeout=20)
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_work(fleet, client, stream):
    before = sum(metric(client, "request_failure_total", reason="aborted").values())
    with ExitStack() as stack:
        send_and_hold(stack, fleet.port, prompt=text(), stream=stream)
        wait_for(lambda: not idle(client), seconds=30)
    wait_for(lambda: idle(client), seconds=30)
    assert sum(metric(client, "request_failure_total", reason="aborted").values()) == before + 1


def test_a_full_fleet_runs_whole_batches_answers_429_and_can_still_be_scraped(fleet, client):
    with ExitStack() as stack:
        for _ in range(4 * (RUNNING + WAITING)):
            send_and_hold(stack, fleet.port, prompt=text())
            time.sleep(0.05)
        wait_for(lambda: list(metric(client, "num_requests_waiting").values()) == [WAITING] * 2, seconds=60)
        assert list(metric(client, "num_requests_running").values()) == [RUNNING] * 2
        refusal = client.post("/generate", json={"prompt": text()})
        assert sum(metric(client, "request_failure_total", reason="overloaded").values()) > 0
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "overloaded")
    assert refusal.headers["retry-after"]


def test_a_killed_replica_ends_its_requests_in_an_error_while_others_succeed_and_it_comes_back(fleet, client):
    def ending(stream):
        *_, last, done = stream
        assert done == "[DONE]"
        return json.loads(last)

    before = set(metric(client, "num_requests_running"))
    descendants = fleet.process.children(recursive=True)
    victim, _ = [each for each in descendants if "ServeReplica:tokenloom:Replica" in " ".join(each.cmdline())]
    length = {"max_length": 3000}
    with ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        plain = [pool.submit(client.post, "/generate", json=ENDLESS | length | {"prompt": text()}) for _ in range(4)]
        wait_for(lambda: sum(metric(client, "num_requests_running").values()) == 4, seconds=30)
        streams = [pool.submit(ending, open_stream(stack, client, prompt=text(), **length)) for _ in range(6)]
        loads = sorted(metric(client, "num_requests_running").values())
        assert loads[0] > 0 and sum(loads) == 10
        victim.kill()
        for _ in range(10):
            client.post("/generate", json={"prompt": text(), "max_length": 4}).raise_for_status()
        streamed, whole = [each.result() for each in streams], [each.result() for each in plain]

    assert all(response.status_code == (503 if "error" in response.json() else 200) for response in whole)
    answers = streamed + [response.json() for response in whole]
    errors = [answer["error"]["code"] for answer in answers if "error" in answer]
    assert set(errors) == {"unavailable"} and len(errors) in loads and any("error" in answer for answer in streamed)
    assert all(answer["usage"]["completion_tokens"] == 3000 for answer in answers if "error" not in answer)

    (new,) = wait_for(lambda: set(metric(client, "num_requests_running")) - before, seconds=300)
    for _ in range(10):
        client.post("/generate", json={"prompt": text(), "max_length": 4}).raise_for_status()
    assert metric(client, "request_success_total")[new] > 0


def test_nothing_has_tried_to_reach_an_outside_address(fleet):
    """This network has no route but loopback's, and the kernel counts every attempt to find one."""
    names, counts = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    assert counts[names.index("OutNoRoutes")] == "0"
