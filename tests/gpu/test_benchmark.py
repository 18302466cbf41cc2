import copy
from functools import partial

import pytest
import torch

from benchmarks import gpu
from tests.gpu.cards import make_card
from tokenloom.kernels.cuda import check, graphs

TINY = {
    "gptj": {"n_embd": 32, "n_layer": 1, "n_head": 1, "rotary_dim": 8},
    "llama": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
}


def test_the_benchmark_and_its_baselines_run_at_a_tiny_size(monkeypatch, capsys):
    monkeypatch.setattr(graphs, "BUCKETS", (1, 2))
    monkeypatch.setattr(check, "LENGTH", 4)
    models = copy.deepcopy(gpu.MODELS)
    for name, config in models.items():
        config.update(TINY[name] | {"vocab_size": 60, "max_position_embeddings": 32})
    batching = partial(gpu.batching_server, num_blocks=8, max_batch_tokens=32)
    work = gpu.Workload(users=2, prompt=5, answer=3, long_prompt=32, repeats=1, side=32)

    gpu.main(models, make_card(), work, gpu.SERVERS | {"continuous batching": batching})

    printed = capsys.readouterr().out
    assert "failed" not in printed, printed
    assert "nan" not in printed
    assert [printed.count(f"| {case} |") for case in ("one user", "many users", "long prompt")] == [2, 2, 2]


@pytest.mark.parametrize(("name", "billions"), [("gptj", 6.05), ("llama", 8.03)])
def test_the_shapes_and_their_costs_are_those_of_the_published_models(name, billions):
    network = gpu.build_network(gpu.MODELS[name], torch.device("meta"))
    assert network.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)
    read = network.num_parameters(exclude_embeddings=True)
    token_bytes, prompt_flop = gpu.model_costs(gpu.MODELS[name], gpu.Workload())
    assert 1 < token_bytes / (2 * read) < 1.03
    assert 0.92 < prompt_flop / (2 * read * 2048) < 1
