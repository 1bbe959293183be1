"""The loop that every batch goes through."""

from __future__ import annotations

import copy
import math
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass

from ..hooks import collector
from ..hooks.torch_internals import is_running_out, shut_down
from ..results.errors import SettingError
from ..results.traffic import Traffic
from ..runtime.roles import Role
from .context import Trainer
from .cuda import StepDevice
from .monitor import Activity, Monitor
from .read_ahead import Inner, Prefetch, PrefetchObserver, no_backlog
from .timeline import Timeline
from .trace import Spent, Trace

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH | Role.CATCHES_STALLS

_END = object()
_FURTHER_SHARE = 0.25
"""A pass that needs longer is looked at again after this share of its time, since looks cost."""
_TOO_SHORT_TO_SLEEP = 50e-6
"""Linux lets no sleep end sooner, so the seconds of a shorter span are taken for CPU time.

That spares the fastest loops the CPU clock, which is a system call of over a microsecond.
"""


@dataclass(frozen=True)
class LoopSpec:
    count: Callable[[object], int]
    """Is called once with each batch, and returns its samples."""
    batches: int | None = None
    seconds: float | None = None
    needs_longer: Callable[[float], bool] | None = None
    """Is asked once `seconds` are up, with the time since the first batch."""
    prefetch: int | None = None
    inner: Callable[[], Inner | None] = lambda: None
    accelerator: Trainer | None = None
    accelerator_is_step: bool = False
    may_use_gpu: bool = False


class Recorder:
    """Hands on a loader's batches and errors as they are, and notes when each came.

    It is not a generator, which the first error would end: a loader may go on after one.
    """

    def __init__(self, spec: LoopSpec, monitor: Monitor, activity: Activity) -> None:
        self._spec = spec
        self._monitor = monitor
        self._activity = activity
        self._clock = monitor.clock
        self._began = self._clock()
        monitor.begin(activity)
        self._instruments = monitor.instruments
        self._observer = PrefetchObserver()  # A function that makes a loader may start workers.
        self.line = Timeline(self._clock())
        activity.line = self.line
        self.samples = 0
        self.complete = False
        self.failed = False
        self.is_cut = False
        self.workers: list[multiprocessing.process.BaseProcess] = []
        self.iterator: Iterator[object] = iter(())
        self.backlog: Callable[[], int] = no_backlog
        """Gives the batches that the workers have been asked for, and have yet to make."""
        self._loader: object = None
        self._torch_iterator: object = None
        """It is kept until its workers are about to end, which is when their memory is read."""
        self._batch: object = None
        self._prefetch = Prefetch()
        self._deadline = math.inf
        self._waits = _Waits()
        self._owed = 0.0
        """Time in the loader that brought no batch, and counts towards the next one's wait."""
        self._step: tuple[float, int, int] | None = None
        """The arrival, the samples and the backlog of the batch that the loop is working on."""
        self._step_cpu = 0.0
        self._cpu = 0.0
        self._cpu_read_at = -math.inf
        self._cpu_after_first_step: float | None = None
        self._cpu_at_end: float | None = None
        self._collecting = 0.0
        self._descendants_at_start = monitor.cpu_of_descendants()
        self._device = StepDevice(monitor, self.line, spec.accelerator)

    @property
    def batches(self) -> int:
        return self._activity.batches

    @property
    def is_active(self) -> bool:
        """Whether this loop, of those that are open, was the last to ask for a batch."""
        return self._monitor.active is self._activity

    @property
    def may_read_ahead(self) -> bool:
        """Whether the loader may do more work ahead than the batches that it was asked for."""
        return not self._prefetch.is_bounded

    def open(self, loader: Iterable[object]) -> None:
        """Make the iterator at once, since that is when a DataLoader draws its seeds."""
        self._loader = loader
        self._waits.building = self._clock() - self.line.started
        if self._spec.may_use_gpu:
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
        self._waits.opening = self._clock() - self.line.started
        self._owed = self._waits.opening

    def __next__(self) -> object:
        # This runs for every batch, and each call in it costs a few percent of the meter's time.
        clock = self._clock
        monitor = self._monitor
        activity = self._activity
        spec = self._spec
        device = self._device
        if self._step:
            now = clock()
            self._end_step(now)
            if activity.batches == spec.batches or (now >= self._deadline and self._is_over(now)):
                self._cut()
                raise StopIteration
            if spec.may_use_gpu and (device.clock or activity.batches == 1):
                device.follow(is_first_step=activity.batches == 1)
        if monitor.active is not activity:
            monitor.switch_to(activity)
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
        is_first = not activity.batches
        if is_first:
            self._first_batch(clock() - asked)
        else:
            self._collecting += collector.total[0] - collected
        if (monitor.ranks and not self._ranks_go_on(batch)) or batch is _END:
            self._waits.last = clock() - asked
            self._read_the_rest(batch)
            raise StopIteration
        arrived = clock()

        samples = spec.count(batch)
        activity.batches += 1
        self.samples += samples
        backlog = self.backlog()
        if self._torch_iterator is not None and is_running_out(self._torch_iterator):
            self._torch_iterator = None
            self._instruments.sampler.read_soon()
        if spec.accelerator:
            is_wait_known = spec.accelerator_is_step and not is_first
            spec.accelerator.announce(samples, arrived - asked if is_wait_known else None)
        if device.clock:
            device.clock.step_begins()
        else:
            self.line.add(asked, arrived, samples, self.line.total_busy, backlog)
        if is_first and spec.seconds:
            self._deadline = arrived + spec.seconds
        if arrived - self._cpu_read_at > _TOO_SHORT_TO_SLEEP:
            self._cpu = time.process_time()
            self._cpu_read_at = clock()
        self._step = arrived, samples, backlog
        self._batch = batch
        return batch

    def _end_step(self, now: float) -> None:
        assert self._step
        arrived, samples, backlog = self._step
        self._step = None
        if self._activity.batches > 1:  # The first step may compile.
            if now - arrived < _TOO_SHORT_TO_SLEEP:
                self._step_cpu += now - arrived
            else:
                before_step = max(0.0, arrived - self._cpu_read_at)
                self._step_cpu += max(0.0, time.process_time() - self._cpu - before_step)
        else:
            self._cpu_after_first_step = time.process_time()
        device = self._device
        if device.clock:
            device.clock.step_ends(samples, backlog)
        elif self._spec.accelerator:
            self.line.end(now, device.busy_seconds())
        else:
            self.line.end(now, self.line.total_busy)

    def _is_over(self, now: float) -> bool:
        """Return whether to stop now that the deadline has passed, or else move the deadline."""
        if not self._spec.needs_longer:
            return True
        # A wave's batches come together, and the first wave shows only the start-up.
        waves, rest = divmod(self.batches, max(self._prefetch.workers, 1))
        if rest or waves < 2:
            return False
        seconds = now - self.line.arrived[0]
        self._deadline = now + _FURTHER_SHARE * seconds
        return not self._spec.needs_longer(seconds)

    def _cut(self) -> None:
        if self._monitor.ranks:
            self._monitor.ranks.all_have_a_batch(False)
        self.is_cut = True

    def _first_batch(self, waited: float) -> None:
        self._waits.first = waited
        self.workers = list({*self.workers, *multiprocessing.active_children()})
        depth = 0 if isinstance(self._loader, list | tuple | range) else self._spec.prefetch
        inner = self._spec.inner()
        self._prefetch, self.backlog = self._observer.observe(
            self.iterator, inner, depth, self._waits.opening
        )
        if self._prefetch.workers:
            self._torch_iterator = inner.iterator if inner else self.iterator
        self._instruments.sampler.read_soon()

    def _ranks_go_on(self, batch: object) -> bool:
        assert self._monitor.ranks
        ready = self._clock()
        going_on = self._monitor.ranks.all_have_a_batch(batch is not _END)
        self._waits.for_ranks += self._clock() - ready
        return going_on

    def _read_the_rest(self, batch: object) -> None:
        """Count the batches that are left when another rank has run out, for the audit."""
        if batch is _END or not (self._spec.batches or self._spec.seconds):
            while batch is not _END:
                self.samples += self._spec.count(batch)
                self._activity.batches += 1
                batch = next(self.iterator, _END)
            self.complete = True
        self.is_cut = not self.complete

    def interrupt(self, stepped: float | None) -> None:
        """Keep the epoch in spite of an error. Its open step ended at `stepped`."""
        self.failed = False
        if stepped is not None:
            self._activity.left_at = stepped

    def peek(self) -> Trace:
        """Return the pass so far. Any thread may ask."""
        line = copy.copy(self.line)
        return self._trace(line, line.samples, self._monitor.traffic_of(self._activity))

    def stop(self, release: bool, linger: Callable[[], None] | None = None) -> Trace:
        """End the pass. `release` ends the iterator's workers now, and not when it is collected.

        `linger` is called after the last timed moment, while the loader is still at work.
        """
        try:
            if self._step:  # The loop was left early.
                self._end_step(self._activity.left_at or self._clock())
            if self._device.clock and (self.complete or self.is_cut):
                self._device.clock.finish()
            elif self._device.clock:
                self._device.clock.leave()
            self._cpu_at_end = time.process_time()
            self.line.add_last_wait(self._waits.last)
            if linger:
                linger()
            if release:
                if self._prefetch.workers and not self.complete:
                    self._instruments.sampler.read_all()  # Their memory goes with them.
                self._release()
            self._instruments.sampler.read_all()
        finally:
            self.iterator = iter(())
            self.backlog = no_backlog
            self._torch_iterator = None
            self._batch = None
            if self._spec.accelerator:
                self._spec.accelerator.announce(None, None)
            self._monitor.end(self._activity)
        return self._trace(self.line, self.samples, self._activity.traffic)

    def _release(self) -> None:
        if isinstance(self.iterator, Generator):
            if self.iterator is not self._loader:  # A user's generator is theirs to go on with.
                self.iterator.close()
        elif not getattr(self._loader, "persistent_workers", False):
            shut_down(self.iterator)

    def forget_loader(self) -> None:
        self._loader = None

    def _trace(self, line: Timeline, samples: int, traffic: Traffic | None) -> Trace:
        return Trace(
            line=line,
            prefetch=self._prefetch,
            readings=self._instruments.readings(),
            span=(self._began, self._clock()),
            samples=samples,
            complete=self.complete,
            time_to_first_batch=self._waits.first,
            rank_wait=self._waits.for_ranks,
            traffic=traffic,
            served=self._monitor.served(line.started, traffic),
            gpu=self._device.gpu_of(line),
            step_cpu=self._step_cpu,
            spent=self._spent(),
        )

    def _spent(self) -> Spent:
        cpu = 0.0
        if self._cpu_after_first_step is not None:
            cpu = (self._cpu_at_end or time.process_time()) - self._cpu_after_first_step
        descendants = {
            pid: seconds - self._descendants_at_start.get(pid, 0.0)
            for pid, seconds in self._monitor.cpu_of_descendants().items()
        }
        outside_steps = max(0.0, cpu - self._step_cpu)
        return Spent(self._waits.building, outside_steps, self._collecting, descendants)


@dataclass
class _Waits:
    """The seconds of a pass that the timeline does not hold."""

    building: float = 0.0
    opening: float = 0.0
    first: float = 0.0
    last: float = 0.0
    for_ranks: float = 0.0
