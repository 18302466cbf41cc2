"""Servers under measurement: started here, or already listening."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.workloads import completion, send
from tokenloom.cli.load import send_all

START_LIMIT = 600  # seconds


class Server:
    def __init__(self, url: str, process: psutil.Process | None, ready_seconds: float | None = None) -> None:
        self.url = url
        self.ready_seconds = ready_seconds  # known only for one that was started here
        self._process = process
        send(url, [completion("Warm up", 8)])
        self._signal(signal.SIGSTOP)

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)] if self._process else []

    def _signal(self, number: int) -> None:
        for process in self._family() if self.ready_seconds else ():
            process.send_signal(number)

    @contextmanager
    def turn(self) -> Iterator[str]:
        """A server started here is paused outside its turns, so that its idling costs the others nothing."""
        self._signal(signal.SIGCONT)
        try:
            yield self.url
        finally:
            self._signal(signal.SIGSTOP)

    def peak_bytes(self) -> int | None:
        """The sum of its processes' resident high-water marks, which Linux keeps."""
        files = [Path(f"/proc/{process.pid}/status") for process in self._family()]
        lines = [line.split() for file in files if file.exists() for line in file.read_text().splitlines()]
        return sum(1024 * int(words[1]) for words in lines if words[0] == "VmHWM:") or None


def listening(url: str) -> Server:
    address = urlsplit(url)
    owners = [c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr[1] == address.port and c.pid]
    local = address.hostname in ("127.0.0.1", "localhost", "::1")
    return Server(url, psutil.Process(owners[0]) if owners and local else None)


@contextmanager
def started(url: str, command: list[str], model: str) -> Iterator[Server]:
    """Ready means that it has answered a request for one token."""
    with tempfile.TemporaryFile("w+") as log:
        begun = time.perf_counter()
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        try:
            while send_all(url, [completion("Ready?", 1) | {"model": model}], 1)[1][0].error:
                if process.poll() is not None or time.perf_counter() - begun > START_LIMIT:
                    log.seek(0)
                    raise SystemExit(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield Server(url, process, time.perf_counter() - begun)
        finally:
            for each in [*process.children(recursive=True), process] if process.poll() is None else ():
                each.kill()
            process.wait()


@contextmanager
def tokenloom(model: str, *flags: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tokenloom", "serve", model, "--port", str(port), "--device", "cpu"]
    with started(
        f"http://127.0.0.1:{port}", [*command, "--dtype", "bfloat16", "--cache-tokens", "16384", *flags], model
    ) as server:
        yield server
