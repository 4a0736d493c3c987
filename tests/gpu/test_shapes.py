"""The kernels that are timed are the kernels that are checked.

Each benchmark shape, and each one in `shapes/`, is cut to four layers and given random weights. Random tokens are
forced through Flotilla, and its logprobs may stray from `transformers` in float32 only about as far as `transformers`
in bfloat16 does. A shape with a vision tower keeps all of it, and is also given pictures.
"""

import statistics
from collections.abc import Iterator
from typing import Any

import pytest

from answers import Turn
from server import LONG_PROMPT, Server, serving

TIMED_PICTURES = 9


@pytest.fixture(scope="module")
def engines(reference: Any) -> Iterator[tuple[Server, Any]]:
    with serving(reference) as server:
        yield server, reference


@pytest.mark.parametrize(
    ("batch", "prompt_lengths", "steps"),
    [(1, (128, 128), 512), (32, (100, 700), 384), (256, (1, 100), 128), (1, (LONG_PROMPT, LONG_PROMPT), 512)],
    ids=["batch-1", "batch-32", "batch-256", "after-8192"],
)
def test_decode(engines, draw, judge, batch, prompt_lengths, steps):
    server, reference = engines
    answers = server.force(Turn.spread(draw, batch, prompt_lengths, steps))
    assert not judge.faults(reference, answers)
    answers.assert_decoded_together()


def test_prefill_8192(engines, draw, judge):
    server, reference = engines
    assert not judge.faults(reference, server.score(draw(LONG_PROMPT, LONG_PROMPT)))


@pytest.mark.tower
def test_picture(engines, draw, judge) -> None:
    """Each of a picture's positions shows its own features. The decoded tokens show how rope goes on after it."""
    from picture import Picture

    server, reference = engines
    picture = Picture(0)
    before, after = ({"type": "text", "text": " ".join(f"t{token}" for token in draw(20, 20))} for _ in range(2))
    answers = server.score_chat([before, picture.part(), after], draw(512, 512), picture)
    assert not judge.faults(reference, answers)


@pytest.mark.tower
def test_tower_speed(engines, record_property, pytestconfig) -> None:
    from picture import SIDE, Picture
    from reference import WARM_UP_RUNS

    server, reference = engines
    times = [server.tower_seconds(Picture(1 + seed).part()) for seed in range(WARM_UP_RUNS + TIMED_PICTURES)]
    ours, theirs = statistics.median(times[WARM_UP_RUNS:]), reference.tower_seconds(Picture(1), TIMED_PICTURES)
    report = f"a {SIDE} x {SIDE} picture takes {1000 * ours:.1f} ms in Flotilla, {1000 * theirs:.1f} ms in transformers"
    record_property("tower", report)
    if pytestconfig.getoption("device") == "cpu":
        pytest.skip(f"the comparison is for a GPU: {report}")
    assert 0 < ours <= theirs, report
