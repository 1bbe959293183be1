"""The trainers that need no torch."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ...meter.counting.counter import BatchCounter

_MAX_CREDIT = 0.05


class Trainer:
    """Takes a batch and does nothing, which measures the loader alone."""

    label = "none"
    busy_seconds: float | None = None
    """An emulated accelerator's compute time so far."""
    device: Any = None
    """The torch device of a real model."""

    @property
    def uses_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def announce(self, samples: int | None, waited: float | None) -> None:
        """From the meter: the size of the coming batch, and the loader's time before it."""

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
        self._count = BatchCounter()
        """For batches that no meter has announced."""
        self.announce(None, None)

    def announce(self, samples: int | None, waited: float | None) -> None:
        self._samples, self._waited = samples, waited

    def __call__(self, batch: object) -> None:
        samples = self._count(batch) if self._samples is None else self._samples
        duration = samples / self.samples_per_second
        start = now = self._clock()
        if self.busy_seconds:
            # Waking late, and the meter's own work, are not the pipeline's fault: make up for them.
            idle = now - self._returned if self._waited is None else self._waited
            start = min(now, max(self._deadline + idle, now - _MAX_CREDIT))
        self._deadline = start + duration
        if self._deadline > now:
            self._sleep(self._deadline - now)
        self._returned = self._clock()
        self.busy_seconds += duration
