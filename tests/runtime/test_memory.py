"""The models of a process are not promised the same memory twice."""

import pytest

from tests.tiny import generate, save, tiny_network
from tokenloom.errors import StartupError
from tokenloom.runtime.memory import MemoryBudget

FREE = 10**8


@pytest.fixture
def budget(monkeypatch):
    monkeypatch.setattr("tokenloom.kernels.cpu.free_memory", lambda: FREE)
    monkeypatch.setattr("tokenloom.runtime.runtime.BUDGET", fresh := MemoryBudget())
    return fresh


def cache_bytes(runtime):
    return runtime.policy.cache_tokens * runtime.model.token_bytes


def test_caches_that_size_themselves_fit_together_and_a_closed_one_gives_its_share_back(budget, load, tmp_path):
    model = save(tiny_network(max_position_embeddings=2**16), tmp_path)
    runtimes = [load(model, cache_tokens=None) for _ in range(4)]
    sizes = list(map(cache_bytes, runtimes))
    assert sizes[0] == pytest.approx(0.4 * FREE, rel=0.01) and budget.promised == sum(sizes) < FREE
    for runtime in runtimes:
        runtime.close()
    assert cache_bytes(load(model, cache_tokens=None)) == sizes[0]


def test_what_a_cache_has_used_is_counted_by_the_system_and_not_again(budget, load, tiny_llama):
    runtime = load(tiny_llama)
    generate(runtime, [{"prompt": [1] * 160, "max_length": 1}])
    assert budget.promised == cache_bytes(runtime) - 160 * runtime.model.token_bytes


def test_a_cache_that_fits_only_in_what_another_was_promised_is_refused_with_the_way_out(budget, load, tiny_llama):
    tokens = int(0.6 * FREE) // load(tiny_llama).model.token_bytes
    load(tiny_llama, cache_tokens=tokens)
    with pytest.raises(StartupError, match=r"Other models have .* close one"):
        load(tiny_llama, cache_tokens=tokens)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [({"threads": 1}, 256), ({"threads": 40}, 640), ({"threads": 200}, 2048), ({"threads": 40, "step_tokens": 64}, 64)],
)
def test_a_step_grows_with_many_threads(load, tiny_llama, settings, tokens):
    assert load(tiny_llama, **settings).policy.step_tokens == tokens
