"""Encoders through llama.cpp's converter, against sentence-transformers and llama-server."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoConfig, AutoModelForSequenceClassification

import tokenloom
from tests.llama_cpp import converter, peer
from tests.llama_cpp.texts import TEXTS, WITH_MARKS
from tests.tiny import random_network
from tokenloom.errors import StartupError

FILES = ["*.json", "model.safetensors", "*.model", "vocab.txt", "merges.txt"]
SETTINGS = {"device": "cpu", "threads": 1, "cache_tokens": 1024}


@pytest.fixture
def convert(in_converters_process, tmp_path):
    def convert(folder):
        config = json.loads((folder / "config.json").read_text())
        in_converters_process(converter.convert, folder, config, tmp_path / "model.gguf", None, "ALL_F32")
        return tmp_path / "model.gguf"

    return convert


def test_a_trained_bert_embeds_as_sentence_transformers_and_llama_server_do(convert):
    folder = Path(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=FILES))
    path, texts = convert(folder), TEXTS + WITH_MARKS
    with tokenloom.load(path, **SETTINGS) as model:
        np.testing.assert_allclose(model.embed(texts), SentenceTransformer(str(folder)).encode(texts), atol=1e-4)
    quantized = peer.quantize(path, "Q8_0")
    with tokenloom.load(quantized, **SETTINGS) as model, peer.llama_server(quantized, "--embeddings") as post:
        assert model.embed(TEXTS[0]) @ post("/v1/embeddings", input=TEXTS[0])["data"][0]["embedding"] > 0.999


@pytest.mark.parametrize("name", ["FacebookAI/xlm-roberta-base", "FacebookAI/roberta-base"])
def test_a_narrow_roberta_with_its_real_vocabulary_reranks_as_sentence_transformers_does(name, convert, tmp_path):
    released = snapshot_download(name, allow_patterns=["config.json", "tokenizer*", "*.model"])
    folder = Path(shutil.copytree(released, tmp_path / "model"))
    config = AutoConfig.from_pretrained(
        folder, hidden_size=32, intermediate_size=64, num_attention_heads=2, num_labels=1
    )
    random_network(config, AutoModelForSequenceClassification).save_pretrained(folder)
    query, documents = TEXTS[0], TEXTS + WITH_MARKS
    expected = CrossEncoder(str(folder)).predict(
        [(query, each) for each in documents], activation_fn=torch.nn.Sigmoid()
    )
    with tokenloom.load(convert(folder), **SETTINGS) as model:
        scores = {each["index"]: each["relevance_score"] for each in model.rerank(query, documents)}
    assert np.ptp(expected) > 1e-4
    np.testing.assert_allclose([scores[index] for index in range(len(documents))], expected, atol=2e-6)


def test_a_bert_reranker_whose_pooler_the_converter_drops_is_refused(convert):
    folder = Path(snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=FILES))
    with pytest.raises(StartupError, match="left out this reranker's pooler"):
        tokenloom.load(convert(folder), **SETTINGS)
