"""--draft-model changes how many steps an answer takes, and nothing else."""

from unittest import mock

import pytest
import torch

from tests.engine.stand_in import overlapping
from tests.engine.traffic import PLAIN, bits, count_steps, one_by_one, traffic
from tests.families import TINY
from tests.tiny import byte_tokenizer, generate, save, tiny_network
from tokenloom.engine.proposers.draft_model import DraftModel
from tokenloom.errors import StartupError

GREEDY = {"prompt": "Once upon a time", "max_length": 200, "eos": [], "repetition_penalty": 2.0}


@pytest.fixture(autouse=True)
def cheap_drafts():
    """Here both models are tiny, so the cost that would be measured is set: a tenth of a step for a drafted token."""
    with mock.patch.object(DraftModel, "_token_cost", return_value=0.1):
        yield


def blurred(folder, noise, case="llama"):
    """The tiny model of this family, with noise on its weights, so that it agrees with the original in part."""
    family, options = TINY[case]
    network = tiny_network(family, **options)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    return save(network, folder / f"{case}-{noise}")


@pytest.mark.parametrize("case", ["llama", "gemma3", "qwen3_5"])
def test_no_bit_of_an_answer_changes_greedy_or_sampled(load, tmp_path, case):
    target, draft, requests = blurred(tmp_path, 0, case), blurred(tmp_path, 0.005, case), traffic(8, 14)
    plain = load(target, **PLAIN)
    plain_steps = count_steps(plain)
    alone = bits(one_by_one(plain, requests))
    drafting = load(target, draft_model=draft, threads=1, step_tokens=37)
    steps = count_steps(drafting)
    assert bits(one_by_one(drafting, requests)) == alone
    stats = drafting.worker.engine.stats()
    assert 0 < stats.accepted < stats.drafted and len(steps) < len(plain_steps)
    assert bits(generate(drafting, requests)) == alone
    cramped = overlapping(load(target, draft_model=draft, threads=1, cache_tokens=256))
    assert bits(generate(cramped, requests)) == alone


def test_drafts_are_long_while_they_are_accepted_and_rare_while_they_are_not(load, tmp_path):
    target, drafted = blurred(tmp_path, 0), {}
    for noise in (0, 1):
        runtime = load(target, draft_model=blurred(tmp_path, noise) if noise else target, threads=1)
        steps = count_steps(runtime)
        generate(runtime, [GREEDY])
        drafted[noise] = runtime.worker.engine.stats().drafted / len(steps)
    assert drafted[0] > 3 and drafted[1] < 0.3


def test_the_draft_model_rests_under_load(load, tiny_llama):
    runtime = load(tiny_llama, draft_model=tiny_llama, threads=1, step_tokens=512)
    draft = runtime.worker.engine._draft_model.model
    with mock.patch.object(draft, "extend", wraps=draft.extend) as passes:
        generate(runtime, [GREEDY | {"max_length": 20}] * 12)
        assert not passes.called
        generate(runtime, [GREEDY | {"max_length": 20}])
        assert passes.called


def test_a_draft_model_that_fails_costs_no_request_its_answer(load, tiny_llama, caplog):
    runtime, request = load(tiny_llama, draft_model=tiny_llama, threads=1), GREEDY | {"max_length": 20}
    expected = bits(generate(runtime, [request]))
    with mock.patch.object(runtime.worker.engine._draft_model.model, "extend", side_effect=MemoryError):
        assert bits(generate(runtime, [request])) == expected
    assert caplog.text.count("The draft model failed") == 1


def test_another_vocabulary_stops_the_start(load, tiny_llama, tmp_path):
    draft, tokenizer = save(tiny_network(), tmp_path), byte_tokenizer()
    tokenizer.add_tokens(["<extra>"])
    tokenizer.save_pretrained(draft)
    with pytest.raises(StartupError, match=r"--draft-model .* another vocabulary .* token 257 \('<extra>'\)"):
        load(tiny_llama, draft_model=draft)
