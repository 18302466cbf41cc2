"""A checkpoint's own head drafts by default, which changes how many steps an answer takes and nothing else."""

from unittest import mock

import pytest
import torch

from tests.checkpoints.files import edit_weights
from tests.engine.stand_in import overlapping
from tests.engine.traffic import PLAIN, bits, count_steps, one_by_one, traffic
from tests.heads import expected_drafts, save_with_head
from tests.models.steps import random_tokens
from tests.tiny import END, generate
from tokenloom.engine.proposers.costs import DraftCosts
from tokenloom.engine.proposers.prediction import MultiTokenPrediction

GREEDY = {"prompt": "Once upon a time", "max_length": 150, "eos": [], "repetition_penalty": 2.0}


@pytest.fixture
def cheap_drafts():
    """Here a step is mostly Python, so the cost that would be measured is set: a tenth of a step for a token."""
    with mock.patch.object(MultiTokenPrediction, "_token_cost", return_value=0.1):
        yield


@pytest.mark.parametrize("case", ["qwen3_5_moe", "glm4_moe", "glm4_moe_lite"])
def test_no_bit_changes_alone_crowded_cached_preempted_or_overlapped(load, tmp_path, cheap_drafts, case):
    save_with_head(case, tmp_path, weight_of_token=8)
    requests, plain = [*traffic(8, 14), GREEDY | {"max_length": 40}], load(tmp_path, **PLAIN)
    alone = bits(one_by_one(plain, requests))
    drafting = load(tmp_path, threads=1, step_tokens=37)
    assert drafting.info()["prediction_head"] and not plain.info()["prediction_head"]
    steps = count_steps(drafting)
    assert bits(generate(drafting, requests[-1:])) == alone[-1:]
    stats = drafting.worker.engine.stats()
    assert 0 < stats.accepted < stats.drafted and len(steps) < 32
    assert bits(generate(overlapping(drafting), requests[-1:] * 8 + requests))[8:] == alone and drafting.placeholders
    again = one_by_one(drafting, requests)
    assert bits(again) == alone and max(output.finish.usage.cached_tokens for output in again) >= 48
    cramped = load(tmp_path, threads=1, cache_tokens=256, prefix_cache=False)
    long = [GREEDY | {"max_length": 200, "logprobs": True}]  # two of these cannot both fit
    assert bits(generate(cramped, long * 2 + requests)) == bits(generate(plain, long)) * 2 + alone
    assert cramped.worker.engine.preemptions


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe"])
def test_the_engine_drafts_as_transformers_does_after_a_cached_prefix_and_after_rejections(
    load, tmp_path, cheap_drafts, case
):
    network, head = save_with_head(case, tmp_path, weight_of_token=8)
    runtime, seen = load(tmp_path, threads=1, step_tokens=20), []
    predict = runtime.model.predict

    def noted(chunks):
        ((chunk,), logits) = chunks, predict(chunks)
        if not chunk.speculative_tokens:
            seen.append((list(chunk.tokens), torch.tensor(logits[0])))
        return logits

    request = {"prompt": [token % END for token in random_tokens(49)], "max_length": 16, "eos": []}
    request |= {"do_sample": True, "temperature": 0.3, "seed": 0}
    generate(runtime, [request | {"max_length": 1}])
    runtime.model.predict = noted
    (output,), stats = generate(runtime, [request]), runtime.worker.engine.stats()
    assert output.finish.usage.cached_tokens == 48 and 0 < stats.accepted < stats.drafted and len(seen) > 2
    for tokens, logits in seen:
        torch.testing.assert_close(logits, expected_drafts(network, head, tokens, 1)[0], atol=3e-4, rtol=0)


def test_a_model_whose_only_state_is_its_heads_still_resumes_at_any_block(load, tmp_path):
    save_with_head("glm4_moe", tmp_path)
    runtime, prompt = load(tmp_path, threads=1, max_running=64, cache_tokens=1024), list(range(200))
    generate(runtime, [{"prompt": prompt, "max_length": 1}])
    request = {"prompt": prompt[:90] + [7], "max_length": 5, "logprobs": True}
    outputs = generate(runtime, [request])
    assert outputs[0].finish.usage.cached_tokens == 80 and runtime.policy.max_running == 64
    assert bits(outputs) == bits(generate(load(tmp_path, **PLAIN), [request]))


def test_a_head_that_guesses_wrong_is_asked_rarely_and_steps_overlap_again(load, tmp_path, cheap_drafts):
    save_with_head("qwen3_5", tmp_path)
    runtime = overlapping(load(tmp_path, threads=1))
    generate(runtime, [GREEDY | {"max_length": 400}])
    assert runtime.worker.engine.stats().drafted < 100 and runtime.placeholders > 250


def test_a_head_full_of_nan_costs_no_request_its_answer(load, tmp_path, caplog):
    save_with_head("qwen3_5", tmp_path)
    edit_weights(tmp_path, lambda weights: weights["mtp.fc.weight"].fill_(torch.nan))
    request = GREEDY | {"max_length": 20, "logprobs": True}
    answers = [bits(generate(load(tmp_path, **settings), [request])) for settings in (PLAIN, {"threads": 1})]
    assert answers[0] == answers[1] and caplog.text.count("The prediction head failed") == 1


@pytest.mark.parametrize("row", [0.02, 0.5])
def test_the_cost_of_a_token_is_read_from_steps_whatever_else_holds_some_up(row):
    costs = DraftCosts()
    for step, drafted in enumerate([3, 3, 1, 0, 2, 4] * 6):
        costs.note_pass(0.002)
        costs.begin_step(2, drafted)
        costs.note_step(0.01 * (1 + row * drafted) + (step % 11 == 10))
        if step % 9 == 0:  # a prefill
            costs.begin_step(0, 0)
            costs.note_step(5.0)
    assert costs.token_cost(2) == pytest.approx(0.2 + 2 * row)
