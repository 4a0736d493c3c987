"""What `flotilla plan` says of a shard's memory, against the card's own count. Nothing else may be using the card."""

import contextlib
import json
import subprocess
import time

import pytest

from conftest import SHAPES
from server import BINARY, Server

FLAGS = "--load-format dummy --max-model-len 32768 --max-num-seqs 256 --gpu-memory-utilization 0.5"
SHALLOW, DEEP = 2, 8
PAGE_TOKENS = 16
MIB = 1 << 20
RELEASE_SECONDS = 20


def card_bytes(device, field):
    query = [f"--id={device.removeprefix('cuda:')}", f"--query-gpu=memory.{field}", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(["nvidia-smi", *query])) * MIB


def plan(folder, device):
    command = [BINARY, "plan", folder, "--workers", f"{card_bytes(device, 'total') // MIB}MiB", "--json"]
    (replica,) = json.loads(subprocess.check_output(command + FLAGS.split()))["replicas"]
    return replica


@contextlib.contextmanager
def serving(folder, device, flags):
    """Also waits until the card has its memory back."""
    before = card_bytes(device, "used")
    server = Server(folder, device, f"{FLAGS} {flags}")
    try:
        server.await_ready()
        yield server
    finally:
        server.stop()
    deadline = time.monotonic() + RELEASE_SECONDS
    while card_bytes(device, "used") > before + 64 * MIB:
        assert time.monotonic() < deadline, "the card's memory was not released"
        time.sleep(0.1)


@pytest.mark.parametrize(
    "source", [SHAPES[0] / "qwen3-30b-a3b", SHAPES[1] / "deepseek-v3-wide"], ids=lambda source: source.name
)
def test_the_plan_is_within_5_percent(source, tmp_path, pytestconfig):
    device = pytestconfig.getoption("device")
    if device == "cpu":
        pytest.skip("it measures a GPU")
    config = json.loads((source / "config.json").read_text())

    # The difference between two depths leaves out what the driver and the buffers take.
    planned, used = {}, {}
    for layers in (SHALLOW, DEEP):
        (tmp_path / "config.json").write_text(json.dumps({**config, "num_hidden_layers": layers}))
        planned[layers] = plan(tmp_path, device)["stages"][0]["weight_bytes"]
        with serving(tmp_path, device, "--kv-pages 64"):
            used[layers] = card_bytes(device, "used")
    weights = (planned[DEEP] - planned[SHALLOW], used[DEEP] - used[SHALLOW])

    # The pool gets what weights and buffers leave, so its size checks the estimate of both.
    with serving(tmp_path, device, "") as server:
        tokens = (plan(tmp_path, device)["kv_tokens"], PAGE_TOKENS * server.metric("flotilla_kv_pages"))

    print(f"planned and measured: bytes of {DEEP - SHALLOW} layers {weights}, tokens of KV {tokens}")
    print(f"{DEEP} layers: {planned[DEEP]} bytes of weights planned, {used[DEEP]} used with driver and buffers")
    assert weights[0] == pytest.approx(weights[1], rel=0.05)
    assert tokens[0] == pytest.approx(tokens[1], rel=0.05)
