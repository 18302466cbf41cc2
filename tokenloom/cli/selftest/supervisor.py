"""Checks run in other processes, so that one which crashes, hangs or loses the card costs only itself."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path

from tokenloom.cli.selftest import Part, machine
from tokenloom.cli.selftest.report import Finding, Report
from tokenloom.cli.selftest.worker import START, Done, Plan, read_log
from tokenloom.config import EngineConfig
from tokenloom.errors import TokenloomError

_START_SECONDS = 120  # for the imports, from a cold disk
_HANGS = 3  # while more are waiting, a check may take a third of the time that its part has left
_LAST_WORDS_SECONDS = 0.5
_POLL_SECONDS = 0.2


class _Worker:
    """A process group, which takes in the servers that its checks start, and a temporary folder."""

    def __init__(self, module: str, config: EngineConfig) -> None:
        self.check: str | None = None
        self.begun = self.deadline = 0.0
        self._folder = Path(tempfile.mkdtemp(prefix="tokenloom-selftest-"))
        self._log = self._folder / "check.log"
        self.connection, theirs = Pipe()
        with theirs, self._log.open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, str(theirs.fileno()), self._folder],
                stdin=subprocess.PIPE,  # it ends itself when this closes
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=_environment(self._folder),
                start_new_session=True,
            )
        self._send(config)

    def begin(self, part: str, check: str, seconds: float) -> None:
        self.check, self.begun = check, time.monotonic()
        self.deadline = self.begun + seconds
        self._send((part, check))

    def _send(self, message: object) -> None:
        with suppress(OSError):  # if it has died, `messages` says so
            self.connection.send(message)

    def messages(self) -> Iterator[Finding | Plan | Done]:
        """Those that have come. If it has died or is overdue, they end with a finding that says so."""
        dead = self.process.poll() is not None
        with suppress(EOFError, OSError):
            while self.connection.poll():
                if isinstance(message := self.connection.recv(), Done):
                    os.truncate(self._log, 0)
                    yield message
                    return
                yield message
        if dead:
            code = self.process.returncode
            cause = f"crashed: {signal.strsignal(-code)}" if code < 0 else f"exited with code {code}"
        elif (now := time.monotonic()) > self.deadline:
            cause = f"stopped after {now - self.begun:.0f} s. It hangs, or needs more --seconds"
            self._signal(signal.SIGABRT)  # on which Python writes every thread's stack
            time.sleep(_LAST_WORDS_SECONDS)
        else:
            return
        logs = [self._log, *sorted(set(self._folder.glob("*.log")) - {self._log})]
        yield Finding(self.check or START, "failed", cause, "\n\n".join(map(read_log, logs)))
        yield Done(usable=False)

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process inside a stuck driver cannot die
            self.process.communicate(timeout=2)
        self.connection.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def _environment(folder: Path) -> dict[str, str]:
    """The user's settings are for their own servers, and the code is that which this process imports."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TOKENLOOM_")}
    python = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TQDM_DISABLE": "1"}
    return kept | python | quiet | {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", "TMPDIR": str(folder)}


class _Supervisor:
    def __init__(self, module: str, config: EngineConfig, report: Report) -> None:
        self.plan: Plan | None = None
        self._module, self._config, self._report = module, config, report
        self._workers: list[_Worker] = []

    def run(self, part: str, checks: list[str], seconds: float, lanes: int = 1) -> None:
        waiting, end = deque(checks), time.monotonic() + seconds
        self.keep(lanes)
        while True:
            while waiting and len(self._busy()) < lanes:
                if (left := end - time.monotonic()) <= 0:
                    self._report.add(part, Finding(waiting.popleft(), "not run", "no time was left"))
                    continue
                rounds = min(_HANGS, -(-len(waiting) // lanes))
                self._idle().begin(part, waiting.popleft(), left / rounds)
            if not (busy := self._busy()):
                return
            wait([worker.connection for worker in busy], _POLL_SECONDS)
            for worker in busy:
                self._hear(part, worker)

    def keep(self, count: int) -> None:
        while len(self._workers) > count:
            self._workers.pop().close()

    def _busy(self) -> list[_Worker]:
        return [worker for worker in self._workers if worker.check]

    def _idle(self) -> _Worker:
        if len(self._busy()) == len(self._workers):
            self._workers.append(_Worker(self._module, self._config))
        return next(worker for worker in self._workers if not worker.check)

    def _hear(self, part: str, worker: _Worker) -> None:
        for message in worker.messages():
            if isinstance(message, Finding):
                self._report.add(part, message)
            elif isinstance(message, Plan):
                self.plan = message
                self._report.describe(message.facts)
            elif message.usable:
                worker.check = None
            else:
                worker.close()
                self._workers.remove(worker)


def supervise(module: str, parts: dict[str, Part], config: EngineConfig, seconds: float, report: Report) -> None:
    """The parts share the time equally, and what one leaves goes to those after it."""
    if os.name != "posix":
        raise TokenloomError("The self-test needs process groups, which Windows lacks. Run it under WSL.")
    end, supervisor = time.monotonic() + seconds, _Supervisor(module, config, report)
    report.describe(machine.describe())
    with _unwinding_on_signals():
        try:
            supervisor.run(START, [START], min(_START_SECONDS, end - time.monotonic()))
            for index, (name, part) in enumerate(parts.items()):
                if plan := supervisor.plan:
                    share = (end - time.monotonic()) / (len(parts) - index)
                    supervisor.run(name, plan.checks[name], share, plan.lanes if part.parallel else 1)
                else:
                    report.add(name, Finding("every check", "not run", "the start failed"))
        finally:
            supervisor.keep(0)


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """So that no gigabytes of random weights stay behind. A signal that is ignored, as under nohup, stays so."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
