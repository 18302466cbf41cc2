"""What can be counted without a card: launches, transfers and waits in a step, and the bytes that kernels load.

docs/gpu.md states these figures.
"""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from transformers import AutoModelForCausalLM
from triton.runtime.interpreter import interpreter_builder

from tests.families import TINY
from tests.gpu import test_attention, test_operations
from tests.gpu.cards import ON_GPU, StandIn, make_card
from tests.gpu.serving import PROMPT, ask, plain, small, use_card
from tests.gpu.tape import Tape
from tests.tiny import save
from tokenloom.cli.selftest.models import Costs, configured
from tokenloom.cli.selftest.shapes import LLAMA_3_8B
from tokenloom.config import EngineConfig
from tokenloom.engine.request import Request
from tokenloom.kernels import packed
from tokenloom.kernels.cache import CacheSize
from tokenloom.kernels.cuda.batch import Capacity
from tokenloom.kernels.cuda.kernels import CudaKernels
from tokenloom.kernels.cuda.tuned import Tuned
from tokenloom.kernels.quantize import quantize_int4, quantize_int8
from tokenloom.kernels.sampling import SamplingBatch, SamplingRow
from tokenloom.kernels.step import Chunk, Step
from tokenloom.kernels.weights import Linear
from tokenloom.models.decoder import Decoder
from tokenloom.models.families import describe
from tokenloom.models.loading import load_model

pytestmark = pytest.mark.skipif(ON_GPU, reason="the counts come from the interpreter and the stand-in for a card")
CPU, META, BF16 = torch.device("cpu"), torch.device("meta"), torch.bfloat16


class Noting(StandIn):
    def __init__(self):
        super().__init__(CPU, 0.9)
        self.events = []

    def _noted(self, event, function):
        return lambda: self.events.append(event) or function()

    def capture(self, passes):
        return [self._noted("graph", replay) for replay in super().capture(passes)]

    def upload(self, *arguments):
        self.events.append("upload")
        return super().upload(*arguments)

    def download(self, words):
        self.events.append("download")
        return self._noted("wait", super().download(words))


@pytest.mark.parametrize("newcomer", [[], [PROMPT]], ids=["decoding", "mixed"])
def test_a_step_is_one_graph_and_three_kernels_and_waits_only_once_the_next_is_launched(load, monkeypatch, newcomer):
    card, launch = Noting(), triton.KernelInterface.__getitem__
    runtime = load(plain(), card, speculation=False)
    runtime.close()  # the test takes the worker's place
    engine = runtime.worker.engine

    def step(*prompts):
        for prompt in prompts:
            engine.add(runtime.intake.prepare(Request(**ask(prompt, max_length=9, top_k=5, top_p=0.9, temperature=1))))
        card.events.clear()
        engine.step()

    step([1, 2], [3])
    monkeypatch.setattr(
        triton.KernelInterface,
        "__getitem__",
        lambda self, grid: card.events.append(self.__name__) or launch(self, grid),
    )
    step(*newcomer)
    assert engine.step_rows == 2 + sum(map(len, newcomer))
    assert card.events == ["upload", "_fill", "graph", "wait", "upload", "_survey", "_draw", "download"]


def launches(model, capacity):
    """Of a graph, on a device that holds no data. A tensor left on the host, or a look at a result, fails."""
    model.kernels.compile = lambda forward: forward
    model.allocate(CacheSize(1, 1, 1))
    batch = model.kernels.upload(Step([Chunk(0, [0], 0, 1, [0])]), capacity)
    return Tape(META).record(lambda: model._forward(batch).settled()).launches


@pytest.mark.parametrize("case", TINY)
def test_each_family_keeps_all_that_its_kernels_read_on_the_card(case, monkeypatch, tmp_path):
    use_card(monkeypatch, StandIn(META, 0.9))
    model = load_model(EngineConfig(model=save(small(case), tmp_path))).model
    assert "_attend" in {launch.name for launch in launches(model, Capacity(48, 4, 4, 64))}


class Shapes(dict):
    """A checkpoint whose matrices have no data."""

    weight = dict.__getitem__

    def tensor(self, name):
        return torch.ones(self[name].shape)

    def adapters(self, name):
        return {}


@pytest.mark.parametrize(("deterministic", "per_layer", "product"), [(False, 10, "mm"), (None, 13, "_multiply")])
def test_llama_3_8b_has_few_kernels_a_layer_and_multiplies_by_each_weight_once(deterministic, per_layer, product):
    config, settings = configured(LLAMA_3_8B), EngineConfig(deterministic=deterministic)
    with META:
        source = Shapes(AutoModelForCausalLM.from_config(config, dtype=BF16).state_dict())
    card = StandIn(META, 0.9)
    card.room = lambda memory: 2**35
    model = Decoder(describe(config), source, CudaKernels(card, BF16, settings, 8192), 8192)
    one_row, mixed = (launches(model, each) for each in (Capacity(1, 1, 1, 8192), Capacity(512, 256, 256, 8192)))
    assert (len(one_row), len(mixed)) == (32 * per_layer + 6, 32 * 11 + 6)
    weights = sum(launch.tensors[1].nbytes for launch in one_row if launch.name == product)
    assert weights == Costs.of(LLAMA_3_8B).weight_bytes(four_bits=False) == 15_009_316_864


@contextmanager
def loads(*tensors):
    """Counts the bytes that kernels load from these tensors."""
    load, count = interpreter_builder.create_masked_load, Counter()

    def counting(pointers, mask, *rest):
        addresses, size = pointers.data[mask.data.astype(bool)], pointers.get_element_ty().primitive_bitwidth // 8
        for each in tensors:
            count["bytes"] += size * np.sum(
                (addresses >= each.data_ptr()) & (addresses < each.data_ptr() + each.nbytes)
            )
        return load(pointers, mask, *rest)

    with mock.patch.object(interpreter_builder, "create_masked_load", counting):
        yield count


@pytest.mark.parametrize(("quantize", "bits"), [(None, 16), (quantize_int8, 8.5), (quantize_int4, 5)])
def test_a_product_of_few_rows_loads_each_weight_once(quantize, bits):
    weight = torch.randn(64, 1024) / 50
    matrix = packed.pack([Linear(quantize(weight) if quantize else weight)], CPU, BF16)
    (stored,) = matrix.weights
    # Of int4's 4.625 bits, the two words of coarse scales are loaded by each of the four tiles that share them.
    parts = [stored.planes, stored.fields] if quantize else [stored]
    with loads(*parts) as count:
        test_operations.tuned(BF16).project(test_operations.ours(torch.randn(16, 1024)), matrix)
    assert 8 * count["bytes"] == bits * weight.numel()


def test_a_token_loads_only_the_experts_that_it_chose():
    routing, up, down = test_operations.expert_layer("plain", BF16, count=8)
    x, logits = (test_operations.ours(torch.randn(1, width)) for width in (32, 8))
    with loads(*up.weights, *down.weights) as count:
        test_operations.tuned(BF16).experts(x, logits, routing, up, down, activation="silu")
    assert count["bytes"] == (up.weights[0].nbytes + down.weights[0].nbytes) * routing.top_k // 8


@pytest.mark.parametrize(("rows", "window", "positions"), [(1, 0, 600), (4, 0, 600), (1, 100, 100)])
def test_a_group_of_heads_and_a_short_draft_load_the_cache_once(rows, window, positions):
    attention = test_attention.layer(128, heads=4, kv_heads=1, window=window)
    step, qkv, cache = test_attention.scene(attention, BF16, [(600 - rows, 600, 0)])
    with loads(cache) as count:
        test_attention.attend(attention, step, qkv, cache)
    assert count["bytes"] == positions * 2 * 128 * BF16.itemsize


@pytest.mark.parametrize(("top_k", "logprobs", "passes"), [(50, -1, 1.25), (50, 20, 1.25), (0, -1, 1.42)])
def test_the_sampler_loads_the_logits_little_more_than_once(top_k, logprobs, passes):
    """Llama 3's vocabulary, with probabilities that fall as one over the rank."""
    logits = -(1.0 + torch.randperm(128256)).log()[None]
    draw = SamplingRow(temperature=0.7, top_k=top_k, top_p=0.9, uniform=0.5, logprobs=logprobs)
    with loads(logits) as count:
        Tuned(make_card(), BF16, False).sample(logits, 128256, SamplingBatch.of([draw]))()
    assert count["bytes"] / logits.nbytes == pytest.approx(passes, abs=0.05)
