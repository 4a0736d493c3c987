"""The Compose files and the Dockerfile's inputs, with no Docker engine."""

import json
import re
import shutil
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import pytest

from release import ROOT, run

DEPLOY = ROOT / "deploy"


def services(*files: str) -> Any:
    flags = [f"--file={DEPLOY / file}" for file in files]
    return json.loads(run("docker-compose", *flags, "config", "--format=json"))["services"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_compose_names_only_what_exists(device: str) -> None:
    found = services("compose.yaml", *(["compose.cuda.yaml"] if device == "cuda" else []))
    assert set(found) == {"router", "coordinator", "worker", "etcd", "prometheus", "grafana"}
    assert found["worker"]["build"]["target"] == device and f"--device={device}" in found["worker"]["command"]
    for service in found.values():
        assert all(Path(it["source"]).exists() for it in service["volumes"] if it["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        if build := service.get("build"):
            assert f" AS {build['target']}\n" in Path(build["context"], build["dockerfile"]).read_text()


def test_prometheus_loads_what_compose_mounts(tmp_path: Path) -> None:
    for volume in services("compose.yaml")["prometheus"]["volumes"]:
        if volume["type"] == "bind":
            shutil.copy(volume["source"], tmp_path / Path(volume["target"]).name)
    # The services' names mean nothing here, so Prometheus is given none to look up.
    config = tmp_path / "prometheus.yml"
    config.write_text(config.read_text().replace("dns_sd_configs: [", "dns_sd_configs: [] #"))
    assert (tmp_path / "alerts.yaml").exists() and "rule_files: [alerts.yaml]" in config.read_text()
    command = ["timeout", "60", "prometheus", "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        is_ready = any("Server is ready" in line for line in process.stderr or [])
        process.terminate()
    assert is_ready


def test_the_build_context_has_all_that_the_build_reads() -> None:
    kept = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert all((ROOT / path).exists() for path in kept)
    members = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["members"]
    assert all(member in kept or f"{member}/Cargo.toml" in kept for member in members)
    # Tests are not built, and may include what they like.
    sources = [path for member in members if member in kept for path in (ROOT / member).rglob("*.rs")]
    built = {path: path.read_text().split("#[cfg(test)]\nmod tests {")[0] for path in sources}
    names = [(path, name) for path, text in built.items() for name in re.findall(r'include_\w+!\("([^"]+)"', text)]
    included = {(path.parent / name).resolve() for path, name in names}
    assert included and not [file for file in included if not any(file.is_relative_to(ROOT / it) for it in kept)]
