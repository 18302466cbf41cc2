"""/v1/embeddings and /v1/rerank, over a real socket."""

import gc
import weakref

import numpy as np
import openai
import pytest
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForSequenceClassification

from tests.commands import wait_for
from tests.embeddings.tiny import LIMIT, LONG, TEXTS, save_embedder, save_network
from tests.server.serving import serving
from tokenloom.server import routing


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_embedder(tmp_path_factory.mktemp("embedder"), "bert", after=[modules.Normalize()])
    with serving(folder, {"served_model_name": "tiny"}, threads=1, max_running=4, max_waiting=4) as server:
        server.reference = SentenceTransformer(folder, device="cpu")
        yield server


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_network(tmp_path_factory.mktemp("reranker"), "bert", AutoModelForSequenceClassification)
    with serving(folder, threads=1) as server:
        server.reference = CrossEncoder(folder, device="cpu")
        yield server


def vectors(server, **body):
    return [each["embedding"] for each in server.client.post("/v1/embeddings", json=body).json()["data"]]


def test_openais_sdk_gets_the_librarys_vectors_in_either_encoding(embedder):
    with openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none") as client:
        packed = client.embeddings.create(model="tiny", input=TEXTS)  # the SDK asks for base64
        spelt = client.embeddings.create(model="tiny", input=TEXTS, encoding_format="float")
        short = client.embeddings.create(model="tiny", input=TEXTS[1], dimensions=8)
    assert packed.data == spelt.data
    assert [each.index for each in packed.data] == list(range(len(TEXTS)))
    assert packed.usage.prompt_tokens == packed.usage.total_tokens == sum(len(text.encode()) + 2 for text in TEXTS)
    np.testing.assert_allclose([each.embedding for each in packed.data], embedder.reference.encode(TEXTS), atol=1e-4)
    expected = embedder.reference.encode(TEXTS[1], truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(short.data[0].embedding, expected, atol=1e-4)


def test_token_ids_are_read_and_cut_as_their_text_is(embedder):
    ids = embedder.reference.tokenizer("abc")["input_ids"]
    assert vectors(embedder, input=ids) == vectors(embedder, input=[ids]) == vectors(embedder, input="abc")
    assert vectors(embedder, input=ids, truncate_prompt_tokens=4) == vectors(embedder, input="ab")


def test_ids_without_the_models_own_frame_are_refused_with_the_way_out(embedder):
    ids = embedder.reference.tokenizer("abc")["input_ids"]
    for foreign in (ids[1:-1], ids[1:], ids[:-1], [ids[0], 100_000, ids[-1]]):
        error = embedder.client.post("/v1/embeddings", json={"input": [ids, foreign]}).json()["error"]
        assert error["param"] == "input" and "index 1" in error["message"]
        assert f"[{ids[0]}, ..., {ids[-1]}]" in error["message"] and "check_embedding_ctx_length" in error["message"]


def test_a_refused_body_is_freed_without_a_collection(embedder, monkeypatch):
    class Text(str):
        """Unlike a str, it can be watched."""

    def watched(*given):
        body = parse(*given)
        body.input = Text(body.input)
        texts.append(weakref.ref(body.input))
        return body

    texts, parse = [], routing.parse_body
    monkeypatch.setattr(routing, "parse_body", watched)
    gc.disable()
    try:
        assert embedder.client.post("/v1/embeddings", json={"input": LONG * 100}).status_code == 400
        wait_for(lambda: texts[0]() is None, seconds=30)
    finally:
        gc.enable()


def test_a_value_that_is_no_text_is_blamed_at_its_own_index(embedder):
    assert "input[1]" in embedder.client.post("/v1/embeddings", json={"input": ["a", None]}).json()["error"]["message"]


def test_an_operator_can_have_texts_cut_and_fields_passed_over_and_an_adapter_answers_in_its_name(tmp_path):
    folder = save_embedder(tmp_path / "base", "bert")
    adapted = get_peft_model(AutoModel.from_pretrained(folder), LoraConfig(init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    flags = {"served_model_name": "tiny", "ignore_field": ["input_type"]}
    with serving(folder, flags, threads=1, truncate_inputs=True, lora={"law": tmp_path / "adapter"}) as server:
        assert vectors(server, input=LONG, input_type="query") == vectors(server, input=LONG[: LIMIT - 2])
        assert server.client.post("/v1/embeddings", json={"input": LONG, "truncate": False}).status_code == 400
        base, law = (server.client.post("/v1/embeddings", json={"input": "a", "model": m}) for m in (None, "law"))
        assert (base.json()["model"], law.json()["model"]) == ("tiny", "law")
        assert base.json()["data"] != law.json()["data"]


def test_a_request_may_hold_more_texts_than_the_queue_has_places(embedder):
    assert vectors(embedder, input=TEXTS * 30) == vectors(embedder, input=TEXTS) * 30


def test_a_text_that_is_too_long_is_refused_with_its_index_and_the_limit_unless_it_may_be_cut(embedder):
    response = embedder.client.post("/v1/embeddings", json={"input": ["a", "b", LONG]})
    error = response.json()["error"]
    assert (response.status_code, error["param"], error["code"]) == (400, "input", "context_length_exceeded")
    assert all(said in error["message"] for said in ("index 2", str(LIMIT), "--truncate-inputs"))
    cut = vectors(embedder, input=LONG[: LIMIT - 2])
    assert (
        vectors(embedder, input=LONG, truncate=True) == vectors(embedder, input=LONG, truncate_prompt_tokens=-1) == cut
    )
    assert vectors(embedder, input=LONG, truncate_prompt_tokens=10) == vectors(embedder, input=LONG[:8])


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [[]]}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": [100_000]}, "input"),
        ({"input": ["a", [1]]}, "input"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ({"input": "a", "model": "other"}, "model"),
    ],
)
def test_a_bad_body_is_refused_by_its_field(embedder, body, param):
    response = embedder.client.post("/v1/embeddings", json=body)
    assert response.is_client_error and response.json()["error"]["param"] == param


def test_rerank_answers_the_best_documents_first(reranker):
    documents = TEXTS[1:6]
    body = {"query": "cab", "documents": [{"text": documents[0]}, *documents[1:]], "top_n": 3, "return_documents": True}
    results = reranker.client.post("/v1/rerank", json=body).json()["results"]
    expected = reranker.reference.rank("cab", documents, top_k=3)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    assert [each["relevance_score"] for each in results] == pytest.approx([e["score"] for e in expected], abs=1e-4)
    assert all(each["document"]["text"] == documents[each["index"]] for each in results)
    error = reranker.client.post("/v1/rerank", json={"query": "cab", "documents": ["a", LONG]}).json()["error"]
    assert error["param"] == "documents" and "index 1" in error["message"] and str(LIMIT) in error["message"]


def ranked(server, path="/v1/rerank", **body):
    return server.client.post(path, json={"query": "cab"} | body).json()["results"]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_max_tokens_per_doc_cuts_the_documents_and_not_the_query(reranker, path):
    assert ranked(reranker, path, documents=[LONG, "a"], max_tokens_per_doc=2) == ranked(
        reranker, documents=[LONG[:2], "a"]
    )
    fitted = ranked(reranker, documents=[LONG], truncate=True)
    assert ranked(reranker, path, documents=[LONG], max_tokens_per_doc=4096) == fitted
    assert ranked(reranker, path, documents=[LONG], max_chunks_per_doc=1) == fitted


def test_an_objects_other_fields_come_back_and_are_read_only_if_named(reranker):
    documents = [{"id": 7, "title": "a", "text": "bc", "meta": {"page": [1]}}, {"text": "DE"}]
    results = ranked(reranker, documents=documents, return_documents=True)
    assert [each.pop("document") for each in results] == [documents[each["index"]] for each in results]
    assert results == ranked(reranker, documents=["bc", "DE"])
    named = ranked(reranker, documents=documents, rank_fields=["title", "text"])
    assert named == ranked(reranker, documents=["title: a\ntext: bc", "text: DE"])


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"documents": ["a", {"content": "b"}]}, "documents[1].text: is required"),
        ({"documents": [{"id": 7}], "rank_fields": ["id"]}, "documents[0].id: must be text"),
        ({"documents": ["a"], "max_tokens_per_doc": 0}, "max_tokens_per_doc: "),
        ({"documents": ["a"], "max_chunks_per_doc": 3}, "max_chunks_per_doc: "),
        ({"documents": [LONG], "max_tokens_per_doc": 100, "truncate": False}, "documents: "),
    ],
)
def test_a_bad_rerank_body_is_refused_by_its_field(reranker, body, said):
    assert reranker.client.post("/rerank", json={"query": "a"} | body).json()["error"]["message"].startswith(said)


def test_a_route_that_the_model_cannot_serve_names_the_one_that_it_can(embedder, reranker, tiny_llama):
    messages = [{"role": "user", "content": "a"}]
    bodies = {
        "/generate": {"prompt": "a"},
        "/v1/completions": {"prompt": "a"},
        "/v1/chat/completions": {"messages": messages},
        "/v1/embeddings": {"input": "a"},
        "/v1/rerank": {"query": "a", "documents": ["b"]},
    }
    with serving(tiny_llama, threads=1) as generator:
        for server, served in [(embedder, "/v1/embeddings"), (reranker, "/v1/rerank"), (generator, "/generate")]:
            for path in list(bodies)[3 * (server is generator) :]:
                response = server.client.post(path, json=bodies[path])
                assert response.status_code == (200 if path == served else 400)
                assert path == served or served in response.json()["error"]["message"]
