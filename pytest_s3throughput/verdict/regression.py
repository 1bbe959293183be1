"""Decides whether one set of rounds is slower than another. docs/ci.md gives the method."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.labels import Verdict
from ..model.metrics import RATE, Better, Metric
from ..model.result import Comparison
from .rounds import MAX_ROUNDS, looks
from .statistics import t_quantile

DEFAULT_TOLERANCE = 0.10
_FALSE_ALARMS = 0.01
_INTERVAL = 0.90
_LEAST_DRIFT = 0.02
_DRIFT_PER_NOISE = 1 / 3
"""Two runs differ by more than their rounds suggest, and the more so on a noisy machine."""


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of the candidate's figure over the baseline's."""

    change: float
    error: float
    freedom: int
    rounds: int

    def bounds(self, one_sided: float) -> tuple[float, float]:
        margin = t_quantile(1 - one_sided, self.freedom) * self.error if self.freedom else math.inf
        return self.change - margin, self.change + margin


def between_runs(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    groups = [[math.log(rate) for rate in rates] for rates in (baseline, candidate)]
    change = statistics.fmean(groups[1]) - statistics.fmean(groups[0])
    freedom = len(baseline) + len(candidate) - 2
    if min(len(baseline), len(candidate)) < 2:
        return Estimate(change, math.inf, 0, len(candidate))
    variances = [statistics.variance(group) for group in groups]
    pooled = sum(v * (len(g) - 1) for v, g in zip(variances, groups, strict=True)) / freedom
    # Each side is taken to be at least as noisy as both together: three rounds can agree by luck.
    sampling = sum(max(v, pooled) / len(g) for v, g in zip(variances, groups, strict=True))
    drift = _LEAST_DRIFT**2 + _DRIFT_PER_NOISE**2 * pooled
    return Estimate(change, math.sqrt(sampling + drift), freedom, len(candidate))


def between_pairs(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Interleaved rounds share their drift, so it cancels."""
    changes = [math.log(after / before) for before, after in zip(baseline, candidate, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes)) if changes[1:] else math.inf
    return Estimate(statistics.fmean(changes), error, len(changes) - 1, len(changes))


def judge(
    estimate: Estimate, tolerance: float, budget: int = MAX_ROUNDS, metric: Metric = RATE
) -> Comparison:
    low, high = estimate.bounds((1 - _INTERVAL) / 2)
    sure = estimate.bounds(_FALSE_ALARMS / len(looks(budget)))
    less, more = math.log(1 - tolerance) if tolerance < 1 else -math.inf, math.log(1 + tolerance)
    fell, rose = high < less and sure[1] < 0, low > more and sure[0] > 0
    higher_is_better = metric.better is Better.HIGHER
    if fell or rose:
        verdict = Verdict.IMPROVED if rose == higher_is_better else Verdict.REGRESSED
    elif low > less if higher_is_better else high < more:
        verdict = Verdict.UNCHANGED
    else:
        verdict = Verdict.INCONCLUSIVE
    ratio = math.exp(estimate.change)
    interval = (math.exp(low), math.exp(min(high, 50))) if estimate.freedom else None
    spread = f"{interval[0] - 1:+.1%} to {interval[1] - 1:+.1%}" if interval else "no interval"
    message = (
        f"{ratio - 1:+.1%} ({spread}) in {estimate.rounds} round{'s' * (estimate.rounds != 1)}, "
        f"at a tolerance of {tolerance * 100:g}%"
    )
    return Comparison(verdict, message, ratio, interval, estimate.rounds, tolerance)


def is_settled(comparison: Comparison) -> bool:
    """An 'unchanged' that looks like a gain is worth more rounds, to tell whether it is one."""
    if comparison.verdict == Verdict.UNCHANGED and comparison.ratio and comparison.tolerance:
        return comparison.ratio < 1 + 2 * comparison.tolerance
    return comparison.verdict != Verdict.INCONCLUSIVE
