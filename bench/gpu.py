"""Time one shape on the GPU, with random weights and the settings that vLLM was timed with."""

import argparse
import contextlib
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from timing import bench, serve

MEMORY = "--max-model-len 9216 --gpu-memory-utilization 0.92"
SETTINGS = f"--load-format dummy {MEMORY}"
FILTERS = '{"top_p": 0.9, "top_k": 50, "repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.2}'
COUNTERS = ("experts_used", "expert_layer_passes", "accepted_draft_tokens", "draft_tokens")


@contextlib.contextmanager
def busy_shares() -> Iterator[list[float]]:
    """Afterwards, the driver's samples of the share of time in which a kernel ran."""
    # A sample looks back up to a second, so the last workload would pass for the start of this one.
    time.sleep(1)
    samples: list[float] = []
    command = "nvidia-smi --id=0 --query-gpu=utilization.gpu --format=csv,noheader,nounits --loop-ms=100"
    with subprocess.Popen(command.split(), stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += [int(line) / 100 for line in sampler.communicate()[0].split()]


def totals(url: str) -> list[float]:
    with urllib.request.urlopen(f"{url}/metrics") as response:
        text = response.read().decode()
    return [sum(map(float, re.findall(rf"(?m)^flotilla_{name}_total{{.*}} (\S+)", text))) for name in COUNTERS]


def report(url: str, workload: str, flags: list[str]) -> None:
    before = totals(url)
    with busy_shares() as samples:
        figures = bench(url, "--vocab-size", "128000", "--workload", workload, *flags)[workload]
    used, steps, accepted, drafted = (after - earlier for after, earlier in zip(totals(url), before, strict=True))
    runs = ", ".join(f"{wall:.1f}" for wall in figures["runs_wall_ms"])
    line = f"{workload}: {figures['output_tokens_per_second']:.1f} tokens/s, {figures['wall_ms']:.1f} ms (of {runs})"
    if workload == "mixed":
        # A sample covers the moments before it, so those at either end also cover time outside the runs.
        busy = [index for index, share in enumerate(samples) if share > 0]
        line += f"; GPU idle {1 - statistics.mean(samples[busy[0] + 3 : busy[-1] - 3]):.1%}"
    if steps:
        line += f"; {used / steps:.0f} distinct experts"
    if drafted:
        line += f"; {accepted:.0f} of {drafted:.0f} draft tokens accepted"
    print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help="a folder in bench/shapes")
    parser.add_argument("--serve", default="", help="further flags for `flotilla serve`")
    parser.add_argument("--workloads", default="single,batch32,mixed,prefill")
    parser.add_argument("--filters", action="store_true", help="then time `mixed` with top-p, top-k and penalties")
    args, bench_flags = parser.parse_known_args()
    print(args.shape, args.serve, flush=True)
    with serve(str(Path(__file__).parent / "shapes" / args.shape), f"{SETTINGS} {args.serve}") as url:
        for workload in args.workloads.split(","):
            report(url, workload, bench_flags)
        if args.filters:
            report(url, "mixed", [*bench_flags, "--warmup-runs", "0", "--extra-body", FILTERS])
