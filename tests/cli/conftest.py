import os

import pytest


@pytest.fixture(autouse=True)
def _no_settings_from_the_shell(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TOKENLOOM_")]:
        monkeypatch.delenv(name)
