"""Time SmolLM2 on the CPU: against llama-bench, against the memory's bandwidth, and as a pipeline."""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from timing import bench_requests, serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_BYTES = 2 * 134_515_008
PROMPT, OUTPUT, RUNS = 512, 128, 3
# Its steps are next to nothing, so what a further stage adds is the way there.
TINY = {"model_type": "llama", "num_hidden_layers": 4, "num_attention_heads": 1, "vocab_size": 512}
TINY_WIDTHS = {"hidden_size": 16, "intermediate_size": 16}


def read_bandwidth(threads: int) -> float:
    """Bytes a second, in the best of five passes over 1 GiB."""
    parts = np.array_split(np.ones(1 << 30, np.uint8), threads)

    def seconds() -> float:
        began = time.perf_counter()
        list(pool.map(np.max, parts))
        return time.perf_counter() - began

    with ThreadPoolExecutor(threads) as pool:
        return (1 << 30) / min(seconds() for _ in range(5))


def llama_bench(file: Path, threads: int) -> tuple[float, float]:
    """Tokens a second of prefill, and of decoding."""
    flags = f"-p {PROMPT} -n {OUTPUT} -r {RUNS} -t {threads} -o json".split()
    report = subprocess.check_output(["llama-bench", "-m", file, *flags], stderr=subprocess.DEVNULL)
    prefill, decode = json.loads(report)
    return prefill["avg_ts"], decode["avg_ts"]


def against_llama_bench(file: Path, threads: int) -> None:
    with serve(MODEL, f"--device cpu --threads {threads}") as url:
        prefill = PROMPT / bench_requests(url, [(PROMPT, 1)], RUNS)["wall_ms"] * 1000
        decode = bench_requests(url, [(1, OUTPUT)], RUNS)["output_tokens_per_second"]
    (their_prefill, their_decode), bandwidth = llama_bench(file, threads), read_bandwidth(threads)
    print(f"prefill: {prefill:.0f} tokens/s; llama-bench {their_prefill:.0f}")
    print(f"decode: {decode:.1f} tokens/s; llama-bench {their_decode:.1f}")
    print(f"decode reads {decode * WEIGHT_BYTES / bandwidth:.0%} of {bandwidth / 1e9:.1f} GB/s")


def pipeline() -> None:
    def throughput(stages: int) -> float:
        with serve(MODEL, f"--device cpu --threads 1 --pp {stages} --max-num-batched-tokens 32") as url:
            return bench_requests(url, [(4, 12)] * 96, 1)["output_tokens_per_second"]

    one, two = throughput(1), throughput(2)
    print(f"two stages of one thread: {two:.0f} tokens/s, {two / one:.2f} times one stage's {one:.0f}")


def cost_of_a_stage() -> None:
    def microseconds(folder: str, stages: int) -> float:
        with serve(folder, f"--device cpu --threads 1 --pp {stages} --load-format dummy") as url:
            return 1e6 / bench_requests(url, [(1, 500)], 5)["output_tokens_per_second"]

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(TINY | TINY_WIDTHS))
        two, four = microseconds(folder, 2), microseconds(folder, 4)
    print(f"a step of a tiny model: {two:.0f} µs in two stages, {four:.0f} in four: {(four - two) / 2:.0f} µs a stage")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", type=Path, help="the same model in float16, for llama-bench")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    against_llama_bench(args.gguf, args.threads)
    pipeline()
    cost_of_a_stage()
