"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import os
import sys

import pytest
import torch

if not torch.cuda.is_available():
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise pytest.UsageError("Triton was imported before its interpreter was chosen. Run `make test-gpu`.")
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    from tests.gpu.interpreter import adjust

    adjust()


def pytest_configure(config):
    # The interpreter computes with numpy, and padding rows hold NaN.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:(triton|numpy).*")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Start a runtime on the GPU's kernels. The interpreter is slow, so it gets few buckets and a short check."""
    # Triton may be imported only after the choice above, and transformers' models import it too.
    from tests.gpu.cards import ON_GPU, make_card
    from tests.gpu.serving import use_card
    from tests.tiny import save
    from tokenloom.config import EngineConfig
    from tokenloom.kernels.cuda import check, graphs, kernels, products
    from tokenloom.runtime.runtime import Runtime

    runtimes = []
    if not ON_GPU:
        monkeypatch.setattr(graphs, "BUCKETS", (4, 48))
        monkeypatch.setattr(kernels, "DRAFT_ROWS", 4)
        monkeypatch.setattr(check, "LENGTH", 2)
        monkeypatch.setattr(products, "FLOAT32_TILE", products.Tile(64, 256, 128, 4, 2))

    def make(network, card=None, **settings):
        use_card(monkeypatch, card or make_card())
        settings = {"cache_tokens": 512, "context_length": 64, "max_running": 4} | settings
        runtimes.append(Runtime(EngineConfig(model=save(network, tmp_path), **settings)))
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        runtime.close()
