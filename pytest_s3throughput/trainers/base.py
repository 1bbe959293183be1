"""The emulated accelerators, which need no torch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any

from ..meter.contents import USUAL_FIELD, read_tokens
from ..meter.context import Trainer
from ..meter.counting import BatchCounter

_MAX_CREDIT = 0.05
"""A step makes up for at most this many seconds of lateness. A longer delay is a real pause."""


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
        self._clock = clock
        self._sleep = sleep
        self._deadline = 0.0
        self._returned = 0.0
        self._counter = BatchCounter()
        """Counts the batches that no meter has announced."""
        self.announce(None, None)

    def announce(self, samples: int | None, waited: float | None) -> None:
        self._samples = samples
        self._waited = waited

    def _seconds_for(self, batch: object) -> float:
        samples = self._counter.count(batch) if self._samples is None else self._samples
        return samples / self.samples_per_second

    def __call__(self, batch: object) -> Any:
        self.has_stepped = True
        duration = self._seconds_for(batch)
        now = self._clock()
        start = now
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
    """Sleeps by the tokens in a batch, with their padding, on which a real accelerator computes."""

    tokens_per_second: float

    def __init__(self, tokens_per_second: float, **timing: Any) -> None:
        super().__init__(math.nan, f"{tokens_per_second:,.0f} tokens/s", **timing)
        self.tokens_per_second = tokens_per_second

    def _seconds_for(self, batch: object) -> float:
        positions = None if self._samples is None else self.positions
        if positions is None:
            _, positions = read_tokens(batch, USUAL_FIELD, 1)
        return int(positions) / self.tokens_per_second
