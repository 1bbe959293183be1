"""The trainers that need no torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ..counting import count_samples

_MAX_CREDIT = 0.05


class Trainer:
    """Takes a batch and does nothing, which measures the loader alone."""

    label = "none"
    busy_seconds: float | None = None
    """An emulated accelerator's compute time so far."""
    device: Any = None
    """The torch device of a real model."""
    batch_samples: int | None = None
    """Set by the meter, which may have been told how to count."""
    waited: float | None = None
    """Set by the meter if it calls this trainer itself: the loader's time since the last call."""

    def __call__(self, batch: Any) -> Any:
        return None

    def close(self) -> None:
        pass


class EmulatedTrainer(Trainer):
    """Sleeps for as long as an accelerator of the given speed would compute."""

    def __init__(
        self,
        samples_per_second: float,
        name: str | None = None,
        clock: Callable[[], float] = time.perf_counter,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self.samples_per_second = samples_per_second
        self.label = f"emulated {name or f'{samples_per_second:g}/s'}"
        self.busy_seconds: float = 0.0
        self._clock, self._sleep = clock, sleep
        self._deadline = self._returned = 0.0

    def __call__(self, batch: Any) -> None:
        samples = count_samples(batch) if self.batch_samples is None else self.batch_samples
        duration = samples / self.samples_per_second
        start = now = self._clock()
        if self.busy_seconds:
            # Waking late, and the meter's own work, are not the pipeline's fault: make up for them.
            idle = now - self._returned if self.waited is None else self.waited
            start = min(now, max(self._deadline + idle, now - _MAX_CREDIT))
        self._deadline = start + duration
        if self._deadline > now:
            self._sleep(self._deadline - now)
        self._returned = self._clock()
        self.busy_seconds += duration
