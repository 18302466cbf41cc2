"""A page on another site cannot use a server that only loopback guards."""

import pytest

from tests.server.serving import serving, unstarted
from tests.server.watching import refusal
from tokenloom.errors import StartupError
from tokenloom.server.errors import HttpError

BODY = {"prompt": "a", "max_length": 1}
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def server(tiny_llama):
    names = ["LLM.example", "https://typed.example:8443/v1", "*.tunnel.example", "bücher.example"]
    with serving(tiny_llama, {"allowed_host": names, "cors_origin": [PAGE]}) as server:
        yield server


def ask(server, **headers):
    return server.client.post("/generate", json=BODY, headers=headers)


def answers(listening, name, arrived_at="127.0.0.1", **settings):
    """Whether a server that listens on this address takes a connection to `arrived_at` that gives this Host."""
    sites = unstarted(**settings).sites
    sites.address = listening
    try:
        sites.check({"method": "GET", "server": (arrived_at, 8000)}, {"host": name})
    except HttpError:
        return False
    return True


def test_by_default_a_name_that_was_pointed_at_loopback_is_refused_on_every_route(tiny_llama):
    with serving(tiny_llama) as server:
        host = f"rebound.example:{server.port}"
        error = refusal(ask(server, Host=host, Origin=f"http://{host}"), 403)
        assert "--allowed-host" in error["message"] and "rebound.example" in error["message"]
        paths = server.client.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path, methods in paths.items() for method in methods]
        for method, path in [("get", "/"), *routes]:
            assert server.client.request(method, path, headers={"Host": host}).status_code == 403, path
        assert ask(server, Origin=server.url).status_code == 200


def test_loopbacks_names_and_the_allowed_ones_are_answered_however_they_are_spelt(server):
    own = ["localhost", "LocalHost.:1", "app.localhost", "127.0.0.2:80", "[::1]:8000", "[::ffff:127.0.0.1]"]
    for host in [*own, "llm.example:443", "typed.example", "a.tunnel.example", "xn--bcher-kva.example"]:
        assert ask(server, Host=host, Origin=f"http://{host}").status_code == 200, host


def test_a_name_that_only_looks_like_one_of_those_is_refused(server):
    for host in ["localhost.a.example", "127.0.0.1.a.example", "notlocalhost", "a.llm.example", "10.0.0.1", "[::1"]:
        assert refusal(ask(server, Host=host), 403)["code"] == "forbidden", host


def test_behind_a_proxy_that_rewrites_host_the_origin_gives_another_site_away(server):
    for origin in ("http://rebound.example", "http://10.0.0.1", "null"):
        assert "--cors-origin" in refusal(ask(server, Origin=origin), 403)["message"]
    for origin in (PAGE, "https://llm.example", "vscode-webview://1a2b"):
        assert ask(server, Origin=origin).status_code == 200


def test_a_server_with_keys_or_on_another_address_answers_to_any_name():
    assert not answers("::1", "tokenloom:8000")
    assert answers("127.0.0.1", "tokenloom:8000", api_key="key")
    assert answers("0.0.0.0", "tokenloom:8000")  # a port-forward or a sidecar arrives by loopback
    assert answers("127.0.1.1", "desk:8000", host="desk")


def test_a_container_reaches_a_server_on_its_hosts_loopback():
    assert all(answers("127.0.0.1", f"{name}:8000") for name in ("host.docker.internal", "host.containers.internal"))
    assert answers("127.0.0.1", "0.0.0.0:8000") and not answers("127.0.0.1", "host.docker.internal.a.example")


def test_naming_hosts_guards_a_container_too_which_is_still_found_by_its_address():
    container = {"arrived_at": "172.18.0.3", "allowed_host": "tokenloom"}
    assert all(answers("0.0.0.0", host, **container) for host in ("tokenloom:8000", "172.18.0.3:8000", "localhost"))
    assert not answers("0.0.0.0", "rebound.example:8000", **container)


def test_behind_another_servers_socket_the_address_that_was_called_decides():
    assert not answers(None, "rebound.example")
    assert answers(None, "llm.example", arrived_at="10.0.0.7")


@pytest.mark.parametrize("name", ["", "two names", "http://"])
def test_an_allowed_host_that_is_no_name_stops_the_start(name):
    with pytest.raises(StartupError, match="--allowed-host"):
        unstarted(allowed_host=[name])
