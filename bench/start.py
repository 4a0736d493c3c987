"""Time a Llama's first token from the start of `flotilla serve`, with its safetensors in the page cache."""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from gpu import MEMORY
from timing import serve
from weights import projections, write_random


def write_checkpoint(shape: Path, folder: Path) -> None:
    config = json.loads((shape / "config.json").read_text())
    table, norm = (config["vocab_size"], config["hidden_size"]), (config["hidden_size"],)
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": table, "lm_head": table, "model.norm": norm}
    for layer in range(config["num_hidden_layers"]):
        modules = {**projections(config), "input_layernorm": norm, "post_attention_layernorm": norm}
        shapes |= {f"model.layers.{layer}.{module}": size for module, size in modules.items()}
    shutil.copy(shape / "config.json", folder)
    write_random(folder / "model.safetensors", {f"{name}.weight": size for name, size in shapes.items()}, seed=0)


def descendants(process: int) -> list[int]:
    children = list(map(int, subprocess.run(["pgrep", "-P", str(process)], capture_output=True).stdout.split()))
    return children + [further for child in children for further in descendants(child)]


def resident_bytes(process: int) -> int:
    """Apart from mapped files, where the kernel tells them apart."""
    sizes = dict(re.findall(r"(?m)^(\w+):\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()))
    return 1024 * (int(sizes["VmRSS"]) - int(sizes.get("RssFile", 0)))


def report(folder: str, flags: str, cache: str) -> None:
    body = json.dumps({"prompt": [1, 2, 3], "max_tokens": 1}).encode()
    began = time.perf_counter()
    with serve(folder, f"{MEMORY} {flags}") as url:
        request = urllib.request.Request(f"{url}/v1/completions", body, {"content-type": "application/json"})
        with urllib.request.urlopen(request) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 1
        seconds, resident = time.perf_counter() - began, max(map(resident_bytes, descendants(os.getpid())))
    print(f"{cache} kernel cache: first token after {seconds:.2f} s, {resident / 1e9:.2f} GB resident", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b", help="a Llama in bench/shapes")
    parser.add_argument("--serve", default="", help="further flags for `flotilla serve`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as kernels:
        write_checkpoint(Path(__file__).parent / "shapes" / args.shape, Path(folder))
        os.environ["FLOTILLA_KERNEL_CACHE"] = kernels
        for cache in ("empty", "warm"):
            report(folder, args.serve, cache)
