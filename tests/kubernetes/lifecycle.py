"""A release's life on a real cluster, from `helm install` to `helm uninstall`. Arguments go to `helm install`."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from load import GrpcClient, HttpClient, Load, assert_recorded_answer
from release import CHART, NAME, ROOT, VALUES, Release, eventually, run
from scraping import prometheus, query

MODEL, ADDED = "smol", "added"
WORKERS = f"deploy/{NAME}-worker"
RESUMES = "flotilla_router_resumes_total"
CUSTOM_RESOURCE = re.compile(r"^apiVersion: (keda\.sh|monitoring\.coreos\.com)/", re.MULTILINE)


@contextmanager
def step(title: str, load: Load | None = None) -> Iterator[None]:
    """Under load, a step begins with streams in flight, and ends when all that it may have touched are answered."""
    if load:
        load.await_in_flight()
        load.take_longest_pause()
    print(f"{title} ...", end=" ", flush=True)
    start = time.monotonic()
    yield
    if load:
        load.await_answers()
    pause = f"; the longest wait for a token was {load.take_longest_pause():.1f} s" if load else ""
    print(f"ok, in {time.monotonic() - start:.0f} s{pause}", flush=True)


def dry_run_other_values(release: Release) -> None:
    for values in sorted(VALUES.glob("*.yaml")):
        manifests = run("helm", "template", values.stem, CHART, f"-f{values}", f"-n{release.namespace}", "--skip-tests")
        built_in = [manifest for manifest in manifests.split("\n---\n") if not CUSTOM_RESOURCE.search(manifest)]
        release.kubectl("apply", "--server-side", "--dry-run=server", "--filename=-", stdin="\n---\n".join(built_in))


def scale(release: Release, load: Load, workers: int) -> None:
    with step(f"kubectl scale to {workers}", load):
        release.kubectl("scale", WORKERS, f"--replicas={workers}")
        release.await_settled(workers, {MODEL})


def force_delete_a_busy_worker(release: Release, load: Load) -> None:
    resumes = release.router_total(RESUMES)
    # The pod may happen to be between answers when it goes. That shows nothing, so another is tried.
    for _ in range(3):
        victim = max(release.status()["replicas"], key=lambda replica: replica["sequences"] or 0)["workers"][0]
        with step(f"force-delete {victim}", load):
            release.kubectl("delete", "pod", victim, "--force", "--grace-period=0")
            release.await_settled(2, {MODEL})
        if resumed := release.router_total(RESUMES) - resumes:
            print(f"  {resumed:.0f} streams resumed on another replica")
            return
    raise AssertionError("no stream was resumed")


def check_scrapes(release: Release, url: str) -> None:
    pods = {pod["metadata"]["name"] for pod in release.pods("router", "coordinator", "worker", "etcd")}
    eventually("every pod is scraped", lambda: pods <= {up["metric"]["pod"] for up in query(url, "up == 1")})
    checker = str(ROOT / "deploy/monitoring/check_panels.py")
    print(run(sys.executable, checker, url, "--wait=120", "--dense").strip(), end="; ")

    values = f"model={MODEL},worker.autoscaling.enabled=true,worker.autoscaling.prometheusUrl={url}"
    scaler = run("helm", "template", NAME, CHART, f"-n{release.namespace}", f"--set={values}")
    running, waiting = map(json.loads, re.findall(r"^ +query: (.*)$", scaler, re.MULTILINE))
    assert len(query(url, waiting)) == 1, waiting
    eventually("the autoscaler sees the load", lambda: query(url, f"{running} > 0"))


@contextmanager
def replacing_every_pod(release: Release, models: set[str]) -> Iterator[None]:
    roles = ("router", "coordinator", "worker")
    old, secrets = {pod["metadata"]["name"] for pod in release.pods(*roles)}, release.secrets()
    yield
    release.await_settled(2, models)
    assert old.isdisjoint(pod["metadata"]["name"] for pod in release.pods(*roles)), "a pod was not replaced"
    assert release.get(WORKERS)["spec"]["replicas"] == 2, "the scaled count was lost"
    assert len(secrets) == 4 and release.secrets() == secrets, "a Secret changed"
    first, second = sorted((pod["metadata"] for pod in release.pods("worker")), key=lambda it: it["creationTimestamp"])
    loads = [json.loads(line) for line in release.kubectl("logs", first["name"]).splitlines() if "loaded the" in line]
    assert loads and loads[0]["timestamp"] < second["creationTimestamp"], "the rollout did not wait for a replica"


def live(release: Release, arguments: list[str]) -> None:
    with step("helm install"):
        release.helm("install", CHART, f"--values={VALUES / 'lifecycle.yaml'}", *arguments, "--wait")
        source = release.await_settled(1, {MODEL})["models"][0]["source"]
    host = release.get("service", NAME)["spec"]["clusterIP"]
    with step("helm test, and the recorded answer by HTTP and gRPC"):
        release.helm("test")
        assert_recorded_answer(HttpClient(host).stream(MODEL))
        assert_recorded_answer(GrpcClient(host).stream(MODEL))

    load = Load(host, MODEL)
    with prometheus(release) as url:
        scale(release, load, 3)
        scale(release, load, 2)
        force_delete_a_busy_worker(release, load)
        with step("Prometheus"):
            check_scrapes(release, url)

    added = json.dumps([{"source": source, "name": ADDED, "maxModelLen": 512, "kvPages": 64}])
    with step("helm upgrade, with new pods and another model", load), replacing_every_pod(release, {MODEL, ADDED}):
        changes = ["--set=podAnnotations.revision=2", f"--set-json=models={added}"]
        release.helm("upgrade", CHART, "--reuse-values", *changes, "--wait")
    assert_recorded_answer(HttpClient(host).stream(ADDED))
    with step("helm rollback, which removes that model", load), replacing_every_pod(release, {MODEL}):
        release.helm("rollback", "1", "--wait")
    print(f"{load.stop()} streamed answers, each the recorded one, and no failed request")

    pods = release.get("pods")["items"]
    restarted = [pod["metadata"]["name"] for pod in pods if pod["status"]["containerStatuses"][0]["restartCount"]]
    assert not restarted, f"these have crashed: {restarted}"
    with step("helm uninstall"):
        release.helm("uninstall")
        eventually("no pod or claim is left", lambda: not release.get("pods,pvc")["items"])


def main() -> None:
    release = Release()
    try:
        with step("the API server's dry run of other values"):
            dry_run_other_values(release)
        live(release, sys.argv[1:])
    except BaseException:
        print("FAILED", flush=True)
        release.describe()
        raise
    finally:
        release.remove()


if __name__ == "__main__":
    main()
