"""Each key's limits, and its usage in the metrics."""

import time
from unittest import mock

import pytest

from tests.server.serving import serving
from tests.server.watching import braked, metrics, post, read, refusal, until
from tokenloom.config import ServerConfig
from tokenloom.errors import OverloadedError, StartupError
from tokenloom.server.access import Key, Keys

TEN = {"prompt": "abcd", "max_length": 6, "eos": []}
KEYS = {"api_key": "secret-ada,secret-bob"}


def ask(server, name, body=TEN, path="/generate"):
    return server.client.post(path, json=body, headers={"Authorization": f"Bearer secret-{name}"})


def test_a_key_with_its_most_requests_open_gets_429_and_other_keys_do_not(tiny_llama):
    with serving(tiny_llama, KEYS | {"key_max_requests": 2}) as server:
        with braked(server):
            held = [post(server, TEN, headers=f"x-api-key: secret-{name}\r\n") for name in ("ada", "ada", "bob")]
            until(lambda: len(server.service.jobs) == 3)
            for response in (ask(server, "ada"), ask(server, "ada", {"prompt": "a"}, "/tokenize")):
                assert (refusal(response, 429)["code"], response.headers["retry-after"]) == ("rate_limit_exceeded", "1")
            assert ask(server, "bob", {"prompt": "a"}, "/tokenize").status_code == 200
            assert metrics(server)["key_requests_open:flag:1"] == 2
        assert [read(connection)[0] for connection in held] == [200] * 3
        assert ask(server, "ada").status_code == 200


def test_a_key_past_its_tokens_gets_429_and_the_metrics_show_usage_without_the_key(tiny_llama):
    with serving(tiny_llama, KEYS | {"key_tokens_per_minute": 25}) as server:
        *served, refused = [ask(server, "ada") for _ in range(4)]
        assert [response.status_code for response in served] == [200] * 3
        assert "30 tokens" in refusal(refused, 429)["message"] and 1 <= int(refused.headers["retry-after"]) <= 60
        body = {"prompt": "abc", "n": 2, "max_tokens": 4, "ignore_eos": True}
        usage = ask(server, "bob", body, "/v1/completions").json()["usage"]
        counts, names = metrics(server), ("requests", "rate_limited", "prompt_tokens", "generation_tokens")
        assert [counts[f"key_{name}_total:flag:1"] for name in names] == [4, 1, 12, 18]
        assert [counts[f"key_{name}_total:flag:2"] for name in names[2:]] == [3, usage["completion_tokens"]]
        assert "secret" not in server.client.get("/metrics").text


def test_retry_after_is_when_enough_tokens_have_left_the_minute():
    key = Key("flag:1", ServerConfig(key_tokens_per_minute=100))
    for second, tokens in [(1000, 10), (1020, 60), (1030, 50)]:
        key.charge(second, tokens, 0)
    with mock.patch.object(time, "monotonic", return_value=1040.5), pytest.raises(OverloadedError) as raised:
        key.check_tokens()
    assert raised.value.retry_after == 40
    with mock.patch.object(time, "monotonic", return_value=1079.5), pytest.raises(OverloadedError):
        key.check_tokens()
    with mock.patch.object(time, "monotonic", return_value=1080.5):
        key.check_tokens()


def test_a_key_is_labelled_by_its_place_and_a_limit_with_no_key_stops_the_start(tmp_path):
    (tmp_path / "keys").write_text("# retired\nb\n\nc\na\n")
    keys = Keys(ServerConfig(api_key="a", api_key_file=str(tmp_path / "keys")))
    assert [key.label for key in keys] == ["flag:1", "file:2", "file:4"]
    with pytest.raises(StartupError, match="--key-max-requests"):
        Keys(ServerConfig(key_max_requests=1))
