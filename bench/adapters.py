"""Time `batch32` on the GPU with its requests spread over random LoRA adapters, and on the same server without them."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from gpu import SETTINGS
from timing import bench, serve
from weights import projections, write_random


def write_adapter(folder: Path, config: dict[str, Any], rank: int, seed: int) -> None:
    shapes = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{side}.weight": shape
        for layer in range(config["num_hidden_layers"])
        for module, (outputs, inputs) in projections(config).items()
        for side, shape in [("A", (rank, inputs)), ("B", (outputs, rank))]
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    write_random(folder / "adapter_model.safetensors", shapes, seed)


def rate(url: str, workload: str, flags: list[str]) -> float:
    return float(bench(url, "--workload", workload, *flags)[workload]["output_tokens_per_second"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="llama-3.1-8b", help="a dense shape in bench/shapes")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--serve", default="", help="further flags for `flotilla serve`")
    parser.add_argument("--workloads", default="batch32")
    args, bench_flags = parser.parse_known_args()
    shape = Path(__file__).parent / "shapes" / args.shape
    config = json.loads((shape / "config.json").read_text())
    names = [f"adapter-{number}" for number in range(args.adapters)]
    bench_flags = ["--vocab-size", str(min(128_000, config["vocab_size"])), *bench_flags]
    with tempfile.TemporaryDirectory() as scratch:
        for seed, name in enumerate(names):
            write_adapter(Path(scratch, name), config, args.rank, seed)
        listed = " ".join(f"--lora {name}={scratch}/{name}" for name in names)
        with serve(str(shape), f"{SETTINGS} {listed} {args.serve}") as url:
            for workload in args.workloads.split(","):
                base = rate(url, workload, bench_flags)
                adapted = rate(url, workload, [*bench_flags, "--spread", ",".join(names)])
                print(
                    f"{workload}: {base:.1f} tokens/s without adapters, {adapted:.1f} with {args.adapters} of rank "
                    f"{args.rank}: {base / adapted - 1:.1%} more time, {1 - adapted / base:.1%} fewer tokens/s",
                    flush=True,
                )
