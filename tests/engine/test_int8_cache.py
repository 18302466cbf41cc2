"""--kv-dtype int8 through the whole engine."""

import pytest

from tests.engine.traffic import PLAIN, bits, one_by_one, traffic
from tests.families import TINY
from tests.heads import save_with_head
from tests.tiny import generate, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.surveying import survey_model


@pytest.mark.parametrize("case", ["llama", "gemma4", "gpt_oss", "deepseek_v3", "qwen3_5"])
def test_answers_are_close_to_unquantized_ones_and_bit_equal_under_any_load(load, tmp_path, case):
    family, options = TINY[case]
    folder = str(tmp_path)
    if case == "qwen3_5":
        save_with_head(case, folder)
    else:
        save(tiny_network(family, **options), folder)
    requests, plain = traffic(6, 14), load(folder, kv_dtype="int8", **PLAIN)
    alone, crowded = one_by_one(plain, requests), load(folder, kv_dtype="int8", threads=2, step_tokens=23)
    assert bits(generate(crowded, requests)) == bits(one_by_one(crowded, requests)) == bits(alone)
    assert crowded.worker.engine.stats().cache_hits and crowded.worker.engine.stats().drafted
    (exact,) = generate(load(folder, **PLAIN), requests[5:])
    pairs = zip(alone[5].prompt_scores[1:], exact.prompt_scores[1:], strict=True)
    errors = [abs(ours.logprob - theirs.logprob) for ours, theirs in pairs]
    assert 0 < sum(errors) / len(errors) < 0.05


def test_it_takes_little_more_than_half_and_the_survey_knows(load, tmp_path):
    folder = save(tiny_network(head_dim=128), tmp_path)
    usual, narrow = (load(folder, dtype="bfloat16", kv_dtype=kind) for kind in ("auto", "int8"))
    assert [each.info()["kv_dtype"] for each in (usual, narrow)] == ["bfloat16", "int8"]
    allocated = [sum(layer.memory.nbytes for layer in each.worker.engine._caches) for each in (usual, narrow)]
    stated = [each.info()["cache_bytes_per_token"] * each.policy.cache_tokens for each in (usual, narrow)]
    assert allocated[1] <= stated[1] < 0.54 * allocated[0]
    assert allocated[0] == stated[0]
    assert all(survey_model(each.config).token_bytes == each.model.token_bytes for each in (usual, narrow))


def test_the_fallback_refuses_it_by_name(tmp_path):
    folder = save(tiny_network("opt", ffn_dim=100, word_embed_proj_dim=72), tmp_path)
    with pytest.raises(StartupError, match=r"^--kv-dtype int8 needs the decoder"):
        survey_model(EngineConfig(model=folder, device="cpu", kv_dtype="int8"))
