"""Times a loop in slices, and pauses it between them.

A pause begins only when the workers have filled their queue again. So each slice starts and ends
with the same stock, and holds all the work for its batches.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections.abc import Callable

import psutil

from ..results.result import Cadence, Part, Slice, SlicePlan
from .monitor import Monitor
from .timeline import Timeline
from .trace import Trace

_POLL = 0.001


def cadence_of(trace: Trace, samples: int, may_stream: bool) -> Cadence | None:
    """None if work could go on during a pause. `may_stream` says that a socket could fill."""
    line, prefetch = trace.line, trace.prefetch
    if prefetch.in_background:
        can_pause = prefetch.has_backlog and prefetch.is_bounded
    else:
        can_pause = prefetch.is_bounded or not may_stream
    if not can_pause or trace.gpu or line.stride > 1:
        return None
    step = (line.ended - line.started - line.total_wait) / line.batches
    return Cadence(
        line.batches, samples / line.batches, prefetch.workers, prefetch.depth or 0, step
    )


def _cpu_seconds() -> float:
    total = time.process_time()
    for worker in multiprocessing.active_children():
        with contextlib.suppress(psutil.Error, OSError):
            total += sum(psutil.Process(worker.pid).cpu_times()[:2])
    return total


class Slicer:
    """For one epoch. `pause` returns when the loop may go on, and says whether in slices."""

    def __init__(
        self, plan: SlicePlan, monitor: Monitor, pause: Callable[[], bool], may_cut: bool
    ) -> None:
        self.plan, self._monitor, self._pause, self._may_cut = plan, monitor, pause, may_cut
        self.slices: list[Slice] = []
        self.is_over = False
        self._first_batch = 0
        self._paused = self._paused_cpu = 0.0

    def begin(self) -> None:
        # Both sides get the same slow replies in the same slice, so that those cancel.
        self._monitor.reseed(-1 - self.plan.round * (self.plan.pauses + 1) - len(self.slices))
        self._traffic, self._cpu = self._monitor.count_traffic(), _cpu_seconds()
        self._stagger, self._began = 0.0, self._monitor.clock()

    def before_batch(self, line: Timeline, backlog: Callable[[], int]) -> bool:
        """Returns whether the loop goes on."""
        taken = line.batches - self._first_batch
        if self.is_over or len(self.slices) == self.plan.pauses:
            return True
        if self.slices and 0 < taken < self.plan.cadence.workers:
            # A paused worker gets its next task only when its batch is taken, a step apart.
            self._stagger += line.ended - line.arrived[-1]
        if taken < self.plan.batches:
            return True
        clock = self._monitor.clock
        stepped = clock()
        while backlog() > 0:
            self._monitor.check()
            time.sleep(_POLL)
        seconds = max(stepped, clock() - self._stagger) - self._began
        self._add(Part.STEADY if self.slices else Part.OPENING, line, seconds)
        paused, cpu = clock(), _cpu_seconds() - time.thread_time()  # this thread has work to do
        with self._monitor.excused():
            self.is_over = not self._pause()
        self.begin()
        self._paused, self._paused_cpu = self._began - paused, self._cpu - time.thread_time() - cpu
        return not (self.is_over and self._may_cut)

    def end(self, line: Timeline) -> None:
        if not self.is_over and line.batches > self._first_batch:
            self._add(Part.CLOSING, line, line.ended - self._began)
        self.is_over = True

    def _add(self, part: Part, line: Timeline, seconds: float) -> None:
        samples = (line.batches - self._first_batch) * self.plan.cadence.batch_size
        cpu, now = max(0.0, _cpu_seconds() - self._cpu), self._monitor.count_traffic()
        fetched = (now - self._traffic).bytes_fetched if now and self._traffic else None
        pause = self._paused, self._paused_cpu
        self.slices.append(Slice(part, samples, max(seconds, 1e-9), cpu, fetched, *pause))
        self._first_batch = line.batches
