"""Vectors and scores against sentence-transformers, through the Python API."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from tests.embeddings.tiny import HIDDEN, LIMIT, LONG, TEXTS, save_embedder, save_network
from tokenloom import RequestError, StartupError
from tokenloom.models.pooling import inputs
from tokenloom.tokenizer.long_text import WINDOW

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}<s>?"
EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


def assert_close(mine, theirs):
    np.testing.assert_allclose(mine, theirs, rtol=0, atol=1e-4)


def scores(ranking):
    return [each["relevance_score"] for each in sorted(ranking, key=lambda each: each["index"])]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {"mode": EVERY_MODE, "include_prompt": False}),
        ("xlm-roberta", {"mode": "cls", "after": [modules.Normalize()], "default_prompt_name": "query"}),
        ("bert", {"after": [modules.Dense(HIDDEN, 40), modules.LayerNorm(40)], "truncate_dim": 24}),
        ("qwen3", {"mode": "lasttoken", "after": [modules.Normalize()]}),
        ("qwen3", {"mode": "weightedmean"}),
        ("qwen3", {"mode": "lasttoken", "chat_template": TEMPLATE}),
        ("distilbert", {}),
    ],
)
def test_vectors_equal_the_librarys_and_are_bit_equal_alone_and_in_a_batch(tmp_path, ours, family, options):
    folder = save_embedder(tmp_path, family, prompts={"query": "find: "}, **options)
    model, reference, texts = ours(folder, step_tokens=48), SentenceTransformer(folder, device="cpu"), [*TEXTS, LONG]
    info = model._loaded.info()
    assert info["backend"] == ("fallback" if family == "distilbert" else "decoder")
    for name in (None, "query"):
        batch = model.embed(texts, prompt_name=name, truncate=True)
        assert_close(batch, reference.encode(texts, prompt_name=name))
        assert np.array_equal(batch, [model.embed(text, prompt_name=name, truncate=True) for text in texts])
    other = ours(folder, threads=2 if info["repeatable"] else 1)  # torch's sums follow its thread count
    assert np.array_equal(batch[::-1], other.embed(texts[::-1], prompt_name="query", truncate=True))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "qwen3", "electra"])
def test_a_cross_encoders_scores_equal_the_librarys_however_a_pair_is_cut(tmp_path, ours, family):
    folder = save_network(tmp_path, family, AutoModelForSequenceClassification)
    model, reference, documents = ours(folder), CrossEncoder(folder, device="cpu"), [*TEXTS[1:], LONG]
    for query in ("cab", LONG[:29], LONG[:58], LONG):
        ranking = model.rerank(query, documents, truncate=True)
        assert_close(scores(ranking), reference.predict([(query, each) for each in documents]))
        assert [each["relevance_score"] for each in ranking] == sorted(scores(ranking), reverse=True)
    assert scores(ranking) == [scores(model.rerank(query, [each], truncate=True))[0] for each in documents]
    assert model.rerank(query, documents, top_n=2, truncate=True) == ranking[:2]


def test_a_decoder_that_scores_by_two_tokens_logits_equals_the_library(tmp_path, ours):
    from sentence_transformers.cross_encoder.modules import LogitScore

    network = save_network(tmp_path / "network", "qwen3", AutoModelForCausalLM, TEMPLATE)
    parts = [modules.Transformer(network, transformer_task="text-generation"), LogitScore(5, 9)]
    reference = CrossEncoder(modules=parts, activation_fn=torch.nn.Identity(), device="cpu")
    reference.save(str(tmp_path), create_model_card=False)
    mine = ours(tmp_path).rerank("cab", [*TEXTS[1:], LONG], truncate=True)
    assert_close(scores(mine), reference.predict([("cab", each) for each in [*TEXTS[1:], LONG]]))


def test_a_spelled_out_pad_takes_no_position_in_roberta(tmp_path, ours):
    texts = ["<pad>", "ab<pad>c", "<pad><pad> DEF <pad>a", "abc"]
    options = {"mode": EVERY_MODE, "include_prompt": False, "prompts": {"query": "find: "}}
    folder = save_embedder(tmp_path / "embedder", "xlm-roberta", **options)
    expected = SentenceTransformer(folder, device="cpu").encode(texts, prompt_name="query")
    assert_close(ours(folder).embed(texts, prompt_name="query"), expected)
    folder = save_network(tmp_path / "reranker", "xlm-roberta", AutoModelForSequenceClassification)
    expected = CrossEncoder(folder, device="cpu").predict([("a<pad>", each) for each in texts])
    assert_close(scores(ours(folder).rerank("a<pad>", texts)), expected)


@pytest.mark.parametrize(("family", "chat_template"), [("bert", None), ("qwen3", TEMPLATE)])
def test_a_huge_text_is_read_only_as_far_as_it_is_kept(tmp_path, ours, monkeypatch, family, chat_template):
    lengths, encoder_of, text = [], inputs.encoder_of, LONG * 20_000
    monkeypatch.setattr(inputs, "encoder_of", lambda of: lambda part: lengths.append(len(part)) or encoder_of(of)(part))
    model = ours(save_embedder(tmp_path, family, chat_template=chat_template), truncate_inputs=True)
    assert np.array_equal(model.embed(text), model.embed(LONG))
    with pytest.raises(RequestError, match="has at least"):
        model.embed(text, truncate=False)
    assert sum(lengths) < 7 * WINDOW


def test_of_two_huge_texts_the_longer_gets_the_odd_token(tmp_path, ours):
    folder = save_network(tmp_path, "bert", AutoModelForSequenceClassification)
    # The library's memory grows with the product of the two lengths, so it gets short texts that begin alike.
    expected = CrossEncoder(folder, device="cpu").predict([(LONG, LONG[:-1]), (LONG, LONG + "a")])
    assert abs(expected[0] - expected[1]) > 1e-3
    assert_close(scores(ours(folder).rerank(LONG * 500, [LONG * 499, LONG * 501], truncate=True)), expected)


def test_a_model_that_puts_no_tokens_around_a_text_takes_no_ids(tmp_path, ours):
    folder = save_embedder(tmp_path, "qwen3", "lasttoken")
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved | {"post_processor": None}))
    with pytest.raises(RequestError, match=r"texts: must be text.*check_embedding_ctx_length"):
        ours(folder).embed([5, 6, 7])


def test_the_older_files_give_the_pooling_the_length_and_the_case(tmp_path, ours):
    folder = save_embedder(tmp_path, "bert")
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    older = {"word_embedding_dimension": HIDDEN, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(older))
    assert_close(ours(folder).embed(TEXTS, truncate=True), SentenceTransformer(folder, device="cpu").encode(TEXTS))


def test_trained_models_equal_the_library_and_find_the_right_answer(ours):
    query, documents = (
        "How many people live in Berlin?",
        ["Berlin has many museums.", "Berlin has 3.5 million residents."],
    )
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [query, *documents, "word " * 300]
    vectors = ours(name).embed(texts, truncate=True)
    assert_close(vectors, SentenceTransformer(name, device="cpu").encode(texts))
    assert (vectors[1:] @ vectors[0]).argmax() == 1
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    ranking = ours(name).rerank(query, documents)
    assert_close(scores(ranking), CrossEncoder(name, device="cpu").predict([(query, each) for each in documents]))
    assert ranking[0]["index"] == 1


def test_bad_arguments_are_refused_by_name(tmp_path, ours):
    model = ours(save_embedder(tmp_path, "bert"))
    assert model.embed([]).shape == (0, HIDDEN)
    for call, said in [
        (lambda: model.embed(["a", "b" * (LIMIT - 1)]), f"texts: .* index 1 has {LIMIT + 1} tokens.* limit is {LIMIT}"),
        (lambda: model.embed(["a", None]), "texts: must be text.*index 1"),
        (lambda: model.embed(["a", "\ud800"]), "surrogate.*index 1"),
        (lambda: model.embed("a", prompt_name="other"), "prompt_name: "),
        (lambda: model.embed("a", dimensions=HIDDEN + 1), f"dimensions: .*{HIDDEN}"),
        (lambda: model.embed("a", truncate=1), "truncate: "),
        (lambda: model.generate("a"), "makes embeddings"),
        (lambda: model.rerank("a", ["b"]), "makes embeddings"),
    ]:
        with pytest.raises(RequestError, match=said):
            call()


def test_a_checkpoint_that_cannot_be_read_as_meant_does_not_start(tmp_path, ours):
    with pytest.raises(StartupError, match="3 labels"):
        ours(save_network(tmp_path / "nli", "bert", AutoModelForSequenceClassification, num_labels=3))
    folder = save_embedder(tmp_path, "bert")
    listed = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([*listed, {"path": "2", "type": "theirs.Normalize"}]))
    with pytest.raises(StartupError, match=r"theirs\.Normalize"):
        ours(folder)
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(StartupError, match="1_Pooling"):
        ours(folder)
