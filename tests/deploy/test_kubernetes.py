from dataclasses import replace

import kubernetes_validate
import pytest
import yaml
from cloudcoil.models.keda.v1alpha1 import ScaledObject

from tests.commands import ROOT, run
from tests.deploy.settings import settings_from
from tests.server.serving import serving
from tokenloom.cli import _parser
from tokenloom.runtime.catalog import Catalog


@pytest.fixture(scope="module", params=["cpu", "gpu"])
def objects(request):
    built = run("kustomize", "build", ROOT / "deploy/kubernetes" / request.param)
    return {each["kind"]: each for each in yaml.safe_load_all(built)}


@pytest.fixture
def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("version", ["1.32", "1.37"])
def test_every_object_fits_its_schema_with_no_unknown_field(objects, version):
    for kind, each in objects.items():
        if kind == "ScaledObject":
            ScaledObject.model_validate(each, extra="forbid")
        else:
            kubernetes_validate.validate(each, version, strict=True)


def test_the_objects_refer_to_each_other(objects, pod):
    deployment = objects["Deployment"]
    template, (container,) = deployment["spec"]["template"]["metadata"], pod["containers"]
    (port,) = container["ports"]
    assert objects["Service"]["spec"]["selector"] == template["labels"]
    assert objects["Service"]["spec"]["ports"][0]["targetPort"] == port["name"]
    assert objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == template["labels"]
    assert objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == deployment["metadata"]["name"]
    assert container["envFrom"] == [{"configMapRef": {"name": objects["ConfigMap"]["metadata"]["name"]}}]
    assert template["annotations"]["prometheus.io/port"] == str(port["containerPort"])
    for trigger in objects["ScaledObject"]["spec"]["triggers"]:
        assert f'namespace="{deployment["metadata"]["namespace"]}"' in trigger["metadata"]["query"]


def test_the_grace_period_covers_draining_and_scaling_starts_before_the_batch_is_full(objects, pod):
    engine, server = settings_from(objects["ConfigMap"]["data"])
    pause = pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod["terminationGracePeriodSeconds"] > pause + server.shutdown_grace + 5
    running = next(each for each in objects["ScaledObject"]["spec"]["triggers"] if each["name"] == "running")
    assert engine.max_running / 2 < int(running["metadata"]["threshold"]) < engine.max_running


def test_the_pod_is_locked_down_and_needs_its_key(pod):
    (container,) = pod["containers"]
    assert pod["securityContext"]["runAsNonRoot"] and pod["securityContext"]["seccompProfile"]
    assert f"USER {pod['securityContext']['runAsUser']}:" in (ROOT / "Dockerfile").read_text()
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert pod["automountServiceAccountToken"] is False and pod["enableServiceLinks"] is False
    key = next(variable for variable in container["env"] if variable["name"] == "TOKENLOOM_API_KEY")
    assert not key["valueFrom"]["secretKeyRef"].get("optional")


def test_the_embeddings_overlay_and_the_batch_job_fit_their_schemas_and_the_command_line():
    built = run("kustomize", "build", ROOT / "deploy/kubernetes/embeddings")
    job = yaml.safe_load((ROOT / "deploy/kubernetes/batch/job.yaml").read_text())
    objects = {each["kind"]: each for each in [*yaml.safe_load_all(built), job]}
    for each in objects.values():
        kubernetes_validate.validate(each, "1.32", strict=True)
    assert objects["Namespace"]["metadata"]["name"] == objects["Deployment"]["metadata"]["namespace"] != "tokenloom"
    assert "MiniLM" in settings_from(objects["ConfigMap"]["data"])[0].model
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert str(_parser().parse_args(container["args"]).output.parent) == container["volumeMounts"][0]["mountPath"]


def test_probes_and_scrapes_pass_without_the_key(pod, tiny_llama):
    probes = [pod["containers"][0][f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    with serving(tiny_llama, {"api_key": "sesame"}) as server:
        assert server.client.get("/info").status_code == 401
        for path in [probe["httpGet"]["path"] for probe in probes] + ["/metrics"]:
            assert server.client.get(path).status_code == 200


def test_the_overlay_for_many_models_offers_those_of_its_file_and_no_other(tmp_path):
    built = list(yaml.safe_load_all(run("kustomize", "build", ROOT / "deploy/kubernetes/many-models")))
    maps = {each["metadata"]["name"]: each["data"] for each in built if each["kind"] == "ConfigMap"}
    (deployment,) = [each for each in built if each["kind"] == "Deployment"]
    kubernetes_validate.validate(deployment, "1.32", strict=True)
    pod = deployment["spec"]["template"]["spec"]
    (container,), volumes = pod["containers"], {each["name"]: each for each in pod["volumes"]}
    variables = maps[container["envFrom"][0]["configMapRef"]["name"]]
    engine, server = settings_from(variables)
    folder, _, name = server.models_file.rpartition("/")
    (volume,) = [volumes[each["name"]] for each in container["volumeMounts"] if each["mountPath"] == folder]
    (tmp_path / name).write_text(maps[volume["configMap"]["name"]][name])
    catalog = Catalog(engine, replace(server, models_file=str(tmp_path / name)))
    assert [offer.name for offer in catalog.offers] == ["chat", "embed", "rerank"] and not variables["TOKENLOOM_MODEL"]
