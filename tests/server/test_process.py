"""The `serve` command as a process: its start, its signals and its exit code."""

import argparse
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.server.serving import serving
from tests.server.watching import ENDLESS, braked, events, metrics, post, read, refusal, until
from tokenloom.cli import _parser
from tokenloom.cli.settings import add_settings, read_settings
from tokenloom.config import EngineConfig, ServerConfig, flag
from tokenloom.errors import StartupError

# Each step waits for as long as the file named in HOLD exists, and dies if that file says so.
HELD = """
import os, pathlib, sys, time
from tokenloom.cli import main
from tokenloom.engine.worker import Worker

def watch(self, seconds, watch=Worker.watch):
    hold, step = pathlib.Path(os.environ["HOLD"]), self.engine.step
    def held():
        while hold.exists():
            assert not hold.with_suffix(".die").exists()
            time.sleep(0.01)
        return step()
    self.engine.step = held
    watch(self, seconds)

Worker.watch = watch
sys.exit(main())
"""
NEVER_LOADS = """
import sys, threading
from tokenloom.config import EngineConfig, ServerConfig
from tokenloom.runtime.offer import Offer
from tokenloom.server.run import run_server

assert not {"torch", "transformers"} & set(sys.modules)
run_server(ServerConfig(port=int(sys.argv[-1])), [Offer("never", EngineConfig(), threading.Event().wait)])
"""


@contextmanager
def process(folder, script, *arguments, ready="/ready"):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hold, log = folder / "hold", folder / "log"
    hold.touch()
    command = [sys.executable, "-c", script, *arguments, "--port", str(port)]

    def answers():
        assert child.poll() is None, log.read_text()
        try:
            return client.get(ready).is_success
        except httpx.ConnectError:
            return False

    with (
        log.open("w") as output,
        subprocess.Popen(command, stderr=output, env=os.environ | {"HOLD": str(hold)}) as child,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as client,
    ):
        try:
            until(lambda: answers() or time.sleep(0.1), 200)
            yield SimpleNamespace(port=port, client=client, child=child, hold=hold, log=log)
        finally:
            child.kill()


def serve(folder, model, *flags):
    return process(folder, HELD, "serve", model, "--device", "cpu", "--cache-tokens", "4096", "--threads", "1", *flags)


def test_probes_answer_before_the_model_is_loaded_and_sigterm_need_not_wait_for_it(tmp_path):
    with process(tmp_path, NEVER_LOADS, ready="/health") as server:
        for response in (server.client.get("/ready"), server.client.post("/generate", json=ENDLESS)):
            assert "loading" in refusal(response, 503)["message"]
        assert metrics(server)["request_failure_total:unavailable"] == 1
        server.child.terminate()
        assert server.child.wait(30) == 0


def test_sigterm_refuses_new_work_finishes_admitted_requests_and_exits_0(tmp_path, tiny_llama):
    with serve(tmp_path, tiny_llama, "--log-format", "json", "--max-running", "1") as server:
        body = ENDLESS | {"max_length": 20}
        plain, streamed = post(server, body), post(server, body | {"stream": True})
        until(lambda: metrics(server)["num_requests_waiting"] == 2)
        server.child.send_signal(signal.SIGTERM)
        until(lambda: server.client.get("/ready").status_code == 503)
        assert "shutting down" in refusal(server.client.post("/generate", json=body), 503)["message"]
        assert server.client.get("/health").status_code == 200
        server.hold.unlink()
        assert len(json.loads(read(plain)[1])["token_ids"]) == 20
        assert events(read(streamed)[1])[-1]["usage"]["completion_tokens"] == 20
        assert server.child.wait(20) == 0
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [line["outcome"] for line in lines if "request_id" in line] == ["unavailable", "ok", "ok"]
    assert f"Ready at http://127.0.0.1:{server.port}" in [line["message"] for line in lines]


def test_requests_that_outlast_the_grace_period_get_an_error(tiny_llama):
    with serving(tiny_llama, {"shutdown_grace": 0.2}) as server, braked(server):
        plain, streamed = post(server, ENDLESS), post(server, ENDLESS | {"stream": True})
        until(lambda: len(server.service.jobs) == 2)
        server.web.handle_exit(signal.SIGTERM, None)
        assert read(plain)[0] == 503
        assert "shutting down" in events(read(streamed)[1])[-1]["error"]["message"]


@pytest.mark.parametrize("fate", ["died", "hung"])
def test_the_process_exits_1_when_the_worker_is_lost(tmp_path, tiny_llama, fate):
    with serve(tmp_path, tiny_llama, "--step-timeout", "0.5") as server:
        if fate == "died":
            server.hold.with_suffix(".die").touch()
        assert fate in refusal(server.client.post("/generate", json=ENDLESS), 503)["message"]
        assert server.child.wait(30) == 1
    log = server.log.read_text()
    assert "in held" in log  # the stack
    assert re.search(r"Z request_id=\w+ client=127.0.0.1 method=POST path=/generate status=503 ", log)


def settings(*flags):
    parser = argparse.ArgumentParser()
    add_settings(parser, ServerConfig)
    return read_settings(ServerConfig, parser.parse_args(flags))


def test_a_flag_wins_over_its_variable_and_lists_come_repeated_or_with_commas(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_API_KEY", "a, b\r\n")
    monkeypatch.setenv("TOKENLOOM_SHUTDOWN_GRACE", "2.5")
    assert (settings().api_key, settings().shutdown_grace) == (("a", "b"), 2.5)
    assert settings("--api-key", "c", "--api-key", "d").api_key == ("c", "d")


def test_a_switch_reads_as_true_or_false_from_its_variable(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_NO_PREFIX_CACHE", "1")
    monkeypatch.setenv("TOKENLOOM_NO_SPECULATION", "false")
    monkeypatch.setenv("TOKENLOOM_DETERMINISTIC", "Yes")
    config = EngineConfig.from_environment()
    assert (config.prefix_cache, config.speculation, config.deterministic) == (False, True, True)
    monkeypatch.setenv("TOKENLOOM_THREADS", "1.5")
    with pytest.raises(StartupError, match="TOKENLOOM_THREADS must be an integer"):
        EngineConfig.from_environment()


def test_a_switch_with_no_default_has_a_flag_and_a_variable_for_each_side(monkeypatch):
    def read(*flags):
        return read_settings(EngineConfig, _parser().parse_args(["serve", *flags])).model_defaults

    assert [read(), read("--model-defaults"), read("--no-model-defaults")] == [None, True, False]
    monkeypatch.setenv("TOKENLOOM_NO_MODEL_DEFAULTS", "false")
    assert read() is None
    monkeypatch.setenv("TOKENLOOM_NO_MODEL_DEFAULTS", "1")
    assert [read(), read("--model-defaults")] == [False, True]
    monkeypatch.setenv("TOKENLOOM_MODEL_DEFAULTS", "1")
    with pytest.raises(StartupError, match="contradict"):
        read()


@pytest.mark.parametrize("flags", ["--port 70000", "--step-timeout nan", "--cors-origin example.com"])
def test_a_bad_flag_is_refused_by_name(flags):
    with pytest.raises(StartupError, match=flags.split()[0]):
        settings(*flags.split())


def test_the_docs_name_every_flag_and_every_field():
    from tokenloom.server.schemas import GenerateBody

    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    flags = [each for kind in (ServerConfig, EngineConfig) for each in fields(kind) if each.name != "model"]
    names = [flag("no_" * (each.default is True) + each.name) for each in flags] + list(GenerateBody.model_fields)
    assert [name for name in names if f"`{name}`" not in page] == []
