"""Requests as people send them, and as they should not."""

import json
import subprocess
import sys

import pytest

from tests.server.serving import serving
from tests.server.watching import connect, content, generate, metrics, post, read, refusal, until_idle

BODY = {"prompt": "Crème brûlée, 鬱蒼 🦩", "max_length": 5}
TEXT = json.dumps(BODY, ensure_ascii=False, indent=2)
LIMIT = 4 * 2**20


@pytest.fixture(scope="module")
def server(tiny_llama):
    with serving(tiny_llama) as server:
        yield server


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain", "application/json"])
@pytest.mark.parametrize(
    "data",
    [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), f"{TEXT}\n".replace("\n", "\r\n").encode()],
    ids=["plain", "bom", "utf16", "crlf"],
)
def test_a_body_means_the_same_however_it_was_saved_and_labelled(server, data, kind):
    response = server.client.post("/generate", content=data, headers={"Content-Type": kind} if kind else {})
    assert content(response.json()) == content(generate(server, **BODY))
    assert response.json()["usage"]["prompt_tokens"] == len(BODY["prompt"].encode())


def test_a_whole_number_may_be_written_with_a_point(server):
    assert content(generate(server, **BODY | {"max_length": 5.0})) == content(generate(server, **BODY))
    assert refusal(server.client.post("/generate", json=BODY | {"max_length": 5.5}))["param"] == "max_length"


def test_a_chunked_body_may_split_a_character(server):
    response = server.client.post("/generate", content=(bytes([byte]) for byte in TEXT.encode()))
    assert content(response.json()) == content(generate(server, **BODY))


def test_an_offer_of_http2_does_not_lose_the_body(server):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    status, text = read(post(server, BODY, headers=offer))
    assert (status, content(json.loads(text))) == (200, content(generate(server, **BODY)))


BROKEN = [
    (b"", None, "The body must be an object."),
    (b"null", None, "The body must be an object."),
    (b"[1]", None, "The body must be an object."),
    (b"{}", "prompt", "prompt: is required."),
    (b'{"prompt": "a",\n}', None, "line 2, column 1"),
    (b"prompt=a", None, "is not JSON"),
    (b'{"prompt": "caf\xe9"}', None, "not UTF-8 at byte 15"),
    (b'{"prompt": "a", "prompt": "b"}', None, "'prompt' twice"),
    (rb'{"prompt": "a\ud800"}', "prompt", r"lone surrogate, '\ud800'"),
    (b'{"prompt": "\xed\xa0\x80"}', "prompt", "lone surrogate"),
    (rb'{"prompt": "a", "\udfff": 1}', None, "lone surrogate"),
    (rb'{"\udfff": 1, "\udfff": 1}', None, "twice"),
    (rb'{"prompt": "a", "stop": ["b", "\udc00"]}', "stop", "stop[1]: holds a lone surrogate"),
    (b'{"prompt": "a", "temperature": NaN}', "temperature", "finite"),
    (b'{"prompt": "a", "top_p": -Infinity}', "top_p", "finite"),
    (b'{"prompt": "a", "seed": 1e999}', "seed", "finite"),
    (b'{"prompt": "a", "temperature": 1%b}' % (b"0" * 400), "temperature", "finite"),
    (b'{"prompt": "a", "seed": 1%b}' % (b"0" * 30), "seed", "must be from"),
    (b'{"prompt": [1%b]}' % (b"0" * 400), "prompt", "token ids"),
    (b'{"prompt": "a", "seed": %b}' % (b"9" * 5000), None, "too large"),
    (b'{"prompt": %b}' % (b"[" * 128 + b"]" * 128), "prompt", "128 levels"),
    (json.dumps({"prompt": "a", "logit_bias": dict.fromkeys(range(8193))}).encode(), "logit_bias", "8,192"),
    (b"[" * 100_000, None, "128 levels"),
    (b'{"prompt": "a", "stop": [%b""]}' % (b'"",' * 100_000), "stop", "100,000"),
    (b'{"prompt": "a", "stop": [%b1]}' % (b"1," * 500_000), "stop", "stop[0]: must be text."),
]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
@pytest.mark.parametrize(("data", "param", "words"), BROKEN, ids=range(len(BROKEN)))
def test_a_broken_body_gets_a_400_that_says_what_is_wrong(server, path, data, param, words):
    error = refusal(server.client.post(path, content=data))
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": ["a", [1, None]]}, "prompt[1][1]: must be an integer."),
        ({"stream_options": {"include_usage": "yes"}}, "stream_options.include_usage: must be true or false."),
        ({"stream_options": {"usage": True}}, "stream_options.usage: is not a field of this route."),
        ({"response_format": {}}, "response_format.type: is required."),
        ({"response_format": {"type": "xml"}}, "response_format.type: must be 'text', "),
    ],
)
def test_an_error_inside_a_field_names_its_path(server, fields, message):
    error = refusal(server.client.post("/v1/completions", json={"prompt": "a"} | fields))
    assert error["message"].startswith(message)
    assert [error["param"]] == list(fields)


def test_a_body_may_be_as_large_as_the_limit_and_no_larger(server):
    data = TEXT.encode().ljust(LIMIT)
    assert server.client.post("/generate", content=data).status_code == 200
    for over in (data + b" ", iter([data, b" "])):
        assert "4,194,304" in refusal(server.client.post("/generate", content=over), 413)["message"]


def test_a_body_declared_too_large_is_refused_unread(server):
    status, _ = read(connect(server, b"POST /generate HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"))
    assert status == 413


def test_a_chunked_body_is_refused_before_it_ends(server):
    head = b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n" % (2 * LIMIT)
    assert read(connect(server, head + b" " * (LIMIT + 1)))[0] == 413


@pytest.mark.parametrize(
    ("data", "status"),
    [(b"\x16\x03\x01 hello", 400), (b"GET / HTTP/1.1\r\nA: " + b"a" * 2**16, 431)],
    ids=["tls", "long"],
)
def test_a_broken_head_gets_our_error_shape(server, data, status):
    got, text = read(connect(server, data))
    assert (got, json.loads(text)["error"]["type"]) == (status, "invalid_request_error")


def test_an_unknown_route_or_method_gets_our_error_shape(server):
    assert refusal(server.client.post("/nowhere", json={}), 404)["code"] == "not_found"
    response = server.client.get("/generate")
    refusal(response, 405)
    assert response.headers["allow"] == "POST"


def test_requests_generated_from_our_own_openapi_document_never_get_a_500(server, tmp_path):
    options = "--seed 1 --max-examples 25 --phases examples,fuzzing --generation-database none --no-color"
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
    result = subprocess.run([*command, *options.split()], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    until_idle(server)
    counts = metrics(server)
    assert counts["request_failure_total:invalid_request"] > 25
    assert counts["request_failure_total:internal_error"] == counts["request_failure_total:generation_failed"] == 0
