"""The Llama shape as it is timed with quantisation, adapters and a draft, by the rule of `test_shapes.py`.

Each case also shows that it can fail: the same answers are held against a model that lacks the feature.
"""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from answers import Draw, Turn
from rule import SAME_GREEDY, Judge
from server import LONG_PROMPT, Server, serving

pytestmark = pytest.mark.llama

ADAPTERS = 8
Engines = tuple[Server, Any]


@pytest.fixture(scope="class", params=[("fp8", False), ("fp8", True), ("int4", False)], ids=["fp8", "fp8-kv", "int4"])
def quantised(request: pytest.FixtureRequest, reference: Any) -> Iterator[Engines]:
    from rounding import Rounded

    weights, has_fp8_cache = request.param
    with serving(reference, f"--quantization {weights}" + " --kv-cache-dtype fp8" * has_fp8_cache) as server:
        yield server, Rounded(reference, weights, has_fp8_cache)


class TestQuantised:
    # The first two have no step so large that inputs are rounded, so they hold the kernels that decode to the sharper
    # rule. The third is `single`.
    @pytest.mark.parametrize(
        ("batch", "prompt_lengths", "steps"),
        [
            (1, (48, 48), 512),
            (32, (1, 2), 256),
            (1, (128, 128), 512),
            (256, (1, 40), 128),
            (1, (LONG_PROMPT, LONG_PROMPT), 512),
        ],
        ids=["batch-1", "batch-32", "after-128", "batch-256", "after-8192"],
    )
    def test_decode(
        self,
        quantised: Engines,
        reference: Any,
        draw: Draw,
        judge: Judge,
        batch: int,
        prompt_lengths: tuple[int, int],
        steps: int,
    ) -> None:
        server, rounded = quantised
        answers = server.force(Turn.spread(draw, batch, prompt_lengths, steps))
        rounded.follow(batch, prompt_lengths[1])
        assert not judge.faults(rounded, answers, reference.distance(answers))
        answers.assert_decoded_together()

    def test_prefill_8192(self, quantised: Engines, reference: Any, draw: Draw, judge: Judge) -> None:
        server, rounded = quantised
        answers = server.score(draw(LONG_PROMPT, LONG_PROMPT))
        # Every position is scored, so the head has as many rows as in a large batch.
        rounded.follow(LONG_PROMPT, 1)
        assert not judge.faults(rounded, answers, reference.distance(answers))


def test_adapters(reference: Any, draw: Draw, judge: Judge, tmp_path: Path) -> None:
    """`batch32`, with three sequences for each adapter and eight for the base model. Each model is judged alone."""
    from adapter import Adapter

    adapters = {f"adapter-{seed}": Adapter(reference, tmp_path / str(seed), seed) for seed in range(ADAPTERS)}
    counts = dict.fromkeys(adapters, 3) | {None: 32 - 3 * ADAPTERS}
    turns = [Turn([draw(400, 600) for _ in range(count)], draw(256, 256), name) for name, count in counts.items()]
    with serving(reference, " ".join(f"--lora {name}={it.folder}" for name, it in adapters.items())) as server:
        # An adapter is loaded at its first use, for which the others would not wait.
        server.force([Turn([draw(1, 1)], draw(1, 1), name) for name in adapters])
        answers = server.force(turns)

    *adapted, base = answers.split([len(turn.prompts) for turn in turns])
    with adapters["adapter-0"].applied():
        rival = reference.distance(base)
    faults = judge.faults(reference, base, rival, "base")
    for (name, adapter), own in zip(adapters.items(), adapted, strict=True):
        rival = reference.distance(own)
        with adapter.applied():
            faults += judge.faults(reference, own, rival, name)
    assert not faults
    answers.assert_decoded_together()


@pytest.fixture(scope="class")
def drafted(reference: Any, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Engines]:
    from eagle import DRAFTS, Eagle3

    folder = tmp_path_factory.mktemp("draft")
    draft = Eagle3(reference, folder)
    flags = f"--speculative {folder} --draft-length fixed --num-speculative-tokens {DRAFTS}"
    with serving(reference, flags) as server:
        yield server, draft


class TestEagle3:
    """The forced text is a random token, the three that the draft in PyTorch guesses after it, and so on.

    So Flotilla accepts a draft as far as it equals PyTorch's. After a miss, steps yield a token or so each until the
    next random one, where the spans fall in with the text again.
    """

    # What a span accepts if each draft token is PyTorch's as often as the rule asks of greedy tokens.
    LEAST_ACCEPTED = SAME_GREEDY + SAME_GREEDY**2 + SAME_GREEDY**3
    # Drafts get shorter in the last steps.
    TAIL = 8

    @pytest.fixture
    def run(self, drafted: Engines, draw: Draw, record_property: Callable[[str, str], None]) -> Callable[..., Any]:
        """Returns the answers, and the accepted draft tokens for each span of the text."""
        server, draft = drafted

        def force(batch: int, spans: int, **mistake: float) -> tuple[Any, float]:
            prompts = [draw(128, 128) for _ in range(batch)]
            texts = draft.write(prompts, [draw(spans, spans) for _ in prompts], **mistake)
            turns = [Turn([it], text + draw(self.TAIL, self.TAIL)) for it, text in zip(prompts, texts, strict=True)]
            before = server.metric("flotilla_accepted_draft_tokens_total")
            answers = server.force(turns)
            accepted = (server.metric("flotilla_accepted_draft_tokens_total") - before) / (batch * spans)
            report = f"{accepted:.2f} draft tokens accepted a span, against a line of {self.LEAST_ACCEPTED:.2f}"
            record_property("drafts", f"{report}; {answers.steps} steps for {len(turns[0].continuation)} tokens")
            return answers, accepted

        return force

    @pytest.mark.parametrize(("batch", "spans"), [(1, 192), (32, 64)], ids=["batch-1", "batch-32"])
    def test_spans(self, run: Callable[..., Any], reference: Any, judge: Judge, batch: int, spans: int) -> None:
        from eagle import DRAFTS

        answers, accepted = run(batch, spans)
        faults, width = [], 1 + DRAFTS
        for row in range(width):
            # The prompt gives the first token, so a span's first row gives the second.
            own = dataclasses.replace(answers, rows=slice(1 + row, None, width))
            faults += judge.faults(reference, own, part=f"row {row}")
        assert not faults
        assert accepted >= self.LEAST_ACCEPTED
        assert answers.steps < width * spans, "the accepted drafts saved no steps"

    def test_drafts_under_the_targets_rope_base_are_rejected(self, run: Callable[..., Any], reference: Any) -> None:
        _, accepted = run(4, 32, rope_base=reference.exact.config.rope_parameters["rope_theta"])
        assert accepted < self.LEAST_ACCEPTED
