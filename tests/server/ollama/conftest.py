import shutil
from contextlib import ExitStack

import pytest
from transformers import AutoModelForSequenceClassification

from tests.chat.pictures.drawing import seeing
from tests.embeddings.tiny import save_network
from tests.server.ollama.client import serving_ollama
from tests.server.sdk import THINKING_TEMPLATE
from tests.tiny import byte_tokenizer

NAMED = {"served_model_name": "tiny"}


@pytest.fixture(scope="module")
def able(tiny_llama, tmp_path_factory):
    """A model that calls tools, reasons and fills in the middle."""
    folder, tokenizer = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("ollama") / "able"), byte_tokenizer()
    tokenizer.add_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"])
    with open(THINKING_TEMPLATE) as file:
        tokenizer.chat_template = file.read()
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def served(able):
    with serving_ollama(able, NAMED) as served:
        yield served


@pytest.fixture(scope="module")
def sighted(tmp_path_factory):
    """It sees, and its template has neither tools nor reasoning."""
    template = tmp_path_factory.mktemp("template") / "plain.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endif %}{% endfor %}>"
    )
    with ExitStack() as stack:
        with seeing(tmp_path_factory.mktemp("seeing")) as (path, eyes):  # other models load without these eyes
            served = stack.enter_context(serving_ollama(path, NAMED, chat_template=str(template)))
        served.eyes = eyes
        yield served


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("embedder"), "bert")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("reranker"), "bert", AutoModelForSequenceClassification)


@pytest.fixture(scope="module")
def embedding(embedder):
    with serving_ollama(embedder, NAMED) as served:
        yield served
