"""The figures that reading adds to the meter's: counts, bytes, requests and the workers' times."""

from __future__ import annotations

import math
from dataclasses import replace

from ...meter.counting.counter import Tally
from ...meter.counting.tokens import Tokens
from ...meter.span import Window
from ...meter.timeline import Timeline
from ...model import pooling
from ...model.labels import CacheState
from ...model.metrics import Figures
from ...model.traffic import Traffic
from .stats import LoaderStats
from .volume import Volume


def with_count(figures: Figures, tally: Tally, is_emulated: bool, overlaps: bool) -> Figures:
    """Restates figures that were recorded by another count than the final one.

    The emulated accelerator slept by that count. Where loading `overlaps` with the step, the
    effect of the right sleep cannot be known, and the worse outcome is taken.
    """
    factor = tally.samples / figures.samples
    figures = replace(
        figures, samples=tally.samples, fewest_samples=tally.fewest, most_samples=tally.most
    )
    if factor == 1:
        return figures
    busy = figures.gpu_utilization or 0.0 if is_emulated else 0.0
    more = busy * (factor - 1)
    hidden_wait = max(0.0, -more) if overlaps else 0.0
    stretch = 1 + more + hidden_wait
    return replace(
        figures,
        samples_per_second=figures.samples_per_second * factor / stretch,
        data_wait=min(1.0, (figures.data_wait + hidden_wait) / stretch),
        gpu_utilization=min(1.0, (busy + more) / stretch) if busy else figures.gpu_utilization,
        seconds=figures.seconds * stretch,
        window_seconds=figures.window_seconds * stretch,
        samples_needed=figures.samples_needed and round(figures.samples_needed * factor),
    )


def with_tokens(figures: Figures, tokens: Tokens, line: Timeline, window: Window) -> Figures:
    """Long samples may be no slower than short ones, so a window that has them earns nothing."""
    each = tokens.total / figures.samples
    if window.steady:
        inside = tokens.running.rate(line.samples_by(window.start), line.samples_by(window.stop))
        each *= min(1.0, (inside or math.inf) * tokens.running.times[-1] / max(tokens.total, 1))
    rate = figures.samples_per_second * each
    return replace(figures, tokens=tokens.total, tokens_per_second=rate, padding=tokens.padding)


def with_work(figures: Figures, stats: LoaderStats) -> Figures:
    work, timed = stats.work, stats.work.timed_samples or 1
    return replace(
        figures,
        cache=stats.cache,
        read_seconds_per_sample=work.read_seconds / timed,
        decode_seconds_per_sample=work.decode_seconds / timed,
        worker_cpu_seconds_per_sample=work.cpu_seconds / timed,
        bytes_per_read=work.bytes_read / work.reads if work.reads else None,
    )


def with_traffic(figures: Figures, volume: Volume, traffic: Traffic | None) -> Figures:
    samples = figures.samples
    if volume.bytes:
        figures = replace(
            figures,
            bytes_per_second=figures.samples_per_second * volume.bytes / samples,
            bytes_delivered=volume.bytes if volume.is_exact else None,
        )
    if traffic:
        fetched, gets = traffic.bytes_fetched, traffic.requests["GET"]
        figures = replace(
            figures,
            requests=dict(traffic.requests),
            bytes_fetched=fetched,
            faults=dict(traffic.faults),
            store_seconds_per_sample=traffic.seconds / samples or None,
            bytes_per_read=figures.bytes_per_read or (fetched / gets if gets else None),
            cache=volume.cache if figures.cache == CacheState.UNKNOWN else figures.cache,
        )
    return pooling.with_ratios(figures)
