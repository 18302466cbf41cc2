"""What one key sent leaves no trace that another key could find."""

import pytest

from tests.embeddings.tiny import save_embedder
from tests.server.sdk import serving_sdk
from tests.server.serving import serving
from tests.server.watching import metrics

KEYS = {"api_key": "ada,bob"}
TEXT = "The merger closes on Friday, and nobody outside this room may know. "


def chat(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


BODIES = {
    "/generate": lambda text: {"prompt": text, "max_length": 1},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    "/v1/chat/completions": chat,
    "/v1/messages": chat,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving_sdk(tiny_llama, KEYS) as server:
        yield server


def hits(server, key, path, body):
    """How many of a request's tokens the engine found in its cache."""
    before = metrics(server)["prefix_cache_hits_total"]
    response = server.client.post(path, json=body, headers={"x-api-key": key})
    assert response.status_code == 200, response.text
    return metrics(server)["prefix_cache_hits_total"] - before


@pytest.mark.parametrize("path", BODIES)
def test_a_key_finds_its_own_prompt_in_the_cache_and_not_another_keys(server, path):
    body = BODIES[path](TEXT) | {"cache_salt": path}
    assert [hits(server, key, path, body) > 0 for key in ("ada", "bob", "ada", "bob")] == [False, False, True, True]


def test_no_salt_leads_into_another_keys_cache(server):
    body = {"prompt": TEXT, "max_length": 1}
    hits(server, "ada", "/generate", body)
    ada = next(iter(server.service.keys)).tenant
    for salt in ("", ada, f"{ada}\0", "\0"):
        assert not hits(server, "bob", "/generate", body | {"cache_salt": salt})
    assert server.client.post("/generate", json=body | {"tenant": ada}, headers={"x-api-key": "bob"}).is_error


def test_keys_that_share_the_prefix_cache_still_keep_their_salts_and_stored_responses_apart(tiny_llama):
    with serving_sdk(tiny_llama, KEYS | {"share_prefix_cache": True}) as server:
        path, body = "/v1/responses", BODIES["/v1/responses"](TEXT)
        name = server.client.post(path, json=body, headers={"x-api-key": "ada"}).json()["id"]
        assert hits(server, "bob", path, body) and not hits(server, "bob", path, body | {"cache_salt": "a"})
        for key, status in [("bob", 404), ("ada", 200)]:
            headers = {"x-api-key": key}
            followed = server.client.post(path, json=body | {"previous_response_id": name}, headers=headers)
            assert followed.is_success == (status == 200)
            for method in ("GET", "DELETE"):
                assert server.client.request(method, f"{path}/{name}", headers=headers).status_code == status


def test_the_draft_model_reads_another_keys_prompt_afresh(tiny_llama, monkeypatch):
    with serving_sdk(tiny_llama, KEYS, draft_model=str(tiny_llama)) as server:
        draft, starts = server.runtime.worker.engine._draft_model.model, []
        extend = draft.extend
        monkeypatch.setattr(draft, "extend", lambda chunks: starts.append(chunks[0].start) or extend(chunks))

        def resumes_at(key):
            starts.clear()
            hits(server, key, "/generate", {"prompt": TEXT, "max_length": 40, "eos": []})
            return starts[0]

        assert [resumes_at(key) > 0 for key in ("ada", "ada", "bob")] == [False, True, False]


def test_texts_to_embed_are_kept_apart_too(tmp_path):
    with serving(save_embedder(tmp_path, "qwen3", "lasttoken"), KEYS) as server:
        found = [hits(server, key, "/v1/embeddings", {"input": TEXT[:50]}) > 0 for key in ("ada", "bob", "ada")]
        assert found == [False, False, True]
