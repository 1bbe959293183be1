"""Estimates of a change, and the one rule that turns an estimate into a verdict.

docs/ci.md explains the method.
"""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..results.labels import Verdict
from ..results.metrics import RATE, Better

DEFAULT_TOLERANCE = 0.10
"""A loss of this size costs real money, and a shared runner can still tell it from noise."""
COLD_TOLERANCE = 0.30
"""A figure that is measured once, such as a cold round or a start, can show no smaller loss."""
FALSE_ALARMS = 0.01
"""The chance that unchanged code fails. It is divided among all looks at all figures."""
_WRONG_PASSES = 0.01
"""The chance, at each look, that a clear loss ends the measuring with a pass."""
_CLEAR_LOSS = 1.5
"""A pass ends the measuring only once a loss of this many tolerances is ruled out.

The interval alone is too weak, since a few noisy pairs may agree by luck at any of the looks.
"""
_INTERVAL = 0.90
"""The coverage of the interval that must lie beyond the tolerance."""
_FINEST_TOLERANCE = 0.005
"""No number of rounds proves a change of exactly 0."""
_DRIFT = 0.02
"""Two runs of the same code differ by about this much, however many rounds they have."""
_DRIFT_PER_TOLERANCE = 1 / 4
"""A fine tolerance vouches for a quiet machine, and could never be met under the full allowance."""
_DRIFT_PER_NOISE = 1 / 3
"""Two runs differ by more than their rounds suggest, and the more so on a noisy machine."""
_PRIOR_WEIGHT = 4
"""The assumed noise counts for this many rounds, beside those of the other side."""
_PRIOR_FREEDOM = 30
"""An assumed noise is taken as known, and Student's t is then nearly normal."""
_GROSS = 5
"""A change of this many times the assumed noise fails, however wide its interval."""
_PLAIN = 0.3
"""At a tolerance of 10%, a loss this far beyond it is 1.5 times the time."""
_LARGEST_LOGARITHM = 50
"""Two wild rounds can give a bound that would overflow."""


@dataclass(frozen=True)
class Estimate:
    """The logarithm of the candidate's figure over the baseline's, with its standard error."""

    change: float
    error: float
    freedom: int

    def bounds(self, one_sided: float) -> tuple[float, float]:
        """Return the two values that the change lies beyond with that chance each."""
        margin = self.margin(one_sided)
        return self.change - margin, self.change + margin

    def margin(self, one_sided: float) -> float:
        """Return how far each of those bounds lies from the estimate."""
        return t_quantile(1 - one_sided, self.freedom) * self.error


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    is_settled: bool
    """Whether more measurements are unlikely to change the verdict."""
    is_suspect: bool
    """Whether the estimate lies beyond the tolerance, proven or not."""
    ratio: float
    interval: tuple[float, float]
    tolerance: float

    @property
    def has_regressed(self) -> bool:
        return self.verdict == Verdict.REGRESSED


def decide(
    estimate: Estimate,
    tolerance: float,
    chance: float,
    better: Better = Better.HIGHER,
    noise: float = RATE.noise,
) -> Decision:
    """Require that a change is significant at `chance`, and its interval beyond the tolerance."""
    limit = max(tolerance, _FINEST_TOLERANCE)
    lowest_allowed = -_allowed_fall(limit)
    highest_allowed = math.log(1 + limit)
    low, high = estimate.bounds((1 - _INTERVAL) / 2)
    surely_above, surely_below = estimate.bounds(chance)
    has_fallen = high < lowest_allowed and surely_below < 0
    has_risen = low > highest_allowed and surely_above > 0

    if better is Better.HIGHER:
        loss = -estimate.change
        allowed_loss = -lowest_allowed
        is_within_tolerance = low > lowest_allowed
    else:
        loss = estimate.change
        allowed_loss = highest_allowed
        is_within_tolerance = high < highest_allowed

    if has_fallen or has_risen:
        verdict = Verdict.REGRESSED if loss > 0 else Verdict.IMPROVED
        is_settled = True
    elif is_within_tolerance:
        verdict = Verdict.UNCHANGED
        # What looks like a gain in speed is worth more rounds, to tell whether it is one.
        may_have_gained = better is Better.HIGHER and estimate.change >= math.log(1 + 2 * limit)
        worst_loss = loss + estimate.margin(_WRONG_PASSES)
        is_settled = worst_loss < _CLEAR_LOSS * allowed_loss and not may_have_gained
    else:
        is_gross = loss > max(_GROSS * noise, allowed_loss + noise)
        verdict = Verdict.REGRESSED if is_gross else Verdict.INCONCLUSIVE
        is_settled = False

    ratio = math.exp(estimate.change)
    interval = (math.exp(low), math.exp(min(high, _LARGEST_LOGARITHM)))
    return Decision(verdict, is_settled, loss > allowed_loss, ratio, interval, tolerance)


def as_last_word(decision: Decision, better: Better) -> Decision:
    """Restate a decision on a cold figure, which no further measurement will settle.

    Noise alone often carries the mean of so few values beyond a tolerance of 10%. An unproven loss
    is therefore suspect only if it is large.
    """
    if decision.verdict != Verdict.INCONCLUSIVE:
        return decision
    loss = 1 - decision.ratio if better is Better.HIGHER else decision.ratio - 1
    return replace(decision, is_suspect=decision.is_suspect and loss > COLD_TOLERANCE)


def plain_loss(ratios: Sequence[float], tolerance: float) -> Decision | None:
    """Decide on too few pairs to know their spread, provided that each shows a large loss.

    Use it only on a quiet machine, since a busy neighbour may hit the same side twice.
    """
    if len(ratios) < 2 or not is_plain(max(ratios), tolerance):
        return None
    changes = [math.log(ratio) for ratio in ratios]
    return decide(with_noise(changes, RATE.noise), tolerance, FALSE_ALARMS)


def is_plain(ratio: float, tolerance: float) -> bool:
    """Return whether a ratio of rates is a loss too large for a quiet machine's noise."""
    return -math.log(ratio) >= _allowed_fall(tolerance) + _PLAIN


def with_noise(changes: Sequence[float], noise: float) -> Estimate:
    """Estimate the change from a few pairs, each of which is assumed to be that noisy."""
    return Estimate(statistics.fmean(changes), noise / math.sqrt(len(changes)), _PRIOR_FREEDOM)


def _allowed_fall(tolerance: float) -> float:
    """Return the logarithm of the growth in time when a rate falls by `tolerance`."""
    return -math.log(1 - tolerance) if tolerance < 1 else math.inf


def drift_at(tolerance: float) -> float:
    """Return the error that is allowed for the difference between two processes or runs."""
    return min(_DRIFT, _DRIFT_PER_TOLERANCE * max(tolerance, _FINEST_TOLERANCE))


def between_pairs(baseline: Sequence[float], candidate: Sequence[float]) -> Estimate:
    """Estimate the change from values that were measured in turn, so that their drift cancels."""
    changes = [math.log(after / before) for before, after in zip(baseline, candidate, strict=True)]
    return from_spread(statistics.fmean(changes), changes)


def from_spread(change: float, by_pair: Sequence[float]) -> Estimate:
    """Give a change the error that follows from how much pairs of rounds or slices disagree."""
    error = statistics.stdev(by_pair) / math.sqrt(len(by_pair))
    return Estimate(change, error, len(by_pair) - 1)


def between_runs(
    baseline: Sequence[float], candidate: Sequence[float], noise: float, drift: float
) -> Estimate:
    """Estimate the change from values that form no pairs. `noise` serves a side with only one."""
    old = [math.log(value) for value in baseline]
    new = [math.log(value) for value in candidate]
    old_variance = statistics.variance(old) if len(old) > 1 else 0.0
    new_variance = statistics.variance(new) if len(new) > 1 else 0.0
    squares = old_variance * (len(old) - 1) + new_variance * (len(new) - 1)
    freedom = len(old) + len(new) - 2
    if len(old) > 1 and len(new) > 1:
        pooled = squares / freedom
    else:
        assumed = (_PRIOR_WEIGHT * noise**2 + squares) / (_PRIOR_WEIGHT + freedom)
        pooled = max(assumed, old_variance, new_variance)
        freedom = _PRIOR_FREEDOM
    # Each side is taken to be at least as noisy as both together: three rounds can agree by luck.
    sampling = max(old_variance, pooled) / len(old) + max(new_variance, pooled) / len(new)
    error = math.sqrt(sampling + drift**2 + _DRIFT_PER_NOISE**2 * pooled)
    return Estimate(statistics.fmean(new) - statistics.fmean(old), error, freedom)


@functools.cache
def t_quantile(probability: float, freedom: int) -> float:
    """Return a quantile of Student's t, by bisection. SciPy is too large a dependency for this."""
    low = 0.0
    high = 1e6
    for _ in range(60):
        middle = (low + high) / 2
        if _t_cdf(middle, freedom) < probability:
            low = middle
        else:
            high = middle
    return high


def _t_cdf(t: float, freedom: int) -> float:
    """Sum the finite series that is exact for a whole number of degrees of freedom."""
    angle = math.atan(t / math.sqrt(freedom))
    cosine = math.cos(angle)
    is_odd = freedom % 2 == 1
    term = cosine if is_odd else 1.0
    total = 0.0
    for step in range(freedom % 2, freedom - 1, 2):
        total += term
        term *= cosine**2 * (step + 1) / (step + 2)
    inside = math.sin(angle) * total
    return 0.5 + ((angle + inside) / math.pi if is_odd else inside / 2)
