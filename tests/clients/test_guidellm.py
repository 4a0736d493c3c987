"""`guidellm` on synthetic prompts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from serving import PATIENCE_SECONDS, Server

REQUESTS, PROMPT_TOKENS, OUTPUT_TOKENS = 6, 24, 8


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_benchmark(smollm2: Server, route: str, tmp_path: Path) -> None:
    report = tmp_path / "report.json"
    command = [
        *(str(Path(sys.executable).with_name("guidellm")), "run"),
        *("--backend", f"kind=openai_http,target={smollm2.url},request_format={route}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", f"kind=max_requests,count={REQUESTS}"),
        *("--data", f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}"),
        *("--output", f"kind=json,path={report}"),
    ]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=PATIENCE_SECONDS)
    (benchmark,) = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"]) == (REQUESTS, [])
    for request in requests["successful"]:
        assert request["output_tokens"] == OUTPUT_TOKENS and request["prompt_tokens"] >= PROMPT_TOKENS
        assert request["time_to_first_token_ms"] > 0
