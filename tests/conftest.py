import gc
import sys
from types import SimpleNamespace

import pytest

from tests.tiny import save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.runtime.runtime import Runtime

# Tests in this process look into models as they were built, unless they ask for the cache. Subprocesses use it.
EngineConfig.__init__.__kwdefaults__["weight_cache"] = False


def pytest_collection_finish():
    """Spare the collector from walking torch and transformers again and again."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a byte tokenizer."""
    return save(tiny_network(), tmp_path_factory.mktemp("llama"))


@pytest.fixture
def load():
    """Make runtimes that are closed when the test ends."""
    runtimes = []

    def make(model, **settings):
        runtimes.append(Runtime(EngineConfig(model=str(model), **{"device": "cpu", "cache_tokens": 4096} | settings)))
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        runtime.close()


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, which has paid for the imports already."""
    from tokenloom.cli import main

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tokenloom", *map(str, arguments)])
        try:
            code = main()
        except SystemExit as exit:
            code = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run
