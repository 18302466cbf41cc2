from functools import cache

import pytest

from tests.vision.seeing import Seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return cache(lambda name: Seeing(name, tmp_path_factory.mktemp("seeing")))
