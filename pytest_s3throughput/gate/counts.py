"""Requests, bytes and padding, which do not depend on the hardware."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from ..results.metrics import METRICS, PADDING, Figures
from ..results.result import LoaderSettings, Result, Workload
from .facts import Growth

_TOLERANCE = 0.05
"""This leaves room for a few retries."""
_BOUNDED_TOLERANCE = 0.25
"""Two bounded runs may read different samples."""
_BODIES_CUT = 1.5
"""Responses that were cut off count as requests, with few of their bytes."""
_FIRST_READ = 1 << 20
"""A mount's first request for a file covers this many bytes."""
_PADDING_ERRORS = 4
"""In simulated epochs of 8 batches, about 1 shuffle in 1,000 added this many standard errors."""
_LEAST_PADDING = 0.02
"""Padding that takes a smaller share of the data's room away is not worth a word."""

_AMPLIFICATION = METRICS["read_amplification"]
_BYTES = METRICS["bytes_fetched"]
_REQUESTS = METRICS["requests_per_sample"]

Count = Callable[[Figures], float | None]


def are_whole(before: Result, after: Result) -> bool:
    """Return whether every round of both sides read its epochs to their end."""
    return all(figures.complete for figures in (*before.rounds, *after.rounds))


def are_known(before: Result, after: Result) -> bool:
    """Return whether both sides have counts that can be compared."""
    return all(
        result.requests is not None and not _depends_on_timing(result) for result in (before, after)
    )


def _depends_on_timing(result: Result) -> bool:
    """Return whether a mount read ahead, which it does by an amount that varies from run to run."""
    if "filesystem" not in (LoaderSettings.of(result).client_options or ()):
        return False
    has_large_objects = (_bytes_per_sample(result) or 0) > _FIRST_READ
    return Workload.of(result).format != "objects" or has_large_objects


def growths(before: Result, after: Result) -> tuple[Growth, ...]:
    """Return the counts that are higher in every new round than in any old one.

    Retries only add, so the least of the new rounds is held against the most of the old.
    """
    if _depends_on_timing(before) or _depends_on_timing(after):
        return ()
    if are_whole(before, after):
        return tuple(_in_whole_epochs(before, after))
    return tuple(_in_bounded_runs(before, after))


def padding_growth(before: Result, after: Result) -> Growth | None:
    """Return how the padding grew, if by more than another shuffle of the samples explains."""
    if before.padding is None or after.padding is None or before.unit != after.unit:
        return None
    if after.padding_error is None:
        return None
    errors = [side.padding_error for side in (before, after) if side.padding_error is not None]
    # Buckets differ a lot, which is chance only in a run that reads some of them.
    error = math.sqrt(2) * (min(errors) if are_whole(before, after) else max(errors))
    growth = Growth(PADDING, before.padding, after.padding)
    is_proven = after.padding - before.padding > _PADDING_ERRORS * error
    return growth if is_proven and lost_to_padding(growth) > _LEAST_PADDING else None


def lost_to_padding(growth: Growth) -> float:
    """Return the share of its rate that an accelerator loses, which computes on padding too."""
    return (growth.after - growth.before) / (1 - growth.before)


def _in_whole_epochs(before: Result, after: Result) -> Iterator[Growth]:
    counts: dict[str, Count] = {name: row.of for name, row in METRICS.items() if row.counted}
    if before.read_amplification is None or after.read_amplification is None:
        del counts[_AMPLIFICATION.name]
        counts[_BYTES.name] = _bytes_per_sample
    for name, count in counts.items():
        old = [value for value in map(count, before.rounds) if value is not None]
        new = [value for value in map(count, after.rounds) if value is not None]
        if old and new and min(new) > max(old) * (1 + _TOLERANCE):
            yield Growth(METRICS[name], max(old), min(new))


def _in_bounded_runs(before: Result, after: Result) -> Iterator[Growth]:
    """Yield only what reading ahead cannot explain, since such a run fetches more than it uses."""
    if not are_known(before, after):
        return

    def exceeds(
        count: Count, explained: Callable[[Figures, Figures], float], slack: int = 0
    ) -> bool:
        return all(
            (count(new) or 0)
            > (count(old) or 0) * max(1, explained(old, new)) * (1 + _BOUNDED_TOLERANCE) + slack
            for old in before.rounds
            for new in after.rounds
        )

    def more_gets(old: Figures, new: Figures) -> float:
        return _gets(new) / max(_gets(old), 1)

    def more_bytes(old: Figures, new: Figures) -> float:
        return _BODIES_CUT * max(1, (new.bytes_fetched or 0) / (old.bytes_fetched or math.inf))

    def more_samples(old: Figures, new: Figures) -> float:
        return (new.samples + _most_undelivered(new, after)) / max(old.samples, 1)

    # However far a loader reads ahead, it sends the same mix of requests, for the same sizes.
    in_flight = _readers(after) * LoaderSettings.of(after).concurrency
    has_extras = exceeds(lambda figures: _requests(figures) - _gets(figures), more_gets, in_flight)
    has_smaller_gets = bool(before.bytes_fetched) and exceeds(_gets, more_bytes, in_flight)
    is_read_ahead_known = all(_most_undelivered(new, after) < math.inf for new in after.rounds)
    has_more_requests = is_read_ahead_known and exceeds(_requests, more_samples)
    if has_extras or has_smaller_gets or has_more_requests:
        yield Growth(_REQUESTS, requests_per_sample(before), requests_per_sample(after))
    elif is_read_ahead_known and before.bytes_fetched and exceeds(_BYTES.of, more_samples):
        yield Growth(_BYTES, _bytes_per_sample(before) or 0, _bytes_per_sample(after) or 0)


def _passes(result: Result) -> int:
    return Workload.of(result).ranks * max(len(result.epochs), 1)


def _readers(result: Result) -> int:
    return max(LoaderSettings.of(result).workers, 1) * _passes(result)


def _most_undelivered(figures: Figures, result: Result) -> float:
    """Return the most samples that a round can have fetched in vain, or infinity if unknown."""
    settings = LoaderSettings.of(result)
    workload = Workload.of(result)
    if result.batches_ahead is None:
        is_plain = workload.format == "objects" and not settings.workers
        return 0 if is_plain and _reads_on_demand(figures) else math.inf
    batch_size = settings.batch_size or 1
    ahead = _passes(result) * result.batches_ahead * batch_size
    if settings.concurrency > 1:
        ahead += _readers(result) * max(settings.concurrency, batch_size)
    if workload.format == "objects":
        return ahead
    if not (workload.shard_size and workload.sample_size):
        return math.inf
    # Each reader has a shard open, and may have begun the next.
    return ahead + 2 * _readers(result) * workload.shard_size / workload.sample_size


def _reads_on_demand(figures: Figures) -> bool:
    """Return whether all samples took equally many GETs, and only while the loop waited."""
    start = figures.time_to_first_batch
    waited = start + figures.data_wait * (figures.seconds - start)
    served = (figures.store_seconds_per_sample or math.inf) * figures.samples
    return _gets(figures) % max(figures.samples, 1) == 0 and served <= waited * (1 + _TOLERANCE)


def requests_per_sample(figures: Figures) -> float:
    """Unlike the figure of that name, this includes what a bounded run has read ahead."""
    return _requests(figures) / max(figures.samples, 1)


def _requests(figures: Figures) -> int:
    return sum((figures.requests or {}).values())


def _gets(figures: Figures) -> int:
    return (figures.requests or {}).get("GET", 0)


def _bytes_per_sample(figures: Figures) -> float | None:
    return figures.bytes_fetched / max(figures.samples, 1) if figures.bytes_fetched else None
