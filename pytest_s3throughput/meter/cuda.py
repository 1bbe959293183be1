"""Times batches on the device's clock, so that a host that runs ahead hides nothing."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from .timeline import Timeline

_EVENT_DELAY = 0.001
"""An idle device passes an event sooner than this."""


def cuda_in_use() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def current_gpu() -> tuple[str, str]:
    """The name and the UUID of the device in use. Before torch 2.5 the UUID is empty."""
    cuda = sys.modules["torch"].cuda
    properties = cuda.get_device_properties(cuda.current_device())
    return str(properties.name), str(getattr(properties, "uuid", ""))


class DeviceClock:
    """Puts an event before and after each step, and reads them once they have passed.

    The gap between one step's end and the next one's start is the time for which the device had
    nothing to do. The host waits for the device only at the beginning and the end.
    """

    def __init__(self, line: Timeline, clock: Callable[[], float]) -> None:
        self._cuda = sys.modules["torch"].cuda
        self._line, self._clock = line, clock
        self._allocated, self._outlasted_host = self._allocations(), False
        self._steps: deque[tuple[Any, Any, int, int, float]] = deque()
        self._spare: list[Any] = []
        self._cuda.synchronize()
        self._previous = self._mark()
        self._previous.synchronize()
        self._previous_time = clock()
        self._busy = 0.0

    def _allocations(self) -> int:
        return int(self._cuda.memory_stats().get("allocation.all.allocated", 0))

    def was_used(self) -> bool:
        """By these steps. That CUDA is initialised may be an earlier test's doing."""
        return self._outlasted_host or self._allocations() != self._allocated

    def _mark(self) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        event.record()
        return event

    def step_begins(self) -> None:
        self._begin, self._began = self._mark(), self._clock()

    def step_ends(self, samples: int, backlog: int) -> None:
        self._steps.append(
            (self._begin, self._mark(), samples, backlog, self._clock() - self._began)
        )
        self._collect()

    def finish(self) -> None:
        self._cuda.synchronize()
        self._collect()
        self._line.end(self._previous_time, self._busy)

    def _collect(self) -> None:
        while self._steps and self._steps[0][1].query():
            begin, end, samples, backlog, on_host = self._steps.popleft()
            arrived = self._previous_time + max(0, self._previous.elapsed_time(begin)) / 1000
            self._line.add(self._previous_time, arrived, samples, self._busy, backlog)
            step = begin.elapsed_time(end) / 1000
            self._outlasted_host |= step > on_host + _EVENT_DELAY
            self._spare += [self._previous, begin]
            self._previous, self._previous_time = end, arrived + step
            self._busy += step
