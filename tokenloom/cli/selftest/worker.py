"""The process in which checks run, one at a time, and what it tells its supervisor."""

import os
import re
import shutil
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

from tokenloom.cli.selftest.report import Finding
from tokenloom.config import EngineConfig

START = "start"  # the first check, which answers with a Plan
_NOISE = re.compile(r"^(\d{4}-\d\d-\d\dT|Extension modules: ).*\n?", re.MULTILINE)  # requests; a list of all imports

Check = Callable[[], Iterable[Finding]]


@dataclass(frozen=True)
class Suite:
    checks: dict[str, dict[str, Check]]  # by part and name
    facts: dict[str, str]  # of the machine
    findings: list[Finding]  # of the start itself
    lanes: int  # how many checks may run side by side
    recover: Callable[[], None]  # after each check; it raises if this process can run no other


@dataclass(frozen=True)
class Plan:
    checks: dict[str, list[str]]
    facts: dict[str, str]
    lanes: int


@dataclass(frozen=True)
class Done:
    usable: bool


def failure(name: str, error: BaseException, log: str = "") -> Finding:
    first = next(iter(str(error).strip().splitlines()), "")
    details = "".join(traceback.format_exception(error))
    return Finding(name, "failed", f"{type(error).__name__}: {first}", f"{details}\n{log}")


def attempt(name: str, check: Check, log: Callable[[], str] = str) -> Iterator[Finding]:
    """Its findings, and one more if it raises."""
    try:
        yield from check()
    except Exception as error:  # compilers, drivers and libraries each raise their own kinds
        yield failure(name, error, log())


def read_log(path: Path) -> str:
    try:
        return _NOISE.sub("", path.read_text("utf-8", "replace")).strip()
    except FileNotFoundError:
        return ""


def work(make_suite: Callable[[EngineConfig], Suite]) -> None:
    """The main function of a module that `supervise` is given."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a core file would be large, and private
    threading.Thread(target=_end_with_supervisor, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    config = connection.recv()
    suite = cache(lambda: make_suite(config))

    def run(part: str, name: str) -> Iterator[Finding]:
        if part != START:
            yield from suite().checks[part][name]()
            return
        connection.send(Plan({part: [*each] for part, each in suite().checks.items()}, suite().facts, suite().lanes))
        yield from suite().findings

    with suppress(EOFError, OSError):
        while True:
            part, name = connection.recv()
            for finding in attempt(name, partial(run, part, name)):
                connection.send(finding)
            try:
                suite().recover()
            except Exception:
                connection.send(Done(usable=False))
            else:
                connection.send(Done(usable=True))
    _end_with_supervisor()


def _end_with_supervisor() -> None:
    """If that is killed, nobody else would end this process group."""
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)
