"""What is sent to Flotilla, and the logprobs that come back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Sequences that share a request share their forced tokens, so a batch is spread over several.
REQUESTS = 8

# Gives random tokens: at least and at most so many.
Draw = Callable[[int, int], list[int]]


@dataclass
class Turn:
    """One request: prompts, the tokens that are forced after each, and perhaps an adapter's name."""

    prompts: list[list[int]]
    continuation: list[int]
    model: str | None = None

    @staticmethod
    def spread(draw: Draw, batch: int, prompt_lengths: tuple[int, int], steps: int) -> list["Turn"]:
        count = min(batch, REQUESTS)
        return [Turn([draw(*prompt_lengths) for _ in range(batch // count)], draw(steps, steps)) for _ in range(count)]


@dataclass
class Answers:
    sequences: list[list[int]]
    starts: list[int]
    # For every token of every sequence from its start on: (token, logprob) pairs, best first.
    best: list[list[tuple[int, float]]]
    steps: int = 0
    # With a picture there is one sequence.
    picture: Any = None
    # Those of `best` that are judged.
    rows: slice = field(default_factory=lambda: slice(None))

    def split(self, counts: list[int]) -> list["Answers"]:
        """Into runs of so many sequences. Each must have as many forced tokens."""
        parts, first, length = [], 0, len(self.best) // len(self.sequences)
        for count in counts:
            end = first + count
            best = self.best[first * length : end * length]
            parts.append(Answers(self.sequences[first:end], self.starts[first:end], best))
            first = end
        return parts

    def assert_decoded_together(self) -> None:
        # Runs of one length that all fit in fewer than twice as many steps have a step in common.
        length = len(self.best) // len(self.sequences)
        assert length <= self.steps < 2 * length, f"{len(self.sequences)} runs of {length} took {self.steps} steps"
