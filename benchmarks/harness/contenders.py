"""The servers of a comparison, started here or already listening, which take turns."""

import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.harness.workloads import completion, send
from tokenloom.cli.served import launched, served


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

    def resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._family())

    def peak_bytes(self) -> int | None:
        """The sum of its processes' resident high-water marks, which Linux keeps."""
        files = [Path(f"/proc/{process.pid}/status") for process in self._family()]
        lines = [line.split() for file in files if file.exists() for line in file.read_text().splitlines()]
        return sum(1024 * int(words[1]) for words in lines if words[0] == "VmHWM:") or None


def _listening(url: str) -> Server:
    address = urlsplit(url)
    owners = [c.pid for c in psutil.net_connections() if c.status == "LISTEN" and c.laddr[1] == address.port and c.pid]
    local = address.hostname in ("127.0.0.1", "localhost", "::1")
    return Server(url, psutil.Process(owners[0]) if owners and local else None)


@contextmanager
def peer(url: str, command: str | None = None) -> Iterator[Server]:
    """Without a command, the peer must be listening already."""
    if command is None:
        yield _listening(url)
        return
    with launched(url, shlex.split(command), "/v1/models") as server:
        yield Server(url, server.process, server.ready_seconds)


@contextmanager
def tokenloom(model: str, *flags: str) -> Iterator[Server]:
    with served(model, ["--device", "cpu", "--dtype", "bfloat16", "--cache-tokens", "16384", *flags]) as server:
        yield Server(server.url, server.process, server.ready_seconds)
