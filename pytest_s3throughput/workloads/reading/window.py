"""The window of a pass, with what a built-in loader knows of its own work."""

from __future__ import annotations

from ...meter.figures import contention_in
from ...meter.span import Window
from ...meter.trace import Trace
from ...meter.window import OwnWork, find_window
from .stats import LoaderStats

_NEIGHBOUR = 0.1


def window_of(trace: Trace, stats: LoaderStats | None) -> Window:
    own = None
    if stats and stats.settings.access == "sequential" and stats.settings.format != "objects":
        # A client may have fetched much of a shard before the window opened.
        work, workers = stats.work, stats.settings.busy_workers or 1
        worked = max(work.read_seconds + work.decode_seconds, 1e-9)
        own = OwnWork(workers * work.timed_samples / worked, stats.first_batch_seconds)
    _, others, waited = contention_in(trace.readings.contention, trace.readings.cores, *trace.span)
    core_wait = (waited or 0) * ((others or 0) > _NEIGHBOUR)
    return find_window(trace.line, trace.prefetch, trace.served, own, core_wait)
