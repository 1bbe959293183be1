"""The life of a round: a cold start, then epochs, each audited and recorded as it ends."""

from __future__ import annotations

import contextlib
import functools
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from ..hooks.torch_internals import never_free_in_children
from ..results.errors import AuditError, PipelineError, WorkerError
from ..results.labels import CacheState
from . import watchdog as workers
from .context import ReadingContext
from .epoch import Epoch
from .insight import Insight
from .monitor import Activity
from .options import Loader, ReadingOptions
from .recording import EpochRecord, over_ranks
from .slicing import Slicer
from .trace import Trace
from .watchdog import Stalled, cause_of, force_out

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


# One `for` loop over a loader: the meter's own, or the user's.


class Loop:
    """An iterator over `options.epochs` epochs. Dropping it, as `break` does, ends the epoch."""

    _epoch: Epoch | None = None

    def __init__(self, round: Round, loader: Loader, options: ReadingOptions, alone: bool) -> None:
        self._round, self._loader, self._options, self._alone = round, loader, options, alone
        self._epochs_left, self._pid = options.epochs, os.getpid()
        self._is_first = not round.epochs
        never_free_in_children(round)  # It keeps its error, whose frames hold batches.
        self._begin()

    def _begin(self) -> None:
        self._refuse_after_stall()
        self._epochs_left -= 1
        self._epoch = epoch = self._round.begin_epoch(self._loader, self._options, self._alone)
        try:
            epoch.open(self._loader)
        except Stalled as stall:
            self._stalled(stall)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._epoch in self._round.open

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        while (epoch := self._epoch) in self._round.open and epoch:
            try:
                return next(epoch.recorder)
            except StopIteration:
                pass
            except Stalled as stall:
                self._stalled(stall)
            except Exception as error:
                if cause := self._cause_of(error) or self._suspect():
                    error.__notes__ = [*getattr(error, "__notes__", ()), cause]
                raise
            self._round.end_epoch(epoch, self._is_first or self._options.epochs > 1)
            if self._epochs_left:
                self._begin()
        self._epoch = None
        self._refuse_after_stall()
        raise StopIteration

    def __len__(self) -> int:
        """As a DataLoader's iterator has one. Raises TypeError for any other."""
        return len(self._epoch and self._epoch.recorder.iterator)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """The loader's iterator may have more to offer, such as `state_dict`."""
        return getattr(self._epoch and self._epoch.recorder.iterator, name)

    def _cause_of(self, error: BaseException) -> str | None:
        recorder = self._epoch and self._epoch.recorder
        return cause_of(error, recorder.workers, recorder.failed) if recorder else None

    def _suspect(self) -> str | None:
        """A finding that can make a loader fail in any way."""
        return self._epoch.insight.cause_of_failure() if self._epoch else None

    def _stalled(self, stall: Stalled) -> NoReturn:
        self._round.abort()
        text = "\n".join(filter(None, [str(stall), self._suspect()]))
        self._round.stall, self._round.error = text, PipelineError(text)
        raise self._round.error from None

    def _refuse_after_stall(self) -> None:
        if self._round.stall:  # a retry loop has swallowed the error, and would spin for ever
            self._round.error_is_news = True
            force_out(sys._getframe(1), self._round.stall)  # noqa: SLF001

    def stop_profiling(self) -> None:
        if self._epoch:
            self._epoch.insight.stop_profiling(self._epoch.recorder.batches)

    def close(self, release: bool = True) -> None:
        if (epoch := self._epoch) and self.is_open:
            self._round.end_epoch(epoch, release=release)

    def leave(self, stepped: float | None) -> None:
        """Keeps what the epoch has, even after an error. Its open step ended at `stepped`."""
        if self._epoch and self.is_open:
            self._epoch.recorder.interrupt(stepped)
        self.close(release=False)

    def __del__(self) -> None:
        if self._epoch and self._pid == os.getpid() and not sys.is_finalizing():
            self.close(release=False)  # the iterator may live on, in a StatefulDataLoader

    def drive(self) -> None:
        """Feed every batch to the step."""
        step = self._options.step
        try:
            for batch in self:
                try:
                    if step is not None:
                        step(batch)
                finally:
                    del batch  # A traceback would keep it, for a later loader's workers to free.
        except Stalled as stall:
            self._stalled(stall)
        except BaseException as error:
            cause = self._cause_of(error)
            self._round.abort()
            if cause:
                last_line = str(error).strip().rpartition("\n")[2]
                raise WorkerError(f"{cause}\n{last_line}") from error
            raise
