"""A head for multi-token prediction in a GGUF file of its own. tests/llama_cpp has the converter write such files."""

import shutil

import gguf
import numpy as np
import pytest

from tests.checkpoints.files import assert_close, hub
from tests.checkpoints.test_gguf import DATA, DRAFTS, TOKENS, contents, last_logits, write
from tests.models.steps import drafts_after, model_of
from tokenloom.config import EngineConfig
from tokenloom.models.checkpoints.checkpoint import Checkpoint
from tokenloom.models.checkpoints.naming import find_mmproj
from tokenloom.models.checkpoints.source import Source
from tokenloom.models.loading import load_model
from tokenloom.models.prepared import open_model


def split(name, folder, head_name="mtp-m-Q8_0.gguf"):
    folder.mkdir(exist_ok=True)
    metadata, tensors = contents(DATA / f"{name}-mtp.gguf")
    family = metadata["general.architecture"]
    layers = metadata[f"{family}.block_count"] - 1
    of_head = {name: each for name, each in tensors.items() if name.startswith(f"blk.{layers}.")}
    write(folder / head_name, metadata, of_head | {"token_embd.weight": tensors["token_embd.weight"]})
    without = metadata | {f"{family}.block_count": layers, f"{family}.nextn_predict_layers": None}
    return write(folder / "m-Q4_K_M.gguf", without, {k: v for k, v in tensors.items() if k not in of_head})


def settings(model):
    return EngineConfig(model=str(model), device="cpu", threads=1)


@pytest.mark.parametrize("name", DRAFTS)
def test_it_gives_transformers_drafts_and_changes_neither_logits_nor_the_digest(name, tmp_path):
    path = split(name, tmp_path)
    assert_close(drafts_after(model_of(path, dtype="float32"), TOKENS, [], 2), DRAFTS[name])
    logits, digest = last_logits(path), load_model(settings(path)).summary.digest
    (tmp_path / "mtp-m-Q8_0.gguf").unlink()
    assert last_logits(path).equal(logits) and load_model(settings(path)).summary.digest == digest


def test_one_that_comes_or_goes_is_noticed_by_a_start_from_prepared_weights(tmp_path):
    path, head = split("qwen35moe", tmp_path / "model", "aside"), tmp_path / "model/mtp-m-Q8_0.gguf"
    config = EngineConfig(model=str(path), device="cpu", weight_cache=True, weight_cache_dir=str(tmp_path / "cache"))
    assert not open_model(config).predicts
    path.with_name("aside").rename(head)
    assert open_model(config).predicts
    head.unlink()
    assert not open_model(config).predicts


def test_only_one_is_fetched_from_a_repository(tmp_path, monkeypatch):
    split("qwen35moe", repository := tmp_path / "repository", "mtp-model-Q8_0.gguf")
    shutil.copy(repository / "mtp-model-Q8_0.gguf", repository / "mtp-model-BF16.gguf")
    with hub(repository, monkeypatch) as fetched:
        assert load_model(settings("owner/model:Q4_K_M")).predicts
    assert set(fetched) == {"m-Q4_K_M.gguf", "mtp-model-Q8_0.gguf"}


def test_none_is_fetched_without_speculation_and_a_later_start_with_it_gets_the_head(tmp_path, monkeypatch):
    split("qwen35moe", repository := tmp_path / "repository")
    cached = {"model": "owner/model:Q4_K_M", "weight_cache": True, "weight_cache_dir": str(tmp_path / "cache")}
    with hub(repository, monkeypatch) as fetched:
        assert not open_model(EngineConfig(device="cpu", speculation=False, **cached)).predicts
        assert set(fetched) == {"m-Q4_K_M.gguf"}
        assert open_model(EngineConfig(device="cpu", **cached)).predicts


def test_one_that_the_hub_does_not_give_keeps_back_no_other_file(tmp_path, monkeypatch, caplog):
    split("qwen35moe", repository := tmp_path / "repository")
    (repository / "mmproj-F16.gguf").write_bytes(b"GGUF")
    with hub(repository, monkeypatch, failing=["mtp-m-Q8_0.gguf"]):
        checkpoint = Checkpoint("owner/model:Q4_K_M", drafts=True)
        assert find_mmproj(checkpoint.source, checkpoint.format.paths[0], None).read_bytes() == b"GGUF"
    assert "left out" in caplog.text


def test_one_that_may_not_be_read_is_left_out(tmp_path, monkeypatch, caplog):
    path, opening = split("qwen35moe", tmp_path), type(tmp_path).open

    def guarded(file, *arguments, **options):  # root may read any file
        if file.name.startswith("mtp-"):
            raise PermissionError(13, "Permission denied", str(file))
        return opening(file, *arguments, **options)

    monkeypatch.setattr(type(tmp_path), "open", guarded)
    assert not load_model(settings(path)).predicts
    assert "left out" in caplog.text and "Permission denied" in caplog.text


def test_one_with_damaged_values_is_left_out_and_the_logits_stay(tmp_path, caplog):
    path = split("qwen35moe", tmp_path)
    sound, (metadata, tensors) = last_logits(path), contents(head := tmp_path / "mtp-m-Q8_0.gguf")
    name = next(name for name in tensors if "eh_proj" in name)
    blocks = gguf.quants.quantize(gguf.quants.dequantize(*tensors[name]), gguf.GGMLQuantizationType.Q8_0)
    blocks[0, :2] = np.float16([np.inf]).view(np.uint8)
    write(tmp_path / "damaged", metadata, tensors | {name: (blocks, gguf.GGMLQuantizationType.Q8_0)}).replace(head)
    assert not load_model(settings(path)).predicts
    assert "left out" in caplog.text and "not finite" in caplog.text
    assert last_logits(path).equal(sound)


def test_another_models_is_not_read(tmp_path, caplog):
    assert not load_model(settings(split("qwen35moe", tmp_path, "mtp-other-Q8_0.gguf"))).predicts
    assert "left out" not in caplog.text


@pytest.mark.parametrize(("size", "cause"), [(None, "no head for a model of this family"), (3000, "truncated")])
def test_one_that_does_not_fit_is_left_out_by_name(size, cause, tmp_path, caplog):
    path = split("qwen35moe", tmp_path)
    (tmp_path / "mtp-m-Q8_0.gguf").write_bytes((DATA / "glm4moe-mtp.gguf").read_bytes()[:size])
    assert not load_model(settings(path)).predicts
    assert all(words in caplog.text for words in ("left out", "mtp-m-Q8_0.gguf", cause))


def test_it_does_not_hide_an_encoder_of_pictures(tmp_path):
    for name in ("m-Q8_0.gguf", "mtp-head.gguf", "mmproj-F16.gguf"):
        (tmp_path / name).touch()
    assert find_mmproj(Source(str(tmp_path)), tmp_path / "m-Q8_0.gguf", None) == tmp_path / "mmproj-F16.gguf"
