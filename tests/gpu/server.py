"""`flotilla serve` on a folder, driven with token ids."""

import os
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import requests

START_SECONDS = 180
REQUEST_SECONDS = 180
TOP = 5
BINARY = os.environ.get("FLOTILLA_BIN", "flotilla")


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
        metrics = requests.get(f"{self.url}/metrics", timeout=REQUEST_SECONDS).text
        return int(re.search(rf"^{name}\b\S* (\d+)", metrics, re.MULTILINE)[1])

    def force(self, groups):
        """Sends all (prompts, continuation) pairs at once. Returns the best tokens at every step of every prompt."""

        def send(group):
            prompts, continuation = group
            choices = self._complete(prompts, max_tokens=len(continuation), forced_token_ids=continuation, logprobs=TOP)
            assert [choice["token_ids"] for choice in choices] == [continuation] * len(prompts)
            return [_best(entry) for choice in choices for entry in choice["logprobs"]["top_logprobs"]]

        with ThreadPoolExecutor(len(groups)) as pool:
            return [row for rows in pool.map(send, groups) for row in rows]

    def score(self, prompt):
        """Returns the best tokens at every position of the prompt but the first."""
        (choice,) = self._complete([prompt], max_tokens=1, prompt_logprobs=TOP)
        entries = choice["prompt_logprobs"][1:]
        return [_best({token: value["logprob"] for token, value in entry.items()}) for entry in entries]

    def _complete(self, prompts, **options):
        body = {"prompt": prompts, "temperature": 0, "ignore_eos": True, **options}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        response = requests.post(f"{self.url}/v1/completions", json=body, timeout=REQUEST_SECONDS)
        assert response.ok, response.text
        return sorted(response.json()["choices"], key=lambda choice: choice["index"])


def _best(logprobs):
    """(token, logprob) pairs, best first. The server adds the token in the text if it is not among them."""
    pairs = [(int(token.removeprefix("token_id:")), logprob) for token, logprob in logprobs.items()]
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))[:TOP]
