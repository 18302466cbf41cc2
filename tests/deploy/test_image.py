"""The Dockerfile's CPU target, installed and started by its own instructions."""

import json
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.commands import ROOT, client_for, free_port, run, running, wait_for
from tests.deploy.image import Builder

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    yield Builder(folder, {"TORCH_INDEX": ""})
    shutil.rmtree(folder)


def test_hadolint_finds_nothing():
    run("hadolint", "--failure-threshold=style", ROOT / "Dockerfile")


def test_the_image_serves_its_default_model_unprivileged_and_drains_on_sigterm(builder):
    image, port = builder.build("cpu"), free_port()
    variables = {"TOKENLOOM_HOST": "127.0.0.1", "TOKENLOOM_PORT": str(port), "TOKENLOOM_API_KEY": "sesame"}

    def healthy():
        check = image.container(image.settings["HEALTHCHECK"], variables)
        return subprocess.run(check, capture_output=True).returncode == 0

    assert not healthy()
    start = image.container(image.settings["ENTRYPOINT"] + image.settings["CMD"], variables)
    with running(*start) as sandbox, client_for(port, headers={"Authorization": "Bearer sesame"}) as client:
        wait_for(lambda: client.get("/health").is_success, sandbox)
        assert not healthy(), "The model is still loading."
        wait_for(lambda: client.get("/ready").is_success, sandbox)
        assert healthy()

        (server,) = psutil.Process(sandbox.pid).children()
        status = dict(line.split(":") for line in Path(f"/proc/{server.pid}/status").read_text().splitlines())
        assert server.name() == "tokenloom" and status["NSpid"].split()[-1] == "1"
        assert 0 not in server.uids() and int(status["CapEff"], 16) == 0
        assert list((image.root / image.settings["VOLUME"][1:]).rglob("model.safetensors"))

        assert client.get("/info").json()["kernels"] != "reference"
        assert "<html" in client.get("/").text
        assert client.get("/info", headers={"Authorization": "Bearer wrong"}).status_code == 401
        body = {"prompt": "The capital of France is", "regex": " [A-Z][a-z]{4}"}
        assert client.post("/generate", json=body).json()["text"] == " Paris"

        body = {"prompt": "Once", "max_length": 48, "eos": [], "stream": True}
        with client.stream("POST", "/generate", json=body) as response:
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
            assert "finish_reason" not in next(events)
            server.terminate()
            *_, last, done = events
        assert json.loads(last)["usage"]["completion_tokens"] == 48 and done == "[DONE]"
        assert sandbox.wait(40) == 0


def test_the_build_fails_without_the_c_kernels(builder):
    image = builder.build("cpu")
    _, steps = builder.steps["cpu"]
    check = next(value for instruction, value in steps if instruction == "RUN").rpartition("&&")[2]
    (extension,) = image.root.glob("venv/lib/*/site-packages/tokenloom/**/*.so")
    hidden = extension.rename(extension.with_suffix(".hidden"))
    try:
        with pytest.raises(AssertionError, match="AssertionError: The C kernels are missing"):
            image.build_step(check, {})
    finally:
        hidden.rename(extension)
