import pytest

import tokenloom


@pytest.fixture
def ours():
    """Load models that are closed when the test ends."""
    models = []

    def load(folder, **settings):
        models.append(tokenloom.load(folder, **{"device": "cpu", "threads": 1, "cache_tokens": 4096} | settings))
        return models[-1]

    yield load
    for model in models:
        model.close()
