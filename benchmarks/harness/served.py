"""A server's process on a loopback port, for the length of a measurement."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from prometheus_client.parser import text_string_to_metric_families

START_LIMIT = 600  # seconds


class Served:
    def __init__(self, url, process, log):
        self.url, self.port, self.process, self._log = url, urlsplit(url).port, process, log
        self.ready_seconds = None

    def log(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith("{")]

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def call(self, path, body=None):
        with closing(self.connect()) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def answers(self, path):
        try:
            return self.call(path)[0] == 200
        except OSError:
            return False

    def metrics(self):
        """Samples by name, less the prefix, with a label's value after a colon."""
        samples = [s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples]
        return {":".join([s.name.removeprefix("tokenloom_"), *s.labels.values()]): s.value for s in samples}


@contextmanager
def launched(url, command, probe):
    """Start any server, and wait until the route `probe` answers 200."""
    with tempfile.NamedTemporaryFile() as log:
        begun = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        server = Served(url, process, Path(log.name))
        try:
            while not server.answers(probe):
                if process.poll() is not None or time.perf_counter() - begun > START_LIMIT:
                    sys.exit(f"{command[0]} did not start:\n{Path(log.name).read_text()[-3000:]}")
                time.sleep(0.05)
            server.ready_seconds = time.perf_counter() - begun
            yield server
        finally:
            for each in [*process.children(recursive=True), process] if process.poll() is None else ():
                each.kill()
            process.wait()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def served(model, flags):
    port = free_port()
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    return launched(f"http://127.0.0.1:{port}", [*command, "--log-format", "json", *flags], "/ready")
