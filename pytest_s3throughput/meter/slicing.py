"""Times an epoch in slices, between which the loop stands still.

A pause begins only when the loader has filled its buffers again. So each slice starts and ends
with the same stock, and holds all the work for the batches that it delivered.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ..gate.slices import Cadence, Part, Slice, SlicePlan
from ..hooks import agent
from ..hooks.channel import Slot
from ..results.traffic import Traffic
from .context import ReadingContext
from .monitor import Monitor
from .timeline import Timeline
from .trace import Trace

if TYPE_CHECKING:
    from .recorder import Recorder

_POLL_SECONDS = 0.001
"""The wait for the workers counts in the slice, which lasts 0.25 s or more."""
ENDLESS = 10**9
"""Stands for the batches of an epoch whose length is unknown."""
_LOOK_SECONDS = 0.02
"""The kernel updates CPU times at least every 10 ms, so a loader at work shows in every look."""
_IDLE_SHARE = 0.25
"""The meter's own threads take less of a core than this, even within one look."""
_STILL_SECONDS = 0.1
"""Most of S3's replies begin within this time, so a loader that waits for one is not still."""
_LONGEST_SETTLING = 5.0
"""A loader that works on for longer has no bound. Its slices are then found to be unsound."""


def wait_until_still(monitor: Monitor) -> float:
    """Wait until the pipeline neither computes nor reads, and return when it last did."""

    def look() -> tuple[float, Traffic | None]:
        return monitor.cpu_seconds() - time.thread_time(), monitor.count_traffic()

    last_active = monitor.clock()
    cpu_seconds, traffic = look()
    quiet_looks = 0
    for _ in range(round(_LONGEST_SETTLING / _LOOK_SECONDS)):
        time.sleep(_LOOK_SECONDS)
        earlier_cpu_seconds = cpu_seconds
        earlier_traffic = traffic
        cpu_seconds, traffic = look()
        has_computed = cpu_seconds - earlier_cpu_seconds > _IDLE_SHARE * _LOOK_SECONDS
        if has_computed or traffic != earlier_traffic:
            last_active = monitor.clock()
            quiet_looks = 0
        elif (quiet_looks := quiet_looks + 1) * _LOOK_SECONDS >= _STILL_SECONDS:
            break
    return last_active


def cadence_of(trace: Trace, samples: int) -> Cadence | None:
    """Return the pace of a loop, or None if we cannot tell when its loader has come to rest."""
    line = trace.line
    prefetch = trace.prefetch.within or trace.prefetch
    if (prefetch.in_background and not prefetch.has_backlog) or trace.gpu or line.stride > 1:
        return None
    return Cadence(
        batches=line.batches,
        batch_size=samples / line.batches,
        workers=prefetch.workers,
        depth=prefetch.depth or 0,
        step_seconds=(line.ended - line.started - line.total_wait) / line.batches,
        is_foreseeable=prefetch.is_bounded,
    )


class Slicer:
    """The stopwatch of one epoch. Each slice runs from `start` to `pause`, the last to `finish`."""

    def __init__(self, plan: SlicePlan, context: ReadingContext) -> None:
        self.plan = plan
        self.last_slice: Slice | None = None
        """The slice that the end of the epoch closed, if one was running and had any batch."""
        self._monitor = context.monitor
        self._backend = None if context.dataset is None else context.dataset.backend
        self._exhausted = agent.counted(Slot.EXHAUSTED)
        self._is_running = False
        self._number = 0
        self._first_batch = 0
        self._pause_began: tuple[float, float] | None = None

    def start(self) -> None:
        monitor = self._monitor
        if self._backend:  # Both sides get the same slow replies in a slice, so that those cancel.
            self._backend.reseed(-1 - self.plan.round * (self.plan.pauses + 1) - self._number)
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
        """Wait until the loader has come to rest, and end the slice."""
        monitor = self._monitor
        stepped = monitor.clock()
        # A worker that has run out of data never answers the tasks that it still gets.
        while recorder.backlog() > 0 and agent.counted(Slot.EXHAUSTED) == self._exhausted:
            monitor.check()
            time.sleep(_POLL_SECONDS)
        # A loader that streams may go on reading into its buffers, though it owes no batch.
        rested = wait_until_still(monitor) if recorder.may_read_ahead else monitor.clock()
        ended = max(stepped, rested - self._stagger)
        done = self._stop(Part.STEADY if self._number else Part.OPENING, recorder.batches, ended)
        # This thread has the gate's work to do during the pause, so its CPU time is left out.
        self._pause_began = (monitor.clock(), monitor.cpu_seconds() - time.thread_time())
        return done

    def finish(self, line: Timeline) -> None:
        has_batches = line.batches > self._first_batch
        if self._is_running and (has_batches or self.plan.cadence.is_open_ended):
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
