"""The models of a process are not promised the same memory twice."""

import pytest
import torch

from tests.families import TINY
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


@pytest.mark.parametrize(("experts", "settings", "rows"), [(4, {}, 256), (64, {}, 512), (64, {"step_tokens": 64}, 64)])
def test_a_lone_prompt_takes_longer_steps_where_an_expert_gets_few_rows(load, tmp_path, experts, settings, rows):
    network = tiny_network("mixtral", num_local_experts=experts, num_experts_per_tok=2, max_position_embeddings=1024)
    runtime, steps = load(save(network, tmp_path), threads=1, **settings), []
    runtime.worker.on_step = steps.append
    generate(runtime, [{"prompt": [1] * 600, "max_length": 1}])
    assert steps[0] == rows


def test_a_model_that_keeps_only_states_is_served(load, tmp_path):
    family, options = TINY["granite-4-h"]
    network, prompt = tiny_network(family, **options | {"layer_types": ["mamba"] * 2}), [5, 9, 2, 7]
    (answer,) = generate(
        load(save(network, tmp_path), cache_tokens=None), [{"prompt": prompt, "max_length": 3, "eos": []}]
    )
    logits = network(torch.tensor([prompt + answer.token_ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    assert answer.token_ids == logits.argmax(-1).tolist()
