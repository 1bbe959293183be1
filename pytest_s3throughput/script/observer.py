"""Records the loops of one of a script's processes, and reports them to the command."""

from __future__ import annotations

import math
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing import util
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..hooks import agent
from ..hooks.channel import Slot
from ..hooks.sources import SourceFiles
from ..meter.context import ReadingContext
from ..meter.loaders import attribute, length_of
from ..meter.monitor import Monitor
from ..meter.options import ReadingOptions
from ..meter.round import Loop, Round
from ..profiler.inspector import new_agent
from ..results.redaction import redact
from ..results.units import format_seconds
from .loaders import (
    Sites,
    describe,
    has_gradients,
    in_sight,
    leaning_of_callers,
    rank_and_ranks,
    reading_context,
)
from .records import Event, Folder, LoaderRecord, ProcessRecord, State

if TYPE_CHECKING:
    from .time_limit import Stopper

_PROFILED_SECONDS = 60
"""Stacks are sampled for this long, which gives at least 200 samples of the loader's work."""
_STACK_SPARSENESS = 5
"""Stacks are sampled this many times less often than in a round that only profiles."""
_SPARSENESS_WITH_WORKERS = 10
"""Several workers do the same work, so half as many samples of each give the same detail."""
_PROBE_SPARSENESS = 4
"""The probes take 0.7% of a core in a test. Real training should lose less than 0.2% to them."""
_ALWAYS_MEASURED = 5
"""This many epochs of each loader are always measured, to show a cold start and any leak."""
_EPOCHS_SHARE = 0.005
"""A later epoch is measured only while the fixed costs of all stay under this share of the time."""
_REPORTS_SHARE = 0.001
"""The share of the time that the reports between the ends of epochs may take."""
_SECONDS_BETWEEN_REPORTS = 2.0
"""A script that is killed loses at least this much of its figures."""
_SECONDS_TO_REACH_BATCH = 2.0
"""The loop gets this long to end its epoch, well within the command's wait for a last report."""
_POLL = 0.5
"""The folder is checked only this often, since each check takes the GIL from the loop."""
_LONG_WAIT = 5.0
"""A loop that has waited for more seconds than this when it is ended may have been stuck."""


@dataclass(eq=False)
class _Stream:
    """A loader, or the loaders that a script makes anew for each epoch."""

    record: LoaderRecord
    round: Round
    loader: Callable[[], object]
    """A weak reference to the latest of those loaders."""
    open_pass: Pass | None = None

    @property
    def measured_seconds(self) -> float:
        return sum(epoch.figures.seconds for epoch in self.round.epochs)

    @property
    def is_between_epochs(self) -> bool:
        """Whether the last epoch is over. Frameworks never ask for the batch after the last."""
        return self.open_pass is None or self.open_pass.batches_left == 0

    def is_continued_by(self, loader: object, place: str | None) -> bool:
        """Return whether a new loader, with the same description, is this stream's next epoch."""
        if not self.is_between_epochs:
            return False
        latest = self.loader()
        if latest is not None:
            return attribute(latest, "dataset") is attribute(loader, "dataset")
        return self.record.place == place


class Pass:
    """One measured loop of the script's."""

    def __init__(self, observer: Observer, stream: _Stream, loop: Loop, length: int | None) -> None:
        self.batches_left = length
        self.asked_at: float | None = None
        """When the script asked for the batch that it is waiting for."""
        self._observer = observer
        self._stream = stream
        self._loop = loop
        self._pid = os.getpid()
        self._handed_at: float | None = None
        """When the script got the batch that it is working on."""
        self._steps = 0
        self._seconds_in_steps = 0.0
        self._optimizer_steps = observer.optimizer_steps()
        self._profile_ends_at = perf_counter() + _PROFILED_SECONDS - stream.measured_seconds

    @property
    def _is_open(self) -> bool:
        return self._stream.open_pass is self and self._pid == os.getpid()

    def advance(self) -> None:
        """Fetch a batch through the meter, unless the measuring has ended."""
        if not self._is_open:
            return
        if self._observer.is_asked_to_finish:
            self._observer.finish()
            return
        self.asked_at = perf_counter()
        self._end_step(self.asked_at)
        try:
            next(self._loop)
        except StopIteration:
            self.leave()
            return
        self.asked_at = None
        self._handed_at = perf_counter()
        if self.batches_left:
            self.batches_left -= 1

    def _end_step(self, now: float) -> None:
        optimizer_steps = self._observer.optimizer_steps()
        if self._handed_at is not None:
            self._steps += 1
            self._seconds_in_steps += now - self._handed_at
            if optimizer_steps != self._optimizer_steps and has_gradients():
                self._stream.record.trains = True
            if now > self._profile_ends_at:
                self._profile_ends_at = math.inf
                self._loop.stop_profiling()
        self._optimizer_steps = optimizer_steps
        self._handed_at = None

    def leave(self) -> None:
        """End the epoch. The last step is given the mean time, since other work may follow it."""
        if not self._is_open:
            return
        self._stream.open_pass = None
        began = perf_counter()
        step_ended_at = None
        if self._handed_at is not None and self._steps:
            step_ended_at = self._handed_at + self._seconds_in_steps / self._steps
        self._loop.leave(step_ended_at)
        self._observer.report()
        self._observer.fixed_costs += perf_counter() - began


class Observer:
    """Measures all the loaders of one process. It starts no thread until the first loop begins."""

    def __init__(self, folder: Folder) -> None:
        self.is_asked_to_finish = False
        self.fixed_costs = 0.0
        """The seconds that it took to begin and to end the measured epochs."""
        self._folder = folder
        self._orders = self._folder.orders()
        self._files = SourceFiles(self._orders.root)
        self.sites = Sites(self._files)
        self._streams: list[_Stream] = []
        self._context: ReadingContext | None = None
        self._stopper: Stopper | None = None
        self._has_stepped = False
        self._optimizer_steps = 0
        self._report_lock = threading.RLock()
        self._is_finished = False

    def stop_check_for(self, loader: object) -> Callable[[], None] | None:
        """Return what to call before each of a loader's batches, if there is a time limit."""
        if not self._orders.seconds:
            return None
        if self._stopper is None:
            from .time_limit import Stopper

            _, ranks = rank_and_ranks()
            self._stopper = Stopper(self._folder, self._orders.seconds, has_other_ranks=ranks > 1)
        stopper = self._stopper
        name = describe(loader).name_on_all_ranks

        def stop_if_due() -> None:
            if stopper.is_due(name):
                self.finish()
                stopper.stop()

        return stop_if_due

    def begin(self, loader: Any, seconds_in_loader: Callable[[], float]) -> Pass | None:
        """Begin to measure an epoch, and return None if this one is not to be measured."""
        if self._is_finished or self.is_asked_to_finish:
            return None
        if self._context is None:
            self._context = self._start()
        stream = self._stream_of(loader, self._context)
        for other in self._streams:
            if other.open_pass and (other is stream or other.is_between_epochs):
                other.open_pass.leave()
        stream.record.passes += 1

        began = perf_counter()
        is_affordable = self.fixed_costs <= _EPOCHS_SHARE * (began - self._started_at)
        if stream.round.error or not (len(stream.round.epochs) < _ALWAYS_MEASURED or is_affordable):
            return None
        self._plan_profile(stream)
        options = ReadingOptions(has_step=True, may_have_tokens=True, tokens=self._orders.tokens)
        loop = Loop(stream.round, loader, options, alone=False)
        stream.open_pass = Pass(self, stream, loop, length_of(loader))
        # The loop's own part of ending the epoch will cost twice as much again.
        self.fixed_costs += 3 * (perf_counter() - began - seconds_in_loader())
        return stream.open_pass

    def _plan_profile(self, stream: _Stream) -> None:
        seconds = stream.measured_seconds
        stream.round.profiles = seconds < _PROFILED_SECONDS
        if stream.round.profiles and (channel := agent.own_channel()):
            has_workers = stream.record.about.workers > 1
            sparseness = _SPARSENESS_WITH_WORKERS if has_workers else _STACK_SPARSENESS
            channel.slots[Slot.SPARSENESS] = sparseness
            channel.slots[Slot.PROFILED_BEFORE] = int(seconds)

    def _start(self) -> ReadingContext:
        self._record = ProcessRecord(*rank_and_ranks(), socket.gethostname())
        self._started_at = perf_counter()
        monitor = Monitor(servers=self._orders.server_pids, sparseness=_PROBE_SPARSENESS)
        # The server cannot tell the ranks' requests apart.
        context = reading_context(self._orders, monitor, self._files, self._record.ranks == 1)
        self._agent = new_agent(may_profile=True)
        if optimizers := sys.modules.get("torch.optim.optimizer"):
            # The hook reads nothing, so that torch.compile has nothing to guard.
            optimizers.register_optimizer_step_post_hook(
                lambda *_: setattr(self, "_has_stepped", True)
            )
        util.Finalize(None, self.finish, exitpriority=100)
        self.report()
        self._folder.mark(State.MEASURING)
        threading.Thread(target=self._stand_by, name="s3throughput-script", daemon=True).start()
        return context

    def optimizer_steps(self) -> int:
        """Return a number that grows if an optimizer has stepped since the last call."""
        if self._has_stepped:
            self._has_stepped = False
            self._optimizer_steps += 1
        return self._optimizer_steps

    def _stream_of(self, loader: object, context: ReadingContext) -> _Stream:
        about = describe(loader)
        place = self.sites.place_of(loader)
        alike = [stream for stream in self._streams if stream.record.about == about]
        for stream in alike:
            if stream.loader() is loader:
                return stream
        for stream in alike:
            if stream.is_continued_by(loader, place):
                stream.loader = weakref.ref(loader)
                return stream
        wrapped = attribute(loader, "base_dataloader")  # accelerate's adapters have one.
        itself, *others = in_sight(loader if wrapped is None else wrapped, self._files)
        name = itself.name if others or self._streams else None
        is_evaluation = leaning_of_callers() < 0 or about.is_for_evaluation
        record = LoaderRecord(about, place, name, is_evaluation)
        round = Round(context, len(self._streams), about.dataset or about.kind, raises=False)
        self._streams.append(_Stream(record, round, weakref.ref(loader)))
        return self._streams[-1]

    def report(self, is_final: bool = False) -> None:
        if self._is_finished and not is_final:
            return
        loaders = []
        for stream in list(self._streams):
            ended, still_open = stream.round.so_far()
            error = redact(str(stream.round.error or ""))
            loaders.append(replace(stream.record, epochs=[*ended, *still_open], error=error))
        with self._report_lock:
            if is_final or not self._is_finished:  # Nothing may overwrite the final report.
                self._folder.report(replace(self._record, loaders=loaders, is_final=is_final))

    def finish(self) -> None:
        """End the measuring, with a last report. Any thread may call this, and more than once."""
        with self._report_lock:
            if self._is_finished:
                return
            self._is_finished = True
        for stream in reversed(self._streams):
            if open_pass := stream.open_pass:
                waited = perf_counter() - open_pass.asked_at if open_pass.asked_at else 0.0
                if waited > _LONG_WAIT:
                    stream.record.warnings.append(
                        f"at the end, the loop had waited {format_seconds(waited)} for a batch, "
                        "which the figures lack"
                    )
                with self._folder.harmless():
                    open_pass.leave()
        with self._folder.harmless():
            self._agent.dismiss()
            self.report(is_final=True)
            self._folder.mark(State.REPORTED)

    def _stand_by(self) -> None:
        """Report now and then, in case the script is killed, and finish when the command asks."""
        due = perf_counter() + _SECONDS_BETWEEN_REPORTS
        while not (self._is_finished or self._folder.has_happened(Event.FINISH)):
            time.sleep(_POLL)
            if perf_counter() > due:
                began = time.thread_time()
                with self._folder.harmless():
                    self.report()
                cost = time.thread_time() - began
                due = perf_counter() + max(_SECONDS_BETWEEN_REPORTS, cost / _REPORTS_SHARE)
        self.is_asked_to_finish = True
        time.sleep(_SECONDS_TO_REACH_BATCH)  # The loop's own thread ends an epoch more exactly.
        self.finish()
