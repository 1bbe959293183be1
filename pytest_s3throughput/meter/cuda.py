"""Times batches on a CUDA device's clock, so that a host that runs ahead hides nothing."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ..hooks.devices import usage_of
from .timeline import Timeline

_EVENT_DELAY = 0.001
"""An idle device passes an event sooner than this."""
_PATIENCE = 5.0
"""A device that ends no step in this many seconds may be waiting for a rank that has failed."""
_POLL = 0.001
"""This is short beside any step, and long enough to leave the core to the workers."""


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
