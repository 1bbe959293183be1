"""Times batches on the device's clock, so that a host that runs ahead hides nothing.

Every call names its device. The current one need not be the model's and differs from thread to
thread, and most calls on a device that has no context would create one.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..hooks.torch_internals import has_cuda_context
from .timeline import Timeline

_EVENT_DELAY = 0.001
"""An idle device passes an event sooner than this."""
_PATIENCE = 5.0
"""A device that ends no step in this many seconds may be waiting for a rank that has failed."""
_POLL = 0.001
"""This is short beside any step, and long enough to leave the core to the workers."""


class Usage(NamedTuple):
    """What this process has done with a device's memory."""

    allocations: int = 0
    bytes_held: int = 0


def _usage(device: int) -> Usage:
    try:
        stats = sys.modules["torch"].cuda.memory_stats(device)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return Usage()
    return Usage(
        stats.get("allocation.all.allocated", 0), stats.get("allocated_bytes.all.current", 0)
    )


def devices_in_use() -> dict[int, Usage]:
    """Return the devices on which this process has a context, with the current one first."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return {}
    devices = dict.fromkeys([torch.cuda.current_device(), *range(torch.cuda.device_count())])
    usages = {device: _usage(device) for device in devices}
    return {
        device: usage
        for device, usage in usages.items()
        if usage.allocations or has_cuda_context(device)
    }


def busiest_device(before: Mapping[int, Usage]) -> int | None:
    """Return the device that has allocated most often since `before`, or else holds the most."""
    now = devices_in_use()

    def activity(device: int) -> tuple[int, int]:
        earlier = before.get(device, Usage())
        return now[device].allocations - earlier.allocations, now[device].bytes_held

    return max(now, key=activity, default=None)


def name_and_uuid(device: int) -> tuple[str, str]:
    """Before torch 2.5 the UUID is empty."""
    properties = sys.modules["torch"].cuda.get_device_properties(device)
    return str(properties.name), str(getattr(properties, "uuid", ""))


def wait_for_devices() -> None:
    for device in devices_in_use():
        sys.modules["torch"].cuda.synchronize(device)


def wait_for_current_streams() -> None:
    """Wait for the work that a training step would queue behind, and for no side stream."""
    for device in devices_in_use():
        sys.modules["torch"].cuda.current_stream(device).synchronize()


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
        self._allocations = _usage(device).allocations
        self._outlasted_host = False
        self._steps: deque[tuple[Any, Any, int, int, float]] = deque()
        self._spare: list[Any] = []
        self._cuda.synchronize(device)
        self._previous = self._mark()
        self._previous.synchronize()
        self._previous_time = clock()
        self._busy = line.total_busy

    def was_used(self) -> bool:
        """By these steps. That CUDA is initialised may be an earlier test's doing."""
        return self._outlasted_host or _usage(self.device).allocations != self._allocations

    def _mark(self) -> Any:
        event = self._spare.pop() if self._spare else self._cuda.Event(enable_timing=True)
        if self._cuda.current_device() == self.device:
            event.record()
        else:
            event.record(self._cuda.current_stream(self.device))
        return event

    def step_begins(self) -> None:
        self._begin, self._began = self._mark(), self._clock()

    def step_ends(self, samples: int, backlog: int) -> None:
        self._steps.append(
            (self._begin, self._mark(), samples, backlog, self._clock() - self._began)
        )
        self._collect()

    def finish(self) -> None:
        self._cuda.synchronize(self.device)
        self._collect()
        self._line.end(self._previous_time, self._busy)

    def leave(self) -> None:
        """End a loop that was left early, perhaps by an error, without the steps that are stuck."""
        deadline = time.monotonic() + _PATIENCE
        while self._steps and time.monotonic() < deadline:
            if self._steps[0][1].query():
                self._collect()
                deadline = time.monotonic() + _PATIENCE
            else:
                time.sleep(_POLL)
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
