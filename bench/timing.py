"""Starts `flotilla serve` and times it with `flotilla bench`."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

BINARY = os.environ.get("FLOTILLA_BIN", "flotilla")


@contextlib.contextmanager
def serve(model: str, flags: str) -> Iterator[str]:
    """Yields the server's URL."""
    command = [BINARY, "serve", model, "--port", "0", "--grpc-port", "0", *flags.split()]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            ready = server.stdout and re.match(r"Flotilla is ready: (\S+)", server.stdout.readline())
            if not ready:
                log.seek(0)
                sys.exit(f"{model} did not start:\n{log.read()}")
            yield ready[1]
        finally:
            server.terminate()


def bench(url: str, *flags: str) -> dict[str, Any]:
    """Each workload's figures, by its name."""
    run = subprocess.run([BINARY, "bench", "--url", url, "--json", *flags], capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr)
    return {summary["name"]: summary for summary in json.loads(run.stdout)["workloads"]}


def bench_requests(url: str, requests: list[tuple[int, int]], runs: int) -> Any:
    """The figures for these greedy requests, as (tokens in, tokens out), sent at once."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump({"given": {"requests": requests}}, file)
        file.flush()
        return bench(url, "--workloads", file.name, "--runs", str(runs))["given"]
