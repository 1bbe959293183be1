"""One `for` loop over a loader: the meter's own, or the user's."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

from ...meter.forks import never_free_in_children
from ...meter.watchdog import Stalled, force_out
from ...meter.workers import cause_of
from ...model.errors import PipelineError, WorkerError
from .epoch import Epoch
from .options import Loader, ReadingOptions
from .round import Round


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
