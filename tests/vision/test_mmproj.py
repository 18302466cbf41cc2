"""GGUF files with their mmproj files, as llama.cpp's converter writes them."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints.test_gguf import contents, write
from tests.data.mmproj.make import IMAGES, PICTURE_TOKENS
from tests.models.steps import logits_in_steps
from tests.vision.seeing import encode, opened, picture_of
from tokenloom.engine.prompt import Prompt
from tokenloom.errors import StartupError
from tokenloom.models.checkpoints.gguf.mmproj import PROJECTORS
from tokenloom.models.checkpoints.naming import find_mmproj
from tokenloom.models.checkpoints.source import Source

DATA = Path(__file__).parents[1] / "data/mmproj"
EXPECTED = load_file(DATA / "expected.safetensors")


def assert_as_transformers(name, path, **settings):
    loaded, sight = opened(path, dtype="float32", picture_tokens=PICTURE_TOKENS, **settings)
    tokens = EXPECTED[f"{name}.tokens"].tolist()
    prompt = encode(Prompt(tokens, sight.spans(tokens, [*map(picture_of, IMAGES)], "")))
    logits = logits_in_steps(loaded.model, tokens, [len(tokens)], prompt.spans)[-1]
    torch.testing.assert_close(logits, EXPECTED[name], atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", [name for name in EXPECTED if "." not in name])
def test_a_converted_model_gives_the_logits_that_it_gave_in_transformers(name):
    assert_as_transformers(name, DATA / f"{name}.gguf")


def test_every_projector_type_has_a_converted_model():
    stated = [contents(path)[0] for path in DATA.glob("mmproj-*")]
    assert {each.get("clip.projector_type") or each["clip.vision.projector_type"] for each in stated} == {*PROJECTORS}


def test_an_early_file_with_its_up_and_down_projections_misnamed_is_read(tmp_path):
    metadata, tensors = contents(DATA / "mmproj-gemma3.gguf")
    swapped = {
        name.replace("_up", "_x").replace("_down", "_up").replace("_x", "_down"): t for name, t in tensors.items()
    }
    assert_as_transformers("gemma3", DATA / "gemma3.gguf", mmproj=str(write(tmp_path / "old.gguf", metadata, swapped)))


@pytest.mark.parametrize(
    ("model", "others", "found"),
    [
        ("a-4b-Q4_K_M", "mmproj-a-4b-Q8_0 mmproj-a-4b-f16 b-Q8_0 mmproj-b-bf16", "mmproj-a-4b-f16"),
        ("A-UD-Q4_K_XL-00001-of-00002", "A-IQ4_XS mmproj-F32 mmproj-F16 mmproj-BF16 imatrix", "mmproj-BF16"),
        ("a.Q4_0", "a.mmproj-f16", "a.mmproj-f16"),
        ("a-Q4_0", "mmproj-model-f16", "mmproj-model-f16"),
        ("a-4b-Q4_0", "a-12b-Q4_0 mmproj-model-f16", None),
        ("a-Q4_0", "mmproj-b-f16", None),
        ("a-Q4_0", "", None),
    ],
)
def test_the_file_beside_a_model_is_taken_only_if_it_can_be_no_other_s(tmp_path, model, others, found):
    for name in (model, *others.split()):
        (tmp_path / f"{name}.gguf").touch()
    path = find_mmproj(Source(str(tmp_path)), tmp_path / f"{model}.gguf", None)
    assert (path and path.stem) == found


@pytest.mark.parametrize(
    ("model", "mmproj", "problem"),
    [
        ("gemma3", "mmproj-idefics3.gguf", "is for another model"),
        ("qwen3_5", "mmproj-qwen3_vl.gguf", "hands on 2 middle layers"),
        ("gemma3", "gemma3.gguf", "holds no encoder"),
        ("gemma3", "nothing.gguf", "no such file"),
    ],
)
def test_a_named_file_that_does_not_fit_stops_the_start(model, mmproj, problem):
    with pytest.raises(StartupError, match=f"--mmproj .*{problem}"):
        opened(DATA / f"{model}.gguf", mmproj=str(DATA / mmproj))


def test_a_file_beside_the_model_that_does_not_fit_leaves_it_serving_text(tmp_path, caplog):
    metadata, tensors = contents(DATA / "mmproj-gemma3.gguf")
    tensors["v.blk.0.ls1.weight"] = (np.ones(24, np.float32), gguf.GGMLQuantizationType.F32)
    write(tmp_path / "mmproj-F16.gguf", metadata, tensors)
    assert opened(shutil.copy(DATA / "gemma3.gguf", tmp_path))[1] is None
    assert "takes no pictures" in caplog.text and "v.blk.0.ls1.weight" in caplog.text
    assert opened(DATA / "gemma3.gguf", mmproj="none")[1] is None
