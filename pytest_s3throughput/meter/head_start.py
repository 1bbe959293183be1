"""The time before a loop begins, in which its loader may already have been at work.

Such work would be free: a thread pool that was made two seconds early hands its first batches
over at once. Where the facts show a head start, the epoch is restated as if the loader had been
made inside the meter, when the test function began.
"""

from __future__ import annotations

import multiprocessing
import threading
from dataclasses import dataclass, replace

from ..results.labels import CacheState
from ..results.metrics import Figures
from ..results.traffic import Traffic
from ..results.units import format_seconds
from .monitor import Monitor
from .options import ReadingOptions
from .recording import EpochRecord

_SHORTEST_HEAD_START = 0.1
"""Seconds. Any test takes a moment to reach its loop, which is no work on its data."""
_EARLY_SHARE = 0.05
"""Less of the epoch's bytes than this is a listing or a manifest, and within the meter's error."""
_READY_SHARE = 0.25
"""A loader that starts when it is asked takes at least its usual time for its first batch."""
_HAND_OVER_SECONDS = 50e-6
"""A batch that comes this quickly was not loaded, but only handed over."""


@dataclass(frozen=True)
class Setup:
    """What happened between the start of the test function and the start of a loop."""

    seconds: float
    traffic: Traffic | None
    """None where the store does not count."""
    has_started_workers: bool


class SetupTimer:
    """Runs from the start of the test function, or from the end of the last measured epoch."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self.restart()

    def restart(self) -> None:
        self._traffic = self._monitor.count_traffic()
        self._workers = _workers()
        self._began = self._monitor.clock()

    def read(self) -> Setup:
        seconds = max(0.0, self._monitor.clock() - self._began)
        traffic = self._monitor.count_traffic()
        return Setup(
            seconds=seconds,
            traffic=traffic - self._traffic if traffic and self._traffic else None,
            has_started_workers=bool(_workers() - self._workers),
        )


def _workers() -> set[object]:
    """Return the threads and processes that may load. Daemon threads are mostly libraries' own."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return {*threads, *multiprocessing.active_children()}


def with_setup(
    record: EpochRecord, setup: Setup, options: ReadingOptions, is_made_inside: bool
) -> EpochRecord:
    """Add the set-up to the first epoch of a round, and charge it if the loader gained from it."""
    requests = setup.traffic.requests.total() if setup.traffic else None
    record = replace(
        record,
        figures=replace(record.figures, setup_seconds=setup.seconds, setup_requests=requests),
        whole=replace(record.whole, setup_seconds=setup.seconds, setup_requests=requests),
    )
    if not _had_head_start(record, setup, options, is_made_inside):
        return record
    figures = _charged(record.whole, setup.seconds)
    warning = (
        f"the loader was at work in the {format_seconds(setup.seconds)} before its loop began, "
        "so that time counts against its rate; to time the loader alone, pass a function that "
        "makes it"
    )
    warnings = (*record.warnings, warning)
    return replace(record, figures=figures, whole=figures, cadence=None, warnings=warnings)


def _had_head_start(
    record: EpochRecord, setup: Setup, options: ReadingOptions, is_made_inside: bool
) -> bool:
    figures = record.figures
    is_built_in = bool(record.settings.client)
    if is_built_in or options.cache == CacheState.WARM:
        return False
    early_bytes = setup.traffic.bytes_fetched if setup.traffic else 0
    loop_bytes = figures.bytes_fetched or 0
    if early_bytes and not loop_bytes:
        return True
    if early_bytes and figures.bytes_delivered:
        # What the loop fetched once more had gained it nothing.
        spared = min(early_bytes, figures.bytes_delivered - loop_bytes)
        return spared > _EARLY_SHARE * figures.bytes_delivered
    if is_made_inside or record.has_fetches or options.prefetch is not None:
        return False
    if setup.traffic and loop_bytes:
        return early_bytes > _EARLY_SHARE * (early_bytes + loop_bytes)
    # No request was seen, so only the loader's behaviour can tell.
    return setup.seconds >= _SHORTEST_HEAD_START and (
        setup.has_started_workers or _had_batches_ready(record)
    )


def _had_batches_ready(record: EpochRecord) -> bool:
    whole = record.whole
    batches = whole.samples / (record.settings.batch_size or 1)
    usual_wait = whole.data_wait * whole.seconds / batches
    return usual_wait < _HAND_OVER_SECONDS or whole.time_to_first_batch < _READY_SHARE * usual_wait


def _charged(whole: Figures, seconds: float) -> Figures:
    """Restate the figures of a whole epoch as if it had waited that much longer at its start."""
    total = whole.seconds + seconds
    share = whole.seconds / total

    def scaled(value: float | None) -> float | None:
        return None if value is None else value * share

    return replace(
        whole,
        seconds=total,
        window_seconds=total,
        steady=False,
        samples_per_second=whole.samples_per_second * share,
        bytes_per_second=scaled(whole.bytes_per_second),
        tokens_per_second=scaled(whole.tokens_per_second),
        gpu_utilization=scaled(whole.gpu_utilization),
        data_wait=1 - (1 - whole.data_wait) * share,
        time_to_first_batch=whole.time_to_first_batch + seconds,
    )
