"""Several real models behind one port."""

import gc
import logging
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from tests.checkpoints.files import hub
from tests.server.serving import serving
from tests.server.watching import braked, content, generate, metrics, post, read, refusal, until
from tests.tiny import save, tiny_network
from tokenloom.config import EngineConfig
from tokenloom.kernels.cache import CacheLayout
from tokenloom.runtime.offer import Offer

SAMPLED = {"max_length": 24, "eos": [], "do_sample": True, "logprobs": True}
SHORT = {"prompt": "a", "max_length": 3, "eos": []}


def loaded(server):
    return [each["id"] for each in server.client.get("/v1/models").json()["data"] if each["loaded"]]


@contextmanager
def loads_held():
    """Yields an event that lets them go on."""
    go, load = threading.Event(), Offer.load
    with mock.patch.object(Offer, "load", lambda offer: go.wait(30) and load(offer)):
        try:
            yield go
        finally:
            go.set()


@pytest.mark.parametrize("most", [None, 1])
def test_each_answer_has_the_bits_of_a_server_with_only_that_model(models, most):
    def answer(server, model, seed):
        text = "Once upon " * seed
        if model == models.embedder:
            return server.client.post("/v1/embeddings", json={"model": model, "input": [text, "b"]}).json()["data"]
        if model == models.reranker:
            body = {"model": model, "query": "q", "documents": [text, "b"]}
            return server.client.post("/v1/rerank", json=body).json()["results"]
        return content(generate(server, model=model, prompt=text, seed=seed, **SAMPLED))

    names, alone = list(vars(models).values()), {}
    for name in names:
        with serving(name, threads=1) as server:
            alone |= {(name, seed): answer(server, name, seed) for seed in range(1, 5)}
    mixed = sorted(alone, key=lambda case: case[1])
    with serving(names, {"max_loaded_models": most}, threads=2) as server, ThreadPoolExecutor(6) as pool:
        assert dict(zip(mixed, pool.map(lambda case: answer(server, *case), mixed), strict=True)) == alone
        runtimes = server.service.registry.loaded
        assert len(runtimes) == (most or 4) and len({runtime.model.kernels._pool for runtime in runtimes}) == 1


def test_routes_pick_their_model_and_neither_a_look_nor_a_refusal_loads_one(models, caplog):
    names = [models.reranker, models.embedder, models.llama, models.qwen]
    with serving(names, threads=1) as server, caplog.at_level(logging.INFO, "tokenloom"):
        get, post_json = server.client.get, server.client.post
        before = get("/v1/models").json()["data"]
        assert [each["task"] for each in before] == ["rerank", "embed", "generate", "generate"]
        assert get("/ready").status_code == 200 and get("/info").json()["model"] == models.reranker
        guessed = {name: get("/info", params={"model": name}).json() for name in names}
        for name in (str(Path(models.qwen).parent), f"{models.qwen}/", "openai-community/gpt2"):
            assert refusal(post_json("/generate", json=SHORT | {"model": name}), 404)["code"] == "model_not_found"
            assert get("/info", params={"model": name}).status_code == 404
        wrong = refusal(post_json("/v1/embeddings", json={"model": models.qwen, "input": "a"}))
        assert f"Ask for {models.embedder!r}" in wrong["message"]
        assert loaded(server) == []

        assert post_json("/v1/embeddings", json={"input": "a"}).json()["model"] == models.embedder
        assert post_json("/v1/rerank", json={"query": "a", "documents": ["b"]}).json()["model"] == models.reranker
        assert post_json("/v1/completions", json={"prompt": "a", "max_tokens": 1}).json()["model"] == models.llama
        assert loaded(server) == names[:3]
        assert get("/tokenizer_info", params={"model": models.qwen}).json()["model_max_length"] == 1024
        assert get("/v1/models").json()["data"] == [each | {"loaded": True} for each in before]
        for name, guess in guessed.items():
            known = get("/info", params={"model": name}).json()
            assert guess.pop("limits").items() <= known["limits"].items()
            assert (guess | {"loaded": True}).items() <= known.items()
    lines = [record.fields for record in caplog.records if hasattr(record, "fields")]
    assert [each["model"] for each in lines if each["method"] == "POST" and each["status"] == 200] == [
        models.embedder,
        models.reranker,
        models.llama,
    ]


def test_a_swap_waits_for_a_running_answer_and_each_models_counts_outlast_it(models):
    with serving([models.llama, models.qwen], {"max_loaded_models": 1}, threads=1) as server:
        expected, offer = content(generate(server, **SHORT)), server.service.registry.offers[models.llama]
        with braked(SimpleNamespace(runtime=offer.runtime)):
            running = post(server, SHORT)
            until(lambda: server.service.jobs)
            waiting = post(server, SHORT | {"model": models.qwen})
            until(lambda: offer.leaving)
            late = server.client.post("/generate", json=SHORT | {"model": models.qwen, "timeout": 0.01})
            assert refusal(late, 408)["code"] == "timeout"
            assert metrics(server)[f"num_requests_waiting:{models.qwen}"] == 1
        status, text = read(running)
        assert status == read(waiting)[0] == 200 and str(expected["token_ids"]).replace(" ", "") in text
        assert loaded(server) == [models.qwen]
        counts = metrics(server)
        for name, tokens, is_loaded in ((models.llama, 6, 0), (models.qwen, 3, 1)):
            assert counts[f"generation_tokens_total:{name}"] == tokens
            assert counts[f"prefix_cache_queries_total:{name}"] == tokens / 3
            assert (counts[f"model_loaded:{name}"], counts[f"model_unloads_total:{name}"]) == (is_loaded, 1 - is_loaded)


def test_those_who_wait_for_a_load_are_bounded_may_leave_and_get_the_grace_period(models):
    settings = {"max_running": 1, "max_waiting": 1, "threads": 1}
    with serving([models.llama, models.qwen], {"shutdown_grace": 30}, **settings) as server, loads_held() as go:
        offer = server.service.registry.offers[models.llama]
        leaves, stays = post(server, SHORT), post(server, SHORT)
        until(lambda: len(offer.waiters) == 2)
        assert refusal(server.client.post("/generate", json=SHORT), 429)["code"] == "overloaded"
        leaves.close()
        until(lambda: len(offer.waiters) == 1)
        assert server.client.get("/ready").status_code == 200
        server.web.should_exit = True
        until(lambda: server.service.draining)
        assert server.client.post("/generate", json=SHORT | {"model": models.qwen}).status_code == 503
        go.set()
        assert read(stays)[0] == 200


@pytest.mark.parametrize("when", ["before the start", "later"])
def test_a_damaged_model_fails_only_its_own_requests_and_serves_once_it_is_mended(models, tmp_path, when):
    weights = Path(shutil.copytree(models.qwen, tmp_path / "qwen"), "model.safetensors")
    whole, name = weights.read_bytes(), str(weights.parent)
    if when == "before the start":
        weights.write_bytes(whole[:999])
    with serving([name, models.llama], threads=1) as server:
        weights.write_bytes(whole[:999])
        error = refusal(server.client.post("/generate", json=SHORT | {"model": name}), 503)
        assert error["code"] == "model_load_failed" and "model.safetensors" in error["message"]
        generate(server, model=models.llama, **SHORT)
        assert server.client.get("/ready").status_code == server.client.get("/health").status_code == 200
        weights.write_bytes(whole)
        generate(server, model=name, **SHORT)


@pytest.mark.parametrize("kind", ["qwen", "embedder", "reranker"])
def test_a_request_asks_the_hub_nothing_and_gets_the_commit_of_the_start(models, tmp_path, monkeypatch, kind):
    folder = Path(shutil.copytree(getattr(models, kind), tmp_path / "repository"))
    with hub(folder, monkeypatch), serving(["owner/model", models.llama], threads=1) as server:
        asked = mock.Mock(side_effect=AssertionError("The Hub was asked."))
        for name in ("hf_hub_download", "list_repo_files", "try_to_load_from_cache", "get_session"):
            monkeypatch.setattr(f"huggingface_hub.{name}", asked)
        answer = server.client.post("/tokenize", json={"prompt": "a"})
        assert (answer.status_code, asked.mock_calls) == (200, [])


def test_a_folder_that_has_gone_is_not_looked_for_on_the_hub(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path(shutil.copytree(models.llama, tmp_path / "models/mine"))
    with hub(folder.with_name("moved"), monkeypatch) as asked, serving(["models/mine", models.qwen]) as server:
        folder.rename(folder.with_name("moved"))
        answer = server.client.post("/tokenize", json={"prompt": "a"})
        assert (answer.status_code, asked) == (503, []) and "no such folder" in answer.text


def test_a_context_does_not_depend_on_what_else_is_loaded(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tokenloom")
    for place in ("kernels.cpu", "runtime.memory"):
        monkeypatch.setattr(f"tokenloom.{place}.free_memory", lambda: 4 * 10**7)
    long = save(tiny_network(max_position_embeddings=2**16), tmp_path / "a")
    names = [long, *(str(shutil.copytree(long, tmp_path / name)) for name in "bc")]
    with serving(long, cache_tokens=None, threads=1) as server:
        alone = server.runtime.context
    with serving(names, cache_tokens=None, threads=1) as server:
        contexts = {
            server.client.post("/tokenize", json={"model": name, "prompt": ""}).json()["max_model_len"]
            for name in names * 2
        }
        assert len(contexts) == 1 and contexts.pop() == pytest.approx(alone, rel=0.03) and alone < 2**16
        assert len(loaded(server)) == 2
    monkeypatch.setattr("tokenloom.models.surveying._cache_layout", lambda *_: CacheLayout(token_bytes=0))  # so all fit
    with serving(names, cache_tokens=None, threads=1) as server:
        for name in names:
            answer = server.client.post("/tokenize", json={"model": name, "prompt": ""}).json()
            assert answer["max_model_len"] == pytest.approx(alone, rel=0.03)
        assert loaded(server) == names[1:]
    assert "more memory than was estimated" in caplog.text


def test_a_step_that_hangs_in_a_model_that_is_being_unloaded_ends_the_server(models):
    with serving([models.llama, models.qwen], {"max_loaded_models": 1, "step_timeout": 0.5}, threads=1) as server:
        server.client.post("/tokenize", json={"prompt": ""})
        offer = server.service.registry.offers[models.llama]
        with braked(SimpleNamespace(runtime=offer.runtime)) as brake:
            with post(server, SHORT):
                until(lambda: brake.entered)
            with post(server, SHORT | {"model": models.qwen}):
                until(lambda: not server.service.healthy)


def test_an_unloaded_model_gives_its_memory_back_before_the_next_is_loaded(models, tmp_path):
    wide = save(tiny_network(intermediate_size=2**16, num_hidden_layers=2), tmp_path)  # about 100 MB
    with serving([wide, models.llama], {"max_loaded_models": 1}, threads=1) as server:
        generate(server, **SHORT, regex="[a-z]+")
        vocabulary = weakref.ref(server.service.registry.offers[wide].runtime.vocabulary)
        gc.collect()
        before = psutil.Process().memory_info().rss
        with loads_held() as go:
            waiting = post(server, SHORT | {"model": models.llama})
            until(lambda: vocabulary() is None and before - psutil.Process().memory_info().rss > 90e6)
            go.set()
            assert read(waiting)[0] == 200


def test_a_survey_knows_the_size_of_the_weights_and_of_the_cache(models):
    offer = Offer("a", EngineConfig(model=models.qwen, device="cpu", cache_tokens=64))
    survey, runtime = offer.survey(), offer.load()
    network = tiny_network("qwen3", intermediate_size=256)
    assert survey.summary.parameters == network.num_parameters() == survey.weight_bytes / 4
    assert survey.token_bytes == runtime.model.token_bytes
    runtime.close()
