"""One release of the chart, in a namespace of its own, as an operator sees it."""

import json
import secrets
import subprocess
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CHART = str(ROOT / "helm/flotilla")
VALUES = Path(__file__).parent / "values"
NAME = "flotilla"
PATIENCE_SECONDS = 600


def run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_SECONDS + 30)
    assert done.returncode == 0, f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def eventually(what: str, condition: Callable[[], Any], interval: float = 1) -> Any:
    """The first true value of the condition."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(interval)
    return outcome


def fetch(url: str) -> str:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as response:
        return str(response.read().decode())


def in_url(address: str) -> str:
    return f"[{address}]" if ":" in address else address


class Release:
    def __init__(self) -> None:
        self.namespace = f"flotilla-test-{secrets.token_hex(3)}"
        run("kubectl", "create", "namespace", self.namespace)

    def kubectl(self, *arguments: str, stdin: str = "") -> str:
        return run("kubectl", "--namespace", self.namespace, *arguments, stdin=stdin)

    def helm(self, verb: str, *arguments: str) -> str:
        return run("helm", verb, NAME, *arguments, "--namespace", self.namespace, f"--timeout={PATIENCE_SECONDS}s")

    def get(self, *arguments: str) -> Any:
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def pods(self, *components: str) -> list[Any]:
        return list(self.get("pods", f"--selector=app.kubernetes.io/component in ({','.join(components)})")["items"])

    def status(self) -> Any:
        """That of `flotilla status`, as the chart's notes say to get it."""
        return json.loads(self.kubectl("exec", f"deploy/{NAME}-coordinator", "--", "flotilla", "status", "--json"))

    def await_settled(self, workers: int, models: set[str]) -> Any:
        """Waits until no pod is coming or going, and each worker serves one of the models. Returns the status."""

        def settled() -> Any:
            pods = self.pods("router", "coordinator", "worker")
            if len(pods) != 4 + workers or not all(map(is_ready, pods)):
                return None
            status = self.status()
            serving = [replica for replica in status["replicas"] if replica["state"] == "serving"]
            at_work = sorted(worker for replica in serving for worker in replica["workers"])
            names = sorted(pod["metadata"]["name"] for pod in pods if "-worker-" in pod["metadata"]["name"])
            served, listed = {it["model"] for it in serving}, {model["name"] for model in status["models"]}
            return status if at_work == names and served == listed == models else None

        return eventually(f"{workers} workers serve {sorted(models)}", settled)

    def secrets(self) -> dict[str, Any]:
        found = self.get("secrets", f"--selector=app.kubernetes.io/instance={NAME}")["items"]
        return {secret["metadata"]["name"]: secret["data"] for secret in found}

    def router_total(self, metric: str) -> float:
        """The sum of a series over the routers that run now."""
        pages = [fetch(f"http://{in_url(pod['status']['podIP'])}:8000/metrics") for pod in self.pods("router")]
        lines = [line for page in pages for line in page.splitlines() if line.startswith(metric + "{")]
        return sum(float(line.split()[-1]) for line in lines)

    def describe(self) -> None:
        """Prints what may explain a failure."""
        logs = ["logs", f"--selector=app.kubernetes.io/instance={NAME}", "--prefix", "--tail=40", "--ignore-errors"]
        for arguments in [["get", "pods,pvc", "--output=wide"], ["get", "events", "--sort-by=.lastTimestamp"], logs]:
            subprocess.run(["kubectl", "--namespace", self.namespace, *arguments], timeout=120)

    def remove(self) -> None:
        run("kubectl", "delete", "namespace", self.namespace, "--wait=false")


def is_ready(pod: Any) -> bool:
    conditions = {condition["type"]: condition["status"] for condition in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
