"""A round of reading: a cold start, and then epochs, each audited and recorded as it ends."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

from ..gate.slices import Slice
from ..hooks.torch_internals import never_free_in_children
from ..results.errors import AuditError, PipelineError, WorkerError
from ..results.labels import CacheState
from .context import ReadingContext
from .epoch import Epoch
from .head_start import Setup, Start
from .insight import Insight
from .options import Loader, ReadingOptions, made_once
from .recorder import Recorder
from .recording import EpochRecord, over_ranks
from .slicing import Slicer
from .trace import Trace
from .watchdog import Stalled, cause_of, force_out, kill

_log = logging.getLogger(__name__)

_ONE_RANK_ONLY = "until its loop has ended, a result has the figures of one rank only"


class Round:
    """The epochs of one round, some of which may still be open.

    Args:
        subject: Any object that is the same for all rounds of one loader.
        title: What the progress line calls the round.
        raises: Whether an error of the measurement may be raised into the loop.
        on_active: Called whenever one of its loops becomes the one that asks for batches.
        slicer: Times the first epoch in slices.
        profiles: Whether to sample the loader's stacks.
        setup: What came before the first epoch, if that is known.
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
        setup: Setup | None = None,
    ) -> None:
        self.slicer = slicer
        self.profiles = profiles
        self.epochs: list[EpochRecord] = []
        self.open: list[Epoch] = []
        self.error: Exception | None = None
        """The error that voids the round."""
        self.error_is_news = False
        """Whether the user's code has yet to see that error."""
        self.stall: str | None = None
        self._context = context
        self._subject = subject
        self._title = title
        self._raises = raises
        self._on_active = on_active
        self._setup = setup
        self._origin: float | None = None
        """When the first epoch began."""
        self._unsettled: list[Epoch] = []
        """The epochs that were left early, and whose ranks have not met yet."""
        self._lock = threading.RLock()  # A snapshot must not fall between open and ended.
        self._earlier_children = set(multiprocessing.active_children())

    def fail(self, error: Exception, may_raise: bool = True) -> None:
        """Void the round, and raise the error unless it must wait for the result."""
        raises = may_raise and self._raises
        self.error = self.error or error
        self.error_is_news = not raises
        if raises:
            raise error

    def begin_epoch(self, loader: Loader, options: ReadingOptions, alone: bool) -> Epoch:
        dataset = self._context.dataset
        monitor = self._context.monitor
        is_first = self._origin is None
        slicer = self.slicer if is_first else None
        if slicer and options.seconds:  # The pauses would use those seconds up.
            cadence = slicer.plan.cadence
            batches = options.batches if cadence.is_open_ended else cadence.batches
            options = replace(options, seconds=None, batches=batches)
        if dataset is not None:
            dataset.before_epoch(options)
        if is_first:
            if dataset is not None:
                dataset.begin_round(loader, alone)
            self._origin = monitor.clock()
        if monitor.ranks:
            monitor.ranks.gather(None)
        setup = replace(self._setup, start=Start.of(loader)) if self._setup and is_first else None
        epoch = Epoch(self._new_recorder(options), self._context, slicer, setup)
        self.open.append(epoch)
        if slicer:
            slicer.start()
        return epoch

    def _new_recorder(self, options: ReadingOptions) -> Recorder:
        number = len(self.epochs) + len(self.open) + 1
        title = self._title
        if number > 1 or options.epochs > 1:
            title += f", epoch {number}"
        _log.debug("%s: begins", title)
        is_sliced = self.slicer is not None
        is_warm = options.cache == CacheState.WARM
        insight = Insight(self._context, self._subject, not is_sliced, self.profiles, is_warm)

        def on_active() -> None:
            self._on_active()
            insight.activate()

        try:
            return Recorder(title, on_active, self.fail, options, self._context, insight, is_sliced)
        except BaseException:
            insight.close()
            raise

    def end_epoch(self, epoch: Epoch, needs_samples: bool = False, release: bool = True) -> None:
        """Stop the epoch and audit it. `release` also ends its iterator's workers."""
        recorder = epoch.recorder
        with self._lock:
            try:
                self.open.remove(epoch)
                epoch.stop(release, for_audit=not (self.error or recorder.failed))
                if self.error or recorder.failed:
                    return
                if not recorder.line.samples:
                    self._note_empty(recorder.trace, needs_samples)
                elif recorder.was_left and self._context.monitor.ranks:
                    # The ranks must meet to conclude it, and this may be the garbage collector.
                    self._unsettled.append(epoch)
                else:
                    self._conclude(epoch)
                self._context.after_epoch()
            except Exception as error:
                self.fail(error, may_raise=not recorder.was_left)

    def _note_empty(self, trace: Trace, is_error: bool) -> None:
        text = "the loader delivered no samples"
        if self.epochs:
            text += f" in epoch {len(self.epochs) + 1}; is it an exhausted iterator?"
        if is_error:
            ranks = self._context.monitor.ranks
            dataset = self._context.dataset
            if ranks:
                text += f" on rank {ranks.rank}, and each of the {ranks.size} needs a batch"
            if ranks and dataset is not None and dataset.has_shards:
                text += "; a rank reads whole shards, so use more of them, or smaller ones"
            raise AuditError(text)
        if trace.complete and self.epochs:
            self.epochs[-1] = replace(self.epochs[-1], warnings=(*self.epochs[-1].warnings, text))

    def _conclude(self, epoch: Epoch) -> None:
        """Audit an epoch that has been stopped, and keep its record."""
        trace = epoch.recorder.trace
        monitor = self._context.monitor
        with monitor.excused():  # The audit may have to index a source.
            try:
                epoch.audit()
            except AuditError as error:
                if cause := epoch.insight.cause_of_failure():
                    raise AuditError(f"{error}\n{cause}") from None
                raise
            record = epoch.record(trace, self._origin or 0.0, len(self.epochs) + 1)
        epoch.recorder.forget_loader()
        if self.epochs:  # Only the first epoch's requests are shown.
            record = replace(record, request_log=())
        if monitor.ranks:
            record = over_ranks(record, trace, monitor.ranks)
        self.epochs.append(record)
        if self._context.dataset is not None:
            self._context.dataset.after_epoch(record.figures)
        _log.debug("%s: %s, %s", self._title, trace.prefetch, record.figures)

    def so_far(self) -> tuple[tuple[EpochRecord, ...], tuple[EpochRecord, ...]]:
        """Return the records of the epochs that have ended, and of those that have not.

        Any thread may call this.
        """
        with self._lock:
            ended = tuple(self.epochs)
            traces = [(epoch, epoch.recorder.trace) for epoch in self._unsettled]
            traces += [(epoch, epoch.recorder.peek()) for epoch in self.open[:]]
        records: list[EpochRecord] = []
        for epoch, trace in traces:
            if trace.line.samples:
                record = epoch.record(trace, self._origin or 0.0, len(ended) + len(records) + 1)
                if self._context.monitor.ranks:
                    record = replace(record, warnings=(_ONE_RANK_ONLY,))
                records.append(record)
        return ended, tuple(records)

    def abort(self) -> None:
        """Drop the open epochs after a failure, and end the workers that the round started."""
        children = multiprocessing.active_children()
        kill([child for child in children if child not in self._earlier_children])
        while self.open:
            with contextlib.suppress(Exception):
                self.open.pop().stop(release=True)

    def close(self, settle: bool = True) -> None:
        """End the open epochs. Only with `settle` do the ranks meet to conclude them."""
        for epoch in self.open[::-1]:
            self.end_epoch(epoch)
        while self._unsettled and settle:
            self._conclude(self._unsettled.pop(0))


class Loop:
    """One `for` loop over `options.epochs` epochs. Dropping it, as `break` does, ends the epoch.

    `before_batch` is called whenever the loop asks for a batch.
    """

    _epoch: Epoch | None = None

    def __init__(
        self,
        round: Round,
        loader: Loader,
        options: ReadingOptions,
        alone: bool,
        before_batch: Callable[[Epoch], None] | None = None,
    ) -> None:
        self._round = round
        self._loader = made_once(loader)
        self._options = options
        self._alone = alone
        self._before_batch = before_batch
        self._epochs_left = options.epochs
        self._pid = os.getpid()
        self._needs_samples = not round.epochs or options.epochs > 1
        never_free_in_children(round)  # A round keeps its error, whose frames hold batches.
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._refuse_after_stall()
        self._epochs_left -= 1
        self._epoch = self._round.begin_epoch(self._loader, self._options, self._alone)
        try:
            self._epoch.recorder.open(self._loader)
        except Stalled as stall:
            self._raise_stall(stall)
        except BaseException:
            self.close()
            raise

    @property
    def is_open(self) -> bool:
        return self._epoch in self._round.open

    def __iter__(self) -> Loop:
        return self

    def __next__(self) -> Any:
        epoch = self._epoch
        while epoch is not None and epoch in self._round.open:
            try:
                if self._before_batch:
                    self._before_batch(epoch)
                return epoch.recorder.__next__()  # `next` would take a detour through C.
            except StopIteration:
                pass
            except Stalled as stall:
                self._raise_stall(stall)
            except Exception as error:
                if cause := self._lost_worker(error) or epoch.insight.cause_of_failure():
                    error.__notes__ = [*getattr(error, "__notes__", ()), cause]
                raise
            self._round.end_epoch(epoch, self._needs_samples)
            if self._epochs_left:
                self._begin_epoch()
            epoch = self._epoch
        self._epoch = None
        self._loader = ()  # Persistent workers end with a loader that only we held.
        self._refuse_after_stall()
        raise StopIteration

    @property
    def _iterator(self) -> Any:
        return self._epoch.recorder.iterator if self._epoch else None

    def __len__(self) -> int:
        """Return the length of a DataLoader's iterator. Most others raise TypeError."""
        return len(self._iterator)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        """Pass on the other attributes of the loader's iterator, such as `state_dict`."""
        return getattr(self._iterator, name)

    def _lost_worker(self, error: BaseException) -> str | None:
        """Return why a worker died, if that is what the error is about."""
        if not self._epoch:
            return None
        return cause_of(error, self._epoch.recorder.workers, self._epoch.recorder.failed)

    def _raise_stall(self, stall: Stalled) -> NoReturn:
        self._round.abort()
        text = str(stall)
        if cause := self._epoch and self._epoch.insight.cause_of_failure():
            text += f"\n{cause}"
        self._round.stall = text
        self._round.error = PipelineError(text)
        raise self._round.error from None

    def _refuse_after_stall(self) -> None:
        if self._round.stall:  # A retry loop has swallowed the error, and would spin for ever.
            self._round.error_is_news = True
            force_out(sys._getframe(1), self._round.stall)  # noqa: SLF001

    def stop_profiling(self) -> None:
        if self._epoch:
            self._epoch.insight.stop_profiling(self._epoch.recorder.batches)

    def close(self, release: bool = True) -> None:
        if self._epoch and self.is_open:
            self._round.end_epoch(self._epoch, release=release)

    def leave(self, stepped: float | None) -> None:
        """End the epoch and keep what it has, even after an error. Its step ended at `stepped`."""
        if self._epoch and self.is_open:
            recorder = self._epoch.recorder
            recorder.failed = False
            if stepped is not None:
                recorder.left_at = stepped
        self.close(release=False)

    def __del__(self) -> None:
        if self._epoch and self._pid == os.getpid() and not sys.is_finalizing():
            self.close(release=False)  # The iterator may live on, in a StatefulDataLoader.

    def drive(self, in_slices: bool = False) -> Slice | None:
        """Feed batches to the step until the loop ends, or until a slice does, and return that."""
        step = self._options.step
        slicer = self._round.slicer if in_slices else None
        try:
            for batch in self:
                try:
                    if step is not None:
                        step(batch)
                finally:
                    del batch  # A traceback would keep it, for a later loader's workers to free.
                if slicer and self._epoch and slicer.is_due(self._epoch.recorder):
                    return slicer.pause(self._epoch.recorder)
        except Stalled as stall:
            self._raise_stall(stall)
        except BaseException as error:
            cause = self._lost_worker(error)
            self._round.abort()
            if cause:
                last_line = str(error).strip().rpartition("\n")[2]
                raise WorkerError(f"{cause}\n{last_line}") from error
            raise
        return None
