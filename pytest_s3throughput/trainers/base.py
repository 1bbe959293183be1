"""The trainers that need no torch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, SupportsInt

from ..meter.counting import BatchCounter
from ..meter.tokens import USUAL_FIELD, TokenCounter

_MAX_CREDIT = 0.05


class Trainer:
    """Takes a batch and does nothing, which measures the loader alone."""

    label = "none"
    busy_seconds: float | None = None
    """An emulated accelerator's compute time so far."""
    device: Any = None
    """The torch device of a real model."""
    tokens_per_second: float | None = None
    """Of an emulated accelerator that was given in tokens."""
    positions: SupportsInt | None = None
    """From the meter: the coming batch's tokens, with their padding."""
    has_stepped = False
    """Whether it has been called. A test's own loop may leave it unused."""

    @property
    def uses_cuda(self) -> bool:
        return self.device is not None and self.device.type == "cuda"

    def announce(self, samples: int | None, waited: float | None) -> None:
        """From the meter: the size of the coming batch, and the loader's time before it."""

    def describe(self, labels: Sequence[str], gpu: str | None) -> str:
        """Name what took an epoch's batches, from the labels that it had and the GPU that ran."""
        return ", then ".join(labels)

    def __call__(self, batch: Any) -> Any:
        self.has_stepped = True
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

    def _seconds_for(self, batch: object) -> float:
        samples = self._count(batch) if self._samples is None else self._samples
        return samples / self.samples_per_second

    def __call__(self, batch: object) -> Any:
        self.has_stepped = True
        duration = self._seconds_for(batch)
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


class EmulatedTokenTrainer(EmulatedTrainer):
    """Like a real one, it computes on padding too."""

    tokens_per_second: float

    def __init__(self, tokens_per_second: float, **timing: Any) -> None:
        super().__init__(math.nan, f"{tokens_per_second:,.0f} tokens/s", **timing)
        self.tokens_per_second = tokens_per_second

    def _seconds_for(self, batch: object) -> float:
        positions = None if self._samples is None else self.positions
        if positions is None:
            positions = TokenCounter(USUAL_FIELD).add(batch, 1)
        return int(positions) / self.tokens_per_second
