"""A span of an epoch, and what was delivered in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from ..model.result import Finding
from .timeline import Timeline


@dataclass(frozen=True)
class Window:
    start: float
    stop: float
    seconds: float
    """Longer than from start to stop if some of the work was done before the start."""
    samples: float
    waited: float
    busy: float
    steady: bool = True
    samples_needed: int | None = None
    findings: tuple[Finding, ...] = ()

    @property
    def rate(self) -> float:
        return self.samples / max(self.seconds, 1e-9)

    def slowed_to(self, rate: float) -> Window:
        """The same window, had the consumer waited for a loader of this rate."""
        if rate >= self.rate:
            return self
        seconds = self.samples / rate
        return replace(self, seconds=seconds, waited=self.waited + seconds - self.seconds)


def between(line: Timeline, first: int, last: int) -> Window:
    start, stop = line.arrived[first], line.arrived[last]
    samples = min(
        line.delivered[last] - line.delivered[first], line.stepped[last] - line.stepped[first]
    )
    waited, busy = line.waited[last] - line.waited[first], line.busy[last] - line.busy[first]
    return Window(start, stop, stop - start, samples, waited, busy)


def whole_run(line: Timeline) -> Window:
    """Start-up included, so that the rate can only be too low."""
    seconds = line.ended - line.started
    return Window(
        line.started, line.ended, seconds, line.samples, line.total_wait, line.total_busy, False
    )


def too_short(line: Timeline, batches: float) -> Window:
    """The whole run, and the samples with which `batches` batches would come."""
    needed = math.ceil(batches) * math.ceil(line.delivered[0])
    return replace(whole_run(line), samples_needed=max(needed, line.samples + 1))
