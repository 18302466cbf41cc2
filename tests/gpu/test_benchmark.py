import re

import pytest
import torch

from benchmarks.gpu import parts, plan
from tests.gpu.cards import DEVICE
from tokenloom.cli.selftest import speed
from tokenloom.cli.selftest.models import Costs, file_bytes
from tokenloom.cli.selftest.parts import resolve
from tokenloom.config import EngineConfig

TINY = {"vocab_size": 1200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 32}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


def test_a_part_loads_real_servers_at_a_tiny_size(monkeypatch):
    monkeypatch.setitem(speed.SCALES, DEVICE.type, speed.SCALES[DEVICE.type]._replace(read_bytes=2**20, side=64))
    monkeypatch.setattr(speed, "_BURST_SECONDS", 0)
    work = plan.Workload(users=4, prompt=6, answer=12, long_prompts=(40, 90), rounds=1)
    run = plan.Run("", plan.QWEN_3_5_9B | TINY, work, ("--quantize", "int4"))
    found = {each.name: each for each in parts.measure(run, resolve(EngineConfig(threads=1)))}
    assert {each.status for each in found.values()} == {"passed", "measured"}, found
    for load in ("decode", "prefill of 90", "decode after 90", "a crowd", "a crowd with a schema"):
        assert re.fullmatch(r"[\d.,]+ tokens/s, which is .*\d%[^x]*", found[f"default, {load}"].summary)
        assert re.search(r"[\d.]+x the default", found[f"--quantize int4, {load}"].summary)
    assert {"default, steady arrivals", "--quantize int4, repeatable"} <= found.keys()


def test_every_part_has_the_context_for_its_prompts():
    for run in plan.PLAN.values():
        assert max(run.work.long_prompts) + run.work.answer <= run.shape["max_position_embeddings"]


@pytest.mark.parametrize(
    ("shape", "billions", "active", "kib_a_token"),
    [(plan.LLAMA_3_8B, 8.03, 7.50, 128), (plan.GRANITE_3B_A800M, 3.30, 0.88, 64), (plan.QWEN_3_5_9B, 8.95, 7.94, 32)],
)
def test_the_shapes_and_their_costs_are_those_of_the_published_models(shape, billions, active, kib_a_token):
    costs = Costs.of(shape)
    assert file_bytes(shape) / 2e9 == pytest.approx(billions, abs=0.005)
    assert costs.weight_bytes(four_bits=False) / 2e9 == pytest.approx(active, abs=0.005)
    assert costs.cached * torch.bfloat16.itemsize == 1024 * kib_a_token
    assert 0.95 < costs.flop(2048, 1) / (2 * costs.body * 2048) < 1.25
