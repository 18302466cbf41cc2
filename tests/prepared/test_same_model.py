"""A model from the weight cache is the model that was read from its checkpoint, to the bit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForSequenceClassification

import tokenloom
from tests.checkpoints.files import recorded
from tests.checkpoints.test_adapters import ALL, train
from tests.embeddings.tiny import HIDDEN, LONG, TEXTS, save_embedder, save_network
from tests.families import TINY
from tests.heads import save_with_head
from tests.models.steps import drafts_after, random_tokens
from tests.prepared.bits import bits
from tests.tiny import SMOLLM2, save, tiny_network
from tokenloom.library.model import Model
from tokenloom.models.prepared import entry, open_model
from tokenloom.models.surveying import survey_model
from tokenloom.runtime.runtime import Runtime
from tokenloom.tokenizer.vocabulary import Vocabulary

GGUF = Path(__file__).parents[1] / "data/gguf"


def check(start, model, adapters=(0,), **settings):
    built, first, later = start.plainly(model, **settings), start(model, **settings), start(model, **settings)
    assert start.loads == 1
    for adapter in adapters:
        assert bits(built, adapter) == bits(first, adapter) == bits(later, adapter)
    assert vars(built).keys() == vars(later).keys()
    for name in vars(built).keys() - {"model", "tokenizer", "piece_table"}:
        assert getattr(built, name) == getattr(later, name)
    return built, later


@pytest.mark.parametrize("case", TINY)
def test_every_family(start, tmp_path, case):
    family, options = TINY[case]
    built, _ = check(start, folder := save(tiny_network(family, **options), tmp_path / "model"))
    # A dry run, from shapes alone, finds the same KV cache.
    assert survey_model(start.config(folder)).token_bytes == max(1, built.model.cache_layout.token_bytes)


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "qwen35moe"])
def test_gguf(start, name):
    check(start, GGUF / f"{name}.gguf")


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"quantize": "int4"}, {"dtype": "bfloat16"}])
def test_settings_that_change_the_weights(start, tiny_llama, settings):
    check(start, tiny_llama, **settings)


def test_a_prediction_head_has_an_entry_with_it_and_one_without(start, tmp_path):
    save_with_head("qwen3_5", folder := tmp_path / "model")
    built, later = (drafts_after(each.model, random_tokens(20), [], 2) for each in check(start, folder))
    assert built.equal(later)
    assert [start(folder, speculation=each).predicts for each in (False, True, False)] == [False, True, False]
    assert start.loads == len(start.entries()) == 2


def test_reordered_groups(start, tmp_path):
    recorded("gptq-reordered", tmp_path / "model")
    check(start, tmp_path / "model")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_adapters(start, tmp_path, tiny_llama):
    lora = {name: train(tiny_network(), tmp_path / name, seed, **ALL) for seed, name in enumerate("ab")}
    _, later = check(start, tiny_llama, adapters=(0, 1, 2), lora=lora)
    assert len({bits(later, adapter) for adapter in range(3)}) == 3


def test_a_real_vocabulary(start, tmp_path):
    folder = save(tiny_network(vocab_size=49152), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMOLLM2, name), folder)
    loaded = check(start, folder)
    built, later = (each.tokenizer for each in loaded)
    assert later.backend.to_str() == built.backend.to_str()
    assert later.render([{"role": "user", "content": "Hi"}]) == built.render([{"role": "user", "content": "Hi"}])
    ours, theirs = (
        vars(Vocabulary(each.tokenizer, 49152, (), each.piece_table)) | {"tokenizer": None} for each in loaded
    )
    assert ours == theirs


@pytest.mark.parametrize("mapped", [True, False])
def test_weights_of_many_checksums_are_the_same_mapped_or_copied(start, tmp_path, monkeypatch, mapped):
    monkeypatch.setattr(entry, "_SPAN", entry._PIECE)
    monkeypatch.setattr(entry, "_PROBES", 2)
    monkeypatch.setattr("os.major", lambda device: 8)
    monkeypatch.setattr(entry, "_on_huge_pages", lambda data: len(data) * mapped)
    _, later = check(start, save(tiny_network(intermediate_size=4000), tmp_path / "model"))
    (path,) = start.entries()
    assert path.stat().st_size > 2 * entry._SPAN
    assert (str(path) in Path("/proc/self/maps").read_text()) == mapped
    path.unlink()
    assert bits(later) == bits(start.plainly(tmp_path / "model"))


def test_an_embedder_and_a_reranker(start, tmp_path):
    after = [modules.Dense(HIDDEN, 20, activation_function=torch.nn.GELU()), modules.LayerNorm(20), modules.Normalize()]
    embedder = save_embedder(tmp_path / "embedder", "xlm-roberta", after=after, truncate_dim=12)
    reranker = save_network(tmp_path / "reranker", "bert", AutoModelForSequenceClassification)
    texts = [*TEXTS, LONG, "a<pad>b"]
    for folder, ask in ((embedder, lambda m: m.embed(texts).tobytes()), (reranker, lambda m: m.rerank("a", texts[1:]))):
        config = start.config(folder, truncate_inputs=True, cache_tokens=1024)
        start(folder)
        with Model(Runtime(config, start.plainly(folder))) as built, Model(Runtime(config)) as later:
            assert ask(later) == ask(built)
    assert start.loads == 2


LATER = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import tokenloom
settings = {"draft_model": sys.argv[2], "weight_cache_dir": sys.argv[3], "cache_tokens": 1024, "device": "cpu"}
with tokenloom.load(sys.argv[1], **settings) as model:
    print(ascii(model.generate("Once", max_length=12, regex="[a-z ]+")["text"]))
"""


def test_a_later_start_with_a_draft_model_needs_neither_torch_nor_transformers(start, tiny_llama, tmp_path):
    draft = save(tiny_network(num_hidden_layers=1), tmp_path / "draft")
    start(tiny_llama), open_model(start.config(tiny_llama, draft_model=draft).of_draft())
    with tokenloom.load(tiny_llama, device="cpu", cache_tokens=1024) as model:
        expected = ascii(model.generate("Once", max_length=12, regex="[a-z ]+")["text"])
    command = [sys.executable, "-c", LATER, tiny_llama, draft, start.folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stderr, result.stdout.strip()) == ("", expected)
