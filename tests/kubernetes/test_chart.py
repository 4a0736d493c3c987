"""What the chart renders, with no cluster."""

import json
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

import kubernetes_validate
import pytest
import yaml

from release import CHART, NAME, ROOT, VALUES, run

SAMPLES = sorted(path.stem for path in VALUES.glob("*.yaml"))


@cache
def render(*arguments: str, release: str = NAME) -> dict[tuple[str, str], Any]:
    """The objects, by kind and name."""
    found = list(filter(None, yaml.safe_load_all(run("helm", "template", release, CHART, *arguments))))
    objects = {(it["kind"], it["metadata"]["name"]): it for it in found}
    assert len(objects) == len(found), "two objects share a name"
    return objects


def sample(name: str) -> dict[tuple[str, str], Any]:
    return render(f"--values={VALUES / name}.yaml")


def pod(objects: dict[tuple[str, str], Any], component: str) -> Any:
    return objects["StatefulSet" if component == "etcd" else "Deployment", f"{NAME}-{component}"]["spec"]["template"]


def container(objects: dict[tuple[str, str], Any], component: str) -> Any:
    return pod(objects, component)["spec"]["containers"][0]


def variables(container: Any) -> dict[str, Any]:
    return {variable["name"]: variable.get("value", variable.get("valueFrom")) for variable in container["env"]}


def pod_specs(objects: dict[tuple[str, str], Any]) -> list[Any]:
    with_pods = [it for (kind, _), it in objects.items() if kind in ("Deployment", "StatefulSet", "Pod")]
    return [it["spec"].get("template", it)["spec"] for it in with_pods]


@pytest.mark.parametrize("name", SAMPLES)
def test_manifests_are_valid_and_pods_are_confined(name: str) -> None:
    run("helm", "lint", "--strict", CHART, f"--values={VALUES / name}.yaml")
    for it in sample(name).values():
        if it["apiVersion"].split("/")[0] not in ("keda.sh", "monitoring.coreos.com"):
            kubernetes_validate.validate(it, "1.34", strict=True)
    for spec in pod_specs(sample(name)):
        assert spec["securityContext"]["runAsNonRoot"] and not spec["enableServiceLinks"]
        for it in spec["containers"]:
            assert it["securityContext"]["readOnlyRootFilesystem"]
            assert not it["securityContext"]["allowPrivilegeEscalation"]
            assert len(variables(it)) == len(it["env"]), "a variable is set twice"
            files = [value for name, value in variables(it).items() if name.endswith("_FILE") and "FLOTILLA" in name]
            mounts = [mount["mountPath"] for mount in it.get("volumeMounts", [])]
            assert all(any(Path(file).is_relative_to(mount) for mount in mounts) for file in files)


def test_every_variable_is_one_that_the_binary_reads() -> None:
    sources = "".join(path.read_text() for crate in ("cli", "kernels") for path in (ROOT / crate).rglob("*.rs"))
    specs = [spec for name in SAMPLES for spec in pod_specs(sample(name))]
    names = {name for spec in specs for name in variables(spec["containers"][0]) if name.startswith("FLOTILLA_")}
    assert len(names) > 25 and not {name for name in names if f'"{name}"' not in sources}


def test_the_chart_has_the_version_of_the_binary() -> None:
    version = yaml.safe_load(Path(CHART, "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (ROOT / "Cargo.toml").read_text()


@pytest.mark.parametrize(("device", "gpus", "surge"), [("cuda", {"nvidia.com/gpu": 1}, 0), ("cpu", None, 1)])
def test_one_value_chooses_the_device(device: str, gpus: Any, surge: int) -> None:
    objects = render("--set=model=org/a", *(["--set=device=cpu"] if device == "cpu" else []))
    worker, spec = container(objects, "worker"), objects["Deployment", "flotilla-worker"]["spec"]
    assert (worker["resources"].get("limits"), variables(worker)["FLOTILLA_DEVICE"]) == (gpus, device)
    assert worker["image"].endswith("-cuda") == (device == "cuda")
    assert not container(objects, "router")["image"].endswith("-cuda")
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": surge, "maxUnavailable": 1 - surge}
    assert "replicas" not in spec, "a rollback would conflict with `kubectl scale`"


def test_a_pool_changes_only_what_it_names() -> None:
    objects = sample("gpu-pools")
    assert ("Deployment", "flotilla-worker") not in objects
    h100, l4, cpu = (container(objects, f"worker-{pool}") for pool in ("h100", "l4", "cpu"))
    assert h100["resources"]["limits"] == {"nvidia.com/gpu": 8, "rdma/ib": 1}
    assert (l4["resources"]["limits"], cpu["resources"].get("limits")) == ({"nvidia.com/gpu": 1}, None)
    assert [port["containerPort"] for port in h100["ports"]] == list(range(7000, 7008))
    assert [it["securityContext"]["capabilities"].get("add") for it in (h100, l4)] == [["IPC_LOCK"], None]
    assert h100["command"][0] in (ROOT / "deploy/Dockerfile").read_text() and l4["command"] == ["flotilla", "worker"]
    assert variables(h100).items() >= {"NCCL_DEBUG": "WARN", "NCCL_IB_HCA": "mlx5"}.items()
    assert "NCCL_IB_HCA" not in variables(l4) and variables(l4)["OTEL_TRACES_SAMPLER_ARG"] == "0.1"
    spec = pod(objects, "worker-h100")["spec"]
    assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["dedicated", "nvidia.com/gpu"]
    assert {"/dev/shm", "/cache", "/etc/nccl"} <= {mount["mountPath"] for mount in h100["volumeMounts"]}
    assert objects["Deployment", "flotilla-worker-h100"]["spec"]["replicas"] == 2


def test_routers_fetch_pictures_only_from_the_listed_hosts() -> None:
    name = "FLOTILLA_ALLOWED_MEDIA_DOMAINS"
    assert name not in variables(container(render(), "router"))
    objects = render("--set=router.allowedMediaDomains={*.example.com,minio:9000}")
    assert variables(container(objects, "router"))[name] == "*.example.com,minio:9000"


def test_a_count_of_zero_is_a_count() -> None:
    assert sample("external-etcd")["Deployment", "flotilla-worker"]["spec"]["replicas"] == 0
    assert render("--set=pools.spare.replicas=0")["Deployment", "flotilla-worker-spare"]["spec"]["replicas"] == 0


def test_models_become_the_lines_of_a_models_file() -> None:
    lines = pod(sample("gpu-pools"), "coordinator")["metadata"]["annotations"]["flotilla/models"].splitlines()
    assert lines[:2] == [
        "--model=Qwen/Qwen3-32B --served-model-name=chat --served-model-name=assistant --max-model-len=1000000"
        " --pool=h100 --pp=2 --tp=8",
        "--model=Qwen/Qwen3-8B --served-model-name=Qwen/Qwen3-8B --no-enable-prefix-caching --enforce-eager"
        " --max-replicas=auto --min-replicas=0 --pool=l4",
    ]


def test_options_for_pictures_and_states_become_flags() -> None:
    model = {"source": "org/a", "encoders": 2, "languageOnly": False, "mediaCacheMemory": "2Gi", "stateCacheMemory": 0}
    objects = render("--set-json", "models=" + json.dumps([{**model, "tower": "whole"}]))
    assert pod(objects, "coordinator")["metadata"]["annotations"]["flotilla/models"].split()[2:] == [
        "--encoders=2",
        "--no-language-only",
        "--media-cache-memory=2Gi",
        "--pool=default",
        "--state-cache-memory=0",
        "--tower=whole",
    ]


def test_adapters_become_flags() -> None:
    model = {"source": "org/a", "lora": {"sql": "org/sql@v2", "chat": "org/chat", "gone": None}, "maxLoraRank": 64}
    words = pod(render("--set-json", f"models={json.dumps([model])}"), "coordinator")["metadata"]["annotations"]
    assert words["flotilla/models"].split()[2:5] == [
        "--lora=chat=org/chat",
        "--lora=sql=org/sql@v2",
        "--max-lora-rank=64",
    ]


def test_a_name_stays_text() -> None:
    name = """it's "$(HOME)" #1: \\"""
    objects = render("--set-json", "models=" + json.dumps([{"source": "org/a", "name": name}]))
    line = pod(objects, "coordinator")["metadata"]["annotations"]["flotilla/models"]
    assert run("sh", "-c", f"printf '%s\\n' {line}").splitlines()[1] == f"--served-model-name={name}"
    assert objects["Pod", "flotilla-test"]["spec"]["containers"][0]["command"][-1] == "--model=" + name.replace(
        "$", "$$"
    )


def test_changing_a_model_replaces_no_router_or_worker() -> None:
    before, after = render("--set=model=org/a"), render("--set=model=org/b")
    changed = [it for it in ("router", "coordinator", "worker", "etcd") if pod(before, it) != pod(after, it)]
    assert changed == ["coordinator"]


def test_a_closed_network_needs_nothing_from_outside() -> None:
    objects = sample("closed-network")
    assert not [name for kind, name in objects if kind == "Secret"]
    for spec in pod_specs(objects):
        assert spec["imagePullSecrets"] == [{"name": "mirror"}]
        assert all(it["image"].startswith("mirror.example/team/") for it in spec["containers"])
    for role in ("router", "coordinator", "worker"):
        assert {"name": "models", "mountPath": "/models", "readOnly": True} in container(objects, role)["volumeMounts"]
        assert variables(container(objects, role))["HF_TOKEN"]["secretKeyRef"] == {"name": "hub", "key": "HF_TOKEN"}


def test_an_external_etcd_replaces_the_charts() -> None:
    objects = sample("external-etcd")
    assert not [name for _, name in objects if "etcd" in name]
    env = variables(container(objects, "worker"))
    assert env["FLOTILLA_ETCD"] == "https://etcd-0.example:2379,https://etcd-1.example:2379"
    volumes = pod(objects, "worker")["spec"]["volumes"]
    secrets = {volume["secret"]["secretName"] for volume in volumes if "secret" in volume}
    assert env["FLOTILLA_ETCD_USER"] == "flotilla" and {"etcd-password", "etcd-ca", "etcd-client"} <= secrets


def test_only_members_reach_the_inner_ports() -> None:
    def callers(objects: dict[tuple[str, str], Any], component: str) -> list[Any]:
        return list(objects["NetworkPolicy", f"flotilla-{component}"]["spec"]["ingress"][0].get("from", []))

    plain = render("--set=model=org/a")
    assert callers(plain, "router") == []
    for component in ("coordinator", "worker", "etcd"):
        [members] = callers(plain, component)
        assert members["podSelector"]["matchLabels"]["app.kubernetes.io/instance"] == NAME
        assert callers(sample("gpu-pools"), component) == [members, {"ipBlock": {"cidr": "10.1.0.0/16"}}]


def test_monitoring_objects_carry_the_shipped_files_and_every_port() -> None:
    objects, files = sample("gpu-pools"), Path(CHART, "files")
    assert objects["PrometheusRule", NAME]["spec"] == yaml.safe_load((files / "alerts.yaml").read_text())
    shipped = {f"flotilla-{path.name}": path.read_text() for path in (files / "dashboards").iterdir()}
    assert shipped and objects["ConfigMap", "flotilla-dashboards"]["data"] == shipped
    monitor = objects["ServiceMonitor", NAME]["spec"]
    services = [it for (kind, _), it in objects.items() if kind == "Service"]
    chosen = [it for it in services if it["metadata"]["labels"].items() >= monitor["selector"]["matchLabels"].items()]
    ports = {port["name"] for service in chosen for port in service["spec"]["ports"]} - {"client", "peer"}
    assert len(chosen) == len(services) - 1 and ports == {endpoint["port"] for endpoint in monitor["endpoints"]}


def test_an_autoscaler_owns_the_count_and_watches_its_pools_models() -> None:
    objects = sample("gpu-pools")
    assert "replicas" not in objects["Deployment", "flotilla-worker-l4"]["spec"]
    waiting = objects["ScaledObject", "flotilla-worker-l4"]["spec"]["triggers"][1]["metadata"]
    assert waiting["query"].startswith("sum(vllm:num_requests_waiting{") and waiting["threshold"] == "8"
    assert waiting["query"].endswith('model_name=~"Qwen/Qwen3-8B"})')
    metric = objects["HorizontalPodAutoscaler", "flotilla-worker-cpu"]["spec"]["metrics"][1]["external"]["metric"]
    assert metric["selector"]["matchExpressions"][0]["values"] == ["small"]


def test_long_release_names_fit_and_stay_apart() -> None:
    pool = f"--set=pools.{'p' * 20}.replicas=1"
    one, other = ({name for _, name in render(pool, release="r" * 52 + end)} for end in "12")
    assert one.isdisjoint(other) and max(map(len, one)) <= 63


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("modle=a", "modle"),
        ("worker.replica=2", "replica"),
        ("pools.big.gpu=8", "gpu"),
        ("pools.H100.gpus=8", "H100"),
        ("device=tpu", "device"),
        ("models[0].name=a", "source"),
        ("model=a,modelOptions.tensorParallel=2", "tensorParallel"),
        ("model=a,modelOptions.gpuMemoryUtilization=90", "gpuMemoryUtilization"),
        ("etcd.replicas=2", "replicas"),
        ("modelOptions.tp=2", "model is not"),
        ("model=a,models[0].source=a", 'two models answer to "a"'),
        ("model=a,pools.x.gpus=1,pools.z.gpus=1", "one of: x, z"),
        ("model=/models/a", "Set modelVolume"),
        ("model=a,modelOptions.dp=2,modelOptions.minReplicas=1", "both dp and"),
        ("model=a,modelOptions.minReplicas=3,modelOptions.maxReplicas=2", "above its maxReplicas"),
        ("etcd.persistence.enabled=false", "needs etcd.replicas=1"),
        ("externalEtcd.endpoints={a},externalEtcd.user=u", "passwordSecret"),
        ("cache.existingClaim=a,cache.hostPath=/b", "only one of cache"),
        ("auth.apiKeys.a=key,auth.existingSecret=b", "only one of auth"),
        ("worker.resources.limits.nvidia\\.com/gpu=4", "Set only gpus"),
        ("worker.rollout.maxSurge=0,worker.rollout.maxUnavailable=0", "no pod could be replaced"),
        ("model=a,worker.autoscaling.enabled=true", "prometheusUrl"),
        ("model=org/a,worker.autoscaling.enabled=true,worker.autoscaling.provider=hpa", "Give the model a name"),
        ("ingress.http.enabled=true,ingress.grpc.enabled=true", "hosts of its own"),
    ],
)
def test_a_mistake_is_refused_by_name(values: str, complaint: str) -> None:
    done = subprocess.run(["helm", "template", NAME, CHART, "--set", values], capture_output=True, text=True)
    assert done.returncode != 0 and complaint in done.stderr, done.stderr
