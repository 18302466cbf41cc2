"""Every family, layout and adapter passes the start-up check, and gives transformers' answers from inside a graph."""

import copy
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from tests.families import TINY
from tests.gpu.cards import ON_GPU
from tests.gpu.serving import PROMPT, ask, assert_right, plain, small
from tests.gpu.weights import FORMATS, random_weight
from tests.tiny import generate
from tokenloom.kernels.cuda import check, graphs, proof
from tokenloom.kernels.quantize import quantize_int4, quantize_int8
from tokenloom.kernels.step import Chunk
from tokenloom.models.checkpoints.checkpoint import Checkpoint


@pytest.fixture
def serve(load, monkeypatch):
    """A runtime whose steps fail unless they replay a graph."""

    def make(network, **settings):
        runtime = load(network, kernels="triton", **settings)
        captured = runtime.model.kernels._graphs
        runtime.model._run = lambda step: captured.replay(step, captured.capacity(step))
        return runtime

    if not ON_GPU:  # the sampler is the same for all, and these tests judge the graphs themselves
        monkeypatch.setattr(graphs, "BUCKETS", (4, 16))
        monkeypatch.setattr(check, "LENGTH", 1)
        for name in ("check_sampler", "check_graphs"):
            monkeypatch.setattr(check, name, lambda *arguments: None)
        monkeypatch.setattr(proof, "Proof", mock.MagicMock(return_value=mock.Mock(positions=0)))
    return make


@pytest.mark.parametrize("case", TINY)
def test_each_family_gives_transformers_logits_in_mixed_steps(serve, case):
    network, first, second = small(case), PROMPT[:14], PROMPT[20:34]
    model = serve(network).model

    def chunk(number, tokens, start, stop):
        state = {"state": number if start else -1, "saves": [(stop, number)]}
        return Chunk(number, tokens, start, stop, [3 + number], outputs=stop - start, **state)

    with torch.inference_mode():
        expected = [network(torch.tensor([tokens])).logits[0] for tokens in (first, second)]
        for (a, b), (c, d) in (((0, 13), (0, 3)), ((13, 14), (3, 14))):
            got = model.extend([chunk(0, first, a, b), chunk(1, second, c, d)]).cpu()
            torch.testing.assert_close(got, torch.cat([expected[0][a:b], expected[1][c:d]]), atol=5e-4, rtol=0)


def test_a_hybrid_with_experts_is_bit_equal_alone_and_in_a_crowd_with_drafts(serve):
    network = small("qwen3_5_moe", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    runtime = serve(network, deterministic=True, step_tokens=5, prefix_cache=False)
    looping = ask([1, 1, 1, 1, 1, 2, 1, 1, 1, 1], max_length=4, logit_bias={1: 30})
    (alone,) = generate(runtime, [looping])
    among, other = generate(runtime, [looping, ask(PROMPT[:3], max_length=2)])
    assert among.scores == alone.scores
    assert runtime.worker.engine.stats().drafted
    assert_right(network, PROMPT[:3], other)


def test_a_checkpoint_that_mixes_every_layout_gives_the_answers_of_its_values(serve, monkeypatch):
    network, stored, read = plain(num_hidden_layers=2, intermediate_size=160), {}, Checkpoint.weight
    matrices = [(name, each) for name, each in network.named_parameters() if each.dim() == 2]
    for (name, matrix), kind in zip(matrices, [*FORMATS, "Q4_K", "MXFP4", "AWQ", "Q6_K"], strict=True):
        stored[name] = random_weight(kind, *matrix.shape)
    monkeypatch.setattr(Checkpoint, "weight", lambda self, name: stored.get(name, read(self, name)))
    runtime = serve(network)
    network.load_state_dict({name: weight.dequantize() for name, weight in stored.items()}, strict=False)
    assert_right(network, PROMPT[:9], generate(runtime, [ask(PROMPT[:9], max_length=2)])[0])


@pytest.mark.parametrize("bits", ["int4", "int8"])
def test_quantize_gives_the_answers_of_the_rounded_weights_and_spares_the_router(serve, bits):
    network = small("mixtral", num_hidden_layers=1)
    runtime = serve(network, quantize=bits)
    body = {"int4": quantize_int4, "int8": quantize_int8}[bits]
    own = {"embed_tokens": quantize_int8 if bits == "int4" else None, "lm_head": quantize_int8, "gate": None}
    for name, matrix in network.state_dict().items():
        if matrix.dim() > 1 and (quantize := own.get(name.split(".")[-2], body)):
            matrix.copy_(quantize(matrix.flatten(0, -2)).dequantize().view_as(matrix))
    assert_right(network, PROMPT[:9], generate(runtime, [ask(PROMPT[:9], max_length=2)])[0])


def adapt(network, folder, rank, targets):
    """Write a PEFT adapter, and return the network with it merged in."""
    merged, tensors = copy.deepcopy(network), {}
    for name, matrix in merged.state_dict().items():
        if name.split(".")[-2] in targets:
            a, b = torch.randn(rank, matrix.shape[1]) / 5, torch.randn(len(matrix), rank) / 5
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            matrix += b @ a
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "init_lora_weights": True}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def test_adapters_in_one_step_each_give_their_own_answers(serve, tmp_path):
    networks = {None: plain()}
    for name, rank, targets in (("one", 3, ["q_proj", "v_proj", "down_proj"]), ("two", 20, ["up_proj", "lm_head"])):
        networks[name] = adapt(networks[None], tmp_path / name, rank, targets)
    runtime = serve(networks[None], lora={name: tmp_path / name for name in ("one", "two")})
    answers = generate(runtime, [ask(PROMPT[:5], adapter=name, max_length=2) for name in networks])
    for network, answer in zip(networks.values(), answers, strict=True):
        assert_right(network, PROMPT[:5], answer)
