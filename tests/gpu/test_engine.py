"""The whole engine on the GPU's kernels, against transformers."""

import logging
import math
import sys
import weakref
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.gpu.cards import DEVICE, StandIn, make_card
from tests.gpu.serving import PROMPT, ask, assert_right, plain, small, use_card
from tests.tiny import END, generate, save
from tokenloom.config import EngineConfig
from tokenloom.engine.prompt import Prompt
from tokenloom.errors import StartupError
from tokenloom.kernels import choose
from tokenloom.kernels.cuda import attention, card, check, experts, recurrent, rows, sampler, tuned, widening
from tokenloom.kernels.cuda.batch import SPLIT
from tokenloom.kernels.cuda.card import Memory
from tokenloom.kernels.step import Span
from tokenloom.models import loading
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.decoder import Decoder
from tokenloom.models.planning import Plan
from tokenloom.runtime.runtime import Runtime


@pytest.mark.parametrize(("case", "dtype", "tolerance"), [("llama", "bfloat16", 0.15), ("gptj", "float16", 0.02)])
def test_answers_match_transformers(load, case, dtype, tolerance):
    network = small(case)
    runtime = load(network, dtype=dtype, step_tokens=24)  # so the first step has no output row
    prompts = [PROMPT, PROMPT[:34], [5, 6]]
    for prompt, answer in zip(prompts, generate(runtime, map(ask, prompts)), strict=True):
        assert len(answer.token_ids) == 3
        assert_right(network, prompt, answer, tolerance)
    assert (runtime.info()["kernels"], runtime.info()["repeatable"]) == ("triton", True)


def test_penalties_count_the_token_that_the_step_in_flight_picked(load):
    request = ask([5, 6], logit_bias={7: 90, 8: 60, 9: 30}, presence_penalty=2, repetition_penalty=100)
    runtime = load(plain())
    (answer,) = generate(runtime, [request])
    assert runtime.policy.overlap
    assert answer.token_ids == [7, 8, 9]


def test_a_bidirectional_prompt_matches_transformers_under_that_mask(load):
    network = small()
    (answer,) = generate(load(network, attention="prefix"), [ask()])
    visible = torch.ones(len(PROMPT) + 2, len(PROMPT) + 2).tril()
    visible[:, : len(PROMPT)] = 1
    assert_right(network, PROMPT, answer, attention_mask=visible.log()[None, None])


def test_a_span_s_embeddings_take_the_place_of_its_tokens(load):
    network = small()
    others = [*PROMPT[:4], *PROMPT[4:13][::-1], *PROMPT[13:]]
    embeddings = network.get_input_embeddings().weight[others[4:13]].numpy(force=True)
    (answer,) = generate(load(network), [ask(Prompt(PROMPT, [Span(4, 13, embeddings=embeddings, digest=b"1")]))])
    assert_right(network, others, answer)


def test_by_default_answers_are_bit_equal_under_batching_chunking_reuse_and_drafts(load, monkeypatch):
    network = plain()
    looping = ask([1, 2, 3] * 3, max_length=7, logit_bias={1: 30, 2: 30, 3: 30})
    requests = [ask(temperature=0.9, top_p=0.9, seed=1, top_logprobs=2), ask(PROMPT[:35]), looping]
    quiet = load(network, dtype="float16", prefix_cache=False, speculation=False)
    alone = [generate(quiet, [request])[0] for request in requests]

    busy = load(network, dtype="float16", step_tokens=13)
    chunks, extend = [], busy.model.extend
    monkeypatch.setattr(busy.model, "extend", lambda step: chunks.extend(step) or extend(step))
    together = generate(busy, requests)

    assert [answer.scores for answer in together] == [answer.scores for answer in alone]
    assert together[1].finish.usage.cached_tokens
    assert any(chunk.outputs > 1 for chunk in chunks), "nothing was drafted"
    assert busy.info()["repeatable"]
    assert_right(network, PROMPT[:35], together[1], 0.02)


def test_a_request_that_turns_to_nan_harms_none_that_share_or_inherit_its_blocks(load):
    network = plain(num_hidden_layers=2)
    runtime = load(network, cache_tokens=64)
    runtime.model._tokens.weights[0][END] = math.nan
    bad, sharing = generate(runtime, [ask([*PROMPT[:18], END, 4, 4]), ask(PROMPT[:17])])
    (heir,) = generate(runtime, [ask(PROMPT[::-1] + PROMPT[:12])])
    assert "not finite" in str(bad.error)
    assert sharing.finish.usage.cached_tokens == 16
    assert_right(network, PROMPT[:17], sharing)
    assert_right(network, PROMPT[::-1] + PROMPT[:12], heir)


def test_the_full_start_up_check_passes_and_reaches_a_second_split(load, monkeypatch):
    monkeypatch.setattr(check, "LENGTH", SPLIT + 8)
    settings = {"context_length": 600, "cache_tokens": 600, "dtype": "bfloat16", "deterministic": False}
    network, merge = plain(num_attention_heads=1), attention._merge
    assert load(network, **settings).info()["kernels"] == "triton"

    class FirstLaneOnly:
        def __getitem__(self, grid):
            return lambda *arguments, **options: merge[grid](*arguments[:-1], 2**20, **options)

    monkeypatch.setattr(attention, "_merge", FirstLaneOnly())
    assert load(network, **settings).info()["kernels"] == "reference"


def test_the_smallest_context_and_cache_pass_the_check(load):
    assert load(small("gpt2"), context_length=2, cache_tokens=16).info()["kernels"] == "triton"


class Skipped:
    def __getitem__(self, grid):
        return lambda *arguments, **options: None


def fail(*arguments, **options):
    raise RuntimeError("operation not permitted when stream is capturing\nmore detail")


def slightly_wrong(module, name):
    """Its result is a tenth too large."""
    right = getattr(module, name)
    return module, name, lambda *arguments, **options: right(*arguments, **options) * 1.1


def only_the_smallest(card, passes):
    """The other graphs do nothing, and so leave the logits that it wrote."""
    *others, smallest = CAPTURE(card, passes)
    return [*(lambda: None for _ in others), smallest]


CAPTURE = type(make_card()).capture
FAULTS = {
    "the embedding": slightly_wrong(rows, "combine"),
    "attention": (attention, "_prepare", Skipped()),
    "the sampler": (sampler, "_tally", Skipped()),
    "the next step": (sampler, "_fill", Skipped()),
    "not permitted": (type(make_card()), "capture", fail),
    "the graph for": (type(make_card()), "capture", lambda self, passes: [lambda: None for _ in passes]),
    "the graph for 48": (type(make_card()), "capture", only_the_smallest),
}


def assert_reference_serves(runtime, network, caplog, cause):
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert cause in record.getMessage()
    assert "SERVING ON THE TORCH REFERENCE" in record.getMessage()
    assert (runtime.info()["kernels"], runtime.info()["repeatable"]) == ("reference", False)
    assert_right(network, PROMPT, generate(runtime, [ask()])[0])


@pytest.mark.parametrize("cause", FAULTS)
def test_after_a_failed_check_the_reference_serves_and_says_so(load, monkeypatch, caplog, cause):
    monkeypatch.setattr(*FAULTS[cause])
    network = plain()
    assert_reference_serves(load(network), network, caplog, cause)


@pytest.mark.parametrize(
    ("case", "cause", "fault"),
    [
        ("mixtral", "a layer of experts", slightly_wrong(experts, "mix")),
        ("lfm2", "a convolution", slightly_wrong(recurrent, "convolve")),
        ("qwen3_5", "the delta rule", slightly_wrong(recurrent, "delta_rule")),
    ],
    ids=["experts", "convolution", "delta rule"],
)
def test_the_check_covers_each_kind_of_layer(load, monkeypatch, caplog, case, cause, fault):
    monkeypatch.setattr(*fault)
    network = small(case)
    assert_reference_serves(load(network), network, caplog, cause)


def test_the_check_covers_quantized_products_and_the_reference_then_reads_the_same_weights(load, monkeypatch, caplog):
    layout = widening._layout
    monkeypatch.setattr(widening, "_layout", lambda *arguments: replace(layout(*arguments), factor=1.1))
    runtime = load(network := plain(), quantize="int8")
    assert "a projection is off" in caplog.text
    assert runtime.info()["kernels"] == "reference"
    assert_right(network, PROMPT, generate(runtime, [ask()])[0], 0.05)


def test_without_triton_the_reference_serves(load, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, tuned.__name__, None)
    assert load(small()).info()["kernels"] == "reference"
    assert "ModuleNotFoundError" in caplog.text


@pytest.mark.parametrize(
    ("settings", "flag"), [({"deterministic": True}, "--determ"), ({"kernels": "triton"}, "--ker")]
)
def test_options_that_need_the_tuned_path_refuse_to_start_without_it(load, monkeypatch, settings, flag):
    monkeypatch.setattr(*FAULTS["the embedding"])
    with pytest.raises(StartupError, match=f"the embedding is off by .* and {flag}"):
        load(small(), **settings)


def test_a_card_that_the_check_left_unusable_ends_start_up_with_a_way_out(load, monkeypatch):
    lost = make_card()
    monkeypatch.setattr(lost, "capture", lambda passes: monkeypatch.setattr(lost, "memory", fail) or fail())
    with pytest.raises(StartupError, match="Give --kernels reference"):
        load(plain(), lost)


def test_a_cpus_kernels_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(StartupError, match=r"^--kernels avx2"):
        choose.choose_kernels(EngineConfig(kernels="avx2"), torch.float16, 64)


@pytest.mark.parametrize(("kernels", "name"), [("auto", "triton"), ("triton", "triton"), ("reference", "reference")])
def test_a_gpu_is_used_where_there_is_one(monkeypatch, kernels, name):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    chosen = choose.choose_kernels(EngineConfig(kernels=kernels), torch.float16, 64)
    assert (chosen.name, chosen.device.type) == (name, "cuda")


def test_a_gpu_takes_quantize(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose.choose_kernels(EngineConfig(quantize="int4"), torch.float16, 64).name == "triton"


class Gauged(StandIn):
    """A card of 4 GiB. torch holds 1 GiB of it, and held 100,000 bytes more at the peak."""

    def __init__(self, fraction, free=3 * 2**30):
        super().__init__(DEVICE, fraction)
        self.memory = lambda: Memory(free, 4 * 2**30, 2**30, 2**30 + 100_000)


@pytest.mark.parametrize("gauged", [Gauged(0.25 + 2**-14), Gauged(1, free=card.MARGIN + 2**18)])
def test_the_cache_takes_what_the_largest_step_leaves_of_the_fraction_or_of_free_memory(load, gauged):
    runtime = load(plain(), gauged, cache_tokens=None, context_length=None, max_running=16, step_tokens=16)
    rehearsal = 16 * runtime.model.token_bytes  # its cache is given back
    tokens = (2**18 - 100_000 + rehearsal) // runtime.model.token_bytes
    assert runtime.info()["limits"]["cache_tokens"] == pytest.approx(tokens, abs=15)
    assert runtime.info()["kernels"] == "triton"


def test_weights_leave_host_memory_as_they_reach_the_card(monkeypatch, tmp_path):
    held, peaks, read = weakref.WeakValueDictionary(), [], Checkpoint.weight

    def weight(self, name):
        held[name] = stored = read(self, name)
        peaks.append(len(held))
        return stored

    monkeypatch.setattr(Checkpoint, "weight", weight)
    use_card(monkeypatch, make_card())
    loading.load_model(EngineConfig(model=save(small(num_hidden_layers=6), tmp_path)))
    assert len(peaks) > 50
    assert max(peaks) <= 3  # a layer's queries, keys and values


def test_a_model_that_cannot_fit_is_told_so_at_start_up(load):
    with pytest.raises(StartupError, match=r"The weights of .* need .* GB free"):
        load(small(), Gauged(0.25))


def test_weights_that_outgrow_their_estimate_are_refused_as_they_are_stored(load, monkeypatch):
    monkeypatch.setattr(Plan, "weight_bytes", lambda plan, device: 0)
    with pytest.raises(StartupError, match=r"The weights need more than .* --gpu-memory-fraction"):
        load(small(), Gauged(0.25 + 2**-18))


@pytest.mark.parametrize(
    ("owner", "method", "problem"),
    [
        (card.CardKernels, "pack", "The weights do not fit .*--quantize int4"),
        (card.CardKernels, "allocate", "The cache does not fit .*--cache-tokens"),
        (type(make_card()), "capture", "The CUDA graphs do not fit .*--max-running"),
        (Decoder, "extend", "The largest step does not fit .*--step-tokens"),
    ],
    ids=["weights", "cache", "graphs", "step"],
)
def test_running_out_of_memory_at_start_up_names_the_setting_to_change(load, monkeypatch, owner, method, problem):
    monkeypatch.setattr(owner, method, mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(StartupError, match=problem):
        load(plain(), cache_tokens=None)


@pytest.mark.parametrize("case", ["qwen3_5", "mistral"])
def test_a_prompt_comes_back_from_the_disk_with_the_same_bits(load, tmp_path, case):
    pytest.importorskip("xxhash")
    settings = {"prefix_cache_dir": str(tmp_path / "cache"), "context_length": 96, "deterministic": True}
    first = load(small(case), **settings)
    loaded = loading.load_model(first.config)
    (computed,) = generate(first, [request := ask((PROMPT * 3)[:83], max_length=2)])
    first.close()
    with closing(Runtime(first.config, loaded)) as second:
        (restored,) = generate(second, [request])
    assert (restored.scores, second.info()["kernels"]) == (computed.scores, "triton")
    assert restored.finish.usage.cached_tokens >= 64
