"""The whole engine on the GPU's kernels, against transformers."""

import logging
import math
import sys
import weakref
from functools import partial

import pytest
import torch

from tests.gpu.cards import DEVICE, ON_GPU, StandIn, make_card
from tests.tiny import END, generate, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.kernels import choose
from tokenloom.kernels.cuda import attention, card, check, dense, graphs, tuned
from tokenloom.kernels.cuda.card import Card, Memory
from tokenloom.kernels.cuda.kernels import CudaKernels
from tokenloom.kernels.step import Chunk
from tokenloom.models import loading
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.runtime import Runtime

PROMPT = [(7 * i * i + 3) % 256 for i in range(37)]


@pytest.fixture
def load(monkeypatch, tmp_path):
    """Start a runtime on the GPU's kernels. The interpreter gets few buckets and a short check, as it is slow."""
    runtimes = []
    if not ON_GPU:
        monkeypatch.setattr(graphs, "BUCKETS", (1, 4))
        monkeypatch.setattr(check, "LENGTH", 8)

    def make(network, card=None, **settings):
        monkeypatch.setattr(loading, "choose_kernels", partial(kernels_on, card or make_card()))
        settings = {"cache_tokens": 256, "context_length": 64} | settings
        runtimes.append(Runtime(EngineConfig(model=save(network, tmp_path), **settings)))
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        runtime.close()


def kernels_on(card, config, dtype, context):
    return CudaKernels(card, dtype, config, context)


def small(family="llama", **options):
    """Two heads, since the interpreter's time goes by the head."""
    grouped = {} if family.startswith("gpt") else {"num_key_value_heads": 1}
    return tiny_network(family, hidden_size=40, num_attention_heads=2, **grouped | options)


def ask(prompt=PROMPT, **fields):
    return {"prompt": prompt, "max_length": 4, "eos": [], "logprobs": True} | fields


@torch.no_grad()
def assert_right(network, prompt, answer, tolerance=1e-3, **inputs):
    logits = network(torch.tensor([prompt + answer.token_ids[:-1]]), **inputs).logits[0, len(prompt) - 1 :]
    for row, score in zip(logits.log_softmax(-1), answer.scores, strict=True):
        assert score.logprob == pytest.approx(row[score.token].item(), abs=tolerance)
        assert score.logprob >= row[: END + 1].max() - tolerance


@pytest.mark.parametrize(
    ("family", "options", "dtype", "tolerance"),
    [
        ("llama", {}, "bfloat16", 0.15),
        ("gptj", {"rotary_dim": 8}, "float16", 0.02),
        ("gpt2", {}, "float32", 1e-3),
        ("gpt_neox", {"rotary_pct": 0.2}, "float32", 1e-3),
        ("mistral", {"sliding_window": 9}, "float32", 1e-3),
        ("qwen3", {"head_dim": 24}, "float32", 1e-3),
    ],
)
def test_answers_match_transformers(load, family, options, dtype, tolerance):
    network = small(family, **options)
    runtime = load(network, dtype=dtype, step_tokens=24)  # so the first step has no output row
    prompts = [PROMPT, PROMPT[:34], [5, 6]]
    for prompt, answer in zip(prompts, generate(runtime, map(ask, prompts)), strict=True):
        assert len(answer.token_ids) == 4
        assert_right(network, prompt, answer, tolerance)
    assert (runtime.info()["kernels"], runtime.info()["repeatable"]) == ("triton", False)


def test_a_bidirectional_prompt_matches_transformers_under_that_mask(load):
    network = small()
    (answer,) = generate(load(network, attention="prefix"), [ask()])
    visible = torch.ones(len(PROMPT) + 3, len(PROMPT) + 3).tril()
    visible[:, : len(PROMPT)] = 1
    assert_right(network, PROMPT, answer, attention_mask=visible.log()[None, None])


def test_deterministic_answers_are_bit_equal_under_batching_chunking_reuse_and_drafts(load, monkeypatch):
    network = small()
    looping = ask([1, 2, 3] * 3, max_length=7, logit_bias={1: 30, 2: 30, 3: 30})
    requests = [ask(temperature=0.9, top_p=0.9, seed=1, top_logprobs=2), ask(PROMPT[:35]), looping]
    plain = load(network, deterministic=True, prefix_cache=False, speculation=False)
    alone = [generate(plain, [request])[0] for request in requests]

    busy = load(network, deterministic=True, step_tokens=13)
    chunks, extend = [], busy.model.extend
    monkeypatch.setattr(busy.model, "extend", lambda step: chunks.extend(step) or extend(step))
    together = generate(busy, requests)

    assert [answer.scores for answer in together] == [answer.scores for answer in alone]
    assert together[1].finish.usage.cached_tokens
    assert any(chunk.outputs > 1 for chunk in chunks), "nothing was drafted"
    assert busy.info()["repeatable"]
    assert_right(network, PROMPT[:35], together[1])


def test_a_request_that_turns_to_nan_harms_none_that_share_or_inherit_its_blocks(load):
    network = small()
    runtime = load(network, cache_tokens=64)
    runtime.model.weights.tokens.weight[END] = math.nan
    bad, sharing = generate(runtime, [ask([*PROMPT[:18], END, 4, 4]), ask(PROMPT[:17])])
    (heir,) = generate(runtime, [ask(PROMPT[::-1] + PROMPT[:12])])
    assert "not finite" in str(bad.error)
    assert sharing.finish.usage.cached_tokens == 16
    assert_right(network, PROMPT[:17], sharing)
    assert_right(network, PROMPT[::-1] + PROMPT[:12], heir)


def test_the_full_start_up_check_passes_and_reaches_a_second_split(load, monkeypatch):
    monkeypatch.setattr(check, "LENGTH", attention.SPLIT + 8)
    network = small(num_hidden_layers=1)
    assert load(network, context_length=200, deterministic=True, dtype="bfloat16").info()["kernels"] == "triton"
    monkeypatch.setattr(attention, "_merge", Skipped())
    assert load(network, context_length=200).info()["kernels"] == "reference"


def test_the_smallest_context_and_cache_pass_the_check(load):
    assert load(small("gpt2"), context_length=2, cache_tokens=16).info()["kernels"] == "triton"


class Skipped:
    def __getitem__(self, grid):
        return lambda *arguments, **options: None


def fail(*arguments, **options):
    raise RuntimeError("operation not permitted when stream is capturing\nmore detail")


FAULTS = {
    "a projection": (dense, "activate", lambda x, kind, gated: x[:, : x.shape[1] // 2].contiguous()),
    "attention": (attention, "_prepare", Skipped()),
    "the sampler": (tuned, "sample", lambda card, logits, size, draws: [tuned.Pick(0)] * len(draws)),
    "not permitted": (type(make_card()), "capture", fail),
    "the graph for": (type(make_card()), "capture", lambda self, passes: [run() or (lambda: None) for run in passes]),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_after_a_failed_check_the_reference_serves_and_says_so(load, monkeypatch, caplog, cause):
    monkeypatch.setattr(*FAULTS[cause])
    network = small()
    runtime = load(network)
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert cause in record.getMessage()
    assert "SERVING ON THE TORCH REFERENCE" in record.getMessage()
    assert (runtime.info()["kernels"], runtime.info()["repeatable"]) == ("reference", False)
    assert_right(network, PROMPT, generate(runtime, [ask()])[0])


def test_without_triton_the_reference_serves(load, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, tuned.__name__, None)
    assert load(small()).info()["kernels"] == "reference"
    assert "ModuleNotFoundError" in caplog.text


@pytest.mark.parametrize(
    ("settings", "flag"), [({"deterministic": True}, "--determ"), ({"kernels": "triton"}, "--ker")]
)
def test_options_that_need_the_tuned_path_refuse_to_start_without_it(load, monkeypatch, settings, flag):
    monkeypatch.setattr(*FAULTS["a projection"])
    with pytest.raises(StartupError, match=f"a projection is off by .* and {flag}"):
        load(small(), **settings)


def test_deterministic_refuses_to_start_if_sums_depend_on_the_step(load, monkeypatch):
    multiply = dense.multiply
    monkeypatch.setattr(dense, "multiply", lambda x, matrix: multiply(x, matrix) + 1e-6 * len(x))
    with pytest.raises(StartupError, match="depend on how a prompt is split"):
        load(small(), deterministic=True)


def test_a_card_that_the_check_left_unusable_ends_start_up_with_a_way_out(load, monkeypatch):
    lost = make_card()
    monkeypatch.setattr(lost, "capture", lambda passes: monkeypatch.setattr(lost, "memory", fail) or fail())
    with pytest.raises(StartupError, match="Give --kernels reference"):
        load(small(), lost)


@pytest.mark.parametrize(("setting", "value"), [("quantize", "int8"), ("kernels", "avx2")])
def test_what_a_gpu_lacks_is_refused_by_name(monkeypatch, setting, value):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(StartupError, match=f"^--{setting}"):
        choose.choose_kernels(EngineConfig(**{setting: value}), torch.float16, 64)


@pytest.mark.parametrize(("kernels", "name"), [("auto", "triton"), ("triton", "triton"), ("reference", "reference")])
def test_a_gpu_is_used_where_there_is_one(monkeypatch, kernels, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = choose.choose_kernels(EngineConfig(kernels=kernels), torch.float16, 64)
    assert (chosen.name, chosen.device.type) == (name, "cuda")


class Gauged(StandIn):
    """A card of 4 GiB. torch holds 1 GiB of it, and held 100,000 bytes more at the peak."""

    def __init__(self, fraction, free=3 * 2**30):
        super().__init__(DEVICE, fraction)
        self.memory = lambda: Memory(free, 4 * 2**30, 2**30, 2**30 + 100_000)


@pytest.mark.parametrize("gauged", [Gauged(0.25 + 2**-14), Gauged(1, free=card.MARGIN + 2**18)])
def test_the_cache_takes_what_the_largest_step_leaves_of_the_fraction_or_of_free_memory(load, gauged):
    runtime = load(small(), gauged, cache_tokens=None, max_running=16, step_tokens=16)
    rehearsal = 16 * runtime.model.token_bytes  # its cache is given back
    tokens = (2**18 - 100_000 + rehearsal) // runtime.model.token_bytes
    assert runtime.info()["limits"]["cache_tokens"] == pytest.approx(tokens, abs=15)
    assert runtime.info()["kernels"] == "triton"


def test_weights_leave_host_memory_as_they_reach_the_card(monkeypatch, tmp_path):
    held, peaks, read = weakref.WeakValueDictionary(), [], Checkpoint.tensor

    def tensor(self, name):
        held[name] = stored = read(self, name)
        peaks.append(len(held))
        return stored

    monkeypatch.setattr(Checkpoint, "tensor", tensor)
    monkeypatch.setattr(loading, "choose_kernels", partial(kernels_on, make_card()))
    loading.load_model(EngineConfig(model=save(small(num_hidden_layers=6), tmp_path)))
    assert len(peaks) > 50
    assert max(peaks) <= 3  # a layer's queries, keys and values


def test_a_model_that_cannot_fit_is_told_so_at_start_up(load):
    with pytest.raises(StartupError, match=r"The weights of .* need .* GB free"):
        load(small(), Gauged(0.25))


@pytest.mark.parametrize(("rows", "advice"), [(4, "--max-running"), (16, "--step-tokens")])
def test_running_out_of_memory_at_start_up_names_the_setting_to_lower(load, monkeypatch, rows, advice):
    def embed(self, batch, *tables, embed=tuned.Tuned.embed):
        if len(batch.tokens) == rows and batch.longest == {4: 64, 16: 16}[rows]:
            raise torch.OutOfMemoryError
        return embed(self, batch, *tables)

    monkeypatch.setattr(graphs, "BUCKETS", (1, 4))
    monkeypatch.setattr(tuned.Tuned, "embed", embed)
    with pytest.raises(StartupError, match=f"not fit in the GPU's .* GB.*{advice}"):
        load(small(), cache_tokens=None, max_running=16, step_tokens=16)


@pytest.mark.parametrize("rows", [3, 20])
def test_a_forward_pass_never_waits_for_the_card(load, monkeypatch, rows):
    """Masks are built after it is launched, so it must not read any result."""
    runtime = load(small())
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    for name in ("item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, fail)
    monkeypatch.setattr(Card, "memory", fail)
    try:
        logits = runtime.model.extend([Chunk(0, PROMPT, 0, rows, [0, 1], outputs=2)])
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")
    assert (logits.shape, logits.dtype) == ((2, runtime.model.width), torch.float32)
