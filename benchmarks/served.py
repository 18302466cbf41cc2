"""A `tokenloom serve` process on a loopback port, for the length of a measurement."""

import json
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families


class Served:
    def __init__(self, process, log):
        self.process, self._log, self.port = process, log, None

    def log(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1] if line.startswith("{")]

    def connect(self):
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def call(self, path, body=None):
        with closing(self.connect()) as connection:
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metrics(self):
        """Samples by name, less the prefix, with a label's value after a colon."""
        samples = [s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples]
        return {":".join([s.name.removeprefix("tokenloom_"), *s.labels.values()]): s.value for s in samples}


@contextmanager
def served(model, flags):
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--host", "127.0.0.1", "--port", "0", *flags]
    with tempfile.NamedTemporaryFile() as log:
        server = Served(psutil.Popen([*command, "--log-format", "json"], stderr=log), Path(log.name))
        try:
            while not (ready := [line for line in server.log() if line["message"].startswith("Ready at")]):
                if server.process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.05)
            server.port = int(ready[0]["message"].rpartition(":")[2])
            yield server
        finally:
            if server.process.poll() is None:
                server.process.kill()
                server.process.wait()
