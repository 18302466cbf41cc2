"""A server's process on a loopback port, for the length of a self-test or a benchmark."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tokenloom.errors import StartupError, TokenloomError

START_LIMIT = 600  # seconds


class Served:
    def __init__(self, url: str, process: psutil.Popen, log_path: Path) -> None:
        self.url, self.port, self.process, self.log_path = url, urlsplit(url).port, process, log_path
        self.ready_seconds = 0.0

    def log(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.log_path.read_text().split("\n")[:-1] if line.startswith("{")]

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def call(self, path: str, body: str | bytes | None = None) -> tuple[int, str]:
        with closing(self.connect()) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def json(self, path: str, body: object = None) -> dict[str, Any]:
        """Of a call that must succeed."""
        status, text = self.call(path, None if body is None else json.dumps(body))
        if status != 200:
            raise TokenloomError(f"{path} answered {status}: {text}")
        return dict(json.loads(text))

    def answers(self, path: str) -> bool:
        try:
            return self.call(path)[0] == 200
        except OSError:
            return False

    def metrics(self) -> dict[str, float]:
        """Samples by name, less the prefix, with a label's value after a colon."""
        samples = [s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples]
        return {":".join([s.name.removeprefix("tokenloom_"), *s.labels.values()]): s.value for s in samples}


@contextmanager
def launched(url: str, command: Sequence[str], probe: str) -> Iterator[Served]:
    """Start any server, and wait until the route `probe` answers 200."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        begun = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        server = Served(url, process, Path(log.name))
        try:
            while not server.answers(probe):
                if process.poll() is not None or time.perf_counter() - begun > START_LIMIT:
                    text = server.log_path.read_text(errors="replace").strip()
                    last = text.rpartition("\n")[2]
                    raise StartupError(f"The server did not start (exit code {process.poll()}): {last}\n{text}")
                time.sleep(0.05)
            server.ready_seconds = time.perf_counter() - begun
            yield server
        finally:
            for each in [*process.children(recursive=True), process] if process.poll() is None else ():
                each.kill()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return int(spare.getsockname()[1])


def served(model: str, flags: Sequence[str]) -> AbstractContextManager[Served]:
    port = free_port()
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    return launched(f"http://127.0.0.1:{port}", [*command, "--log-format", "json", *flags], "/ready")
