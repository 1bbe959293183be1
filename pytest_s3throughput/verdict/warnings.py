"""What to beware of in a result."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from ..model.labels import CacheState, Code, Task
from ..model.metrics import Figures
from ..model.result import Result
from ..model.setup import task_of
from ..model.units import format_size

_NOISY = 0.15
_SLOW_START = 0.25
_SUSPECT_SPEEDUP = 1.5


def warnings_about(result: Result, rounds_run: int) -> Iterator[str]:
    yield from (one.message for one in result.findings if one.code == Code.IDLE_WORKERS)
    if not result.steady and result.samples_needed and task_of(result) is Task.READING:
        is_charged = result.batches_ahead is None and not result.settings.get("client")
        has_slow_start = result.time_to_first_batch > _SLOW_START * result.seconds
        vouch = ". If its start-up is no work on data, say so with prefetch=, the batches it holds"
        yield (
            "too short to reach a steady state, so the rate is a lower bound; "
            f"it needs about {result.samples_needed:,} samples an epoch"
        ) + vouch * (is_charged and has_slow_start)
    yield from (finding.message for finding in result.findings if finding.code != Code.IDLE_WORKERS)
    rates = [one.samples_per_second for one in result.rounds]
    if dropped := rounds_run - len(rates):
        yield (
            f"{dropped} of {rounds_run} rounds were served from a warm cache and are "
            "left out; pass a function that makes a fresh loader, or use epochs="
        )
    if (
        result.cache == CacheState.UNKNOWN
        and rates[1:]
        and min(rates[1:]) > _SUSPECT_SPEEDUP * rates[0]
    ):
        yield (
            f"later rounds ran {min(rates[1:]) / rates[0]:.1f} times as fast as the first, "
            "perhaps from a warm cache; the first is the cold one"
        )
    elif len(rates) > 2 and (noise := statistics.stdev(rates) / statistics.fmean(rates)) > _NOISY:
        more = "a larger state" if result.is_checkpoint else "more samples a round"
        yield f"rounds vary by {noise:.0%}; use a quieter machine, or {more}"
    peak, limit = result.peak_memory, result.memory_limit
    if peak and limit and peak > 0.9 * limit:
        fewer = "; use fewer workers" + ", or streaming=True" * bool(result.settings.get("client"))
        sizes = f"{format_size(peak)} of {format_size(limit)}"
        yield f"memory peaked at {sizes}" + fewer * (not result.is_checkpoint)


def is_warmer(later: Figures, first: Figures) -> bool:
    """Whether a later round was served by a cache that the first one filled."""
    if later.cache == CacheState.WARM and first.cache == CacheState.COLD:
        return True
    if later.bytes_fetched is None or not first.bytes_fetched:
        return False
    return later.bytes_fetched / later.samples < 0.5 * first.bytes_fetched / first.samples
