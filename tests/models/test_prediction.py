"""A checkpoint's head for multi-token prediction gives transformers' drafts, and is left out where it cannot."""

import pytest
import torch

from tests.checkpoints.files import assert_close, edit_weights
from tests.heads import CASES, expected_drafts, save_with_head
from tests.models.steps import KERNELS, drafts_after, logits_in_steps, model_of, random_tokens
from tokenloom.config import EngineConfig
from tokenloom.models.loading import load_model
from tokenloom.models.surveying import survey_model

TOKENS = random_tokens(31)  # so that the drafts go into a new block


@pytest.mark.parametrize("case", CASES)
def test_three_drafts_have_the_logits_of_transformers_head_and_the_models_own_keep_their_bits(case, tmp_path):
    expected = expected_drafts(*save_with_head(case, tmp_path), TOKENS, 3)
    for kernels in KERNELS[:2]:
        model = model_of(tmp_path, kernels=kernels, threads=1)
        assert_close(drafts_after(model, TOKENS, [1, 17], 3), expected)
    without = model_of(tmp_path, kernels=kernels, threads=1, speculation=False)
    assert without.token_bytes < model.token_bytes
    assert logits_in_steps(without, TOKENS, [31]).equal(logits_in_steps(model, TOKENS, [31]))


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe_lite"])
def test_drafts_from_an_int8_cache_stay_close(case, tmp_path):
    expected = expected_drafts(*save_with_head(case, tmp_path), TOKENS, 1)
    drafts = drafts_after(model_of(tmp_path, kv_dtype="int8", threads=1), TOKENS, [17], 1)
    assert 1e-4 < (drafts - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("case", ["qwen3_5", "glm4_moe"])
def test_the_memory_plan_counts_a_head_only_if_it_is_read(case, tmp_path):
    _, head = save_with_head(case, tmp_path)
    config = {"model": str(tmp_path), "device": "cpu", "threads": 1}
    read, unread = (survey_model(EngineConfig(**config, speculation=each)) for each in (True, False))
    assert read.weight_bytes - unread.weight_bytes == sum(each.nbytes for each in head.state_dict().values())
    assert unread.token_bytes < read.token_bytes == load_model(EngineConfig(**config)).model.token_bytes


DAMAGE = {
    "lacks the weight mtp.fc.weight": lambda weights: weights.pop("mtp.fc.weight"),
    "mtp.norm.weight has shape (3,)": lambda weights: weights.update({"mtp.norm.weight": torch.ones(3)}),
    "mtp.fc.weight is torch.int8": lambda weights: weights.update({"mtp.fc.weight": weights["mtp.fc.weight"].char()}),
    "": lambda weights: [weights.pop(name) for name in list(weights) if name.startswith("mtp.")],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_head_that_does_not_fit_is_left_out_by_name_and_one_that_is_gone_in_silence(cause, tmp_path, caplog):
    save_with_head("qwen3_5", tmp_path)
    edit_weights(tmp_path, DAMAGE[cause])
    assert not load_model(EngineConfig(model=str(tmp_path), device="cpu", threads=1)).predicts
    assert cause in caplog.text and ("multi-token prediction is left out" in caplog.text) == bool(cause)
