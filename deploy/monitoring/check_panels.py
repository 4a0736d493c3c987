"""Asks a Prometheus every query of Flotilla's dashboards, and fails if one has no data in the last five minutes."""

import argparse
import json
import math
import re
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parents[2] / "helm/flotilla/files/dashboards"
LOOK_BACK_SECONDS = 300
# What Grafana fills in, with All chosen for each variable.
VARIABLES = {"__rate_interval": "2m", "namespace": ".*", "model": ".*"}


def queries(panels: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for panel in panels:
        yield from queries(panel.get("panels", []))
        for target in panel.get("targets", []):
            expression = re.sub(r"\$(\w+)", lambda variable: VARIABLES[variable[1]], target["expr"])
            yield f"{panel['title']} ({target['refId']})", expression


def complaint(prometheus: str, expression: str) -> str | None:
    """Why Grafana would draw nothing, if it would."""
    now = time.time()
    form = {"query": expression, "start": now - LOOK_BACK_SECONDS, "end": now, "step": 5}
    url = f"{prometheus.rstrip('/')}/api/v1/query_range?{urllib.parse.urlencode(form)}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            result = json.load(response)["data"]["result"]
    except urllib.error.HTTPError as error:
        return f"was refused: {error.read().decode(errors='replace')}"
    except OSError as error:
        return f"could not be asked: {error}"
    has_data = any(math.isfinite(float(value)) for series in result for _, value in series["values"])
    return None if has_data else "has no data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prometheus", help="its URL, such as http://127.0.0.1:9090")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="keep asking for this long")
    parser.add_argument("--dense", action="store_true", help="no model has experts, so leave out their dashboard")
    arguments = parser.parse_args()

    pending = [
        (f"{path.stem}: {name}", expression)
        for path in sorted(FOLDER.glob("*.json"))
        if not (arguments.dense and path.stem == "experts")
        for name, expression in queries(json.loads(path.read_text())["panels"])
    ]
    if not pending:
        sys.exit(f"there are no dashboards in {FOLDER}")
    count, deadline = len(pending), time.monotonic() + arguments.wait
    while failures := {query: why for query in pending if (why := complaint(arguments.prometheus, query[1]))}:
        if time.monotonic() >= deadline:
            sys.exit("\n".join(f"{name} {why}\n    {expression}" for (name, expression), why in failures.items()))
        pending = list(failures)
        time.sleep(1)
    print(f"all {count} queries have data")


if __name__ == "__main__":
    main()
