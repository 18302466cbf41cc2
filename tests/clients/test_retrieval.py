"""Embedding through LangChain and reranking through Cohere's clients, on trained models."""

import cohere
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from tests.clients.conftest import served

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
ANSWERS = {
    "Where is Rome?": "Rome is the capital of Italy.",
    "What sound does a kitten make?": "Cats purr and meow.",
    "How do I bake bread?": "Knead flour, water and yeast, and put the dough in the oven.",
    "Which planet is the largest?": "Jupiter is bigger than all the others together.",
    "Who wrote Hamlet?": "Shakespeare wrote many tragedies.",
}
TEXTS = list(ANSWERS.values())
LONG = "Tides rise and fall with the moon. " * 200


@pytest.fixture(scope="module")
def reranker():
    with served(RERANKER) as url:
        yield url


def test_langchain_finds_each_answer_among_chunks_that_the_operator_has_cut():
    with served(EMBEDDER, "--truncate-inputs") as url:
        embeddings = OpenAIEmbeddings(
            model=EMBEDDER, base_url=f"{url}/v1", api_key="none", check_embedding_ctx_length=False
        )
        store = InMemoryVectorStore.from_texts([*TEXTS, LONG], embeddings)
        assert [store.similarity_search(question, 1)[0].page_content for question in ANSWERS] == TEXTS


def test_coheres_second_version_ranks_documents_that_it_asks_to_have_cut(reranker):
    client = cohere.ClientV2("none", base_url=reranker)
    for index, question in enumerate(ANSWERS):
        ranked = client.rerank(model=RERANKER, query=question, documents=[*TEXTS, LONG], max_tokens_per_doc=4096)
        assert ranked.results[0].index == index


def test_coheres_first_version_gets_a_documents_id_back(reranker):
    documents = [{"id": f"doc-{index}", "text": text} for index, text in enumerate(TEXTS)]
    client = cohere.Client("none", base_url=reranker)
    [best] = client.rerank(query="Who wrote Hamlet?", documents=documents, top_n=1, return_documents=True).results
    assert (best.document.id, best.document.text) == ("doc-4", TEXTS[4])
