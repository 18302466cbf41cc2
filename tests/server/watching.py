"""Ways to watch a served model from outside, and to hold it still."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"prompt": "Once", "max_length": 1000, "eos": []}


def generate(server, **body):
    response = server.client.post("/generate", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def content(answer):
    """An answer less what may differ between runs."""
    return {name: answer.get(name) for name in ("text", "token_ids", "logprobs", "finish_reason")}


def events(text):
    """The events of a whole stream, which must end properly."""
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(block.removeprefix("data: ")) for block in blocks if not block.startswith(":")]


def stream(server, **body):
    response = server.client.post("/generate", json=body | {"stream": True})
    assert response.status_code == 200, response.text
    return events(response.text)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    (error,) = response.json().values()
    assert set(error) == {"message", "type", "param", "code"}
    return error


def metrics(server):
    """Samples by name, less the prefix, with a label's value after a colon."""
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {":".join([s.name.removeprefix("tokenloom_"), *s.labels.values()]): s.value for s in samples}


def until(condition, seconds=30):
    limit = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < limit, "it never came to pass"
        time.sleep(0.005)
    return result


def until_idle(server):
    gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
    until(lambda: not server.runtime.worker.admitted and not any(map(metrics(server).get, gauges)))
    assert not server.service.jobs


def connect(server, data=b"", receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(data)
    return connection


def post(server, body, path="/generate", headers="", **options):
    """Send a request, and return its socket unread."""
    data = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {len(data)}\r\n\r\n"
    return connect(server, (head + data).encode(), **options)


def read(connection):
    """The status and text of the answer on a socket, which is then closed."""
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()


class Brake:
    """Holds each forward pass until it is let through."""

    def __init__(self):
        self.entered = 0
        self.permits = threading.Semaphore(0)

    def step(self):
        """Let the held pass run, and wait until the next is held."""
        before = until(lambda: self.entered)
        self.permits.release()
        until(lambda: self.entered > before)

    def release(self):
        self.permits.release(10_000)


@contextmanager
def braked(server):
    brake, extend = Brake(), server.runtime.model.extend

    def held(chunks):
        brake.entered += 1
        brake.permits.acquire()
        return extend(chunks)

    with mock.patch.object(server.runtime.model, "extend", held):
        try:
            yield brake
        finally:
            brake.release()


def together(server, bodies):
    """Queue all of the bodies before any can finish, and return the status and text of each answer."""
    with braked(server) as brake:
        connections = [post(server, body) for body in bodies]
        until(lambda: len(server.service.jobs) == len(bodies))
        brake.release()
        return [read(connection) for connection in connections]
