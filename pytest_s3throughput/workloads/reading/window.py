"""The window of a pass, with what a built-in loader knows of its own work."""

from __future__ import annotations

from ...meter.trace import Trace
from ...meter.window import Window, find_window
from .stats import LoaderStats


def window_of(trace: Trace, stats: LoaderStats | None) -> Window:
    window = find_window(trace.line, trace.prefetch)
    if stats and stats.settings.access == "sequential" and stats.settings.format != "objects":
        # A client may have fetched much of a shard before the window opened.
        work, workers = stats.work, stats.settings.busy_workers or 1
        worked = work.read_seconds + work.decode_seconds
        return window.slowed_to(workers * work.timed_samples / max(worked, 1e-9))
    return window
