"""The lists of models, and loading and unloading them, through Ollama's own client."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import ollama
import pytest
from peft import LoraConfig, get_peft_model

from tests.server.ollama.client import serving_ollama
from tests.server.sdk import HI
from tests.server.watching import until
from tests.tiny import tiny_network

FEW = {"temperature": 0, "num_predict": 8}


def loaded(served):
    return [each.model for each in served.sdk.ps().models]


def test_models_are_listed_and_shown_without_a_load_and_an_empty_request_loads_or_unloads(able, embedder, reranker):
    with serving_ollama([able, embedder, reranker], {"idle_unload": 600}) as served:
        sdk, listed = served.sdk, served.sdk.list().models
        names = [each.model for each in listed]
        assert names == [f"{each}:latest" for each in (able, embedder, reranker)]
        assert [each.details.family for each in listed] == ["llama", "bert", "bert"]
        assert listed[0].size == (Path(able) / "model.safetensors").stat().st_size
        shown = [sdk.show(name) for name in names]
        assert [each.capabilities for each in shown] == [
            ["completion", "tools", "thinking", "insert"],
            ["embedding"],
            ["rerank"],
        ]
        assert shown[0].modelinfo["general.parameter_count"] == tiny_network().num_parameters()
        assert shown[0].modelinfo["llama.context_length"] == 1024 and not loaded(served)

        assert [sdk.chat(names[0]).done_reason, sdk.generate(names[1]).done_reason] == ["load"] * 2
        assert (loaded(served), sdk.show(names[0]), sdk.list().models) == (names[:2], shown[0], listed)
        assert shown[1].modelinfo["bert.embedding_length"] == len(sdk.embed(names[1], "a").embeddings[0])
        assert timedelta(0) < sdk.ps().models[0].expires_at - datetime.now(UTC) <= timedelta(seconds=600)

        assert sdk.generate(names[0], keep_alive=0).done_reason == "unload"
        until(lambda: loaded(served) == names[1:2])
        assert sdk.chat(names[2], keep_alive="0s").done_reason == "unload"
        assert served.service.registry.offers[reranker].counts["loads"] == 0
        assert sdk.chat(names[0], HI, options=FEW).eval_count == 8 and loaded(served) == names[:2]


def test_a_key_cannot_unload_a_model_that_others_share(able):
    with (
        serving_ollama(able, {"idle_unload": 600, "api_key": "one,two", "served_model_name": "tiny"}) as served,
        ollama.Client(served.url, headers={"Authorization": "Bearer one"}, trust_env=False) as sdk,
    ):
        assert sdk.generate("tiny").done_reason == "load"
        with pytest.raises(ollama.ResponseError, match=r"keep_alive: .* other keys"):
            sdk.generate("tiny", keep_alive=0)
        assert [each.model for each in sdk.ps().models] == ["tiny:latest"]


def test_a_servers_only_model_is_known_from_its_load_and_stays(served, sighted):
    [listed] = served.sdk.list().models
    assert (listed.model, listed.details.format, listed.details.quantization_level) == (
        "tiny:latest",
        "safetensors",
        "F32",
    )
    assert sighted.sdk.show("tiny").capabilities == ["completion", "vision"]
    assert served.service.offer.surveyed is None  # which would import torch
    with pytest.raises(ollama.ResponseError, match=r"keep_alive: .* --idle-unload"):
        served.sdk.generate("tiny", keep_alive=0)
    assert tuple(map(int, served.client.get("/api/version").json()["version"].split("."))) > (0, 6, 4)


def test_a_listed_name_works_on_other_protocols_routes_and_an_adapters_too(able, tmp_path):
    config = LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=64, init_lora_weights=False)
    get_peft_model(tiny_network(), config).save_pretrained(tmp_path)
    with serving_ollama(able, {"served_model_name": "tiny:1b"}, lora={"mine": tmp_path}) as served:
        assert [each.model for each in served.sdk.list().models] == ["tiny:1b", "mine:latest"]
        texts = [served.sdk.generate(name, "Hi", raw=True, options=FEW).response for name in ("tiny:1b", "mine:latest")]
        body = {"model": "mine:latest", "prompt": "Hi", "temperature": 0, "max_tokens": 8}
        assert texts[0] != texts[1] == served.client.post("/v1/completions", json=body).json()["choices"][0]["text"]


def test_no_request_changes_the_models(served, tmp_path):
    (tmp_path / "blob").write_bytes(b"weights")
    for route, call in {
        "pull": lambda: list(served.sdk.pull("llama3.2", stream=True)),
        "push": lambda: served.sdk.push("tiny"),
        "create": lambda: served.sdk.create("new", from_="tiny"),
        "copy": lambda: served.sdk.copy("tiny", "new"),
        "delete": lambda: served.sdk.delete("tiny"),
        "blobs": lambda: served.sdk.create_blob(tmp_path / "blob"),
    }.items():
        with pytest.raises(ollama.ResponseError, match=f"/api/{route}.* is not supported"):
            call()
