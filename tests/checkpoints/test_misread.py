"""A checkpoint is read as its makers meant it, or the start stops with the name of what is at fault."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch

from tests.checkpoints.files import assert_close, edit_config, edit_weights, hub, logits_of
from tests.families import rope
from tests.models.steps import expected_logits, model_of, random_tokens
from tests.tiny import END, save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.loading import load_model

TOKENS = random_tokens(20)
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(params=["silu", "relu2"], ids=["decoder", "fallback"])
def activation(request):
    """The decoder has no relu2."""
    return request.param


@pytest.fixture
def network(activation):
    return tiny_network(hidden_act=activation)


@pytest.fixture
def folder(network, tmp_path):
    save(network, tmp_path / "model")
    return tmp_path / "model"


def assert_refused(name, message):
    with pytest.raises(StartupError, match=message) as refusal:
        model_of(name)
    assert "\n" not in str(refusal.value)


def test_layers_that_the_config_leaves_out_or_adds_are_named(folder):
    edit_config(folder, num_hidden_layers=1)
    assert_refused(folder, r"no place for: model\.layers\.1\.input_layernorm\.weight, .* and 6 more")
    edit_config(folder, num_hidden_layers=3)
    assert_refused(folder, r"lacks the weight model\.layers\.2\.")


@pytest.mark.parametrize("name", [f"{UP}.weight_scale", f"{UP}.bias", "model.layers.0.self_attn.q_norm.weight"])
def test_a_tensor_that_is_not_read_is_named(folder, name):
    edit_weights(folder, lambda tensors: tensors.update({name: torch.ones(100)}))
    assert_refused(folder, f"no place for: {name}")


def test_tensors_that_change_no_answer_are_passed_over(network, folder):
    harmless = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6), f"{UP}.bias": torch.zeros(100)}
    edit_weights(folder, lambda tensors: tensors.update(harmless | {"v_head.summary.weight": torch.ones(1, 72)}))
    assert_close(logits_of(folder, TOKENS), expected_logits(network, TOKENS))


def test_integers_without_scales_are_not_taken_for_weights(folder):
    edit_weights(folder, lambda tensors: tensors.update({f"{UP}.weight": torch.ones(100, 72, dtype=torch.int8)}))
    assert_refused(folder, rf"{UP}\.weight of .* is torch\.int8")


def test_a_head_of_its_own_is_used_although_the_config_ties_it(network, folder):
    edit_config(folder, tie_word_embeddings=True)
    assert_close(logits_of(folder, TOKENS), expected_logits(network, TOKENS))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"rope_parameters": {"rope_type": "novel", "rope_theta": 100.0}}, "rope_type novel"),
        ({"hidden_act": "novel"}, "activation novel"),
        ({"model_type": "novel"}, r"config\.json.*novel"),
        ({"quantization_config": {"quant_method": "novel"}}, "quant_method novel"),
        ({"hidden_size": "wide"}, r"config\.json.*hidden_size"),
    ],
)
def test_an_option_that_nothing_implements_is_named(folder, option, message):
    edit_config(folder, **option)
    assert_refused(folder, message)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
@pytest.mark.parametrize("settings", [None, {"tokenizer_class": "GPT2Tokenizer", "eos_token": "<|end|>"}])
def test_without_a_vocabulary_the_tokenizer_is_named(family, settings, tmp_path):
    tiny_network(family).save_pretrained(tmp_path)
    if settings:
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_refused(tmp_path, "tokenizer of")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
)
def test_a_file_that_is_cut_short_is_named(folder, name):
    data = (folder / name).read_bytes().rstrip()
    for size in (0, 5, len(data) // 2, len(data) - 1):
        (folder / name).write_bytes(data[:size])
        assert_refused(folder, rf"\b{name}")


def test_a_broken_shard_index_or_pickle_is_named(network, tmp_path):
    save(network, tmp_path, max_shard_size="100KB")
    shard, index = sorted(tmp_path.glob("*.safetensors"))[1], tmp_path / "model.safetensors.index.json"
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert_refused(tmp_path, f"{shard.name}.* Git LFS pointer")
    shard.unlink()
    assert_refused(tmp_path, f"lacks {shard.name}")
    index.write_text("{}")
    assert_refused(tmp_path, index.name)
    index.unlink()
    assert_refused(tmp_path, "lacks model.safetensors or")
    torch.save(network.state_dict(), pickle := tmp_path / "pytorch_model.bin")
    pickle.write_bytes(pickle.read_bytes()[:-100])
    assert_refused(tmp_path, "pytorch_model.bin, which may be truncated")


def test_end_tokens_that_are_no_ids_are_refused(folder):
    edit_config(folder, "generation_config.json", eos_token_id="<|end|>")
    assert_refused(folder, r"eos_token_id in generation_config\.json")


@pytest.mark.parametrize("scaling", [rope("linear"), rope("yarn", original_max_position_embeddings=20)])
def test_rotary_scaling_allows_a_longer_context_on_the_fallback_too(scaling, tmp_path):
    network, tokens = tiny_network(hidden_act="relu2", max_position_embeddings=20, **scaling), random_tokens(80)
    assert_close(logits_of(save(network, tmp_path), tokens, context_length=80), expected_logits(network, tokens))
    with pytest.raises(StartupError, match="at most 80"):
        model_of(tmp_path, context_length=81)


def test_one_float32_matrix_neither_widens_the_others_nor_is_rounded(tmp_path):
    save(tiny_network().bfloat16(), tmp_path)
    # Both heads are float32, since some processors round a bfloat16 product's inputs too.
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"].float()}))
    rounded = logits_of(tmp_path, TOKENS)
    nudge = 1 + 2**-10  # which bfloat16 would round away
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": tensors["lm_head.weight"] * nudge}))
    assert model_of(tmp_path).kernels.precision.name == "bfloat16"
    assert (logits_of(tmp_path, TOKENS) - rounded * nudge).norm() < (rounded - rounded * nudge).norm() / 4


def end_tokens(name):
    return load_model(EngineConfig(model=name, device="cpu")).end_tokens


def test_an_outage_is_not_taken_for_a_missing_file_unless_the_cache_knows(folder, monkeypatch):
    edit_config(folder, "generation_config.json", eos_token_id=[END, 7])
    for name in ("config.json", "model.safetensors", "tokenizer_config.json", "generation_config.json"):
        with hub(folder, monkeypatch, failing=[name]):
            assert_refused("owner/model", f"the Hub did not give {'it' if name == 'config.json' else name}")
    with hub(folder, monkeypatch):
        assert end_tokens("owner/model") == [END, 7]
    with hub(folder, monkeypatch, failing=[each.name for each in folder.iterdir()] + ["adapter_config.json"]):
        assert end_tokens("owner/model") == [END, 7]


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer.json", "adapter_config.json"])
def test_a_file_that_a_model_would_load_without_is_not_lost_to_an_outage(name, tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / name).touch()
    with hub(folder, monkeypatch, failing=[name]):
        assert_refused("owner/model", f"the Hub did not give {name}")


@pytest.mark.parametrize("name", ["owner/model", "owner/model:F32"])
def test_when_the_whole_hub_is_down_only_a_cached_model_starts(name, tiny_llama, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    shutil.copy(Path(__file__).parents[1] / "data/gguf/llama.gguf", folder / "m-F32.gguf")
    with hub(folder, monkeypatch, failing=["*"]):
        assert_refused(name, "the Hub did not give it")
    with hub(folder, monkeypatch):
        expected = end_tokens(name)
    with hub(folder, monkeypatch, failing=["*"]):
        assert end_tokens(name) == expected


def test_a_repository_may_really_lack_a_generation_config(folder, monkeypatch):
    (folder / "generation_config.json").unlink()
    for failing in ([], ["generation_config.json"]):
        with hub(folder, monkeypatch, failing):
            assert end_tokens("owner/model") == [END]


def test_long_downloads_and_loads_log_their_progress(tiny_llama, tmp_path, monkeypatch, caplog):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    caplog.set_level(logging.INFO, "tokenloom")
    model_of(folder)
    assert "Loading weights" not in caplog.text
    monkeypatch.setattr("tokenloom.models.checkpoints.progress.LOG_SECONDS", 1e-9)
    with hub(folder, monkeypatch):
        model_of("owner/model")
    assert "model.safetensors: 100% of" in caplog.text
    shares = [int(line.split()[2].rstrip("%")) for line in caplog.messages if line.startswith("Loading weights")]
    assert (shares == sorted(shares), len(set(shares)) > 5, shares[-1]) == (True, True, 100)
