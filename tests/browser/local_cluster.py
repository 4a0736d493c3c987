"""A cluster of real processes on loopback, and a checkpoint that says nothing but markup."""

import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures/checkpoints"
MARKUP = '<img src="x" onerror="document.title=1"><script>document.title=2</script>&amp;é'
PATIENCE_SECONDS = 120


def write_checkpoint(folder: Path, answer_tokens: int, fixture: str = "qwen2") -> Path:
    """Four layers for random weights. Each token is MARKUP and a number, and none ends an answer."""
    folder.mkdir()
    config = json.loads((FIXTURES / fixture / "config.json").read_text())
    config.pop("layer_types", None)
    config |= {"num_hidden_layers": 4, "max_position_embeddings": 131072, "eos_token_id": None}
    vocabulary = {f"{MARKUP}{index};": index for index in range(config["vocab_size"])}
    files = {
        "config.json": config,
        "generation_config.json": {"max_new_tokens": answer_tokens},
        "tokenizer_config.json": {"chat_template": "{% for message in messages %}{{ message.role }} {% endfor %}"},
        "tokenizer.json": {
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": f"{MARKUP}0;"},
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "decoder": {"type": "Fuse"},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


class LocalCluster:
    """etcd, and whichever roles are started. Their logs go to `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: dict[str, subprocess.Popen[str]] = {}
        with socket.create_server(("127.0.0.1", 0)) as client, socket.create_server(("127.0.0.1", 0)) as peer:
            self.etcd, peers = (f"http://127.0.0.1:{held.getsockname()[1]}" for held in (client, peer))
        self.spawn(
            "etcd",
            *("etcd", "--data-dir", str(folder / "etcd"), "--initial-cluster", f"default={peers}"),
            *("--listen-client-urls", self.etcd, "--advertise-client-urls", self.etcd),
            *("--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers),
        )

    def await_etcd(self) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while subprocess.run(self.command("status"), capture_output=True).returncode != 0:
            assert time.monotonic() < deadline, (self.folder / "etcd.log").read_text()
            time.sleep(0.1)

    def spawn(self, name: str, *command: str) -> subprocess.Popen[str]:
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        return self.processes[name]

    def command(self, *arguments: str) -> list[str]:
        return [os.environ["FLOTILLA_BIN"], *arguments, "--etcd", self.etcd]

    def start(self, name: str, *arguments: str) -> str:
        """Returns the role's URL, once it listens."""
        output = self.spawn(name, *self.command(*arguments)).stdout
        line = output.readline() if output else ""
        assert " is listening: " in line, (self.folder / f"{name}.log").read_text()
        return line.split(" is listening: ")[1].split()[0]

    def start_router(self, name: str, *flags: str) -> str:
        return self.start(name, "router", "--port", "0", "--grpc-port", "0", *flags)

    def start_worker(self, name: str, *flags: str) -> None:
        self.start(name, "worker", "--name", name, "--device", "cpu", "--threads", "1", *flags)

    def operate(self, *arguments: str) -> None:
        subprocess.run(self.command(*arguments), check=True, timeout=PATIENCE_SECONDS)

    def kill(self, name: str) -> None:
        process = self.processes.pop(name)
        process.kill()
        process.communicate()

    def close(self) -> None:
        for name in list(self.processes):
            self.kill(name)
        shutil.rmtree(self.folder / "etcd", ignore_errors=True)
