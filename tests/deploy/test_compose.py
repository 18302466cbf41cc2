import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from tests.commands import ROOT, run
from tests.deploy.image import Builder
from tests.deploy.settings import settings_from
from tokenloom.runtime.catalog import Catalog
from tokenloom.server.errors import HttpError
from tokenloom.server.sites import Sites

COMMAND = ["docker-compose", "-f", ROOT / "deploy/compose/compose.yaml"]
GPU = ["-f", ROOT / "deploy/compose/compose.gpu.yaml"]


def services(*files, **variables):
    variables |= {"PATH": os.environ["PATH"], "GRAFANA_PASSWORD": "sesame"}
    return json.loads(run(*COMMAND, *files, "config", "--format=json", env=variables))["services"]


@pytest.mark.parametrize(("files", "target"), [([], "cpu"), (GPU, "cuda")])
def test_the_server_is_built_from_a_real_target_and_gets_time_to_drain(files, target):
    server = services(*files, TOKENLOOM_API_KEY="key")["tokenloom"]
    assert (server["build"]["context"], server["build"]["target"]) == (str(ROOT), target)
    assert target in Builder(None, {}).steps
    assert ("deploy" in server) == (target == "cuda")
    _, config = settings_from({name: value for name, value in server["environment"].items() if value})
    assert config.api_key == ("key",)
    assert int(server["stop_grace_period"].removesuffix("s")) > config.shutdown_grace + 5


def test_every_port_is_on_loopback_and_every_mounted_file_exists():
    for service in services("--profile=search").values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(volume["source"]).is_file() for volume in service["volumes"] if volume["type"] == "bind")


def test_the_services_find_each_other_and_their_files():
    stack = services()

    def address(name):
        return f"{name}:{stack[name]['ports'][0]['target']}"

    def mounted(name, folder):
        """The first file that a service sees under a folder."""
        volume = next(volume for volume in stack[name]["volumes"] if volume["target"].startswith(folder))
        return yaml.safe_load(Path(volume["source"]).read_text())

    prometheus = mounted("prometheus", "/etc/prometheus/prometheus.yml")
    assert prometheus["scrape_configs"][0]["static_configs"] == [{"targets": [address("tokenloom")]}]
    assert mounted("prometheus", f"/etc/prometheus/{prometheus['rule_files'][0]}")["groups"]
    (source,) = mounted("grafana", "/etc/grafana/provisioning/datasources/")["datasources"]
    assert source["url"] == f"http://{address('prometheus')}"
    assert source["jsonData"]["timeInterval"] == prometheus["global"]["scrape_interval"]
    (provider,) = mounted("grafana", "/etc/grafana/provisioning/dashboards/")["providers"]
    assert mounted("grafana", provider["options"]["path"])["panels"]


def test_the_search_profile_adds_two_servers_with_the_same_keys_and_none_of_the_chat_models_settings():
    stack = services("--profile=search", TOKENLOOM_API_KEY="one,two", TOKENLOOM_LORA="a=b", RERANK_MODEL="mine")
    (found,) = yaml.safe_load((ROOT / "deploy/monitoring/prometheus.yaml").read_text())["scrape_configs"]
    names = found["dns_sd_configs"][0]["names"]
    assert set(names) == stack.keys() - services().keys()
    assert stack["reranker"]["command"] == ["serve", "mine"]
    for name in names:
        engine, config = settings_from({name: value for name, value in stack[name]["environment"].items() if value})
        assert (config.api_key, engine.lora) == (("one", "two"), ())
    assert len({service["ports"][0]["published"] for service in stack.values()}) == len(stack)


@pytest.mark.parametrize("more", [{}, {"TOKENLOOM_ALLOWED_HOST": "llm.example"}])
def test_with_no_key_each_server_answers_the_host_and_prometheus_and_no_other_site(more):
    stack, scope = services("--profile=search", **more), {"method": "GET", "server": ("172.18.0.3", 8000)}
    for name in ("tokenloom", "embeddings", "reranker"):
        _, config = settings_from({name: value for name, value in stack[name]["environment"].items() if value})
        sites = Sites(config, keyed=False)
        sites.address = "0.0.0.0"
        for host in ("localhost", "127.0.0.1", name, "172.18.0.3", *more.values()):
            sites.check(scope, {"host": f"{host}:8000"})
        with pytest.raises(HttpError):
            sites.check(scope, {"host": "rebound.example:8000"})


def test_grafana_has_no_default_password():
    result = subprocess.run([*COMMAND, "config"], env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert result.returncode != 0 and "GRAFANA_PASSWORD" in result.stderr


def test_one_server_offers_the_three_models_of_the_mounted_file():
    server = services("-f", ROOT / "deploy/compose/compose.models.yaml", TOKENLOOM_IDLE_UNLOAD="60")["tokenloom"]
    engine, config = settings_from({name: value for name, value in server["environment"].items() if value})
    mounts = {volume["target"]: volume["source"] for volume in server["volumes"]}
    catalog = Catalog(engine, replace(config, models_file=mounts[config.models_file]))
    assert [offer.name for offer in catalog.offers] == ["chat", "embed", "rerank"]
    assert "/cache" in mounts and config.idle_unload == 60
