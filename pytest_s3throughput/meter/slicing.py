"""Times an epoch in slices, between which the loop stands still.

A pause begins only when the workers have filled their queue again. So each slice starts and ends
with the same stock of batches, and holds all the work for those that it delivered.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..results.result import Cadence, Part, Slice, SlicePlan
from .monitor import Monitor
from .timeline import Timeline
from .trace import Trace

if TYPE_CHECKING:
    from .recorder import Recorder

_POLL_SECONDS = 0.001
"""The wait for the workers counts in the slice, which lasts 0.25 s or more."""


def cadence_of(trace: Trace, samples: int, may_stream: bool) -> Cadence | None:
    """Return the pace of a loop, or None if its loader could work on during a pause.

    `may_stream` says that a shard's bytes could go on arriving in a socket.
    """
    line = trace.line
    prefetch = trace.prefetch
    if prefetch.in_background:
        can_pause = prefetch.has_backlog and prefetch.is_bounded
    else:
        can_pause = prefetch.is_bounded or not may_stream
    if not can_pause or trace.gpu or line.stride > 1:
        return None
    return Cadence(
        batches=line.batches,
        batch_size=samples / line.batches,
        workers=prefetch.workers,
        depth=prefetch.depth or 0,
        step_seconds=(line.ended - line.started - line.total_wait) / line.batches,
    )


class Slicer:
    """The stopwatch of one epoch. Each slice runs from `start` to `pause`, the last to `finish`."""

    def __init__(self, plan: SlicePlan, monitor: Monitor) -> None:
        self.plan = plan
        self.last_slice: Slice | None = None
        """The slice that the end of the epoch closed, if one was running and had any batch."""
        self._monitor = monitor
        self._is_running = False
        self._number = 0
        self._first_batch = 0
        self._pause_began: tuple[float, float] | None = None

    def start(self) -> None:
        monitor = self._monitor
        # Both sides get the same slow replies in the same slice, so that those cancel.
        monitor.reseed(-1 - self.plan.round * (self.plan.pauses + 1) - self._number)
        self._traffic = monitor.count_traffic()
        self._cpu_seconds = monitor.cpu_seconds()
        self._paused_seconds = 0.0
        self._paused_cpu_seconds = 0.0
        if self._pause_began:
            paused_at, cpu_seconds = self._pause_began
            self._paused_seconds = monitor.clock() - paused_at
            self._paused_cpu_seconds = self._cpu_seconds - time.thread_time() - cpu_seconds
        self._stagger = 0.0
        self._is_running = True
        self._began = monitor.clock()

    def is_due(self, recorder: Recorder) -> bool:
        """Return whether the slice has all its batches. Call this once after each step."""
        taken = recorder.batches - self._first_batch
        if not self._is_running or self._number == self.plan.pauses:
            return False
        if self._number and 0 < taken < self.plan.cadence.workers:
            # A paused worker gets its next task only when its batch is taken, a step apart.
            self._stagger += self._monitor.clock() - recorder.line.arrived[-1]
        return taken >= self.plan.batches

    def pause(self, recorder: Recorder) -> Slice:
        """Wait until the workers have no task left, and end the slice."""
        monitor = self._monitor
        stepped = monitor.clock()
        while recorder.backlog() > 0:
            monitor.check()
            time.sleep(_POLL_SECONDS)
        ended = max(stepped, monitor.clock() - self._stagger)
        done = self._stop(Part.STEADY if self._number else Part.OPENING, recorder.batches, ended)
        # This thread has the gate's work to do during the pause, so its CPU time is left out.
        self._pause_began = (monitor.clock(), monitor.cpu_seconds() - time.thread_time())
        return done

    def finish(self, line: Timeline) -> None:
        if self._is_running and line.batches > self._first_batch:
            self.last_slice = self._stop(Part.CLOSING, line.batches, line.ended)

    def _stop(self, part: Part, batches: int, ended: float) -> Slice:
        traffic = self._monitor.count_traffic()
        fetched = (traffic - self._traffic).bytes_fetched if traffic and self._traffic else None
        done = Slice(
            part=part,
            samples=(batches - self._first_batch) * self.plan.cadence.batch_size,
            seconds=max(ended - self._began, 1e-9),
            cpu_seconds=max(0.0, self._monitor.cpu_seconds() - self._cpu_seconds),
            bytes_fetched=fetched,
            paused_seconds=self._paused_seconds,
            paused_cpu_seconds=self._paused_cpu_seconds,
        )
        self._is_running = False
        self._number += 1
        self._first_batch = batches
        return done
