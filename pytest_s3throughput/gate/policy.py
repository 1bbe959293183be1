"""How many rounds a measurement gets. One policy serves `run`, `watch`, `compare` and the gate."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

FEWEST_ROUNDS = 3
BASELINE_ROUNDS = 10
MAX_ROUNDS = 20
_LOOKS = (3, 5, 8, 12, 16)
"""A verdict is sought after these rounds and the last, since each look is a chance of error."""


def looks(budget: int) -> list[int]:
    later = range(_LOOKS[-1] + 8, budget, 8)
    return [*(look for look in (*_LOOKS, *later) if look < budget), budget]


class Standing(Enum):
    """What more rounds could do to a comparison."""

    OPEN = auto()
    SETTLED = auto()
    """Clear, if this is one of the looks."""
    FINAL = auto()
    """No round can change it, or there is none to make."""


@dataclass(frozen=True)
class RoundPolicy:
    fixed: int | None = None
    least: int = 1
    most: int = MAX_ROUNDS

    @property
    def budget(self) -> int:
        return self.fixed or self.most

    def owes(self, spent: int) -> bool:
        """Whether another round is due, whatever a comparison needs."""
        return spent < min(self.fixed or self.least, self.budget)

    def wants_another(self, spent: int, standing: Callable[[], Standing]) -> bool:
        if self.fixed or spent >= self.most or spent < self.least:
            return spent < self.budget
        found = standing()
        return found is Standing.OPEN or (
            found is Standing.SETTLED and spent not in looks(self.most)
        )


# The time that a run's comparisons may take, shared out among its tests.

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
