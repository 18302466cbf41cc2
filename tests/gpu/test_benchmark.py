import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import gpu
from benchmarks.gpu.models import GRANITE_3B_A800M, LLAMA_3_8B, Costs, configured
from tests.gpu.cards import DEVICE

TINY = {"vocab_size": 1200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}


def test_the_benchmark_loads_real_servers_at_a_tiny_size(capsys):
    work = gpu.Workload(users=4, prompt=6, answer=12, long_prompt=64, rounds=1, side=64)
    plan = {
        "dense": (LLAMA_3_8B | TINY, [[], ["--deterministic", "--quantize", "int4"]]),
        "experts": (GRANITE_3B_A800M | TINY, [[]]),
    }
    gpu.main(DEVICE, work, plan)
    printed = capsys.readouterr().out
    for load in gpu.LOADS:
        assert len(re.findall(rf"\| {load} \| [\d.,]+ \| [\d.,]+ \| \d+% \|", printed)) == 3, printed
    assert len(re.findall(r"\| [\d.]+x \|", printed)) == len(gpu.LOADS)
    assert printed.count("Steady arrivals") == 3
    assert "8 of 8" in printed.split("--deterministic")[1].split("experts")[0]


@pytest.mark.parametrize(("shape", "billions", "active"), [(LLAMA_3_8B, 8.03, 7.50), (GRANITE_3B_A800M, 3.30, 0.88)])
def test_the_shapes_and_their_costs_are_those_of_the_published_models(shape, billions, active):
    config = configured(shape)
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    assert network.num_parameters() / 1e9 == pytest.approx(billions, abs=0.005)
    chosen = shape.get("num_experts_per_tok", 1) / shape.get("num_local_experts", 1)
    matrices = [each for each in network.model.layers.parameters() if each.dim() > 1]
    costs = Costs.of(config)
    assert costs.body == round(sum(each.numel() * (chosen if each.dim() == 3 else 1) for each in matrices))
    assert costs.weight_bytes(four_bits=False) / 2e9 == pytest.approx(active, abs=0.005)
    assert 0.95 < costs.flop(2048, 1) / (2 * costs.body * 2048) < 1.25
