"""The time before a loop begins, in which its loader may already have been at work.

Such work would be free: a thread pool that was made two seconds early hands its first batches
over at once. Where the facts show a head start, the epoch is restated as if the loader had been
made inside the meter, when the test function began.
"""

from __future__ import annotations

import inspect
import multiprocessing
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..hooks import tap
from ..results.labels import CacheState, Entry
from ..results.metrics import Figures
from ..results.traffic import Traffic
from ..results.units import format_seconds
from .monitor import Monitor
from .options import ReadingOptions, is_factory, is_one_shot
from .recording import EpochRecord

_SHORTEST_HEAD_START = 0.1
"""Any test takes up to this many seconds to reach its loop, without working on its data."""
_EARLY_SHARE = 0.05
"""A smaller share of the bytes may be a listing or a manifest, and is within our error."""
_READY_SHARE = 0.25
"""A first batch that takes less than this share of the usual wait was begun before the loop."""
_SHORTEST_WAIT = 0.001
"""Waits of fewer seconds than this vary too much to be compared with each other."""
_HAND_OVER_SECONDS = 50e-6
"""A batch that comes this quickly was not loaded, but only handed over."""


class Start(Enum):
    """What the kind of a loader says of when its work begins."""

    IN_THE_METER = auto()
    """A function makes it."""
    WHEN_ASKED = auto()
    """It is a generator that has not run. It may still draw on a pool that has."""
    UNKNOWN = auto()

    @classmethod
    def of(cls, loader: object) -> Start:
        if is_factory(loader):
            return cls.IN_THE_METER
        if inspect.isgenerator(loader) and inspect.getgeneratorstate(loader) == inspect.GEN_CREATED:
            return cls.WHEN_ASKED
        return cls.UNKNOWN


@dataclass(frozen=True)
class Setup:
    """What happened between the start of the test function, or its last epoch, and a loop."""

    seconds: float
    traffic: Traffic | None
    """This is None where nothing counts requests."""
    has_started_workers: bool
    age_of_older_workers: float
    """How long ago an earlier set-up began, if it started workers that are still alive, or 0."""
    start: Start = Start.UNKNOWN


class SetupTimer:
    """Runs from the start of the test function, or from the end of the last measured epoch."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._started_since: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        """Maps each worker that a set-up has started to the time at which that set-up began."""
        self.restart()

    def begin_call(self) -> None:
        self._started_since.clear()
        self.restart()

    def restart(self) -> None:
        self._traffic = self._count_traffic()
        self._workers = weakref.WeakSet(_workers())
        self._began = self._monitor.clock()

    def read(self) -> Setup:
        now = self._monitor.clock()
        traffic = self._count_traffic()
        workers = _workers()
        older = [began for worker, began in self._started_since.items() if worker in workers]
        new = [worker for worker in workers if worker not in self._workers]
        self._started_since.update(dict.fromkeys(new, self._began))
        return Setup(
            seconds=max(0.0, now - self._began),
            traffic=traffic - self._traffic if traffic and self._traffic else None,
            has_started_workers=bool(new),
            age_of_older_workers=now - min(older, default=now),
        )

    def _count_traffic(self) -> Traffic | None:
        """Return a local store's totals, or on a real one those of botocore."""
        return self._monitor.count_traffic() or tap.totals()


def _workers() -> set[object]:
    """Return the threads and processes that may load. Daemon threads are mostly libraries' own."""
    threads = [thread for thread in threading.enumerate() if not thread.daemon]
    return {*threads, *multiprocessing.active_children()}


def is_under_way(loader: object) -> bool:
    """Return whether a loader is an iterator that may have begun to work."""
    return is_one_shot(loader) and Start.of(loader) is Start.UNKNOWN


def with_setup(record: EpochRecord, setup: Setup, options: ReadingOptions) -> EpochRecord:
    """Add the set-up to the first epoch of a round, and charge it if the loader gained from it."""
    requests = setup.traffic.requests.total() if setup.traffic else None
    record = replace(
        record,
        figures=replace(record.figures, setup_seconds=setup.seconds, setup_requests=requests),
        whole=replace(record.whole, setup_seconds=setup.seconds, setup_requests=requests),
    )
    seconds = _head_start(record, setup, options)
    if not seconds:
        return record
    figures = _charged(record.whole, seconds)
    warning = (
        f"the loader was at work in the {format_seconds(seconds)} before its loop began, "
        "so that time counts against its rate; to time the loader alone, pass a function that "
        "makes it"
    )
    warnings = (*record.warnings, warning)
    return replace(record, figures=figures, whole=figures, cadence=None, warnings=warnings)


def _head_start(record: EpochRecord, setup: Setup, options: ReadingOptions) -> float:
    """Return the seconds for which the loader may have worked before its loop, or 0."""
    is_built_in = bool(record.settings.client)
    if is_built_in or options.cache == CacheState.WARM:
        return 0
    # The steady window allows for a queue whose depth was declared.
    is_bounded = record.has_fetches or options.prefetch is not None
    starts_with_loop = setup.start is Start.IN_THE_METER or is_bounded
    # Workers from an earlier set-up may be another loader's. They count only if batches were ready.
    hardly_waited = _usual_wait(record) < _SHORTEST_WAIT
    if (
        setup.age_of_older_workers
        and not starts_with_loop
        and (hardly_waited or _was_ahead(record))
    ):
        return setup.age_of_older_workers

    figures = record.figures
    early_bytes = setup.traffic.bytes_fetched if setup.traffic else 0
    loop_bytes = figures.bytes_fetched or 0
    if early_bytes and figures.bytes_fetched == 0:
        has_gained = True
    elif early_bytes and figures.bytes_delivered:
        # Bytes that the loop fetched again have saved it no time.
        spared = min(early_bytes, figures.bytes_delivered - loop_bytes)
        has_gained = spared > _EARLY_SHARE * figures.bytes_delivered
    elif starts_with_loop:
        has_gained = False
    elif setup.traffic and loop_bytes:
        has_gained = early_bytes > _EARLY_SHARE * (early_bytes + loop_bytes)
    elif setup.seconds < _SHORTEST_HEAD_START:
        has_gained = False
    elif setup.start is Start.WHEN_ASKED:  # It may be quick because it has little to do.
        has_gained = setup.has_started_workers or _was_ahead(record)
    else:
        was_ready = _was_ahead(record) or _usual_wait(record) < _HAND_OVER_SECONDS
        has_gained = setup.has_started_workers or was_ready
    return setup.seconds if has_gained else 0


def _usual_wait(record: EpochRecord) -> float:
    whole = record.whole
    batches = whole.samples / (record.settings.batch_size or 1)
    return whole.data_wait * whole.seconds / batches


def _was_ahead(record: EpochRecord) -> bool:
    """Return whether the first batch came far sooner than batches usually did."""
    wait = _usual_wait(record)
    return wait > _SHORTEST_WAIT and record.whole.time_to_first_batch < _READY_SHARE * wait


def _charged(whole: Figures, seconds: float) -> Figures:
    """Restate the figures of a whole epoch as if it had waited that much longer at its start."""
    total = whole.seconds + seconds
    share = whole.seconds / total

    def scaled(value: float | None) -> float | None:
        return None if value is None else value * share

    return replace(
        whole,
        seconds=total,
        account=dict(Counter(whole.account) + Counter({Entry.BUILDING.value: seconds})),
        window_seconds=total,
        steady=False,
        samples_per_second=whole.samples_per_second * share,
        bytes_per_second=scaled(whole.bytes_per_second),
        amount_per_second=scaled(whole.amount_per_second),
        gpu_utilization=scaled(whole.gpu_utilization),
        data_wait=1 - (1 - whole.data_wait) * share,
        time_to_first_batch=whole.time_to_first_batch + seconds,
    )
