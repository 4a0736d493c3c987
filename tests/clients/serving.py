"""`flotilla serve`, for as long as a test needs it."""

import json
import os
import subprocess
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/fixtures/checkpoints/qwen3"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Starting may include a download.
PATIENCE_SECONDS = 600


@dataclass
class Server:
    url: str
    model: str

    def post(self, path: str, body: dict[str, Any]) -> Any:
        request = urllib.request.Request(self.url + path, json.dumps(body).encode())
        with urllib.request.urlopen(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)

    def saying(self, text: str) -> dict[str, Any]:
        """The extra field that makes the model answer `text`, and end."""
        return {"forced_token_ids": self.post("/tokenize", {"prompt": text + "<|im_end|>"})["tokens"]}


@contextmanager
def serve(model: str | Path, *flags: str) -> Iterator[Server]:
    command = [os.environ["FLOTILLA_BIN"], "serve", str(model), "--device", "cpu", "--port", "0", "--grpc-port", "0"]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        watchdog.start()
        try:
            line = process.stdout.readline() if process.stdout else ""
            watchdog.cancel()
            assert line.startswith("Flotilla is ready: "), "the server did not start; its log is in the captured stderr"
            yield Server(line.split()[3], str(model))
        finally:
            watchdog.cancel()
            process.kill()
