"""The manifests, held against Kubernetes' schemas and against the services' own settings."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from shoal.cli.commands.services import SERVICES
from shoal.cli.input.settings_flags import variable_name
from shoal.v1 import cluster_pb2, inference_pb2

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "deploy/kubernetes"
OVERLAY = ROOT / "deploy/kubernetes-embedder"
KUSTOMIZATIONS = {
    each: yaml.safe_load((each / "kustomization.yaml").read_text()) for each in (FOLDER, OVERLAY)
}
KUSTOMIZATION = KUSTOMIZATIONS[FOLDER]
OBJECTS = [
    each
    for folder, kustomization in KUSTOMIZATIONS.items()
    for name in kustomization["resources"]
    if (folder / name).is_file()
    for each in yaml.safe_load_all((folder / name).read_text())
]
PODS = {name: name for name in SERVICES} | {"embedder": "worker"}  # with the service that each runs
SHARED = dict(each.split("=", 1) for each in KUSTOMIZATION["configMapGenerator"][0]["literals"])
COMPONENT = "app.kubernetes.io/component"


def of_kind(*kinds):
    return {each["metadata"]["name"]: each["spec"] for each in OBJECTS if each["kind"] in kinds}


def pod(service):
    return of_kind("Deployment", "StatefulSet")[f"shoal-{service}"]["template"]["spec"]


def variables(service):
    """A value that Kubernetes fills in gets a stand-in."""
    own = {each["name"]: each.get("value", "10.0.0.1") for each in pod(service)["containers"][0]["env"]}
    return SHARED | {name: re.sub(r"\$\((\w+)\)", lambda it: own[it[1]], own[name]) for name in own}


def settings(service):
    given, values = variables(service), {}
    for field in fields(SERVICES[PODS[service]]):
        if (value := given.get(variable_name(field.name))) is not None:
            values[field.name] = float(value) if "least" in field.metadata else value
    return SERVICES[PODS[service]](**values)


def port(address):
    return int(address.rpartition(":")[2])


def test_every_file_is_used():
    for folder, kustomization in KUSTOMIZATIONS.items():
        used = {"kustomization.yaml", *kustomization["resources"]} - {f"../{FOLDER.name}"}
        assert {each.name for each in folder.iterdir()} == used


@pytest.mark.parametrize("manifest", OBJECTS, ids=lambda it: f"{it['kind']}/{it['metadata']['name']}")
def test_the_schemas_accept_it(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)


def test_every_variable_is_a_setting():
    known = {name: {variable_name(each.name) for each in fields(kind)} for name, kind in SERVICES.items()}
    assert SHARED.keys() <= set().union(*known.values())
    for service, command in PODS.items():
        own = {name for name in variables(service) if name.startswith("SHOAL_")} - SHARED.keys()
        assert own <= known[command]
        assert pod(service)["enableServiceLinks"] is False


@pytest.mark.parametrize("service", PODS)
def test_a_service_accepts_its_settings_and_has_time_to_drain(service):
    chosen, [container] = settings(service), pod(service)["containers"]
    assert container["args"] == [PODS[service]]
    assert not chosen.trust_network
    delay = container.get("lifecycle", {}).get("preStop", {}).get("sleep", {}).get("seconds", 0)
    assert pod(service)["terminationGracePeriodSeconds"] > delay + chosen.drain_timeout
    keys = [each for each in container["env"] if each["name"].endswith("_KEY")]
    assert all("secretKeyRef" in each["valueFrom"] for each in keys)
    assert not any(name.endswith("_KEY") for name in SHARED)


@pytest.mark.parametrize(
    ("service", "listen", "protos"),
    [
        ("tokenizer", "listen", inference_pb2),
        ("scheduler", "scheduler_listen", cluster_pb2),
        ("worker", "worker_listen", cluster_pb2),
        ("embedder", "worker_listen", cluster_pb2),
    ],
)
def test_ports_and_probes_are_where_the_service_listens(service, listen, protos):
    chosen, [container] = vars(settings(service)), pod(service)["containers"]
    listening = {port(address) for name, address in chosen.items() if name.endswith("listen")}
    assert {each["containerPort"] for each in container["ports"]} == listening
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert container[probe]["grpc"]["port"] == port(chosen[listen])
    names = {each.full_name for each in protos.DESCRIPTOR.services_by_name.values()}
    assert container["readinessProbe"]["grpc"]["service"] in names


def test_the_services_can_reach_each_other_and_strangers_cannot():
    def callers(service, address):
        rules = of_kind("NetworkPolicy")[f"shoal-{service}"]["ingress"]
        [rule] = [each for each in rules if {"port": port(address)} in each["ports"]]
        return {each["podSelector"]["matchLabels"][COMPONENT] for each in rule["from"]}

    worker, listen = settings("worker"), settings("scheduler").scheduler_listen
    name = worker.scheduler.partition(":")[0]
    assert of_kind("Service")[name]["selector"] == {COMPONENT: "scheduler"}
    assert port(worker.scheduler) == port(listen)
    assert port(worker.advertise) == port(worker.worker_listen)
    assert callers("scheduler", listen) == {"tokenizer", "worker"}
    assert callers("worker", worker.worker_listen) == {"scheduler"}


def test_the_embedder_and_the_scheduler_can_reach_each_other():
    def callers(labels, address):
        return [
            peer["podSelector"]["matchLabels"]
            for policy in of_kind("NetworkPolicy").values()
            if policy["podSelector"]["matchLabels"] == labels
            for rule in policy["ingress"]
            if {"port": port(address)} in rule["ports"]
            for peer in rule["from"]
        ]

    embedder, scheduler = settings("embedder"), {COMPONENT: "scheduler"}
    component = {
        COMPONENT: of_kind("Deployment")["shoal-embedder"]["template"]["metadata"]["labels"][COMPONENT]
    }
    assert component in callers(scheduler, embedder.scheduler)
    assert callers(component, embedder.advertise) == [scheduler]


def test_no_deployment_or_budget_selects_anothers_pods():
    deployments = of_kind("Deployment")
    for name, chooser in [*deployments.items(), *of_kind("PodDisruptionBudget").items()]:
        wanted = chooser["selector"]["matchLabels"].items()
        labels = {other: each["template"]["metadata"]["labels"] for other, each in deployments.items()}
        assert [other for other, each in labels.items() if wanted <= each.items()] == [name]


def test_each_pool_scales_on_its_own_requests():
    pool, scaler = settings("embedder").pool, of_kind("HorizontalPodAutoscaler")["shoal-embedder"]
    assert scaler["scaleTargetRef"]["name"] == "shoal-embedder"
    assert scaler["metrics"][0]["object"]["metric"]["selector"] == {"matchLabels": {"model": pool}}
    [patch] = KUSTOMIZATIONS[OVERLAY]["patches"]
    [change] = yaml.safe_load(patch["patch"])
    assert (patch["target"]["name"], change["path"]) == (
        "shoal-worker",
        "/spec/metrics/0/object/metric/selector",
    )
    assert change["value"] == {"matchExpressions": [{"key": "model", "operator": "NotIn", "values": [pool]}]}


@pytest.mark.skipif(
    not shutil.which("kubectl"), reason="kubectl builds the overlay, and needs no cluster for it"
)
def test_the_overlay_builds_into_valid_objects_that_share_the_settings():
    built = list(yaml.safe_load_all(subprocess.check_output(["kubectl", "kustomize", OVERLAY])))
    for each in built:
        kubernetes_validate.validate(each, kubernetes_validate.latest_version(), strict=True)
    named = {(each["kind"], each["metadata"]["name"]): each for each in built}
    [container] = named["Deployment", "shoal-embedder"]["spec"]["template"]["spec"]["containers"]
    assert ("ConfigMap", container["envFrom"][0]["configMapRef"]["name"]) in named
    assert container["image"].startswith("registry.example.com/")


def test_there_is_one_scheduler_and_its_state_is_on_a_volume():
    scheduler = of_kind("StatefulSet")["shoal-scheduler"]
    [claim], [mount] = scheduler["volumeClaimTemplates"], pod("scheduler")["containers"][0]["volumeMounts"]
    assert scheduler["replicas"] == 1
    assert mount == {"name": claim["metadata"]["name"], "mountPath": settings("scheduler").state_dir}


def test_a_worker_has_as_much_shared_memory_for_nccl_as_under_compose():
    mounts = {each["mountPath"]: each["name"] for each in pod("worker")["containers"][0]["volumeMounts"]}
    [volume] = [each["emptyDir"] for each in pod("worker")["volumes"] if each["name"] == mounts["/dev/shm"]]
    composed = yaml.safe_load((ROOT / "deploy/compose.gpu.yml").read_text())["services"]["worker"]
    assert volume == {"medium": "Memory", "sizeLimit": composed["shm_size"].replace("gb", "Gi")}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it runs in the worker's image")
def test_the_gpu_image_finds_a_driver_where_gke_mounts_it(tmp_path):
    stage = (ROOT / "deploy/Dockerfile").read_text().partition(" AS gpu-worker")[2]
    image = dict(re.findall(r"\b(\w*PATH)=(\S+)", stage))
    assert "/usr/local/nvidia/bin" in image["PATH"].split(":")
    assert "LD_LIBRARY_PATH" not in variables("worker")  # It would replace the image's.

    (mounted := tmp_path / "usr/local/nvidia/lib64").mkdir(parents=True)
    compiler = ["cc", "-shared", "-x", "c", "-", "-o", mounted / "libcuda.so.1"]
    subprocess.run(compiler, input=b"int mounted_by_gke;", check=True)
    program = """
import ctypes
from triton.backends.nvidia.driver import libcuda_dirs
assert ctypes.CDLL("libcuda.so.1").mounted_by_gke and libcuda_dirs()
"""
    folders = ":".join(f"{tmp_path}{each}" for each in image["LD_LIBRARY_PATH"].split(":"))
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"LD_LIBRARY_PATH": folders}, check=True)
