"""On the C kernels, nothing but a request itself changes a bit of its answer."""

from contextlib import closing

import pytest
import torch

from tests.engine.stand_in import overlapping
from tests.engine.traffic import PLAIN, SCORED, bits, count_steps, one_by_one, traffic
from tests.families import TINY
from tests.tiny import SMOLLM2, generate, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.engine.proposers.lookup import LONG_MATCH
from tokenloom.kernels.cpu import instruction_sets
from tokenloom.kernels.step import BLOCK
from tokenloom.models.loading import load_model
from tokenloom.runtime.runtime import Runtime


@pytest.mark.parametrize("kernels", instruction_sets() or ["the extension is missing"])
@pytest.mark.parametrize(
    "precision", [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "float16"}, {"quantize": "int8"}], ids=str
)
def test_an_answer_is_bit_equal_alone_crowded_cached_preempted_and_speculated(load, tiny_llama, kernels, precision):
    def runtime(**settings):
        return load(tiny_llama, kernels=kernels, **precision, **settings)

    requests, plain = traffic(16, 90), runtime(**PLAIN)
    plain_steps = count_steps(plain)
    alone = bits(one_by_one(plain, requests))

    crowded = runtime(threads=3, step_tokens=37)
    assert bits(generate(crowded, requests)) == alone
    again = generate(crowded, requests)
    assert bits(again) == alone
    assert max(output.finish.usage.cached_tokens for output in again) > 512

    cramped = runtime(threads=2, cache_tokens=700, prefix_cache=False)
    assert bits(generate(cramped, requests)) == alone
    assert cramped.worker.engine.preemptions

    speculating = runtime(threads=2, prefix_cache=False)
    steps = count_steps(speculating)
    assert bits(one_by_one(speculating, requests)) == alone
    assert len(steps) < len(plain_steps)


@pytest.mark.parametrize("case", TINY)
def test_every_family_is_bit_equal_alone_crowded_cached_preempted_and_speculated(case, tmp_path):
    family, options = TINY[case]
    settings = {"model": save(tiny_network(family, **options), tmp_path), "device": "cpu", "dtype": "bfloat16"}
    # On any weights, lookup guesses 71 for this one, and is wrong.
    misled = SCORED | {"prompt": [70] * LONG_MATCH + [71], "logit_bias": {"70": 100}, "max_length": 24, "eos": []}
    loaded, requests = load_model(EngineConfig(**settings, threads=1)), [*traffic(4, 14), misled]

    def runtime(**limits):
        return closing(Runtime(EngineConfig(**settings, **{"cache_tokens": 2048} | limits), loaded))

    with runtime(**PLAIN) as plain:
        alone = bits(one_by_one(plain, requests))
    with runtime(step_tokens=23) as crowded:
        assert bits(generate(crowded, requests)) == alone
        again = one_by_one(crowded, requests)
        assert bits(again) == alone
        assert max(output.finish.usage.cached_tokens for output in again) >= 48
        stats = crowded.worker.engine.stats()
        assert 0 < stats.accepted < stats.drafted
    with runtime(cache_tokens=256, prefix_cache=False) as cramped:
        longer = [{"prompt": "a", "max_length": 180, "eos": []}]  # it grows until the others have to make way
        assert bits(generate(cramped, longer + requests * 3))[1:] == alone * 3
        assert cramped.worker.engine.preemptions


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("limits", [{"step_tokens": 37}, {"cache_tokens": 256}, {"max_running": 1}], ids=str)
def test_launching_a_step_before_the_last_is_collected_changes_no_bit(load, tmp_path, case, limits):
    family, options = TINY[case]
    folder, requests = save(tiny_network(family, **options), tmp_path), traffic(16, 14)
    alone = one_by_one(load(folder, **PLAIN), requests)
    assert any(output.finish.stop_string for output in alone)
    overlapped = overlapping(load(folder, threads=1, **limits))
    assert bits(generate(overlapped, requests)) == bits(alone)
    assert overlapped.placeholders


def test_at_8000_positions_a_windowed_layer_has_memory_for_little_but_its_window_and_answers_right(load, tmp_path):
    network = tiny_network("mistral", sliding_window=100, max_position_embeddings=8192)
    runtime = load(save(network, tmp_path), cache_tokens=8192, max_running=1, threads=1)
    pool, held = runtime.worker.engine.scheduler.cache.window_blocks, []
    runtime.worker.on_step = lambda rows: held.append(pool.held * BLOCK)
    prompt = torch.randint(256, (8000,), generator=torch.Generator().manual_seed(0))
    (output,) = generate(runtime, [{"prompt": prompt.tolist(), "max_length": 1, "logprobs": True}])
    assert max(held) <= 100 + 4 * BLOCK and pool.size * BLOCK < 1500
    with torch.inference_mode():  # two layers see no further back than two windows
        logits = network(prompt[None, -200:], position_ids=torch.arange(7800, 8000)[None]).logits[0, -1]
    assert output.scores[0].logprob == pytest.approx(logits.log_softmax(-1)[output.token_ids[0]].item(), abs=1e-3)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_real_model_is_bit_equal_alone_and_in_a_full_batch(load, quantize):
    requests = traffic(16, 40)
    alone = bits(one_by_one(load(SMOLLM2, quantize=quantize, **PLAIN), requests[:6]))
    assert bits(generate(load(SMOLLM2, quantize=quantize, threads=2), requests))[:6] == alone
