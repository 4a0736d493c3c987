"""The kernels that are timed are the kernels that are checked.

Each benchmark shape, and each one in `shapes/`, is cut to four layers and given random weights. Random tokens are
forced through Flotilla, and its logprobs may stray from `transformers` in float32 only about as far as `transformers`
in bfloat16 does. A shape with a vision tower keeps all of it, and is also given pictures.
"""

import random
import statistics
import tempfile
from pathlib import Path

import pytest

LONG_PROMPT = 8_192
# The rest of the GPU is for `transformers`.
FLAGS = "--max-model-len 9216 --max-num-seqs 256 --gpu-memory-utilization 0.25"
# Sequences that share a request share their forced tokens, so a batch is spread over several.
REQUESTS = 8
TIMED_PICTURES = 9


@pytest.fixture(scope="module")
def engines(shape, pytestconfig):
    device = pytestconfig.getoption("device")
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    from reference import Reference
    from server import Server

    with tempfile.TemporaryDirectory() as folder:
        reference = Reference(shape, device, Path(folder))
        torch.cuda.empty_cache()
        server = Server(folder, device, FLAGS)
        try:
            server.await_ready()
            yield server, reference
        finally:
            server.stop()


@pytest.fixture
def draw(shape, request):
    """Draws tokens, differently in each test so that none finds its prompts in the prefix cache."""
    source = random.Random(request.node.name)
    # A picture's markers, which come among the last tokens, stand for themselves only beside one.
    markers = [shape[key] for key in shape if key.startswith(("image_", "video_", "vision_")) and key.endswith("_id")]
    tokens = range(min(markers) if markers else shape["vocab_size"])
    return lambda least, most: source.choices(tokens, k=source.randint(least, most))


@pytest.fixture
def judge(engines, table, request):
    def apply_rule(sequences, starts, best, picture=None):
        ids, logprobs = ([[pair[part] for pair in row] for row in best] for part in (0, 1))
        ours, theirs = engines[1].errors(sequences, starts, ids, logprobs, picture)
        cells = [
            f"{our:.4f} / {their:.4f}" for our, their in zip(vars(ours).values(), vars(theirs).values(), strict=True)
        ]
        table.append(f"| {request.node.name.removeprefix('test_')} | {len(best)} | {' | '.join(cells)} |")
        assert ours.median <= 2 * theirs.median
        # Rounding makes a router choose another expert now and then, so there the largest errors say nothing.
        assert engines[1].has_experts or ours.percentile_99 <= 3 * theirs.maximum
        assert ours.same_greedy >= 0.85

    return apply_rule


@pytest.mark.parametrize(
    ("batch", "prompt_lengths", "steps"),
    [(1, (128, 128), 512), (32, (100, 700), 384), (256, (1, 100), 128), (1, (LONG_PROMPT, LONG_PROMPT), 512)],
    ids=["batch-1", "batch-32", "batch-256", "after-8192"],
)
def test_decode(engines, draw, judge, batch, prompt_lengths, steps):
    server, _ = engines
    requests = min(batch, REQUESTS)
    groups = [([draw(*prompt_lengths) for _ in range(batch // requests)], draw(steps, steps)) for _ in range(requests)]
    before = server.metric("flotilla_steps_total")
    best = server.force(groups)
    taken = server.metric("flotilla_steps_total") - before

    sequences = [prompt + continuation for prompts, continuation in groups for prompt in prompts]
    judge(sequences, [len(sequence) - steps for sequence in sequences], best)
    # Runs of `steps` steps that all fit in fewer than twice as many have a step in common.
    assert steps <= taken < 2 * steps, f"the {batch} sequences did not all decode together"


def test_prefill_8192(engines, draw, judge):
    server, _ = engines
    prompt = draw(LONG_PROMPT, LONG_PROMPT)
    judge([prompt], [1], server.score(prompt))


@pytest.mark.tower
def test_picture(engines, draw, judge) -> None:
    """Each of a picture's positions shows its own features. The decoded tokens show how rope goes on after it."""
    from picture import Picture

    server, _ = engines
    picture = Picture(0)
    before, after = ({"type": "text", "text": " ".join(f"t{token}" for token in draw(20, 20))} for _ in range(2))
    sequence, best = server.score_chat([before, picture.part(), after], draw(512, 512))
    judge([sequence], [1], best, picture)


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
