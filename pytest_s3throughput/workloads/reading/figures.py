"""The figures that reading adds to the meter's: bytes, requests and the workers' own times."""

from __future__ import annotations

from dataclasses import replace

from ...model import pooling
from ...model.labels import CacheState
from ...model.metrics import Figures
from ...model.traffic import Traffic
from .stats import LoaderStats


def with_work(figures: Figures, stats: LoaderStats) -> Figures:
    work, timed = stats.work, stats.work.timed_samples or 1
    return replace(
        figures,
        bytes_delivered=work.bytes_delivered,
        cache=stats.cache,
        read_seconds_per_sample=work.read_seconds / timed,
        decode_seconds_per_sample=work.decode_seconds / timed,
        worker_cpu_seconds_per_sample=work.cpu_seconds / timed,
        bytes_per_read=work.bytes_read / work.reads if work.reads else None,
    )


def with_traffic(figures: Figures, traffic: Traffic | None) -> Figures:
    samples, delivered = figures.samples, figures.bytes_delivered
    if delivered:
        rate = figures.samples_per_second * delivered / samples
        figures = replace(figures, bytes_per_second=rate)
    if traffic:
        fetched, gets, cache = traffic.bytes_fetched, traffic.requests["GET"], figures.cache
        if delivered and cache == CacheState.UNKNOWN:
            cache = CacheState.COLD if fetched >= 0.9 * delivered else CacheState.WARM
        figures = replace(
            figures,
            requests=dict(traffic.requests),
            bytes_fetched=fetched,
            faults=dict(traffic.faults),
            store_seconds_per_sample=traffic.seconds / samples or None,
            bytes_per_read=figures.bytes_per_read or (fetched / gets if gets else None),
            cache=cache,
        )
    return pooling.with_ratios(figures)
