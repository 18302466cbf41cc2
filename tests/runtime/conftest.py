from types import SimpleNamespace

import pytest
from transformers import AutoModelForSequenceClassification

from tests.embeddings.tiny import save_network
from tests.tiny import save, tiny_network


@pytest.fixture(scope="session")
def models(tiny_llama, tmp_path_factory):
    """The folders of two tiny models that generate, one that embeds and one that reranks."""
    folder = tmp_path_factory.mktemp("models")
    return SimpleNamespace(
        llama=tiny_llama,
        qwen=save(tiny_network("qwen3", intermediate_size=256), folder / "qwen"),
        embedder=save_network(folder / "embedder", "bert"),
        reranker=save_network(folder / "reranker", "bert", AutoModelForSequenceClassification),
    )
