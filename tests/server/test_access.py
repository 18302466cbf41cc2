"""Keys, CORS, request ids, the log and the metrics."""

import json
import logging

import pytest

from tests.server.serving import serving, unstarted
from tests.server.watching import generate, metrics, refusal, stream, until
from tokenloom.config import ServerConfig
from tokenloom.errors import StartupError
from tokenloom.server.run import warn_if_exposed

BODY = {"prompt": "a", "max_length": 1}
PAGE = "https://app.example"
OPEN = {"/", "/docs", "/openapi.json", "/health", "/ready", "/metrics"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded(tiny_llama, tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys.txt"
    file.write_bytes("key-three\r\n\r\n# retired\r\n  key-four  \r\n".encode("utf-8-sig"))
    settings = {"api_key": "key-one, key-two", "api_key_file": str(file), "cors_origin": [PAGE + "/"]}
    with serving(tiny_llama, settings) as server:
        yield server


@pytest.fixture
def server(tiny_llama):
    with serving(tiny_llama) as server:
        yield server


@pytest.mark.parametrize("header", ["Bearer key-one", "bearer  key-two", "Bearer key-three", "Bearer key-four"])
def test_any_key_from_the_flags_or_the_file_is_accepted(guarded, header):
    assert guarded.client.post("/generate", json=BODY, headers={"Authorization": header}).status_code == 200


@pytest.mark.parametrize("header", [b"", b"Bearer", b"key-one", b"Bearer key-on", b"Bearer # retired", b"Bearer \xe9"])
def test_anything_else_gets_a_401_before_the_body_is_looked_at(guarded, header):
    response = guarded.client.post("/generate", content=b"{", headers={"Authorization": header})
    assert refusal(response, 401)["type"] == "authentication_error"
    assert response.headers["www-authenticate"] == "Bearer"


def test_every_route_but_the_probes_and_static_pages_needs_a_key(guarded):
    document = guarded.client.get("/openapi.json").json()
    assert document["components"]["securitySchemes"]["key"]["scheme"] == "bearer"
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods if path not in OPEN]
    assert len(routes) > 5
    for method, path in [*routes, ("get", "/health/%2e%2e/info"), ("get", "/info%3F/health")]:
        assert guarded.client.request(method, path).status_code == 401, path
    assert {guarded.client.get(path).status_code for path in OPEN} == {200}
    assert guarded.client.head("/health").status_code == 200


def test_a_key_that_would_guard_nothing_stops_the_start(tmp_path):
    (tmp_path / "empty").write_text("\n# none yet\n")
    for settings in ({"api_key": [""]}, {"api_key": "a b"}, *({"api_key_file": tmp_path / n} for n in ("empty", "no"))):
        with pytest.raises(StartupError, match="--api-key"):
            unstarted(**settings)


def test_only_an_address_beyond_loopback_with_no_key_earns_a_warning(caplog):
    assert ServerConfig().host == "127.0.0.1"
    for address, keys in [("127.0.0.1", ()), ("::1", ()), ("::", "key"), ("0.0.0.0", ())]:
        warn_if_exposed(address, unstarted(api_key=keys))
    (warning,) = caplog.messages
    assert "0.0.0.0" in warning and "--api-key" in warning


def preflight(server, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    return server.client.options("/generate", headers={"Origin": origin} | asked).headers


def test_cors_is_off_unless_asked_for_and_a_page_cannot_post_around_it(server):
    assert "access-control-allow-origin" not in preflight(server, PAGE)
    form = {"Origin": PAGE, "Content-Type": "text/plain"}
    assert "Content-Type" in refusal(server.client.post("/generate", content=json.dumps(BODY), headers=form))["message"]


def test_cors_admits_the_named_origin_only_and_lets_it_read_errors(guarded):
    assert preflight(guarded, PAGE)["access-control-allow-origin"] == PAGE
    assert "access-control-allow-origin" not in preflight(guarded, "https://other.example")
    response = guarded.client.post("/generate", json=BODY, headers={"Origin": PAGE})
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (401, PAGE)


def test_each_request_has_one_log_line_with_its_id_and_no_prompt_or_key(guarded, caplog):
    caplog.set_level(logging.INFO, "tokenloom")
    post, key = guarded.client.post, bearer("key-one")
    responses = [
        post("/generate?secret", json={"prompt": "secret", "max_length": 3, "eos": []}, headers=key),
        post("/generate", json={"prompt": "a", "secret": 1}, headers=key | {"X-Request-Id": "trace-1"}),
        post("/generate", json=BODY, headers=bearer("secret") | {"X-Request-Id": "a status=200"}),
        post("/x%0Astatus=200", json=BODY, headers=key),
    ]
    ids = [response.headers["x-request-id"] for response in responses]
    until(lambda: len(caplog.records) == 4)
    lines = [record.fields for record in caplog.records]
    assert ids[1] == "trace-1" and ids[2].isalnum() and len(set(ids)) == 4
    assert [line["request_id"] for line in lines] == ids
    assert [line["status"] for line in lines] == [200, 400, 401, 404]
    assert [line["outcome"] for line in lines] == ["ok", "invalid_request", "unauthorized", "not_found"]
    assert (lines[0]["prompt_tokens"], lines[0]["completion_tokens"]) == (6, 3)
    assert lines[1].pop("param") == "secret"  # a field's name, where the others are values
    assert lines[3]["path"] == "/x%0Astatus%3D200"
    written = f"{lines} {caplog.text} {guarded.client.get('/metrics').text} {guarded.service.config}"
    assert "secret" not in written and "key-one" not in written


def test_metrics_start_at_zero_and_agree_with_what_clients_saw(server):
    failures = {name: count for name, count in metrics(server).items() if name.startswith("request_failure_total")}
    assert len(failures) == 11 and not any(failures.values())
    parts = stream(server, prompt="abc", max_length=7, eos=[])
    answers = [parts[-1], generate(server, prompt="hello", logit_bias={0: 100}, eos=0)]
    server.client.post("/generate", json={"prompt": 1})
    server.client.post("/v1/completions", json={"prompt": "a", "model": "another"})
    counts = metrics(server)
    assert counts["prompt_tokens_total"] == sum(answer["usage"]["prompt_tokens"] for answer in answers) == 8
    assert counts["generation_tokens_total"] == sum(answer["usage"]["completion_tokens"] for answer in answers) == 8
    assert counts["request_success_total:length"] == counts["request_success_total:stop"] == 1
    failed = {name.partition(":")[2]: count for name, count in counts.items() if "failure_total" in name and count}
    assert failed == {"invalid_request": 1, "not_found": 1}
    for name in ("time_to_first_token", "e2e_request_latency", "request_queue_time"):
        assert counts[f"{name}_seconds_count"] == 2
    assert counts["inter_token_latency_seconds_count"] == len(parts) - 1
    total = sum(answer["timing"]["total_ms"] for answer in answers)
    assert counts["e2e_request_latency_seconds_sum"] == pytest.approx(total / 1000)
    assert counts["iteration_tokens_sum"] >= 8 + 6
    assert (counts["prefix_cache_queries_total"], counts["num_preemptions_total"]) == (8, 0)
