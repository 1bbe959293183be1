"""A candidate against a baseline, on every metric that is gated."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..model.labels import BackendKind, Verdict
from ..model.metrics import MEMORY, METRICS, RATE, TOLERANCES, Metric
from ..model.result import Comparison, Result
from ..model.units import format_size
from . import counts, regression
from .regression import DEFAULT_TOLERANCE, Ruling, Series
from .rounds import FEWEST_ROUNDS, Standing
from .series import WARM, Sides

Tolerances = Mapping[Metric, float]
WORST_FIRST = (Verdict.REGRESSED, Verdict.INCONCLUSIVE, Verdict.IMPROVED, Verdict.UNCHANGED)
_LARGE_GROWTH = 1.25
_ON_MOTO = "speed is not evaluated on moto"
_OF_CHECKPOINTS = "blocked_seconds save_seconds load_seconds request_count extra_memory".split()


class Judgement(NamedTuple):
    comparison: Comparison | None
    standing: Standing = Standing.FINAL
    warnings: tuple[str, ...] = ()
    before: Result | None = None
    """What it was compared with."""


def main_figures(before: Result | None, after: Result) -> dict[str, list[float | None]]:
    def of(result: Result) -> dict[str, float | None]:
        if result.is_checkpoint:
            return {name: METRICS[name].of(result) for name in _OF_CHECKPOINTS}
        cpu, rate, requests = result.cpu_utilization, result.samples_per_second, result.requests
        per_sample = result.requests_per_sample
        if per_sample is None and requests is not None:  # a bounded run, read-ahead included
            per_sample = sum(requests.values()) / max(result.samples, 1)
        tokens = {"tokens_per_second": result.tokens_per_second} if result.tokens else {}
        return tokens | {
            "samples_per_second": rate,
            "seconds": result.seconds,
            "cpu_seconds_per_sample": cpu * result.cores / rate
            if cpu is not None and rate
            else None,
            "requests_per_sample": per_sample,
            "peak_memory": result.peak_memory,
            "time_to_first_batch": result.time_to_first_batch,
        }

    old = of(before) if before else {}
    return {name: [old.get(name), value] for name, value in of(after).items()}


def side_by_side(before: Result, after: Result, tolerances: Tolerances, budget: int) -> Judgement:
    sides = Sides.aligned(before, after, paired=True)
    seen, standing = _judge(sides, tolerances or {RATE: DEFAULT_TOLERANCE}, budget)
    if grown := counts.grown(sides.before, sides.after):
        seen = replace(seen, message=f"{seen.message}; {grown}")
    warnings = tuple(_large_growth(sides, tolerances))
    return Judgement(replace(seen, gated=bool(tolerances)), standing, warnings)


def against_baseline(
    before: Result, after: Result, tolerances: Tolerances, budget: int, paired: bool = False
) -> Judgement:
    sides = Sides.aligned(before, after, paired)
    grown, warnings = counts.grown(sides.before, sides.after), [*_large_growth(sides, tolerances)]
    old, new = sides.before.samples, sides.after.samples
    if new < old and counts.are_whole(before, after) and not sides.by_tokens:
        warnings.append(f"a round has {new:,} samples, where the baseline's had {old:,}")
    if grown and RATE not in tolerances:
        warnings.append(f"{grown}; {RATE.tolerance}= would fail this")
    if not tolerances:
        return Judgement(None, warnings=tuple(warnings))
    seen, standing = _judge(sides, tolerances, budget)
    if grown and RATE in tolerances:
        is_worse = seen.verdict == Verdict.REGRESSED and len(after.rounds) >= FEWEST_ROUNDS
        message = f"{seen.message}; {grown}" if is_worse else grown
        seen, standing = (
            replace(seen, verdict=Verdict.REGRESSED, message=message),
            _of_counts(sides),
        )
    elif seen.message == _ON_MOTO and not grown and counts.are_known(before, after):
        seen = replace(seen, message=f"the counts are as before; {_ON_MOTO}")
    elif seen.verdict == Verdict.INCONCLUSIVE:
        seen = replace(seen, message=seen.message + _too_few_rounds(sides))
    if sides.may_be_overstated and sides.before.samples_per_second > 1.1 * after.samples_per_second:
        note = "; the baseline's steady rate is not used, since format version 1 could overstate it"
        seen = replace(seen, message=seen.message + note)
    return Judgement(seen, standing, tuple(warnings))


def across_hardware(before: Result, after: Result, tolerances: Tolerances, why: str) -> Judgement:
    """Only the counts carry over. `why` says what differs."""
    sides = Sides.aligned(before, after)
    grown, figures = counts.grown(sides.before, sides.after), main_figures(*sides.shown)
    if grown and RATE in tolerances:
        return Judgement(Comparison(Verdict.REGRESSED, grown, figures=figures), _of_counts(sides))
    if counts.are_known(before, after):
        why = f"{grown or 'the counts are as before'}; nothing else was compared, since {why}"
    return Judgement(Comparison(Verdict.INCOMPARABLE, why, figures=figures))


def _of_counts(sides: Sides) -> Standing:
    """How far a bounded run has read ahead varies, so one round of it is not enough."""
    return Standing.FINAL if counts.are_whole(sides.before, sides.after) else Standing.SETTLED


def _judge(sides: Sides, tolerances: Tolerances, budget: int) -> tuple[Comparison, Standing]:
    """The worst verdict of any series, with the ratio of the rates."""
    on_moto = sides.after.backend == BackendKind.MOTO
    gated = {m: sides.series(m) for m in tolerances if not (on_moto and m.is_speed)}
    found = _rulings(sides, gated, tolerances, budget)
    rulings = [ruling for some in found.values() for ruling in some]
    rulings += [
        Ruling(Comparison(Verdict.INCONCLUSIVE, why), True)
        for why in _gaps(sides, gated, tolerances)
    ]
    if len(gated) < len(tolerances):
        rulings.append(Ruling(Comparison(Verdict.UNCHANGED, _ON_MOTO), True))
    ranked = [seen for verdict in WORST_FIRST for seen, _ in rulings if seen.verdict == verdict]
    rates = [seen for seen, _ in found.get(RATE) or [regression.judge(sides.series(RATE)[0], 1)]]
    rate = next((seen for seen in rates if seen.verdict == Verdict.REGRESSED), rates[0])
    seen = Comparison(
        ranked[0].verdict,
        "; ".join(seen.message for seen in ranked),
        None if on_moto and not sides.paired else rate.ratio,
        None if on_moto else rate.interval,
        len(sides.after.rounds),
        tolerances.get(RATE, ranked[0].tolerance),
        figures=main_figures(*sides.shown),
        suspect=any(seen.suspect for seen in ranked),
    )
    if not any(gated.values()):
        return seen, Standing.FINAL
    if seen.verdict == Verdict.REGRESSED:
        is_settled = any(sure for one, sure in rulings if one.verdict == seen.verdict)
    else:
        is_settled = all(sure for _, sure in rulings)
    return seen, Standing.SETTLED if is_settled else Standing.OPEN


def _rulings(
    sides: Sides, gated: Mapping[Metric, list[Series]], tolerances: Tolerances, budget: int
) -> dict[Metric, list[Ruling]]:
    tests = sum(map(len, gated.values()))
    is_cached = max(sides.before.warm_rounds * sides.paired, sides.after.warm_rounds) > 1
    has_warm = any(series.name.startswith(WARM) for series in gated.get(RATE, ()))

    def rule(series: Series, metric: Metric) -> Ruling:
        if not is_cached or series.name.startswith(WARM):
            return regression.judge(series, tolerances[metric], budget, tests)
        # No more cold rounds will come. The warm ones vouch for one that is within the tolerance.
        seen = regression.judge(series, tolerances[metric], len(series.after), tests).comparison
        is_vouched = has_warm and metric is RATE and not seen.suspect
        if is_vouched and seen.verdict == Verdict.INCONCLUSIVE:
            seen = replace(seen, verdict=Verdict.UNCHANGED)
        return Ruling(seen, True)

    return {metric: [rule(one, metric) for one in series] for metric, series in gated.items()}


def _gaps(
    sides: Sides, gated: Mapping[Metric, list[Series]], tolerances: Tolerances
) -> Iterator[str]:
    """What was to be gated, and could not be."""
    for metric, series in gated.items():
        if not series:
            yield f"{metric.name} was not measured on both sides, so {metric.tolerance} has no say"
    if gated.get(MEMORY) and _may_hide_growth(sides, 1 + tolerances[MEMORY]):
        was, now = (format_size(one.inherited_memory or 0) for one in (sides.before, sides.after))
        yield (
            f"earlier tests left {was} in the baseline's run and {now} in this one, which may "
            "hide a growth of peak_memory; run the same tests on both sides"
        )


def _may_hide_growth(sides: Sides, limit: float) -> bool:
    """What earlier tests left may be rubbish, or libraries that this test needs too."""
    old, new = (one.peak_memory or 0 for one in (sides.before, sides.after))
    was, now = (one.inherited_memory or 0 for one in (sides.before, sides.after))
    if abs(now - was) <= MEMORY.floor:
        return False
    if was > now:
        return new - now > (old - was) * limit
    return new - was > (old - was) * limit and (new - now) * limit < old - was


def _too_few_rounds(sides: Sides) -> str:
    if sides.before.warm_rounds or sides.after.warm_rounds:
        return "; a cache leaves one cold round, so pass a function that makes a fresh loader"
    if (rounds := len(sides.before.rounds)) < FEWEST_ROUNDS and not sides.paired:
        return f"; the baseline has too few rounds ({rounds}), save it with more"
    return ""


def _large_growth(sides: Sides, tolerances: Tolerances) -> Iterator[str]:
    for name, metric in TOLERANCES.items():
        is_unreal = metric.is_speed and sides.after.backend == BackendKind.MOTO
        if metric is RATE or metric in tolerances or is_unreal:
            continue
        for series in sides.series(metric):
            old, new = statistics.median(series.before), statistics.median(series.after)
            factor = max(_LARGE_GROWTH, math.exp(3 * metric.noise))
            if new > max(old * factor, old + 5 * metric.floor):
                was, now = (metric.unit.show(metric.of(one)) for one in (sides.before, sides.after))
                yield f"{metric.name} grew from {was} to {now}; {name}= would gate it"
