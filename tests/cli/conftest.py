import os
import sys
from types import SimpleNamespace

import pytest

from tokenloom.cli import main


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOKENLOOM_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def command(monkeypatch, capsys):
    """Run the command line in this process, which has paid for the imports already."""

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
