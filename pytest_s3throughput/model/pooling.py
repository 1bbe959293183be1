"""Epochs into a round, ranks into a total, and rounds into a result."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .labels import CacheState
from .metrics import METRICS, Figures, Metric, Pool


def with_ratios(figures: Figures) -> Figures:
    """Only a whole epoch has them: a cut one has fetched samples that it never delivered."""
    if not figures.complete or figures.requests is None:
        return replace(figures, requests_per_sample=None, read_amplification=None)
    fetched, delivered = figures.bytes_fetched, figures.bytes_delivered
    requests = sum(figures.requests.values())
    return replace(
        figures,
        requests_per_sample=None if figures.is_checkpoint else requests / max(figures.samples, 1),
        request_count=requests if figures.is_checkpoint else None,
        read_amplification=fetched / delivered if fetched is not None and delivered else None,
    )


def _pooled(pool: Pool, values: list[Any], weights: Sequence[float]) -> Any:
    first = values[0]
    match pool:
        case Pool.MEAN | Pool.PER_HOST:
            total = sum(value * weight for value, weight in zip(values, weights, strict=True))
            return total / sum(weights) if pool is Pool.MEAN else min(1.0, total)
        case Pool.MEDIAN if isinstance(first, dict):
            return sorted(values, key=lambda counts: sum(counts.values()))[len(values) // 2]
        case Pool.MEDIAN:
            return (statistics.median_low if isinstance(first, int) else statistics.median)(values)
        case Pool.TOTAL if isinstance(first, dict):
            return dict(sum(map(Counter, values), Counter()))
        case Pool.SAME:
            return first if len(set(values)) == 1 else CacheState.MIXED
        case Pool.FIRST:
            return first
    return {Pool.TOTAL: sum, Pool.MAX: max, Pool.ALL: all}[pool](values)  # type: ignore[operator]


def _combine(
    parts: Sequence[Figures], rule: Callable[[Metric], Pool], weights: Sequence[float] = ()
) -> Figures:
    combined: dict[str, Any] = dict.fromkeys(METRICS)
    for name, metric in METRICS.items():
        known = [value for value in map(metric.of, parts) if value is not None]
        if len(known) == len(parts) or (known and metric.partial):
            combined[name] = _pooled(rule(metric), known, weights)
    return Figures(**combined)


def over_epochs(epochs: Sequence[Figures]) -> Figures:
    first, last = epochs[0], epochs[-1]
    if not epochs[1:]:
        return first
    pooled = _combine(epochs, lambda m: m.epochs, [max(e.window_seconds, 1e-9) for e in epochs])
    if first.peak_memory and last.peak_memory:  # what is kept between epochs lies in no window
        growth = (first.memory_growth or 0) + last.peak_memory - first.peak_memory
        pooled = replace(pooled, memory_growth=growth)
    return with_ratios(pooled)


def over_ranks(ranks: Sequence[Figures], hosts: int) -> Figures:
    total = _combine(ranks, lambda m: m.ranks, [1 / hosts] * len(ranks))
    if total.cpu_taken_by_test is not None and total.cpu_taken_by_others is not None:
        # Each rank took the rest of its host's ranks for strangers.
        siblings = total.cpu_taken_by_test * (1 - hosts / len(ranks))
        total = replace(total, cpu_taken_by_others=max(0.0, total.cpu_taken_by_others - siblings))
    return with_ratios(total)


def over_rounds(rounds: Sequence[Figures]) -> Figures:
    return _combine(rounds, lambda m: m.rounds)
