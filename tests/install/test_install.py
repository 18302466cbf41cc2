"""The last commit as a wheel, as a source package and from git, each serving from outside the checkout."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.commands import ROOT, client_for, free_port, run, running, wait_for
from tests.lending import lend

pytestmark = pytest.mark.timeout(1800)

ENV = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "TOKENLOOM_"))}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """Is lent torch alone. The package's metadata must bring the rest."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    lend(["torch"], folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-m", "venv", folder / "builder")
    run(folder / "builder/bin/pip", "install", "build==1.6.1")
    # The wheel is built from the source package, so it shows that one to be whole too.
    run(folder / "builder/bin/python", "-m", "build", "--outdir", folder, folder / "clone", env=ENV)
    shutil.rmtree(folder / "clone")
    return {"wheel": next(folder.glob("*.whl")), "source": next(folder.glob("*.tar.gz")), "git": f"git+file://{ROOT}"}


@pytest.fixture
def install(venv, tmp_path):
    """Installs a package, and returns a client of the server that it starts."""

    def serve(package, model, **variables):
        run(venv / "bin/pip", "install", "--no-compile", package, cwd=tmp_path, env=ENV | variables)
        run(venv / "bin/pip", "check")
        home = run(venv / "bin/python", "-c", "import tokenloom; print(tokenloom.__file__)", cwd=tmp_path, env=ENV)
        assert Path(home).is_relative_to(venv)
        port = free_port()
        command = [venv / "bin/tokenloom", "serve", model, f"--port={port}", "--threads=1", "--device=cpu"]
        process = stack.enter_context(running(*command, cwd=tmp_path, env=ENV))
        client = stack.enter_context(client_for(port))
        wait_for(lambda: client.get("/ready").is_success, process)
        return client

    with ExitStack() as stack:
        yield serve
    run(venv / "bin/pip", "uninstall", "--yes", "tokenloom", cwd=tmp_path)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_a_package_serves_with_the_c_kernels_and_the_playground(packages, install, tiny_llama, form):
    client = install(packages[form], tiny_llama)
    info = client.get("/info").json()
    assert info["kernels"] != "reference" and info["repeatable"]
    assert "<html" in client.get("/").text
    assert "SwaggerUIBundle" in client.get("/docs/swagger-ui-bundle.js").text
    assert client.post("/generate", json={"prompt": "a", "regex": "[0-9]{5}"}).json()["text"].isdigit()


def test_the_wheel_tests_itself(packages, venv, tmp_path):
    run(venv / "bin/pip", "install", "--no-compile", packages["wheel"], cwd=tmp_path, env=ENV)
    run(venv / "bin/tokenloom", "selftest", "--device=cpu", cwd=tmp_path, env=ENV)
    run(venv / "bin/pip", "uninstall", "--yes", "tokenloom", cwd=tmp_path)
    report = (tmp_path / "tokenloom-selftest.md").read_text()
    assert "% of the bandwidth" in report and "% of the arithmetic" in report and str(venv) not in report


def test_without_a_compiler_the_source_package_still_serves(packages, install, tiny_llama):
    client = install(packages["source"], tiny_llama, CC="/nonexistent/cc")
    assert client.get("/info").json()["kernels"] == "reference"
    assert len(client.post("/generate", json={"prompt": "a", "max_length": 4, "eos": []}).json()["token_ids"]) == 4
