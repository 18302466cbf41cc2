"""Running other programs, for the tests of packages, images and clusters."""

import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    """The output of a command that must succeed."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


@contextmanager
def running(*command, **options):
    process = subprocess.Popen(command, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def client_for(port, **options):
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False, **options)


def wait_for(condition, process=None, seconds=180):
    """The first true result of `condition`, which may fail to connect meanwhile. `process` must stay alive."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert process is None or process.poll() is None, f"{process.args} exited with {process.returncode}."
        try:
            if result := condition():
                return result
        except httpx.TransportError:
            pass
        time.sleep(0.2)
    raise TimeoutError(f"The condition was still false after {seconds} s.")
