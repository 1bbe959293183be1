"""A result's warnings: too short a run, uneven rounds, a warm cache, or nearly full memory."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from ..results.labels import CacheState, Task
from ..results.metrics import Figures
from ..results.result import LoaderSettings, Result, task_of
from ..results.units import format_size

_NOISY = 0.15
"""Rounds that vary by more than this hide a slowdown of the usual tolerance, 10%."""
_SLOW_START = 0.25
"""A start-up that takes this share of the epoch may be why no steady rate was found."""
_SUSPECT_SPEEDUP = 1.5
"""Imports and connections that are set up in the first round explain less than this."""
_NEARLY_FULL = 0.9
"""Memory is sampled, so the true peak may be this much nearer to the limit."""


def warnings_about(result: Result, rounds_run: int) -> Iterator[str]:
    if not result.steady and result.samples_needed and task_of(result) is Task.READING:
        yield _too_short(result)
    for finding in result.findings:
        yield finding.message
    if dropped := rounds_run - len(result.rounds):
        yield (
            f"{dropped} of {rounds_run} rounds were served from a warm cache and are "
            "left out; pass a function that makes a fresh loader, or use epochs="
        )
    if warning := _uneven_rounds(result):
        yield warning
    if warning := _full_memory(result):
        yield warning


def _too_short(result: Result) -> str:
    text = (
        "too short to reach a steady state, so the rate is a lower bound; "
        f"it needs about {result.samples_needed:,} samples an epoch"
    )
    is_start_charged = result.batches_ahead is None and not LoaderSettings.of(result).client
    takes_prefetch = result.loader is None  # `check` and `run` have no such option.
    if (
        is_start_charged
        and takes_prefetch
        and result.time_to_first_batch > _SLOW_START * result.seconds
    ):
        text += (
            ". If the loader downloads nothing while it starts, pass prefetch=N, the most batches "
            "that it buffers"
        )
    return text


def _uneven_rounds(result: Result) -> str | None:
    rates = [figures.samples_per_second for figures in result.rounds]
    if len(rates) < 2:
        return None
    if result.cache == CacheState.UNKNOWN and min(rates[1:]) > _SUSPECT_SPEEDUP * rates[0]:
        return (
            f"later rounds ran {min(rates[1:]) / rates[0]:.1f} times as fast as the first, "
            "perhaps from a warm cache; the first is the cold one"
        )
    if len(rates) < 3:
        return None
    noise = statistics.stdev(rates) / statistics.fmean(rates)
    if noise <= _NOISY:
        return None
    more = "a larger state" if result.is_checkpoint else "more samples a round"
    return f"rounds vary by {noise:.0%}; use a quieter machine, or {more}"


def _full_memory(result: Result) -> str | None:
    peak = result.peak_memory
    limit = result.memory_limit
    if not peak or not limit or peak <= _NEARLY_FULL * limit:
        return None
    text = f"memory peaked at {format_size(peak)} of {format_size(limit)}"
    if result.is_checkpoint:
        return text
    text += "; use fewer workers"
    return f"{text}, or streaming=True" if LoaderSettings.of(result).client else text


def is_warmer(later: Figures, first: Figures) -> bool:
    """Return whether a later round was served by a cache that the first one filled."""
    if later.cache == CacheState.WARM and first.cache == CacheState.COLD:
        return True
    if later.bytes_fetched is None or not first.bytes_fetched:
        return False
    return later.bytes_fetched / later.samples < 0.5 * first.bytes_fetched / first.samples
