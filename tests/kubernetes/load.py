"""Clients of the Service that never retry, and a constant load of them."""

import http.client
import json
import threading
import time
from collections.abc import Callable, Iterator

import grpc
from flotilla.v1 import inference_pb2, inference_pb2_grpc

from release import PATIENCE_SECONDS, ROOT, eventually, in_url

AUTHORIZATION = "Bearer sk-of-the-test"
RECORDED = json.loads((ROOT / "tests/fixtures/real/SmolLM2-135M-Instruct.json").read_text())
# No step of it is near a tie, so the text is the same however it is batched or resumed.
CASE = next(case for case in RECORDED["cases"] if case["name"] == "system")
TOKENS = len(CASE["greedy"])
# Each channel has a connection of its own, straight to the Service.
CHANNEL_OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]


class HttpClient:
    """Keeps its connection for as long as the server lets it, as OpenAI's clients do."""

    def __init__(self, host: str) -> None:
        self.connection = http.client.HTTPConnection(host, 8000, timeout=PATIENCE_SECONDS)

    def stream(self, model: str) -> Iterator[str]:
        body = {"model": model, "messages": CASE["messages"], "temperature": 0, "max_tokens": TOKENS, "stream": True}
        self.connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": AUTHORIZATION})
        response = self.connection.getresponse()
        assert response.status == 200, f"HTTP {response.status}: {response.read()!r}"
        event = b""
        for line in response:
            if line.startswith(b"data:") and (event := line.removeprefix(b"data:").strip()) != b"[DONE]":
                chunk = json.loads(event)
                assert "error" not in chunk, chunk
                yield chunk["choices"][0]["delta"].get("content") or ""
        assert event == b"[DONE]", "the stream was cut"


class GrpcClient:
    """Keeps one channel for its whole life."""

    def __init__(self, host: str) -> None:
        self.channel = grpc.insecure_channel(f"{in_url(host)}:8001", CHANNEL_OPTIONS)

    def stream(self, model: str) -> Iterator[str]:
        options = {"temperature": 0, "max_tokens": TOKENS}
        request = inference_pb2.ChatRequest(model=model, messages=CASE["messages"], options=options)
        call = inference_pb2_grpc.InferenceStub(self.channel).ChatStream
        for piece in call(request, metadata=[("authorization", AUTHORIZATION)], timeout=PATIENCE_SECONDS):
            yield "".join(choice.text for choice in piece.choices)


def assert_recorded_answer(pieces: Iterator[str]) -> None:
    text = "".join(pieces)
    assert text == CASE["greedy_text"], f"the answer was {text!r}, not {CASE['greedy_text']!r}"


class Stream(threading.Thread):
    """Asks again as soon as it has its answer."""

    def __init__(self, client: HttpClient | GrpcClient, model: str) -> None:
        super().__init__(daemon=True)
        self.client, self.model = client, model
        self.answers, self.longest_pause = 0, 0.0
        self.is_mid_answer = self.is_stopping = False
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            while not self.is_stopping:
                assert_recorded_answer(self.watched(self.client.stream(self.model)))
                self.answers += 1
        except Exception as error:
            self.failure = error

    def watched(self, pieces: Iterator[str]) -> Iterator[str]:
        last = time.monotonic()
        for piece in pieces:
            self.longest_pause, last = max(self.longest_pause, time.monotonic() - last), time.monotonic()
            self.is_mid_answer |= bool(piece)
            yield piece
        self.is_mid_answer = False


class Load:
    def __init__(self, host: str, model: str) -> None:
        self.streams = [Stream(GrpcClient(host) if index % 2 else HttpClient(host), model) for index in range(8)]
        for stream in self.streams:
            stream.start()

    def check(self) -> None:
        failures = [f"{type(it.client).__name__}: {it.failure!r}" for it in self.streams if it.failure]
        assert not failures, "requests failed:\n" + "\n".join(failures)

    def await_all(self, what: str, condition: Callable[[Stream], bool]) -> None:
        def holds() -> bool:
            self.check()
            return all(map(condition, self.streams))

        eventually(f"every stream {what}", holds, interval=0.02)

    def await_in_flight(self) -> None:
        """Returns at a moment when streams of both protocols have had tokens and have not ended."""

        def is_in_flight() -> bool:
            self.check()
            return len({type(stream.client) for stream in self.streams if stream.is_mid_answer}) == 2

        eventually("streams are in flight", is_in_flight, interval=0.02)

    def await_answers(self) -> None:
        """Returns once every request that is open now has had the right answer."""
        before = {stream: stream.answers for stream in self.streams}
        self.await_all("has its answer", lambda stream: stream.answers > before[stream])

    def take_longest_pause(self) -> float:
        longest = max(stream.longest_pause for stream in self.streams)
        for stream in self.streams:
            stream.longest_pause = 0
        return longest

    def stop(self) -> int:
        """Returns the number of answers."""
        for stream in self.streams:
            stream.is_stopping = True
        self.await_all("has ended", lambda stream: not stream.is_alive())
        self.check()
        return sum(stream.answers for stream in self.streams)
