"""Decides whether one set of rounds is slower than another. docs/ci.md gives the method."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..result import Comparison
from .statistics import t_quantile

BASELINE_ROUNDS = 10
MAX_ROUNDS = 20
MIN_ROUNDS = 3
DEFAULT_TOLERANCE = 0.10
_LOOKS = (3, 5, 8, 12, 16)
"""A verdict is sought after these rounds and the last, since each look is a chance of error."""
_FALSE_ALARMS = 0.01
_INTERVAL = 0.90
_LEAST_DRIFT = 0.02
_DRIFT_PER_NOISE = 1 / 3
"""Two runs differ by more than their rounds suggest, and the more so on a noisy machine."""


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of the candidate's rate over the baseline's."""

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


def is_look(rounds: int, budget: int) -> bool:
    return rounds in _looks(budget)


def _looks(budget: int) -> list[int]:
    later = range(_LOOKS[-1] + 8, budget, 8)
    return [*(look for look in (*_LOOKS, *later) if look < budget), budget]


def judge(estimate: Estimate, tolerance: float, budget: int = MAX_ROUNDS) -> Comparison:
    low, high = estimate.bounds((1 - _INTERVAL) / 2)
    sure_low, sure_high = estimate.bounds(_FALSE_ALARMS / len(_looks(budget)))
    floor = math.log(1 - tolerance) if tolerance < 1 else -math.inf
    if high < floor and sure_high < 0:
        verdict = "regressed"
    elif low > math.log(1 + tolerance) and sure_low > 0:
        verdict = "improved"
    elif low > floor:
        verdict = "unchanged"
    else:
        verdict = "inconclusive"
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
    if comparison.verdict == "unchanged" and comparison.ratio and comparison.tolerance:
        return comparison.ratio < 1 + 2 * comparison.tolerance
    return comparison.verdict != "inconclusive"
