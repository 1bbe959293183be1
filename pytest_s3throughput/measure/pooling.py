"""Epochs into a round, ranks into a total, and rounds into a result."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from ..result import Figures

_TOTALS = ("samples", "bytes_delivered", "bytes_fetched", "requests", "faults")
_PEAKS = ("peak_memory", "gpu_memory", "wait_max", "wait_p99", "samples_needed")
_RATES = ("samples_per_second", "bytes_per_second")


def with_ratios(figures: Figures) -> Figures:
    """Only a whole epoch has them: a cut one has fetched samples that it never delivered."""
    if not figures.complete or figures.requests is None:
        return replace(figures, requests_per_sample=None, read_amplification=None)
    fetched, delivered = figures.bytes_fetched, figures.bytes_delivered
    return replace(
        figures,
        requests_per_sample=sum(figures.requests.values()) / max(figures.samples, 1),
        read_amplification=fetched / delivered if fetched is not None and delivered else None,
    )


def _combine(parts: Sequence[Figures], rule: Callable[[str, list[Any]], Any]) -> Figures:
    combined: dict[str, Any] = {}
    for name in (field.name for field in fields(Figures)):
        values = [getattr(part, name) for part in parts]
        if name in ("steady", "complete"):
            combined[name] = all(values)
        elif name == "cache":
            combined[name] = values[0] if len(set(values)) == 1 else "mixed"
        elif name in _PEAKS and None in values:
            combined[name] = max((value for value in values if value is not None), default=None)
        else:
            combined[name] = None if None in values else rule(name, values)
    return Figures(**combined)


def _total(values: list[Any]) -> Any:
    return (
        dict(sum(map(Counter, values), Counter())) if isinstance(values[0], dict) else sum(values)
    )


def over_epochs(epochs: Sequence[Figures]) -> Figures:
    weights = [max(epoch.window_seconds, 1e-9) for epoch in epochs]

    def rule(name: str, values: list[Any]) -> Any:
        if name in (*_TOTALS, "seconds", "window_seconds", "memory_growth"):
            return _total(values)
        if name in _PEAKS:
            return max(values)
        if name == "time_to_first_batch":
            return values[0]
        return sum(v * weight for v, weight in zip(values, weights, strict=True)) / sum(weights)

    return with_ratios(_combine(epochs, rule)) if epochs[1:] else epochs[0]


def over_ranks(ranks: Sequence[Figures], hosts: int) -> Figures:
    def rule(name: str, values: list[Any]) -> Any:
        if name in (
            *_TOTALS,
            *_RATES,
            "peak_memory",
            "memory_growth",
            "gpu_power",
            "samples_needed",
        ):
            return _total(values)
        if name in (*_PEAKS, "seconds", "time_to_first_batch"):
            return max(values)
        if name == "cpu_utilization":
            return min(1.0, sum(values) / hosts)
        return statistics.fmean(values)

    return with_ratios(_combine(ranks, rule))


def over_rounds(rounds: Sequence[Figures]) -> Figures:
    def rule(name: str, values: list[Any]) -> Any:
        if name in ("peak_memory", "gpu_memory", "wait_max", "samples_needed"):
            return max(values)
        if isinstance(values[0], dict):
            return sorted(values, key=lambda counts: sum(counts.values()))[len(values) // 2]
        return (statistics.median_low if isinstance(values[0], int) else statistics.median)(values)

    return _combine(rounds, rule)
