"""The loop that every batch goes through."""

from __future__ import annotations

import copy
import multiprocessing
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

from ..hooks.torch_internals import shut_down
from ..results.errors import SettingError
from ..results.traffic import Traffic
from ..runtime.roles import Role
from .cuda import DeviceClock, Usage, busiest_device, devices_in_use
from .monitor import Activity, Gpu, Monitor
from .read_ahead import Inner, Prefetch, PrefetchObserver
from .timeline import Timeline
from .trace import Trace

FRAME_ROLE = Role.CALLS_WORKLOAD | Role.PASSES_THROUGH | Role.CATCHES_STALLS

_END = object()


class Accelerator(Protocol):
    @property
    def busy_seconds(self) -> float | None:
        """An emulated accelerator's compute time so far."""

    def announce(self, samples: int | None, waited: float | None) -> None:
        """The size of the coming batch, and the loader's time since the last step, if known."""


@dataclass(frozen=True)
class LoopSpec:
    count: Callable[[object], int]
    """Called once with each batch."""
    batches: int | None = None
    seconds: float | None = None
    prefetch: int | None = None
    inner: Callable[[], Inner | None] = lambda: None
    accelerator: Accelerator | None = None
    accelerator_is_step: bool = False
    may_use_gpu: bool = False


class Recorder:
    """Hands on a loader's batches and errors as they are, and notes when each came.

    Not a generator, which the first error would end: a loader may go on after one.
    """

    def __init__(self, spec: LoopSpec, monitor: Monitor, activity: Activity) -> None:
        self._spec, self._monitor, self._clock = spec, monitor, monitor.clock
        self._began = self._clock()
        self._activity = activity
        monitor.begin(self._activity)
        self._instruments = monitor.instruments
        self._observer = PrefetchObserver()  # a function that makes a loader may start workers
        self.line = self._activity.line = Timeline(self._clock())
        self.samples = self.batches = 0
        self.complete = self.failed = self.is_cut = False
        self.workers: list[multiprocessing.process.BaseProcess] = []
        self.iterator: Iterator[object] = iter(())
        self._loader: object = None
        self._batch: object = None
        self._step: tuple[int, int] | None = None
        """The samples and the backlog of the batch that the loop is working on."""
        self._prefetch = Prefetch()
        self.backlog: Callable[[], int] = int
        """Gives the batches that the workers have been asked for, and have yet to make."""
        self._device: DeviceClock | None = None
        self._gpu: Gpu | None = None
        self._usage_at_start: dict[int, Usage] = {}
        self._deadline: float | None = None
        self._opening = self._first_wait = self._last_wait = self._rank_wait = 0.0
        self._step_began = self._step_cpu = 0.0
        self._owed = 0.0
        """Time in the loader that brought no batch, and counts towards the next one's wait."""
        self._busy_before = (spec.accelerator and spec.accelerator.busy_seconds) or 0.0
        self._busy_offset = 0.0
        """What the device's clock had counted beyond the emulated time, when it was given up."""

    @property
    def is_active(self) -> bool:
        """Whether this loop, of those that are open, was the last to ask for a batch."""
        return self._monitor.active is self._activity

    def open(self, loader: Iterable[object]) -> None:
        """At once, since a DataLoader draws its seeds when its iterator is made."""
        self._loader = loader
        if self._spec.may_use_gpu:
            self._usage_at_start = devices_in_use()
            self._time_on(busiest_device(self._usage_at_start))
        try:
            self.iterator = iter(loader)
        except TypeError:
            if hasattr(loader, "__iter__"):
                raise
            raise SettingError(
                f"a loader is an iterable or a function that returns one, not {loader!r}"
            ) from None
        self.workers = multiprocessing.active_children()
        self._owed = self._opening = self._clock() - self.line.started

    def __next__(self) -> object:
        clock, monitor, spec = self._clock, self._monitor, self._spec
        if self._step:
            if self._end_step(clock()):
                if monitor.ranks:
                    monitor.ranks.all_have_a_batch(False)
                self.is_cut = True
                raise StopIteration
            if spec.may_use_gpu:
                self._follow_the_step()
        if monitor.active is not self._activity:
            monitor.switch_to(self._activity)
        monitor.check()
        asked = clock() - self._owed
        self._batch = None  # freeing a batch takes time, and is the loader's doing
        try:
            batch = next(self.iterator, _END)
        except BaseException:
            self.failed, self._owed = True, clock() - asked
            raise
        self.failed, self._owed = False, 0.0
        if not self.batches:
            self._first_batch(clock() - asked)
        if (monitor.ranks and not self._ranks_go_on(batch)) or batch is _END:
            self._last_wait = clock() - asked
            self._read_the_rest(batch)
            raise StopIteration
        arrived = clock()
        self._step = samples, backlog = self._take(batch), self.backlog()
        if accelerator := spec.accelerator:
            is_known = spec.accelerator_is_step and self.batches > 1
            accelerator.announce(samples, arrived - asked if is_known else None)
        if self._device:
            self._device.step_begins()
        else:
            self.line.add(asked, arrived, samples, self._busy(), backlog)
        if spec.seconds and self._deadline is None:
            self._deadline = arrived + spec.seconds
        self._batch, self._step_began = batch, time.process_time()
        return batch

    def _busy(self) -> float:
        return self._emulated_seconds() + self._busy_offset

    def _emulated_seconds(self) -> float:
        accelerator = self._spec.accelerator
        return (accelerator.busy_seconds or 0.0) - self._busy_before if accelerator else 0.0

    def _take(self, batch: object) -> int:
        samples = self._spec.count(batch)
        self._activity.batches = self.batches = self.batches + 1
        self.samples += samples
        return samples

    def _end_step(self, now: float) -> bool:
        """Returns whether the loop has reached its bound."""
        if self.batches > 1:  # the first step may compile
            self._step_cpu += time.process_time() - self._step_began
        if self._device and self._step:
            self._device.step_ends(*self._step)
        else:
            self.line.end(now, self._busy())
        self._step = None
        return self.batches == self._spec.batches or now >= (self._deadline or now + 1)

    def _follow_the_step(self) -> None:
        """Move to the clock of the device on which the step that has just ended ran."""
        if self._emulated_seconds():
            self._time_on(None)
        elif self.batches == 1:  # Until now, the device could only be guessed.
            self._time_on(busiest_device(self._usage_at_start))

    def _time_on(self, device: int | None) -> None:
        """Time the coming steps on this CUDA device, or else on the host."""
        if self._device:
            if self._device.device == device:
                return
            self._device.finish()
            self._busy_offset = self.line.total_busy - self._emulated_seconds()
            self._device = None
        if device is not None:
            self._gpu = self._instruments.attach_gpu(device)
            self._device = DeviceClock(device, self.line, self._clock)

    def _first_batch(self, waited: float) -> None:
        self._first_wait = waited
        self.workers = list({*self.workers, *multiprocessing.active_children()})
        depth = 0 if isinstance(self._loader, list | tuple | range) else self._spec.prefetch
        self._prefetch, self.backlog = self._observer.observe(
            self.iterator, self._spec.inner(), depth, self._opening
        )
        self._instruments.sampler.read_soon()

    def _ranks_go_on(self, batch: object) -> bool:
        assert self._monitor.ranks
        ready = self._clock()
        going_on = self._monitor.ranks.all_have_a_batch(batch is not _END)
        self._rank_wait += self._clock() - ready
        return going_on

    def _read_the_rest(self, batch: object) -> None:
        """There is a rest if another rank has run out. The audit needs it, and no step sees it."""
        if batch is _END or not (self._spec.batches or self._spec.seconds):
            while batch is not _END:
                self._take(batch)
                batch = next(self.iterator, _END)
            self.complete = True
        self.is_cut = not self.complete

    def _release(self) -> None:
        if isinstance(self.iterator, Generator):
            if self.iterator is not self._loader:  # a user's generator is theirs to go on with
                self.iterator.close()
        elif not getattr(self._loader, "persistent_workers", False):
            shut_down(self.iterator)

    def interrupt(self, stepped: float | None) -> None:
        self.failed = False
        if stepped is not None:
            self._activity.left_at = stepped

    def peek(self) -> Trace:
        """The pass so far. Safe from any thread."""
        line = copy.copy(self.line)
        return self._trace(line, line.samples, self._monitor.traffic_of(self._activity))

    def stop(self, release: bool) -> Trace:
        """`release` ends the iterator's workers now, and not when it is collected."""
        try:
            if self._step:  # the loop was left early
                self._end_step(self._activity.left_at or self._clock())
            if self._device and (self.complete or self.is_cut):
                self._device.finish()
            elif self._device:
                self._device.leave()
            self.line.add_last_wait(self._last_wait)
            if release:
                self._release()
            self._instruments.sampler.read_all()
        finally:
            self.iterator, self._batch, self.backlog = iter(()), None, int
            if self._spec.accelerator:
                self._spec.accelerator.announce(None, None)
            self._monitor.end(self._activity)
        return self._trace(self.line, self.samples, self._activity.traffic)

    def forget_loader(self) -> None:
        self._loader = None

    def _trace(self, line: Timeline, samples: int, traffic: Traffic | None) -> Trace:
        gpu = None
        if self._device and self._gpu and not self._emulated_seconds():
            if self._device.was_used() or self._gpu.was_busy(line):
                gpu = self._gpu
            else:
                line.forget_busy()
        return Trace(
            line=line,
            prefetch=self._prefetch,
            readings=self._instruments.readings(gpu),
            span=(self._began, self._clock()),
            samples=samples,
            complete=self.complete,
            time_to_first_batch=self._first_wait,
            rank_wait=self._rank_wait,
            traffic=traffic,
            served=self._monitor.served(line.started, traffic),
            gpu=gpu.name if gpu else None,
            step_cpu=self._step_cpu,
        )
