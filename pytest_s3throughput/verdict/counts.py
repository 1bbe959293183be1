"""Requests and bytes, which have no noise, but for a mount's, and do not depend on the hardware."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from ..model.metrics import METRICS, Figures
from ..model.result import Result
from ..model.setup import LoaderSettings, Workload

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


def grown(before: Result, after: Result) -> str | None:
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
