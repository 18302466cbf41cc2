"""`tokenloom check`, and the same check in a start, against what a real load then finds."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.checkpoints.files import edit_config, edit_weights, hub, recorded
from tests.embeddings.tiny import save_network
from tests.families import TINY
from tests.tiny import save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints import outlines
from tokenloom.models.loading import load_model
from tokenloom.models.surveying import survey_model

DATA = Path(__file__).parents[1] / "data"
CPU = ("--device", "cpu", "--threads", 1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """What the Hub serves. Tiny files are fetched in tiny windows, so that a header takes several."""
    monkeypatch.setattr(outlines, "_WINDOW", 512)
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def downloaded(folder):
    return [path.name for path in folder.parent.glob("cache/*/snapshots/**/*") if outlines.holds_weights(path.name)]


def sharded(folder):
    network = tiny_network("qwen3_5_text", **TINY["qwen3_5"][1])
    save(network, folder, max_shard_size="200KB")
    shutil.copy(DATA / "tools.jinja", folder / "chat_template.jinja")


MODELS = {
    "shards of a hybrid, with tools": sharded,
    "GGUF whose config needs a tensor": lambda folder: shutil.copy(DATA / "gguf/llama3.gguf", folder),
    "GGUF of experts": lambda folder: shutil.copy(DATA / "gguf/gpt-oss.gguf", folder),
    "GPTQ": lambda folder: recorded("gptq", folder),
    "a reranker": lambda folder: save_network(folder, "bert", AutoModelForSequenceClassification),
    "the fallback": lambda folder: save(tiny_network("opt", ffn_dim=50, word_embed_proj_dim=72), folder),
}


@pytest.mark.parametrize("case", MODELS)
def test_it_says_what_a_start_then_finds_and_downloads_no_weights(case, folder, monkeypatch, command, load):
    MODELS[case](folder)
    with hub(folder, monkeypatch):
        result, text = command("check", "owner/model", "--json", *CPU), command("check", "owner/model", *CPU)
        assert (result.code, downloaded(folder)) == (0, [])
        said, info = json.loads(result.out), load("owner/model", threads=1).info()
        assert json.loads(command("check", "owner/model", "--json", *CPU).out)["download_bytes"] == 0
    shared = ("task", "backend", "device", "kernels", "chat_template", "chat_format")
    assert [said[name] for name in shared] == [info[name] for name in shared]
    assert min(said["context_length"], 4096) == info["limits"]["context_length"]
    assert said["download_bytes"] == sum((folder / name).stat().st_size for name in downloaded(folder))
    assert text.out.startswith("owner/model may run" if case == "the fallback" else "owner/model will run.")
    assert f"{said['kernels']}, on the CPU" in text.out


def test_a_dry_run_takes_every_gguf_file_that_loads():
    for path in sorted((DATA / "gguf").glob("*.gguf")):
        if "mmproj" not in path.name:
            config = EngineConfig(model=str(path), device="cpu", threads=1)
            assert survey_model(config).context == load_model(config).model.context


FAULTS = {
    "lacks the weight model.norm.weight": lambda f, _: edit_weights(f, lambda w: w.pop("model.norm.weight")),
    "no place for: extra.weight": lambda f, _: edit_weights(f, lambda w: w.update({"extra.weight": torch.ones(3)})),
    "and the config implies": lambda f, _: edit_config(f, intermediate_size=101),
    "chat_template.jinja of owner/model (line 1)": lambda f, _: (f / "chat_template.jinja").write_text("{% if"),
    "GB free": lambda _, patch: [patch.setattr(f"tokenloom.{each}.free_memory", lambda: 1000) for each in MEMORY],
}
MEMORY = ("models.surveying", "runtime.memory")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_that_will_not_run_is_refused_before_its_download(fault, folder, tiny_llama, monkeypatch, command):
    shutil.copytree(tiny_llama, folder, dirs_exist_ok=True)
    FAULTS[fault](folder, monkeypatch)
    with hub(folder, monkeypatch):
        result = command("check", "owner/model", *CPU)
        with pytest.raises(StartupError) as refusal:
            load_model(EngineConfig(model="owner/model", device="cpu"))
    assert fault in str(refusal.value)
    assert (result.code, result.out, result.err, downloaded(folder)) == (1, "", f"tokenloom: {refusal.value}\n", [])


def test_what_has_no_header_cannot_be_checked_and_still_starts(folder, monkeypatch, command):
    network = tiny_network()
    save(network, folder)
    (folder / "model.safetensors").unlink()
    torch.save(network.state_dict(), folder / "pytorch_model.bin")
    with hub(folder, monkeypatch):
        result = command("check", "owner/model", *CPU)
        assert (result.code, downloaded(folder)) == (1, [])
        assert "Cannot check pytorch_model.bin of owner/model without downloading it: it is a pickle" in result.err
        assert load_model(EngineConfig(model="owner/model", device="cpu")).model.paged
