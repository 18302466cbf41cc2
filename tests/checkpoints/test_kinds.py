"""A model of a kind that is not served is told so before its weights are downloaded."""

import json

import pytest
from transformers import AutoConfig

from tests.checkpoints.files import hub
from tests.checkpoints.test_gguf import DATA, contents, write
from tests.checkpoints.test_misread import assert_refused
from tokenloom.models.checkpoints.checkpoint import Checkpoint


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "whisper"}, "a speech or audio model"),
        ({"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForSequenceClassification"]}, "a speech or audio model"),
        ({"model_type": "t5"}, "an encoder-decoder model"),
        ({"model_type": "bart"}, "an encoder-decoder model"),
        ({"model_type": "vit"}, "model_type vit"),
        ({"model_type": "paligemma"}, "a vision-language model"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"], "num_labels": 3}, "3 labels"),
    ],
)
def test_a_config_tells_the_kind(config, reason, folder, monkeypatch):
    AutoConfig.for_model(**config).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    with hub(folder, monkeypatch) as fetched:
        assert_refused("owner/model", f"owner/model is not supported: .*{reason}")
    assert set(fetched) == {"config.json"}


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("config.json", {"model_type": "novel"}, "model_type novel"),
        ("config.json", {"n_mels": 80}, "no model_type"),
        ("model_index.json", {}, "a diffusion pipeline"),
    ],
)
def test_what_transformers_does_not_know_is_not_supported(name, content, reason, folder):
    (folder / name).write_text(json.dumps(content))
    assert_refused(folder, f"is not supported: .*{reason}")


def test_a_gguf_file_on_the_hub_tells_its_architecture_by_its_first_bytes(folder, monkeypatch):
    metadata, tensors = contents(DATA / "llama.gguf")
    write(folder / "m-F16.gguf", metadata, tensors)
    write(folder / "m-Q8_0.gguf", metadata | {"general.architecture": "whisper"}, tensors)
    with hub(folder, monkeypatch):
        assert_refused("owner/model:Q8_0", "is not supported: its architecture is whisper,")
        assert not [*folder.parent.glob("cache/**/*.gguf")]
        assert Checkpoint("hf.co/owner/model:F16").config.model_type == "llama"


def test_an_encoder_whose_modules_an_outage_hides_does_not_guess_its_pooling(folder, monkeypatch):
    AutoConfig.for_model("bert").save_pretrained(folder)
    with hub(folder, monkeypatch, failing=["modules.json"]):
        for _ in ("downloading", "cached"):
            assert_refused("owner/model", "the Hub did not give modules.json")


def test_a_name_from_ollamas_library_is_told_the_form_of_ours():
    assert_refused("llama3.2:3b", "Ollama's names .* OWNER/REPO:Q4_K_M")
