import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.llama_cpp import converter, peer


@pytest.fixture(scope="session")
def in_converters_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), converter.start, (peer.FOLDER,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
