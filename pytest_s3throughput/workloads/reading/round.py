"""The life of a round: a cold start, then epochs, each audited and recorded as it ends."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import threading
from collections.abc import Callable
from dataclasses import replace

from ...meter import workers
from ...meter.monitor import Activity
from ...meter.slicing import Slicer
from ...meter.trace import Trace
from ...model.errors import AuditError
from ...model.labels import CacheState
from ..record import EpochRecord, over_ranks
from .context import ReadingContext
from .epoch import Epoch
from .insight import Insight
from .options import Loader, ReadingOptions

_log = logging.getLogger(__name__)


class Round:
    """`subject` is the same for all rounds of one loader.

    `raises` says whether an error of the measurement may be raised into the loop.
    """

    def __init__(
        self,
        context: ReadingContext,
        subject: object,
        title: str,
        raises: bool = True,
        on_active: Callable[[], None] = lambda: None,
        slicer: Slicer | None = None,
        profiles: bool = False,
    ) -> None:
        self._new_insight = functools.partial(Insight, context, subject, not slicer)
        self.profiles = profiles
        self._context, self._title, self._raises = context, title, raises
        self._on_active, self._slicer = on_active, slicer
        self.epochs: list[EpochRecord] = []
        self.open: list[Epoch] = []
        self._unsettled: list[tuple[Epoch, Trace]] = []
        self.error: Exception | None = None
        """What voids the round."""
        self.error_is_news = False
        self.stall: str | None = None
        self._origin: float | None = None
        self._lock = threading.RLock()  # so that a snapshot never falls between open and ended
        self._earlier = set(multiprocessing.active_children())

    def fail(self, error: Exception, may_raise: bool = True) -> None:
        raises = may_raise and self._raises
        self.error, self.error_is_news = self.error or error, not raises
        if raises:
            raise error

    def begin_epoch(self, loader: Loader, options: ReadingOptions, alone: bool) -> Epoch:
        dataset, monitor = self._context.dataset, self._context.monitor
        slicer, self._slicer = self._slicer, None
        if slicer and options.seconds:  # which the pauses would use up
            options = replace(options, seconds=None, batches=slicer.plan.cadence.batches)
        if dataset is not None:
            dataset.before_epoch(options)
        if self._origin is None:
            if dataset is not None:
                dataset.begin_round(loader, alone)
            self._origin = monitor.clock()
        if monitor.ranks:
            monitor.ranks.gather(None)
        number = len(self.epochs) + len(self.open) + 1
        title = self._title + f", epoch {number}" * (number > 1 or options.epochs > 1)
        _log.debug("%s: begins", title)
        insight = self._new_insight(self.profiles, options.cache == CacheState.WARM)

        def on_active() -> None:
            self._on_active()
            insight.activate()

        try:
            activity = Activity(title, on_active)
            self.open.append(Epoch(options, self._context, activity, self.fail, slicer, insight))
        except BaseException:
            insight.close()
            raise
        return self.open[-1]

    def end_epoch(self, epoch: Epoch, is_asked_for: bool = False, release: bool = True) -> None:
        """`is_asked_for` makes an epoch without samples an error."""
        is_left = not (epoch.recorder.complete or epoch.recorder.is_cut)
        self._lock.acquire()
        try:
            self.open.remove(epoch)
            trace = epoch.stop(release)
            if self.error or epoch.recorder.failed:
                return
            if not trace.line.samples:
                self._note_empty(is_asked_for, trace)
            elif is_left and self._context.monitor.ranks:
                self._unsettled.append((epoch, trace))  # ranks must meet, and this may be the GC
            else:
                self._conclude(epoch, trace)
        except Exception as error:
            self.fail(error, may_raise=not is_left)
        finally:
            self._lock.release()

    def _note_empty(self, is_error: bool, trace: Trace) -> None:
        text = "the loader delivered no samples"
        if self.epochs:
            text += f" in epoch {len(self.epochs) + 1}; is it an exhausted iterator?"
        if is_error:
            ranks, dataset = self._context.monitor.ranks, self._context.dataset
            if ranks:
                text += f" on rank {ranks.rank}, and each of the {ranks.size} needs a batch"
            if ranks and dataset is not None and dataset.has_shards:
                text += "; a rank reads whole shards, so use more of them, or smaller ones"
            raise AuditError(text)
        if trace.complete and self.epochs:
            self.epochs[-1] = replace(self.epochs[-1], warnings=(*self.epochs[-1].warnings, text))

    def _conclude(self, epoch: Epoch, trace: Trace) -> None:
        monitor = self._context.monitor
        with monitor.excused():  # the audit may have to index a source
            try:
                is_whole = epoch.audit(trace)
            except AuditError as error:
                if cause := epoch.insight.cause_of_failure():
                    raise AuditError(f"{error}\n{cause}") from None
                raise
            record = epoch.record(trace, self._origin or 0, len(self.epochs) + 1, is_whole)
        epoch.forget_loader()
        record = replace(record, request_log=()) if self.epochs else record
        self.epochs.append(over_ranks(record, trace, monitor.ranks) if monitor.ranks else record)
        if self._context.dataset is not None:
            self._context.dataset.after_epoch(self.epochs[-1].figures)
        _log.debug("%s: %s, %s", self._title, trace.prefetch, self.epochs[-1].figures)

    def so_far(self) -> list[EpochRecord]:
        """With the epochs that have not ended, which no audit or other rank has seen."""
        with self._lock:
            records = list(self.epochs)
            traces = [*self._unsettled, *((one, one.recorder.peek()) for one in list(self.open))]
        for epoch, trace in traces:
            if trace.line.samples:
                record = epoch.record(trace, self._origin or 0, len(records) + 1, False)
                if self._context.monitor.ranks:
                    record = replace(record, warnings=("an open loop has one rank's figures",))
                records.append(record)
        return records

    def abort(self) -> None:
        """After a failure: drops the open epochs, and ends the workers that the round started."""
        workers.kill([c for c in multiprocessing.active_children() if c not in self._earlier])
        while self.open:
            with contextlib.suppress(Exception):
                self.open.pop().stop(release=True)

    def close(self, settle: bool = True) -> None:
        for epoch in self.open[::-1]:
            self.end_epoch(epoch)
        while self._unsettled and settle:
            self._conclude(*self._unsettled.pop(0))
