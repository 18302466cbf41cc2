"""Checks that go wrong in every way, for a supervisor to run. Each part's name lists its checks."""

import ctypes
import os
import subprocess
import sys
import time
from pathlib import Path

from tokenloom.cli.selftest.report import Finding
from tokenloom.cli.selftest.worker import Suite, work

lost = []


def passes():
    yield Finding("passes", "passed", f"in process {os.getpid()}")


def raises():
    yield Finding("before", "passed", "")
    raise ValueError("a wrong value")


def crashes():
    print("its last words")
    ctypes.string_at(0)


def exits():
    os._exit(3)


def hangs():
    """With a child, as with a server, and in a call that holds the interpreter's lock."""
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    yield Finding("family", "passed", f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(100)


def waits():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    yield Finding("family", "passed", f"{os.getpid()} {child.pid}")
    time.sleep(100)


def loses():
    lost.append("the card")
    raise RuntimeError("an illegal memory access")


def meets():
    """It ends only if another runs beside it."""
    place = Path(os.environ["MEETING"])
    (place / str(os.getpid())).touch()
    while len([*place.iterdir()]) < 2:
        time.sleep(0.01)
    yield Finding("meets", "passed", "")


def tells():
    yield Finding("tells", "passed", " ".join(name for name in os.environ if name.startswith(("TOKENLOOM", "HF_HUB"))))
    print(os.environ["HF_TOKEN"], os.environ["TMPDIR"], os.getcwd())
    os.abort()


def recover():
    if lost:
        raise RuntimeError("an illegal memory access")


def suite(config):
    if config.device == "cuda":
        raise RuntimeError("no driver")
    parts = os.environ["PARTS"].split(",")
    checks = {part: {name: globals()[name.rstrip("0123456789")] for name in part.split()} for part in parts}
    return Suite(checks, {"tested": "nothing"}, [], 2, recover)


if __name__ == "__main__":
    work(suite)
