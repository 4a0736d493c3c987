"""The limits on Flotilla's errors, and the table that shows the figures whether or not they are kept."""

from dataclasses import astuple, dataclass
from typing import Any

SAME_GREEDY = 0.85
# Rounding inputs or a cache to FP8 is some ten times noisier than bfloat16. The truth does not round them: the least
# difference before a rounding changes its outcome, so no two runs share that noise, and a truth that had its own would
# only add to every error. The yardstick does round them. Both errors are then mostly noise of one size, so they must
# be nearly equal: a quarter more is several times a median's sampling error, and less than a second such noise adds.
FP8_EXCESS = 1.25
# Far less than the yardstick's error would mean that the kernels which round did not run.
FP8_SHORTFALL = 0.5
# Rounding weights to FP8 is as noisy as rounding inputs. So unrounded weights are only 1.4 times as far as the truth,
# or about 1.3 with an FP8 cache, which twice the yardstick would let pass. This is half-way from no difference.
FP8_RIVAL = 1.15


@dataclass
class Errors:
    median: float
    percentile_99: float
    maximum: float
    same_greedy: float


def _bfloat16_limits(ours: Errors, theirs: Errors, rival: float | None) -> dict[str, bool]:
    return {
        "the median is too large": ours.median <= 2 * theirs.median,
        "too few greedy tokens agree": ours.same_greedy >= SAME_GREEDY,
        "the wrong model would pass too": rival is None or rival > 2 * theirs.median,
    }


def _fp8_limits(ours: Errors, theirs: Errors, rival: float | None, positions: int) -> dict[str, bool]:
    # Random weights leave the best tokens so close that the yardstick itself misses 85%. Greedy tokens may differ as
    # much more often as the median may be larger, plus three standard errors of a difference between two such shares.
    missed = 1 - theirs.same_greedy
    allowed = FP8_EXCESS * missed + 3 * (2 * missed * (1 - missed) / positions) ** 0.5
    return {
        "the median is too large": ours.median <= FP8_EXCESS * theirs.median,
        "the median is too small for FP8": ours.median >= FP8_SHORTFALL * theirs.median,
        "too few greedy tokens agree": ours.same_greedy >= min(SAME_GREEDY, 1 - allowed),
        "the wrong model is as near": rival is None or rival >= FP8_RIVAL * ours.median,
    }


@dataclass
class Judge:
    case: str
    table: list[str]

    def faults(self, reference: Any, answers: Any, rival: float | None = None, part: str = "") -> list[str]:
        """The limits that are broken. `rival` is the median error against a model that must be told from this one."""
        ours, theirs = reference.errors(answers)
        name, positions = f"{self.case} {part}".strip(), len(answers.best[answers.rows])
        cells = [f"{our:.4f} / {their:.4f}" for our, their in zip(astuple(ours), astuple(theirs), strict=True)]
        self.table.append(f"| {name} | {positions} | {' | '.join(cells)} | {'' if rival is None else f'{rival:.4f}'} |")

        if reference.has_fp8_noise:
            limits = _fp8_limits(ours, theirs, rival, positions)
        else:
            limits = _bfloat16_limits(ours, theirs, rival)
        # Rounding makes a router choose another expert now and then, so there the largest errors say nothing.
        limits["the 99th percentile is too large"] = reference.has_experts or ours.percentile_99 <= 3 * theirs.maximum
        return [f"{name}: {fault}" for fault, is_kept in limits.items() if not is_kept]
