"""A real Prometheus that finds a release's pods with the scrape config of deploy/."""

import json
import os
import socket
import subprocess
import tempfile
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from release import ROOT, Release, fetch, run


@contextmanager
def prometheus(release: Release) -> Iterator[str]:
    """Gives its URL."""
    with tempfile.TemporaryDirectory() as folder:
        kubeconfig, config = Path(folder, "kubeconfig"), Path(folder, "prometheus.yaml")
        kubeconfig.write_text(run("kubectl", "config", "view", "--minify", "--flatten"))
        from_outside = f"kubeconfig_file: {kubeconfig}\n        namespaces: {{names: [{release.namespace}]}}\n        "
        scrapes = (ROOT / "deploy/prometheus-kubernetes.yaml").read_text()
        config.write_text(
            "global: {scrape_interval: 5s}\n" + scrapes.replace("selectors:", from_outside + "selectors:")
        )
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = [f"--config.file={config}", f"--web.listen-address={address}", "--log.level=error"]
        with subprocess.Popen(["prometheus", *flags], cwd=folder, env={**os.environ, "GOMAXPROCS": "1"}) as process:
            try:
                yield f"http://{address}"
            finally:
                process.kill()


def query(url: str, expression: str) -> list[Any]:
    return list(
        json.loads(fetch(f"{url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))["data"]["result"]
    )
