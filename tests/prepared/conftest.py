import pytest

from tokenloom.config import EngineConfig
from tokenloom.models import loading
from tokenloom.models.prepared import open_model


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Open models through a cache of the test's own. `start.loads` counts those that were read from a checkpoint."""

    def start(model, **settings):
        return open_model(start.config(model, **settings))

    def counted(config):
        start.loads += 1
        return load_model(config)

    load_model, start.loads, start.folder = loading.load_model, 0, tmp_path / "weights"
    cached = {"device": "cpu", "threads": 1, "weight_cache": True, "weight_cache_dir": str(start.folder)}
    start.config = lambda model, **settings: EngineConfig(model=str(model), **cached | settings)
    start.plainly = lambda model, **settings: load_model(start.config(model, **settings))
    start.entries = lambda: sorted(start.folder.glob("*.weights*"))
    monkeypatch.setattr(loading, "load_model", counted)
    return start
