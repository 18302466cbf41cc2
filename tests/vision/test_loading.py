"""When an encoder is read, with which adapters, and what is refused."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from tests.checkpoints.test_adapters import train
from tests.models.steps import logits_after
from tests.vision.seeing import encode, noise, opened, picture_of, prompt_of
from tokenloom.errors import StartupError
from tokenloom.kernels.step import Chunk

IMAGE = noise(50, 31)
PICTURE = picture_of(IMAGE)


def copied(model, tmp_path, change=lambda tensors: None):
    folder = shutil.copytree(model.folder, tmp_path / "copy")
    change(tensors := {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()})
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3"])
def test_an_adapter_changes_the_encoder_as_it_does_in_peft(seeing, tmp_path, name):
    base = seeing(name)
    folder, tuned = train(base.network, tmp_path, target_modules="all-linear"), copy.copy(base)
    tuned.network = PeftModel.from_pretrained(copy.deepcopy(base.network), folder).merge_and_unload()
    loaded, sight = opened(base.folder, lora=(f"tuned={folder}",))
    for model, adapter in [(base, None), (tuned, "tuned")]:
        prompt = encode(prompt_of(sight, loaded.tokenizer, PICTURE, "Well?", adapter=adapter))
        chunk = Chunk(
            0, prompt.tokens, 0, len(prompt), range(64), prompt.spans, adapter=loaded.adapters.get(adapter, 0)
        )
        expected = model.expected_logits(prompt.tokens, [IMAGE])[-1:]
        torch.testing.assert_close(logits_after(loaded.model, chunk), expected, atol=5e-4, rtol=0)


def test_a_second_start_serves_text_without_the_encoder_or_its_libraries_and_then_sees(seeing, tmp_path):
    script = f"""
import sys
from tokenloom.config import EngineConfig
from tokenloom.runtime.runtime import Runtime

settings = {{"device": "cpu", "cache_tokens": 512, "weight_cache": True, "weight_cache_dir": {str(tmp_path)!r}}}
runtime = Runtime(EngineConfig(model={seeing("qwen3_vl").folder!r}, **settings))
print(sorted({{"torch", "transformers", "PIL"}} & sys.modules.keys()), runtime.vision.placeholder)
"""
    first = {}
    exec(script, first)
    first["runtime"].close()
    assert first["runtime"].vision._encoder is None
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] <|image_pad|>\n"
    exec(script, second := {})
    second["runtime"].close()
    assert type(second["runtime"].model).__name__ == "TracedDecoder"
    rows = [
        encode(prompt_of(each["runtime"].vision, each["runtime"].vocabulary.tokenizer, PICTURE)).spans[0].embeddings
        for each in (first, second)
    ]
    assert (rows[0] == rows[1]).all()


def test_an_encoder_is_not_read_from_files_that_have_changed_since_the_start(seeing, tmp_path):
    _, sight = opened(folder := copied(seeing("idefics3"), tmp_path))
    save_file({name: each + 1 for name, each in load_file(folder / "model.safetensors").items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match="have changed"):
        sight.encoder()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda tensors: tensors.update({"model.connector.gate.weight": torch.ones(2)}), "connector.gate.weight"),
        (lambda tensors: tensors.pop("model.vision_model.post_layernorm.bias"), "lacks the weight"),
        (lambda tensors: tensors["model.vision_model.post_layernorm.bias"].fill_(torch.nan), "not finite"),
    ],
)
def test_an_encoder_that_would_be_misread_is_refused(seeing, tmp_path, change, problem):
    _, sight = opened(copied(seeing("idefics3"), tmp_path, change))
    with pytest.raises(StartupError, match=problem):
        sight.encoder()


def test_a_processor_that_is_not_implemented_leaves_the_model_serving_text(seeing, tmp_path, caplog):
    path = copied(seeing("idefics3"), tmp_path) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_resize": False}))
    assert opened(path.parent)[1] is None
    assert "takes no pictures" in caplog.text and "does not resize" in caplog.text


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4", "mistral3"])
def test_picture_tokens_shrinks_a_picture(seeing, name):
    sights = [opened(seeing(name).folder, picture_tokens=limit)[1] for limit in (None, 20)]
    full, shrunk = (sight.processor.grid(300, 200).tokens for sight in sights)
    assert 10 < shrunk <= 20 < full


def test_the_names_and_layouts_of_the_makers_own_files_are_read(seeing, tmp_path):
    def as_released(tensors):
        for name in list(tensors):
            if name.startswith("vision_tower."):
                tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
            elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                tensors[name] = tensors[name].mT.contiguous()

    for name in ("gemma3", "qwen3_vl_moe"):
        model = seeing(name)
        folder = copied(model, tmp_path / name, as_released)
        assert (folder / "model.safetensors").read_bytes() != Path(model.folder, "model.safetensors").read_bytes()
        loaded, sight = opened(folder)
        prompt = encode(prompt_of(sight, loaded.tokenizer, PICTURE, "Well?"))
        logits = logits_after(loaded.model, Chunk(0, prompt.tokens, 0, len(prompt), range(64), prompt.spans))
        torch.testing.assert_close(logits, model.expected_logits(prompt.tokens, [IMAGE])[-1:], atol=5e-4, rtol=0)


def test_an_encoder_is_found_after_the_program_has_moved_to_another_folder(seeing, tmp_path, monkeypatch):
    folder = Path(seeing("idefics3").folder)
    monkeypatch.chdir(folder.parent)
    _, sight = opened(f"./{folder.name}")
    monkeypatch.chdir(tmp_path)
    assert sight.encoder().width == 48
