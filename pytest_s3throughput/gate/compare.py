"""A candidate against a baseline, on every metric that is gated."""

from __future__ import annotations

import math
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from ..results.labels import BackendKind, Verdict
from ..results.metrics import (
    BLOCKED,
    LOAD,
    MEMORY,
    METRICS,
    RATE,
    SAVE,
    START_UP,
    TOLERANCES,
    Better,
    Figures,
    Metric,
)
from ..results.result import Change, Comparison, Hotspot, LoaderSettings, Result, Workload
from ..results.units import format_size
from . import statistics as regression
from .policy import FEWEST_ROUNDS, Standing
from .statistics import DEFAULT_TOLERANCE, Ruling, Series

# Like with like: which figures of which rounds two results are compared on.

F = TypeVar("F", bound=Figures)
_ONE_OFF = 1.15
"""A first round that costs this much more than any other has paid for imports and the like."""
_CACHED = 1.5
_LEAST_WARM_SHARE = 0.1
"""Warm rounds that take less of a cold one's time are mostly noise."""
WARM = "the warm rounds"
_SHORTEST_EPOCH = 0.005
_NOISE_OF_SHORT_EPOCHS = 0.5
"""One pause of the scheduler doubles them."""


@dataclass(frozen=True)
class Sides:
    before: Result
    after: Result
    paired: bool = False
    by_tokens: tuple[Result, Result] | None = None
    """Both as they were measured, if they are compared on their tokens."""

    @classmethod
    def aligned(cls, before: Result, after: Result, paired: bool = False) -> Sides:
        """With both in the same terms, where they were counted or timed in different ways."""
        if before.tokens and after.tokens:
            each = after.tokens / after.samples
            return cls(_by_tokens(before, each), _by_tokens(after, each), paired, (before, after))
        if (factor := _recount(before, after)) != 1:
            rounds = [_recounted(one, factor) for one in before.rounds]
            warm = [rate * factor for rate in before.warm_rates]
            before = replace(_recounted(before, factor), rounds=rounds, warm_rates=warm)
        if before.method < after.method:
            rounds = [replace(one, seconds=_without_last_wait(one)) for one in after.rounds]
            after = replace(after, seconds=_without_last_wait(after), rounds=rounds)
        return cls(before, after, paired)

    @property
    def shown(self) -> tuple[Result, Result]:
        return self.by_tokens or (self.before, self.after)

    @property
    def may_be_overstated(self) -> bool:
        """The baseline's steady rate: version 1 trusted the window for a user's own loader."""
        return self.before.method == 1 and not LoaderSettings.of(self.before).client

    def series(self, metric: Metric) -> list[Series]:
        """Empty if a side lacks the figure."""
        if self.after.is_checkpoint and metric is not MEMORY:
            return self._checkpoint() if metric is RATE else []
        if metric is RATE:
            unit = " in tokens" * bool(self.by_tokens)
            return [replace(one, name=one.name + unit) for one in self._speed()]
        old, new = (
            [value for value in map(metric.of, side.rounds) if value is not None]
            for side in (self.before, self.after)
        )
        if not (old and new):
            return []
        name = metric.name
        if metric is MEMORY:
            # What the baseline's earlier tests left may be imports that this test now pays for.
            left = self.after.inherited_memory or 0
            shared = min(self.before.inherited_memory or 0, left)
            rounds = min(len(old), len(new))  # a leak grows with each round
            old = [value - shared for value in old[:rounds]]
            # The candidate's may be such imports too, so taking them off never shows a gain.
            new = [max(v - left, min(v - shared, was)) for v, was in zip(new, old, strict=False)]
            name += " less what earlier tests left" * (left > metric.floor)
        elif metric is START_UP:
            old, new = self._without_one_off(*_discounted(old, new))
        old, new = ([max(value, metric.floor) for value in side] for side in (old, new))
        return [Series(name, old, new, metric.better, metric.noise, self.paired)]

    def _checkpoint(self) -> list[Series]:
        """Each time as a speed, so that a tolerance means what it does for reading."""
        names = {SAVE: "the speed of the save", LOAD: "the speed of the load"}
        if any(BLOCKED.of(side) < SAVE.of(side) for side in (self.before, self.after)):
            names[BLOCKED] = "the speed with which the save returns"
        found = []
        for metric, name in names.items():
            times = (
                [max(metric.of(one), metric.floor) for one in side.rounds]
                for side in (self.before, self.after)
            )
            old, new = ([1 / t for t in one] for one in self._without_one_off(*_discounted(*times)))
            found.append(Series(name, old, new, paired=self.paired))
        return found

    def _speed(self) -> list[Series]:
        steady = self._steady_rates()
        found = [*steady, self._whole_epoch(has_steady=bool(steady))]
        old, new = self.before.warm_rates, self.after.warm_rates
        if old and new and self.after.samples / max(new) > _LEAST_WARM_SHARE * self.after.seconds:
            found.append(Series(WARM, old, new, paired=self.paired))
        if max(one.seconds for one in self.after.rounds) < _SHORTEST_EPOCH:
            return [replace(one, noise=_NOISE_OF_SHORT_EPOCHS) for one in found]
        return found

    def _steady_rates(self) -> list[Series]:
        if self.may_be_overstated:
            return []
        old, new, found = self.before.rounds, self.after.rounds, []
        if old[0].steady and new[0].steady and _starts_cold(old, new):
            was, now = ([side[0].samples_per_second] for side in (old, new))
            found.append(Series("the first, cold round", was, now))
            old, new = old[1:], new[1:]
        is_paired = self.paired and [r.steady for r in old] == [r.steady for r in new]
        rates = [[one.samples_per_second for one in side if one.steady] for side in (old, new)]
        if all(rates) and 2 * len(rates[0]) >= len(old) and 2 * len(rates[1]) >= len(new):
            found.append(Series("the steady rate", rates[0], rates[1], paired=is_paired))
        return found

    def _whole_epoch(self, has_steady: bool) -> Series:
        before, after = self.before, self.after

        def part(of: Callable[[Figures], float]) -> tuple[list[float], list[float]]:
            return _discounted([*map(of, before.rounds)], [*map(of, after.rounds)])

        starts = part(lambda one: one.time_to_first_batch)
        rests = part(lambda one: one.seconds - one.time_to_first_batch)
        # A dataset that has shrunk spreads the same start-up over fewer samples.
        least = before.samples if has_steady and before.complete and after.complete else 0
        old, new = (
            [
                max(start / max(one.samples, least, 1) + rest / max(one.samples, 1), 1e-12)
                for one, start, rest in zip(side.rounds, starts[n], rests[n], strict=True)
            ]
            for n, side in enumerate((before, after))
        )
        old, new = ([1 / cost for cost in side] for side in self._without_one_off(old, new))
        return Series("the whole epoch", old, new, Better.HIGHER, paired=self.paired)

    def _without_one_off(
        self, old: list[float], new: list[float]
    ) -> tuple[list[float], list[float]]:
        paid = [bool(side[1:]) and side[0] > _ONE_OFF * max(side[1:]) for side in (old, new)]
        if self.paired and len(old) == len(new):
            paid = [any(paid)] * 2
        return old[paid[0] :], new[paid[1] :]


def _discounted(old: list[float], new: list[float]) -> tuple[list[float], list[float]]:
    """A lone round is a first round: it is excused up to twice what the other side's first paid."""

    def discounted(own: list[float], other: list[float]) -> list[float]:
        if own[1:] or not other[1:]:
            return own
        usual = statistics.median(other[1:])
        return [own[0] - max(0.0, min(own[0] - usual, 2 * (other[0] - usual)))]

    return discounted(old, new), discounted(new, old)


def _starts_cold(*sides: Sequence[Figures]) -> bool:
    """Whether a cache that no counter shows speeds up the later rounds of every side with any."""
    gains = [
        min(one.samples_per_second for one in side[1:]) / side[0].samples_per_second
        for side in sides
        if side[1:]
    ]
    return min(gains, default=0) > _CACHED


def _without_last_wait(figures: Figures) -> float:
    return figures.seconds - (figures.wait_at_end or 0)


def _by_tokens(result: Result, each: float) -> Result:
    """As if every sample held `each` tokens, so that packing them better is no loss."""

    def restated(one: F) -> F:
        factor = (one.tokens or 0) / max(one.samples, 1) / each or 1
        rate = (one.tokens_per_second or 0) / each or one.samples_per_second
        samples: Any = one.samples * factor  # not rounded, since there may be few
        return replace(_recounted(one, factor), samples=samples, samples_per_second=rate)

    whole = restated(result)
    warm = [rate * whole.samples / result.samples for rate in result.warm_rates]
    return replace(whole, rounds=[*map(restated, result.rounds)], warm_rates=warm)


def _recount(before: Result, after: Result) -> float:
    """The candidate's samples for each of the baseline's, if either may be miscounted."""
    in_doubt = any(one.fewest_samples != one.most_samples for one in (before, after))
    if not in_doubt and before.method == after.method:
        return 1
    if Workload.of(after).seconds and not (before.complete and after.complete):
        old, new = (LoaderSettings.of(one) for one in (before, after))
        if new.client or not (old.batch_size and new.batch_size):
            return 1
        return new.batch_size / old.batch_size  # the totals depend on the speed
    return max(after.samples, 1) / max(before.samples, 1)


def _recounted(figures: F, factor: float) -> F:
    requests = figures.requests_per_sample
    return replace(
        figures,
        samples=round(figures.samples * factor),
        samples_per_second=figures.samples_per_second * factor,
        requests_per_sample=requests and requests / factor,
    )


# Requests and bytes, which have no noise, but for a mount's, and do not depend on the hardware.

_TOLERANCE = 0.05
_BOUNDED_TOLERANCE = 0.25
"""Two bounded runs may read different samples."""
_BODIES_CUT = 1.5
"""Responses that were cut off count as requests, with few of their bytes."""
_FIRST_READ = 1 << 20
_AMPLIFICATION = METRICS["read_amplification"]
Count = Callable[[Figures], float | None]


def are_whole(before: Result, after: Result) -> bool:
    return all(one.complete for one in (*before.rounds, *after.rounds))


def are_known(before: Result, after: Result) -> bool:
    are_counted = before.requests is not None and after.requests is not None
    return are_counted and not _depend_on_timing(before, after)


def _depend_on_timing(*sides: Result) -> bool:
    """How far a mount reads ahead does, in any file that its first request does not cover."""
    return any(
        "filesystem" in (LoaderSettings.of(one).client_options or ())
        and (Workload.of(one).format != "objects" or (_bytes_per_sample(one) or 0) > _FIRST_READ)
        for one in sides
    )


def grown_counts(before: Result, after: Result) -> str | None:
    """The least of the new rounds against the most of the old, since retries only add."""
    if _depend_on_timing(before, after):
        return None
    findings = _of_whole_epochs if are_whole(before, after) else _of_bounded_runs
    return "; ".join(findings(before, after)) or None


def _of_whole_epochs(before: Result, after: Result) -> Iterator[str]:
    counts: dict[str, Count] = {m.counted: m.of for m in METRICS.values() if m.counted}
    if before.method != after.method or None in map(_AMPLIFICATION.of, (before, after)):
        del counts[str(_AMPLIFICATION.counted)]  # the bytes delivered are not known alike
        counts["bytes fetched" + " per sample" * (not after.is_checkpoint)] = _bytes_per_sample
    for name, count in counts.items():
        old, new = _known(count, before.rounds), _known(count, after.rounds)
        if old and new and min(new) > max(old) * (1 + _TOLERANCE):
            yield _growth(name, max(old), min(new), before, after)


def _of_bounded_runs(before: Result, after: Result) -> Iterator[str]:
    """A run that is cut short has fetched samples that it never delivered."""
    if not are_known(before, after):
        return
    settings, workload = LoaderSettings.of(after), Workload.of(after)
    readers = max(settings.workers, 1) * workload.ranks * max(len(after.epochs), 1)

    def exceeds(count: Count, growth: Callable[[Figures, Figures], float], slack: int = 0) -> bool:
        return all(
            (count(new) or 0)
            > (count(old) or 0) * max(1, growth(old, new)) * (1 + _BOUNDED_TOLERANCE) + slack
            for old in before.rounds
            for new in after.rounds
        )

    def more_gets(old: Figures, new: Figures) -> float:
        return _gets(new) / max(_gets(old), 1)

    def more_bytes(old: Figures, new: Figures) -> float:
        return _BODIES_CUT * max(1, (new.bytes_fetched or 0) / (old.bytes_fetched or math.inf))

    def more_samples(old: Figures, new: Figures) -> float:
        return (new.samples + _undelivered(new, after, readers)) / max(old.samples, 1)

    # However far a loader reads ahead, it sends the same mix of requests, for the same sizes.
    in_flight = readers * settings.concurrency
    has_extras = exceeds(lambda one: _requests(one) - _gets(one), more_gets, in_flight)
    is_split = bool(before.bytes_fetched) and exceeds(_gets, more_bytes, in_flight)
    is_limited = all(_undelivered(one, after, readers) < math.inf for one in after.rounds)
    if has_extras or is_split or (is_limited and exceeds(_requests, more_samples)):
        old, new = (_requests(one) / max(one.samples, 1) for one in (before, after))
        yield _growth("requests per sample", old, new, before, after)
    elif (
        is_limited and before.bytes_fetched and exceeds(lambda one: one.bytes_fetched, more_samples)
    ):
        old, new = (_bytes_per_sample(one) or 0 for one in (before, after))
        yield _growth("bytes fetched per sample", old, new, before, after)


def _undelivered(one: Figures, result: Result, readers: int) -> float:
    """The most samples that a round may have fetched in vain. Infinite if nothing shows it."""
    settings, workload = LoaderSettings.of(result), Workload.of(result)
    if result.batches_ahead is None:
        is_plain = workload.format == "objects" and not settings.workers
        return 0 if is_plain and _reads_on_demand(one) else math.inf
    passes = workload.ranks * max(len(result.epochs), 1)
    ahead = passes * result.batches_ahead * (settings.batch_size or 1)
    if settings.concurrency > 1:
        ahead += readers * max(settings.concurrency, settings.batch_size or 1)
    if workload.format == "objects":
        return ahead
    if not (workload.shard_size and workload.sample_size):
        return math.inf
    return ahead + 2 * readers * workload.shard_size / workload.sample_size  # one open, one next


def _reads_on_demand(one: Figures) -> bool:
    """Each sample took the same number of GETs, and the store worked only while the loop waited."""
    waited = one.time_to_first_batch + one.data_wait * (one.seconds - one.time_to_first_batch)
    served = (one.store_seconds_per_sample or math.inf) * one.samples
    return _gets(one) % max(one.samples, 1) == 0 and served <= waited * (1 + _TOLERANCE)


def _known(count: Count, rounds: Sequence[Figures]) -> list[float]:
    return [value for value in map(count, rounds) if value is not None]


def _requests(figures: Figures) -> int:
    return sum((figures.requests or {}).values())


def _gets(figures: Figures) -> int:
    return (figures.requests or {}).get("GET", 0)


def _bytes_per_sample(figures: Figures) -> float | None:
    return figures.bytes_fetched / max(figures.samples, 1) if figures.bytes_fetched else None


def _growth(name: str, old: float, new: float, before: Figures, after: Figures) -> str:
    shown = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (old, new)]
    text = f"{name} grew from {shown[0]} to {shown[1]}"
    was, now = before.requests or {}, after.requests or {}
    kinds = [f"{k} {was.get(k, 0):,} -> {now[k]:,}" for k in now if now[k] > was.get(k, 0)]
    return f"{text} ({', '.join(kinds)})" if kinds and name.startswith("requests") else text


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
    if grown := grown_counts(sides.before, sides.after):
        seen = replace(seen, message=f"{seen.message}; {grown}")
    warnings = tuple(_large_growth(sides, tolerances))
    return Judgement(replace(seen, gated=bool(tolerances)), standing, warnings)


def against_baseline(
    before: Result, after: Result, tolerances: Tolerances, budget: int, paired: bool = False
) -> Judgement:
    sides = Sides.aligned(before, after, paired)
    grown, warnings = grown_counts(sides.before, sides.after), [*_large_growth(sides, tolerances)]
    old, new = sides.before.samples, sides.after.samples
    if new < old and are_whole(before, after) and not sides.by_tokens:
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
    elif seen.message == _ON_MOTO and not grown and are_known(before, after):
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
    grown, figures = grown_counts(sides.before, sides.after), main_figures(*sides.shown)
    if grown and RATE in tolerances:
        return Judgement(Comparison(Verdict.REGRESSED, grown, figures=figures), _of_counts(sides))
    if are_known(before, after):
        why = f"{grown or 'the counts are as before'}; nothing else was compared, since {why}"
    return Judgement(Comparison(Verdict.INCOMPARABLE, why, figures=figures))


def _of_counts(sides: Sides) -> Standing:
    """How far a bounded run has read ahead varies, so one round of it is not enough."""
    return Standing.FINAL if are_whole(sides.before, sides.after) else Standing.SETTLED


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


# What takes longer than in the baseline.

_MATCHES: tuple[Callable[[Hotspot], object], ...] = (
    lambda one: (one.file, one.qualname),
    lambda one: (os.path.basename(one.file), one.qualname),
    lambda one: one.qualname,
)
"""A function may have moved, and its lines do with any edit above it."""


def changes(before: Sequence[Hotspot], after: Sequence[Hotspot]) -> list[Change]:
    if not (before and after):
        return []
    left, earlier = list(before), {}
    for name_of in _MATCHES:
        for at, now in enumerate(after):
            twin = next((old for old in left if name_of(old) == name_of(now)), None)
            if twin and at not in earlier:
                earlier[at] = left.pop(left.index(twin))
    found = [_change(earlier.get(at), now) for at, now in enumerate(after)]
    found += [_change(old, replace(old, seconds_per_sample=0.0, lines=[])) for old in left]
    return sorted(found, key=lambda change: -change.growth)


def _change(old: Hotspot | None, now: Hotspot) -> Change:
    change = Change(**vars(now), before=old.seconds_per_sample if old else 0.0)
    if not (old and now.lines) or change.growth <= 0.1 * change.before:
        return change
    growth: Counter[tuple[str | None, str]] = Counter()
    for sign, side in ((1, now), (-1, old)):
        for line in side.lines:
            growth[line.call, line.kind] += sign * line.seconds_per_sample  # type: ignore[assignment]
    grown = max(now.lines, key=lambda line: growth[line.call, line.kind])
    return replace(change, line=grown.line, call=grown.call, kind=grown.kind)
