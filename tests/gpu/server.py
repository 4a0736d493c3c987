"""`flotilla serve` on a folder, driven with token ids and pictures."""

import contextlib
import os
import re
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import requests

from answers import Answers, Turn

START_SECONDS = 180
REQUEST_SECONDS = 180
REPORT_SECONDS = 10
TOP = 5
TOWER_METRICS = ("flotilla_tower_seconds_count", "flotilla_tower_seconds_sum")
BINARY = os.environ.get("FLOTILLA_BIN", "flotilla")
LONG_PROMPT = 8_192
# The rest of the GPU is for `transformers`.
FLAGS = "--max-model-len 9216 --max-num-seqs 256 --gpu-memory-utilization 0.25"


class Server:
    def __init__(self, folder, device, flags):
        command = [BINARY, "serve", folder, "--device", device, "--port", "0", "--grpc-port", "0", *flags.split()]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = None

    def await_ready(self):
        watchdog = threading.Timer(START_SECONDS, self.process.kill)
        watchdog.start()
        line = self.process.stdout.readline()
        watchdog.cancel()
        ready = re.match(r"Flotilla is ready: (\S+)", line)
        assert ready, f"the server printed {line!r}; its log is in the captured stderr"
        self.url = ready[1]

    def stop(self):
        self.process.kill()
        self.process.communicate()

    def metric(self, name):
        return int(self._metrics(name)[0])

    def _metrics(self, *names: str) -> list[float]:
        text = requests.get(f"{self.url}/metrics", timeout=REQUEST_SECONDS).text
        return [sum(map(float, re.findall(rf"^{name}(?:\{{.*\}})? (\S+)", text, re.MULTILINE))) for name in names]

    def force(self, turns: list[Turn]) -> Answers:
        """Sends them all at once."""

        def send(turn: Turn) -> list[Any]:
            options = {"forced_token_ids": turn.continuation} | ({"model": turn.model} if turn.model else {})
            choices = self._complete(turn.prompts, max_tokens=len(turn.continuation), logprobs=TOP, **options)
            assert [choice["token_ids"] for choice in choices] == [turn.continuation] * len(turn.prompts)
            return [_best(entry) for choice in choices for entry in choice["logprobs"]["top_logprobs"]]

        before = self.metric("flotilla_steps_total")
        with ThreadPoolExecutor(len(turns)) as pool:
            best = [row for rows in pool.map(send, turns) for row in rows]
        sequences = [prompt + turn.continuation for turn in turns for prompt in turn.prompts]
        starts = [len(prompt) for turn in turns for prompt in turn.prompts]
        return Answers(sequences, starts, best, self.metric("flotilla_steps_total") - before)

    def score(self, prompt: list[int]) -> Answers:
        """For every position of the prompt but the first."""
        (choice,) = self._complete([prompt], max_tokens=1, prompt_logprobs=TOP)
        return Answers([prompt], [1], _best_in_prompt(choice))

    def score_chat(self, parts: list[dict[str, Any]], continuation: list[int], picture: Any) -> Answers:
        """For every position but the first, of the prompt and of the forced continuation."""
        options = {"forced_token_ids": continuation, "prompt_logprobs": TOP, "logprobs": True, "top_logprobs": TOP}
        answer = self._chat(parts, max_tokens=len(continuation), **options)
        (choice,) = answer["choices"]
        assert choice["token_ids"] == continuation
        steps = [{top["token"]: top["logprob"] for top in it["top_logprobs"]} for it in choice["logprobs"]["content"]]
        best = _best_in_prompt(answer) + list(map(_best, steps))
        return Answers([answer["prompt_token_ids"] + continuation], [1], best, picture=picture)

    def tower_seconds(self, picture: dict[str, Any]) -> float:
        """What the worker took to encode a picture that it has not seen. Its report may come after the answer."""
        count, seconds = self._metrics(*TOWER_METRICS)
        self._chat([picture], max_tokens=1)
        deadline = time.monotonic() + REPORT_SECONDS
        while (after := self._metrics(*TOWER_METRICS))[0] == count:
            assert time.monotonic() < deadline, "no encoding was reported"
            time.sleep(0.05)
        assert after[0] == count + 1
        return after[1] - seconds

    def _chat(self, parts: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
        return self._post("chat/completions", messages=[{"role": "user", "content": parts}], **options)

    def _complete(self, prompts, **options):
        choices = self._post("completions", prompt=prompts, **options)["choices"]
        return sorted(choices, key=lambda choice: choice["index"])

    def _post(self, route: str, **options: Any) -> dict[str, Any]:
        body = {"temperature": 0, "ignore_eos": True, **options}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        response = requests.post(f"{self.url}/v1/{route}", json=body, timeout=REQUEST_SECONDS)
        assert response.ok, response.text
        return response.json()


@contextlib.contextmanager
def serving(reference: Any, flags: str = "") -> Iterator[Server]:
    """The reference's checkpoint, on the same device."""
    reference.release_memory()
    server = Server(reference.folder, reference.device, f"{FLAGS} {flags}")
    try:
        server.await_ready()
        yield server
    finally:
        server.stop()


def _best_in_prompt(scored: dict[str, Any]) -> list[Any]:
    entries = scored["prompt_logprobs"][1:]
    return [_best({token: value["logprob"] for token, value in entry.items()}) for entry in entries]


def _best(logprobs):
    """(token, logprob) pairs, best first. The server adds the token in the text if it is not among them."""
    pairs = [(int(token.removeprefix("token_id:")), logprob) for token, logprob in logprobs.items()]
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:TOP]
