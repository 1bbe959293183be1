"""A candidate's rounds against a baseline's, on every metric that is gated."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..model.labels import BackendKind, Verdict
from ..model.metrics import METRICS, RATE, Figures, Metric
from ..model.result import Comparison, Result
from . import regression
from .rounds import Standing

COUNT_TOLERANCE = 0.05
_FEWEST_ROUNDS = 3
Tolerances = Mapping[Metric, float]
Estimator = Callable[[Sequence[float], Sequence[float]], regression.Estimate]


class Judgement(NamedTuple):
    comparison: Comparison | None
    standing: Standing = Standing.FINAL


def _judge(
    before: Sequence[Figures],
    after: Sequence[Figures],
    estimator: Estimator,
    tolerances: Tolerances,
    budget: int,
) -> tuple[Comparison, Standing]:
    """The worst verdict of any metric, with the figures of the first."""
    found = []
    for metric, tolerance in tolerances.items():
        estimate = estimator([*map(metric.of, before)], [*map(metric.of, after)])
        seen = regression.judge(estimate, tolerance, budget, metric)
        found.append(replace(seen, message=f"{metric.name} " * (metric is not RATE) + seen.message))
    verdicts = [seen.verdict for seen in found]
    verdict = next((v for v in (Verdict.REGRESSED, Verdict.INCONCLUSIVE) if v in verdicts), None)
    message = "; ".join(seen.message for seen in found)
    comparison = replace(found[0], verdict=verdict or verdicts[0], message=message)
    return comparison, Standing.SETTLED if regression.is_settled(comparison) else Standing.OPEN


def side_by_side(
    before: Sequence[Figures], after: Sequence[Figures], tolerances: Tolerances, budget: int
) -> Judgement:
    comparison, standing = _judge(before, after, regression.between_pairs, tolerances, budget)
    if grown := grown_counts(before, after):
        comparison = replace(comparison, message=f"{comparison.message}; {grown}")
    return Judgement(comparison, standing)


def against_baseline(
    before: Result, after: Result, tolerances: Tolerances, budget: int
) -> tuple[Comparison, Standing]:
    seen, standing = _judge(
        before.rounds, after.rounds, regression.between_runs, tolerances, budget
    )
    if grown := grown_counts(before.rounds, after.rounds):
        return replace(seen, verdict=Verdict.REGRESSED, message=grown), Standing.FINAL
    if after.backend == BackendKind.MOTO:
        message = "the counts are as before; speed is not evaluated on moto"
        return Comparison(Verdict.UNCHANGED, message), Standing.FINAL
    if before.steady != after.steady and seen.verdict != Verdict.REGRESSED:
        message = "only one of the two runs reached a steady state; use more samples"
        return Comparison(Verdict.INCOMPARABLE, message), Standing.FINAL
    if seen.verdict == Verdict.INCONCLUSIVE and len(before.rounds) < _FEWEST_ROUNDS:
        hint = f"; the baseline has too few rounds ({len(before.rounds)}), save it with more"
        seen = replace(seen, message=seen.message + hint)
    return seen, standing if before.rounds[1:] else Standing.FINAL


def grown_counts(before: Sequence[Figures], after: Sequence[Figures]) -> str | None:
    """The least of the new rounds against the most of the old, since retries only add."""
    findings = []
    for metric in (metric for metric in METRICS.values() if metric.counted):
        old, new = ([*map(metric.of, rounds)] for rounds in (before, after))
        if None in old or None in new or min(new) <= max(old) * (1 + COUNT_TOLERANCE):
            continue
        findings.append(f"{metric.counted} grew from {max(old):.3g} to {min(new):.3g}")
        if metric.name == "requests_per_sample":
            findings[-1] += f" ({_by_operation(before[0], after[0])})"
    return "; ".join(findings) or None


def _by_operation(before: Figures, after: Figures) -> str:
    old, new = before.requests or {}, after.requests or {}
    grown = (name for name in new if new[name] > old.get(name, 0))
    return ", ".join(f"{name} {old.get(name, 0):,} -> {new[name]:,}" for name in grown)
