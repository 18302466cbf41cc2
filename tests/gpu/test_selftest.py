"""The self-test's cases on the GPU's kernels. The interpreter gets a short sequence, and one case of each sort."""

import pytest

from tests.gpu.cards import ON_GPU, make_card
from tokenloom.cli.selftest import operations
from tokenloom.cli.selftest.cases import CASES
from tokenloom.config import EngineConfig
from tokenloom.kernels.cuda.kernels import CudaKernels

CARD = EngineConfig(device="cuda", kernels="triton")


@pytest.fixture(autouse=True)
def on_the_card(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(operations, "CUTS", (0, 3, 4))
        monkeypatch.setattr(operations, "_VOCABULARY", 300)
    card = make_card()
    monkeypatch.setattr(
        operations, "choose_kernels", lambda config, dtype, size: CudaKernels(card, dtype, config, size)
    )


@pytest.mark.parametrize("name", CASES if ON_GPU else ["embedding", "attention on stored keys", "convolution"])
def test_a_case_passes(name):
    assert [each.status for each in operations.check_case(name, CARD)] == ["passed"]


def test_the_sampler_passes():
    assert [each.status for each in operations.check_sampler(CARD)] == ["passed"]
