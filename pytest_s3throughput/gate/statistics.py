"""Decides whether one set of rounds is worse than another. docs/ci.md gives the method."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..results.labels import Verdict
from ..results.metrics import RATE, Better
from ..results.result import Comparison
from ..results.units import plural
from .policy import MAX_ROUNDS, looks

# Student's t, which is all that the gate needs of SciPy.


def _t_cdf(t: float, freedom: int) -> float:
    """The exact finite series for a whole number of degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    odd, cosine = freedom % 2, math.cos(angle)
    term, total = cosine if odd else 1.0, 0.0
    for step in range(odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (step + 1) / (step + 2)
    inside = math.sin(angle) * total
    return 0.5 + ((angle + inside) / math.pi if odd else inside / 2)


@functools.cache
def t_quantile(probability: float, freedom: int) -> float:
    low, high = 0.0, 1e6
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _t_cdf(middle, freedom) < probability else (low, middle)
    return high


DEFAULT_TOLERANCE = 0.10
_FINEST_TOLERANCE = 0.005
"""No number of rounds proves a change of exactly 0."""
FALSE_ALARMS = 0.01
_INTERVAL = 0.90
_DRIFT = 0.02
_DRIFT_PER_TOLERANCE = 1 / 4
"""A fine tolerance vouches for a quiet machine, and could never be met under the full allowance."""
_DRIFT_PER_NOISE = 1 / 3
"""Two runs differ by more than their rounds suggest, and the more so on a noisy machine."""
_PRIOR_WEIGHT = 4
"""The assumed noise counts for this many rounds, beside those of the other side."""
_PRIOR_FREEDOM = 30
_GROSS = 5
"""A change of this many times the assumed noise fails, however wide its interval."""
_PLAIN = 0.3
"""At a tolerance of 10%, a loss this far beyond it is 1.5 times the time."""


@dataclass(frozen=True)
class Series:
    """One figure in each round of both sides."""

    name: str
    before: Sequence[float]
    after: Sequence[float]
    better: Better = Better.HIGHER
    noise: float = RATE.noise
    paired: bool = False
    """Interleaved rounds share their drift, so it cancels."""


@dataclass(frozen=True)
class Estimate:
    """Of the logarithm of the candidate's figure over the baseline's."""

    change: float
    error: float
    freedom: int

    def bounds(self, one_sided: float) -> tuple[float, float]:
        margin = t_quantile(1 - one_sided, self.freedom) * self.error
        return self.change - margin, self.change + margin


class Ruling(NamedTuple):
    comparison: Comparison
    is_settled: bool


def between_pairs(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    changes = [math.log(after / before) for before, after in zip(baseline, candidate, strict=True)]
    error = statistics.stdev(changes) / math.sqrt(len(changes))
    return Estimate(statistics.fmean(changes), error, len(changes) - 1)


def _estimate(series: Series, drift: float) -> Estimate:
    if series.paired and len(series.before) == len(series.after) > 1:
        return between_pairs(series.before, series.after)
    old, new = groups = [[*map(math.log, side)] for side in (series.before, series.after)]
    change = statistics.fmean(new) - statistics.fmean(old)
    freedom = len(old) + len(new) - 2
    variances = [statistics.variance(group) if group[1:] else 0.0 for group in groups]
    squares = sum(v * (len(g) - 1) for v, g in zip(variances, groups, strict=True))
    if old[1:] and new[1:]:
        pooled = squares / freedom
    else:
        assumed = (_PRIOR_WEIGHT * series.noise**2 + squares) / (_PRIOR_WEIGHT + freedom)
        pooled, freedom = max(assumed, *variances), _PRIOR_FREEDOM
    # Each side is taken to be at least as noisy as both together: three rounds can agree by luck.
    sampling = sum(max(v, pooled) / len(g) for v, g in zip(variances, groups, strict=True))
    return Estimate(change, math.sqrt(sampling + drift**2 + _DRIFT_PER_NOISE**2 * pooled), freedom)


def drift_at(tolerance: float) -> float:
    return min(_DRIFT, _DRIFT_PER_TOLERANCE * max(tolerance, _FINEST_TOLERANCE))


def _allowed_loss(tolerance: float) -> float:
    """The logarithm of the growth in time that a fall of the rate by `tolerance` comes to."""
    return -math.log(1 - tolerance) if tolerance < 1 else math.inf


def plain_loss(ratios: Sequence[float], basis: str, tolerance: float) -> Ruling | None:
    """For too few pairs to know their spread: a neighbour does not hit one side so hard twice."""
    changes = [*map(math.log, ratios)]
    if len(changes) < 2 or -max(changes) < _allowed_loss(tolerance) + _PLAIN:
        return None
    error = RATE.noise / math.sqrt(len(changes))
    found = Estimate(statistics.fmean(changes), error, _PRIOR_FREEDOM)
    return rule(found, basis, tolerance, FALSE_ALARMS)


def judge(series: Series, tolerance: float, budget: int = MAX_ROUNDS, tests: int = 1) -> Ruling:
    """The chance of a false alarm is divided among the looks, and among `tests` series."""
    found, rounds = _estimate(series, drift_at(tolerance)), len(series.after)
    basis = f"{plural(rounds, 'round')} for {series.name}"
    chance = FALSE_ALARMS / len(looks(budget)) / tests
    seen, is_settled = rule(found, basis, tolerance, chance, series.better, series.noise)
    return Ruling(replace(seen, rounds=rounds), is_settled)


def rule(
    found: Estimate,
    basis: str,
    tolerance: float,
    chance: float,
    better: Better = Better.HIGHER,
    noise: float = RATE.noise,
) -> Ruling:
    """A change must be significant at `chance`, and its interval beyond the tolerance."""
    limit = max(tolerance, _FINEST_TOLERANCE)
    (low, high), sure = found.bounds((1 - _INTERVAL) / 2), found.bounds(chance)
    less, more = -_allowed_loss(limit), math.log(1 + limit)
    fell, rose = high < less and sure[1] < 0, low > more and sure[0] > 0
    higher_is_better = better is Better.HIGHER
    loss, allowed = (-found.change, -less) if higher_is_better else (found.change, more)
    if fell or rose:
        verdict = Verdict.IMPROVED if rose == higher_is_better else Verdict.REGRESSED
        is_settled = True
    elif low > less if higher_is_better else high < more:
        # One that looks like a gain in speed is worth more rounds, to tell whether it is one.
        is_gain = higher_is_better and found.change >= math.log(1 + 2 * limit)
        verdict, is_settled = Verdict.UNCHANGED, not is_gain
    else:
        is_gross = loss > max(_GROSS * noise, allowed + noise)
        verdict, is_settled = Verdict.REGRESSED if is_gross else Verdict.INCONCLUSIVE, False
    ratio, interval = math.exp(found.change), (math.exp(low), math.exp(min(high, 50)))
    message = (
        f"{round(ratio, 6) - 1:+.1%} ({interval[0] - 1:+.1%} to {interval[1] - 1:+.1%}) in "
        f"{basis}, at a tolerance of {tolerance * 100:g}%"
    )
    seen = Comparison(verdict, message, ratio, interval, 0, tolerance, suspect=loss > allowed)
    return Ruling(seen, is_settled)
