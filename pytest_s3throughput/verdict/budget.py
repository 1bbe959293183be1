"""The time that a run's comparisons may take, shared out among its tests."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

_MARGIN = 1.5


class Budget:
    """A test may use all that is left, less what the later ones are likely to need."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock = seconds, clock
        self._began = clock()
        self._end = self._end_of_test = self._began + seconds
        self._needed: list[float] = []
        self._was_cut = False

    @property
    def left(self) -> float:
        return self._end - self._clock()

    @property
    def left_for_test(self) -> float:
        return self._end_of_test - self._clock()

    def begin_test(self, later_tests: int) -> None:
        self._began, self._was_cut = self._clock(), False
        each = max(self.left, 0) / (later_tests + 1)
        if self._needed:
            each = min(each, _MARGIN * statistics.fmean(self._needed))
        self._end_of_test = self._end - each * later_tests

    def end_test(self) -> None:
        if not self._was_cut:
            self._needed.append(self._clock() - self._began)

    def allows(self, seconds: float) -> bool:
        """Whether the current test may spend that much more."""
        fits = seconds <= self.left_for_test
        self._was_cut |= not fits
        return fits
