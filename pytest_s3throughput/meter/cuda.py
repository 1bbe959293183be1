"""Times batches on a CUDA device's clock, so that a host that runs ahead hides nothing."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..hooks.devices import Usage, busiest_device, devices_in_use, usage_of
from .context import Trainer
from .monitor import Monitor
from .timeline import Timeline
from .trace import Gpu

_EVENT_DELAY = 0.001
"""An idle device passes an event sooner than this."""
_PATIENCE = 5.0
"""A device that ends no step in this many seconds may be waiting for a rank that has failed."""
_POLL = 0.001
"""This is short beside any step, and long enough to leave the core to the workers."""
_IDLE_GPU = 0.05
"""A display or another process keeps an idle device about this busy."""


class _QueuedStep(NamedTuple):
    begin_event: Any
    end_event: Any
    samples: int
    backlog: int
    seconds_on_host: float


class DeviceClock:
    """Puts an event before and after each step, and reads them once they have passed.

    The gap between one step's end and the next one's start is the time for which the device had
    nothing to do. The host waits for the device only at the beginning and the end.
    """

    def __init__(self, device: int, line: Timeline, clock: Callable[[], float]) -> None:
        self.device = device
        self._cuda = sys.modules["torch"].cuda
        self._line = line
        self._clock = clock
        self._allocations = usage_of(device).allocations
        self._outlasted_host = False
        self._steps: deque[_QueuedStep] = deque()
        self._spare_events: list[Any] = []
        self._cuda.synchronize(device)
        self._previous_event = self._record_event()
        self._previous_event.synchronize()
        self._previous_time = clock()
        self._busy = line.total_busy

    def was_used(self) -> bool:
        """Return whether these steps used the device. An earlier test may have started CUDA."""
        return self._outlasted_host or usage_of(self.device).allocations != self._allocations

    def step_begins(self) -> None:
        self._begin_event = self._record_event()
        self._began = self._clock()

    def step_ends(self, samples: int, backlog: int) -> None:
        end_event = self._record_event()
        on_host = self._clock() - self._began
        self._steps.append(_QueuedStep(self._begin_event, end_event, samples, backlog, on_host))
        self._collect()

    def finish(self) -> None:
        """Wait for the queued steps, and end the timeline with the last one."""
        self._cuda.synchronize(self.device)
        self._collect()
        self._line.end(self._previous_time, self._busy)

    def leave(self) -> None:
        """End a loop that was left early, perhaps by an error, without the steps that are stuck."""
        deadline = time.monotonic() + _PATIENCE
        while self._steps and time.monotonic() < deadline:
            if self._steps[0].end_event.query():
                self._collect()
                deadline = time.monotonic() + _PATIENCE
            else:
                time.sleep(_POLL)
        self._line.end(self._previous_time, self._busy)

    def _record_event(self) -> Any:
        if self._spare_events:
            event = self._spare_events.pop()
        else:
            event = self._cuda.Event(enable_timing=True)
        if self._cuda.current_device() == self.device:
            event.record()
        else:
            event.record(self._cuda.current_stream(self.device))
        return event

    def _collect(self) -> None:
        """Add the steps that the device has finished to the timeline."""
        while self._steps and self._steps[0].end_event.query():
            step = self._steps.popleft()
            idle = max(0, self._previous_event.elapsed_time(step.begin_event)) / 1000
            arrived = self._previous_time + idle
            self._line.add(self._previous_time, arrived, step.samples, self._busy, step.backlog)
            seconds = step.begin_event.elapsed_time(step.end_event) / 1000
            if seconds > step.seconds_on_host + _EVENT_DELAY:
                self._outlasted_host = True
            self._spare_events += [self._previous_event, step.begin_event]
            self._previous_event = step.end_event
            self._previous_time = arrived + seconds
            self._busy += seconds


class StepDevice:
    """Finds where the steps run: on a CUDA device, on the emulated accelerator, or on the host."""

    def __init__(self, monitor: Monitor, line: Timeline, trainer: Trainer | None) -> None:
        self._instruments = monitor.instruments
        self._host_clock = monitor.clock
        self._line = line
        self._trainer = trainer
        self.clock: DeviceClock | None = None
        """It writes the timeline while the steps are timed on a CUDA device."""
        self._gpu: Gpu | None = None
        self._usage_at_start: dict[int, Usage] = {}
        self._emulated_before = self._emulated_total()
        self._busy_offset = -self._emulated_before

    def _emulated_total(self) -> float:
        return (self._trainer.busy_seconds or 0.0) if self._trainer else 0.0

    def busy_seconds(self) -> float:
        """Return this pass's emulated time, and what a device's clock counted before it."""
        return self._emulated_total() + self._busy_offset

    def _has_emulated(self) -> bool:
        return self._emulated_total() != self._emulated_before

    def guess(self) -> None:
        """Time the first step on the device that holds the most."""
        self._usage_at_start = devices_in_use()
        self._time_on(busiest_device(self._usage_at_start))

    def follow(self, is_first_step: bool) -> None:
        """Move to the clock of the device on which the step that has just ended ran."""
        if self._has_emulated():
            self._time_on(None)
        elif is_first_step:
            self._time_on(busiest_device(self._usage_at_start))

    def _time_on(self, device: int | None) -> None:
        """Time the coming steps on this CUDA device, or else on the host."""
        if self.clock:
            if self.clock.device == device:
                return
            self.clock.finish()
            self._busy_offset = self._line.total_busy - self._emulated_total()
            self.clock = None
        if device is not None:
            self._gpu = self._instruments.attach_gpu(device)
            self.clock = DeviceClock(device, self._line, self._host_clock)

    def gpu_of(self, line: Timeline) -> Gpu | None:
        """Return the GPU on which the steps ran. If it was idle, clear the line's busy times."""
        if not (self.clock and self._gpu) or self._has_emulated():
            return None
        if self.clock.was_used() or _was_busy(self._gpu, line):
            return self._gpu
        line.forget_busy()
        return None


def _was_busy(gpu: Gpu, line: Timeline) -> bool:
    """Ask NVML, which alone sees steps that replay a CUDA graph and then wait for it."""
    share = gpu.nvml.utilization(line.started, line.ended) if gpu.nvml else None
    return share is not None and share > _IDLE_GPU
