"""The alert rules, the dashboard and the autoscaler's queries, against a real Prometheus that scrapes a real server."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.commands import ROOT, client_for, free_port, run, running, wait_for
from tests.server.serving import serving

MONITORING = ROOT / "deploy/monitoring"
RULE_TESTS = Path(__file__).with_name("alerts.test.yaml")
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
SCALER = yaml.safe_load((ROOT / "deploy/kubernetes/autoscaling/scaled-object.yaml").read_text())
GRAPHS = [target["expr"].replace("$__rate_interval", "1m") for panel in PANELS for target in panel["targets"]]
TRIGGERS = [trigger["metadata"]["query"] for trigger in SCALER["spec"]["triggers"]]


def query(prometheus, expression):
    response = prometheus.get("/api/v1/query", params={"query": expression})
    return response.raise_for_status().json()["data"]["result"]


@pytest.fixture(scope="module", params=["one model", "two models"])
def prometheus(request, tiny_llama, tmp_path_factory):
    """Runs on the shipped configuration but for its target and its pace, and has seen some traffic."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    models = [tiny_llama, f"{tiny_llama}/."] if request.param == "two models" else tiny_llama
    with serving(models, {"api_key": "sesame"}) as server, client_for(port) as client:
        server.client.headers["Authorization"] = "Bearer sesame"
        config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
        config["global"] |= {"scrape_interval": "250ms", "evaluation_interval": "250ms"}
        target = {"targets": [f"127.0.0.1:{server.port}"], "labels": {"namespace": "tokenloom"}}
        config["scrape_configs"][0]["static_configs"] = [target]
        del config["scrape_configs"][0]["dns_sd_configs"]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(MONITORING / "alerts.yaml", folder)
        with running("prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data",
                     f"--web.listen-address=127.0.0.1:{port}", cwd=folder) as process:  # fmt: skip
            wait_for(lambda: client.get("/-/ready").is_success and query(client, "up == 1"), process)
            for _ in range(3):
                server.client.post("/generate", json={"prompt": "a" * 200, "max_length": 8, "eos": []})
            wait_for(lambda: query(client, "tokenloom_generation_tokens_total == 24"), process)
            yield client


def test_promtool_accepts_the_configuration_and_its_rules():
    assert f"{len(RULES)} rules found" in run("promtool", "check", "config", MONITORING / "prometheus.yaml")


def test_each_alert_fires_when_it_should_and_only_then():
    run("promtool", "test", "rules", RULE_TESTS)
    cases = [case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == {rule["alert"] for rule in RULES}


def test_every_query_names_only_series_that_the_server_exports(prometheus):
    absent = {"model_name"} if len(query(prometheus, "tokenloom_model_loaded")) == 1 else set()
    for expression in GRAPHS + TRIGGERS + [rule["expr"] for rule in RULES]:
        selectors = re.findall(r"\b(?:tokenloom_\w+|up)\b(?:\{.*?\})?", expression)
        assert selectors, expression
        labels = set()
        for selector in selectors:
            series = query(prometheus, selector)
            assert series, selector
            labels |= {label for each in series for label in each["metric"]}
            for label, choices in re.findall(r'(\w+)=~"(.*?)"', selector):
                assert {each["metric"][label] for each in series} == set(choices.split("|"))
        assert set(re.findall(r"by \((\w+)\)", expression)) <= labels | absent, expression


def test_every_graph_and_trigger_gets_a_number(prometheus):
    for expression in GRAPHS + TRIGGERS:
        values = [float(series["value"][1]) for series in query(prometheus, expression)]
        assert values and all(map(math.isfinite, values)), expression
    (replicas,) = [expression for expression in GRAPHS if expression.startswith("count(")]
    assert query(prometheus, replicas)[0]["value"][1] == "1"


def test_every_rule_evaluates_and_none_fires_on_a_healthy_server(prometheus):
    (group,) = prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert [(rule["name"], rule["health"]) for rule in group["rules"]] == [(rule["alert"], "ok") for rule in RULES]
    assert [rule["alert"] for rule in RULES if query(prometheus, rule["expr"])] == []
