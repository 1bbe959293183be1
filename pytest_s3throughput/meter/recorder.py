"""The loop that every batch goes through."""

from __future__ import annotations

import copy
import math
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any

from ..hooks import collector
from ..hooks.fetches import iterators_at_work
from ..hooks.torch_internals import is_running_out, never_free_in_children, shut_down, worker_pids
from ..results.errors import SettingError
from ..runtime.roles import Role
from .contents import AmountCounter, Contents, holds_tokens
from .context import ReadingContext, Trainer
from .cuda import StepDevice
from .figures import window_of
from .insight import Insight
from .loaders import LoaderFacts, facts_of, length_of
from .monitor import Activity
from .options import Loader, ReadingOptions, is_factory
from .read_ahead import Inner, PrefetchObserver, no_backlog
from .timeline import Timeline
from .trace import LoaderStats, ReportsStats, Trace

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH | Role.CATCHES_STALLS

_END = object()
_FURTHER_SHARE = 0.25
"""An epoch whose rate is not steady yet runs this much longer before the next costly check."""
_TOO_SHORT_TO_SLEEP = 50e-6
"""Linux lets no sleep end sooner, so the seconds of a shorter span are taken for CPU time.

That spares the fastest loops the CPU clock, which is a system call of over a microsecond.
"""


class Recorder(Activity):
    """Hands on the batches and errors of one epoch as they are, and notes what came and when.

    It is not a generator, which the first error would end: a loader may go on after one.
    `on_error` is called if a batch cannot be counted.
    """

    line: Timeline

    def __init__(
        self,
        title: str,
        on_active: Callable[[], None],
        on_error: Callable[[Exception], None],
        options: ReadingOptions,
        context: ReadingContext,
        insight: Insight,
        is_sliced: bool,
    ) -> None:
        super().__init__(title, on_active)
        never_free_in_children(self, options, options.step)
        self.options = options
        self.insight = insight
        self._on_error = on_error
        self._monitor = context.monitor
        self._clock = context.monitor.clock

        # The loader.
        self.loader: Any = None
        self.facts = LoaderFacts()
        self.contents = Contents(options, self.facts)
        self.stats: LoaderStats | None = None
        """This is set if a built-in loader is at work, even inside a wrapper."""
        self.iterator: Iterator[object] = iter(())
        self.workers: list[multiprocessing.process.BaseProcess] = []
        self.backlog: Callable[[], int] = no_backlog
        """Returns the number of batches that the workers were asked for and have yet to make."""
        self._reporter: ReportsStats | None = context.dataset
        self._torch_iterator: object = None
        """This is kept until its workers are about to end, which is when their memory is read."""

        # The step.
        self._trainer = context.trainer if options.has_step else None
        self._may_use_gpu = options.has_step
        if isinstance(options.step, Trainer):
            self._trainer = options.step
            self._may_use_gpu = options.step.uses_cuda
        # A pause between slices would look like time that the trainer may make up for.
        self._tells_waits = self._trainer is options.step and not is_sliced
        self._labels: dict[str, None] = {}
        """The labels that the trainer had after this epoch's steps, in their order."""

        # The progress of the loop.
        self.failed = False
        self.is_cut = False
        self._deadline = math.inf
        self._batch: object = None
        self._step: tuple[float, int, int] | None = None
        """The arrival, the samples and the backlog of the batch that the loop is working on."""
        self._owed = 0.0
        """Time in the loader that brought no batch, and counts towards the next one's wait."""
        self._last_wait = 0.0
        self._cpu = 0.0
        self._cpu_read_at = -math.inf
        self._cpu_after_first_step = math.inf

        began = self._clock()
        self._monitor.begin(self)
        self._observer = PrefetchObserver()  # A function that makes a loader may start workers.
        self.line = Timeline(self._clock())
        self.trace = Trace(self.line, self._monitor.instruments.readings(), (began, began))
        """`stop` completes it. Until then, use `peek`."""
        self._descendants_at_start = self._monitor.cpu_of_descendants()
        self._device = StepDevice(self._monitor, self.line, self._trainer)

    @property
    def may_read_ahead(self) -> bool:
        """Whether the loader may do more work ahead than the batches that it was asked for."""
        return not self.trace.prefetch.is_bounded

    @property
    def is_paced_by_tokens(self) -> bool:
        return bool(self._trainer and self._trainer.tokens_per_second)

    def open(self, source: Loader) -> None:
        """Make the loader and its iterator within the timed span, since either may prefetch.

        The iterator is made at once, since that is when a DataLoader draws its seeds.
        """
        loader: Any = source() if is_factory(source) else source  # type: ignore[operator]
        self.loader = loader
        never_free_in_children(source, loader)
        if isinstance(loader, ReportsStats):
            self._reporter = loader
            if loader is not source:  # Building a built-in loader may probe the store.
                self._monitor.forget_traffic()
        if self._reporter is not None:
            self._reporter.stats_listeners.append(self._hear)
        self.facts = facts_of(loader)
        self.contents = Contents(self.options, self.facts)
        self.trace.building = self._clock() - self.line.started
        if self._may_use_gpu:
            self._device.guess()
        try:
            self.iterator = iter(loader)
        except TypeError:
            if hasattr(loader, "__iter__"):
                raise
            raise SettingError(
                f"a loader is an iterable or a function that returns one, not {loader!r}"
            ) from None
        self._observer.follow(self.iterator, self._clock)
        self.workers = multiprocessing.active_children()
        self._opening = self._clock() - self.line.started
        self._owed = self._opening

    def _hear(self, stats: LoaderStats) -> None:
        """Keep the stats of a built-in loader that begins an epoch for this loop's first batch."""
        if self._monitor.active is self and not self.batches:
            self.stats = stats

    def __next__(self) -> object:
        # This runs for every batch, and each call in it costs a few percent of the meter's time.
        clock = self._clock
        monitor = self._monitor
        trace = self.trace
        device = self._device
        batches = self.batches
        if self._step:
            now = clock()
            self._end_step(now)
            if batches == self.options.batches or (now >= self._deadline and self._is_over(now)):
                if monitor.ranks:
                    monitor.ranks.all_have_a_batch(False)
                self.is_cut = True
                raise StopIteration
            if self._may_use_gpu and (device.clock or batches == 1):
                device.follow(is_first_step=batches == 1)
        if monitor.active is not self:
            monitor.switch_to(self)
        monitor.check()

        asked = clock() - self._owed
        collected = collector.total[0]
        self._batch = None  # Freeing a batch takes time, and is the loader's doing.
        try:
            batch = next(self.iterator, _END)
        except BaseException:
            self.failed = True
            self._owed = clock() - asked
            raise
        self.failed = False
        self._owed = 0.0
        if batches:
            trace.collecting += collector.total[0] - collected
        else:
            trace.time_to_first_batch = clock() - asked
            self._observe_workers()
        if (monitor.ranks and not self._ranks_go_on(batch)) or batch is _END:
            self._last_wait = clock() - asked
            self._read_the_rest(batch)
            raise StopIteration
        arrived = clock()

        samples = self._take(batch)
        backlog = self.backlog()
        if self._torch_iterator is not None and is_running_out(self._torch_iterator):
            self._torch_iterator = None
            monitor.instruments.sampler.read_soon()
        if self._trainer:
            is_wait_known = self._tells_waits and batches
            self._trainer.announce(samples, arrived - asked if is_wait_known else None)
        if device.clock:
            device.clock.step_begins()
        else:
            self.line.add(asked, arrived, samples, self.line.total_busy, backlog)
        if not batches and self.options.seconds:
            self._deadline = arrived + self.options.seconds
        if arrived - self._cpu_read_at > _TOO_SHORT_TO_SLEEP:
            self._cpu = time.process_time()
            self._cpu_read_at = clock()
        self._step = arrived, samples, backlog
        self._batch = batch
        return batch

    def _take(self, batch: object) -> int:
        """Add the batch to the epoch's contents, and return its samples."""
        trainer = self._trainer
        if not self.batches:
            self._note_first_batch(batch)
        elif trainer and trainer.label not in self._labels:
            self._note_label(trainer)
        try:
            samples = self.contents.add(batch)
        except Exception as error:
            self._on_error(error)
            samples = 0
        else:
            if trainer:
                amount = self.contents.amount
                trainer.positions = amount.positions if amount else None
        self.batches += 1
        self.trace.samples += samples
        return samples

    def _end_step(self, now: float) -> None:
        assert self._step
        arrived, samples, backlog = self._step
        self._step = None
        if self.batches == 1:  # The first step may compile.
            self._cpu_after_first_step = time.process_time()
        elif now - arrived < _TOO_SHORT_TO_SLEEP:
            self.trace.step_cpu += now - arrived
        else:
            before_step = max(0.0, arrived - self._cpu_read_at)
            self.trace.step_cpu += max(0.0, time.process_time() - self._cpu - before_step)
        device = self._device
        if device.clock:
            device.clock.step_ends(samples, backlog)
        elif self._trainer:
            self.line.end(now, device.busy_seconds())
        else:
            self.line.end(now, self.line.total_busy)

    # The first batch.

    def _inner(self) -> Inner | None:
        if stats := self.stats:
            is_wrapped = self._reporter is not self.loader
            return Inner(stats.iterator, stats.settings.busy_workers or 0, is_wrapped)
        iterators = iterators_at_work() if self.options.sees_through_wrapper else []
        if not iterators or iterators[-1] is self.iterator:
            return None
        return Inner(iterators[-1], len(worker_pids(iterators[-1])), is_wrapped=True)

    def _observe_workers(self) -> None:
        self.workers = list({*self.workers, *multiprocessing.active_children()})
        depth = 0 if isinstance(self.loader, list | tuple | range) else self.options.prefetch
        inner = self._inner()
        prefetch, self.backlog = self._observer.observe(self.iterator, inner, depth, self._opening)
        self.trace.prefetch = prefetch
        if prefetch.workers:
            self._torch_iterator = inner.iterator if inner else self.iterator
        self._monitor.instruments.sampler.read_soon()

    def _note_first_batch(self, batch: object) -> None:
        inner = self._inner()
        self.insight.first_batch(self.loader, inner.iterator if inner else self.iterator)
        if self.contents.amount is not None:
            return
        wants_tokens = self.options.may_have_tokens or (self.stats and self.stats.sequence_length)
        if self.is_paced_by_tokens or (wants_tokens and holds_tokens(batch)):
            self.contents.amount = AmountCounter(self.options)

    # What took the batches.

    def _note_label(self, trainer: Trainer) -> None:
        if trainer.has_stepped or trainer is self.options.step:
            self._labels[trainer.label] = None

    def accelerator(self, gpu: str | None) -> str:
        """Name what took the batches, given the GPU on which the steps ran."""
        if self._trainer and self._labels:
            return self._trainer.describe(list(self._labels), gpu)
        if gpu:
            return f"own step on {gpu}"
        return "own step" if self.options.has_step else "none"

    # The end of the epoch.

    def _is_over(self, now: float) -> bool:
        """Return whether to stop now that the deadline has passed, or else move the deadline."""
        most_seconds = self.options.most_seconds
        if not most_seconds:
            return True
        # A wave's batches come together, and the first wave shows only the start-up.
        waves, rest = divmod(self.batches, max(self.trace.prefetch.workers, 1))
        if rest or waves < 2:
            return False
        seconds = now - self.line.arrived[0]
        self._deadline = now + _FURTHER_SHARE * seconds
        if self.options.is_glimpse and seconds < 2 * most_seconds:
            # Past its middle, a cut spares less time than the whole round that must follow repeats.
            return 2 * self.batches < (length_of(self.loader) or math.inf)
        if seconds >= most_seconds:
            return True
        return window_of(self.peek(), self.stats, self.insight.shuffle_buffer()).steady

    def _ranks_go_on(self, batch: object) -> bool:
        assert self._monitor.ranks
        ready = self._clock()
        going_on = self._monitor.ranks.all_have_a_batch(batch is not _END)
        self.trace.rank_wait += self._clock() - ready
        return going_on

    def _read_the_rest(self, batch: object) -> None:
        """Count the batches that are left when another rank has run out, for the audit."""
        if batch is _END or not (self.options.batches or self.options.seconds):
            while batch is not _END:
                self._take(batch)
                batch = next(self.iterator, _END)
            self.trace.complete = True
        self.is_cut = not self.trace.complete

    @property
    def was_left(self) -> bool:
        """Whether the user's loop ended before the loader or the meter ended it."""
        return not (self.trace.complete or self.is_cut)

    def stop(self, release: bool, linger: Callable[[], None] | None = None) -> None:
        """End the epoch. `release` ends the iterator's workers now, and not when it is collected.

        `linger` is called after the last timed moment, while the loader is still at work.
        """
        sampler = self._monitor.instruments.sampler
        try:
            if self._trainer and self.batches:
                self._note_label(self._trainer)
            if self._reporter is not None and self._hear in self._reporter.stats_listeners:
                self._reporter.stats_listeners.remove(self._hear)
            if self._step:  # The loop was left early.
                self._end_step(self.left_at or self._clock())
            if self._device.clock and self.was_left:
                self._device.clock.leave()
            elif self._device.clock:
                self._device.clock.finish()
            cpu_at_end = time.process_time()
            self.line.add_last_wait(self._last_wait)
            if linger:
                linger()
            if release:
                if self.trace.prefetch.workers and not self.trace.complete:
                    sampler.read_all()  # The workers' memory goes with them.
                self._release()
            sampler.read_all()
        finally:
            self.iterator = iter(())
            self.backlog = no_backlog
            self._torch_iterator = None
            self._batch = None
            if self._trainer:
                self._trainer.announce(None, None)
            self._monitor.end(self)
        self.trace = self._completed(self.trace, cpu_at_end)

    def _release(self) -> None:
        if isinstance(self.iterator, Generator):
            if self.iterator is not self.loader:  # A user's generator is theirs to go on with.
                self.iterator.close()
        elif not getattr(self.loader, "persistent_workers", False):
            shut_down(self.iterator)

    def forget_loader(self) -> None:
        """Let the loader go now, in case a traceback keeps the epoch for the garbage collector.

        There, a DataLoader takes 5 s to end each persistent worker, in the middle of other work.
        """
        self.loader = None
        self._reporter = None

    def peek(self) -> Trace:
        """Return the trace of the epoch so far. Any thread may call this."""
        line = copy.copy(self.line)
        trace = replace(self.trace, line=line, samples=line.samples)
        return self._completed(trace, time.process_time())

    def _completed(self, trace: Trace, cpu_now: float) -> Trace:
        """Add what is not noted batch by batch. `cpu_now` is the CPU time of this process."""
        traffic = self._monitor.traffic_of(self)
        cpu_of_descendants = {
            pid: seconds - self._descendants_at_start.get(pid, 0.0)
            for pid, seconds in self._monitor.cpu_of_descendants().items()
        }
        return replace(
            trace,
            gpu=self._device.gpu_of(trace.line),
            span=(trace.span[0], self._clock()),
            traffic=traffic,
            served=self._monitor.served(trace.line.started, traffic),
            loader_cpu=max(0.0, cpu_now - self._cpu_after_first_step - trace.step_cpu),
            cpu_of_descendants=cpu_of_descendants,
        )
