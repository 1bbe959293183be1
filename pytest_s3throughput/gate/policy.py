"""How many rounds a measurement gets, and how much of a run's time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

FEWEST_ROUNDS = 3
"""Fewer rounds say next to nothing about their own spread."""
BASELINE_ROUNDS = 10
"""A baseline's error enters every later comparison, and no later round can reduce it."""
MAX_ROUNDS = 20
"""Beyond this, the drift between runs outweighs what more rounds would teach."""
_LOOKS = (3, 5, 8, 12, 16)
"""A verdict is sought after these rounds and the last, since each look is a chance of error."""
_ROUNDS_BETWEEN_LATER_LOOKS = 8
"""An interval narrows slowly by then, so a closer look would add risk and seldom decide."""
_MARGIN = 1.5
"""A later test may need more time than the earlier ones did on average."""


def looks(max_rounds: int) -> list[int]:
    """Return the numbers of rounds after which a verdict is sought."""
    step = _ROUNDS_BETWEEN_LATER_LOOKS
    regular = [*_LOOKS, *range(_LOOKS[-1] + step, max_rounds, step)]
    return [*(look for look in regular if look < max_rounds), max_rounds]


class Standing(Enum):
    """What more rounds could do to a comparison."""

    OPEN = auto()
    SETTLED = auto()
    """The verdict is clear, and stands if this round is one of the looks."""
    FINAL = auto()
    """No round can change the verdict, or there is no comparison to make."""


@dataclass(frozen=True)
class RoundPolicy:
    """Either a fixed number of rounds, or as many within bounds as a comparison needs."""

    fixed: int | None = None
    least: int = 1
    most: int = MAX_ROUNDS

    @property
    def budget(self) -> int:
        """The most rounds that can run."""
        return self.fixed or self.most

    def owes(self, spent: int) -> bool:
        """Return whether another round is due, whatever a comparison needs."""
        return spent < min(self.fixed or self.least, self.budget)

    def wants_another(self, spent: int, standing: Callable[[], Standing]) -> bool:
        """Return whether to run another round. `standing` is called only if that depends on it."""
        if self.fixed or spent >= self.most or spent < self.least:
            return spent < self.budget
        current = standing()
        if current is Standing.SETTLED:
            return spent not in looks(self.most)
        return current is Standing.OPEN


class Budget:
    """The time that a run's comparisons may take, shared out among its tests.

    A test may use all that is left, less what the later ones are likely to need.
    """

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds = seconds
        self._clock = clock
        self._began = clock()
        self._end = self._began + seconds
        self._end_of_test = self._end
        self._needed: list[float] = []
        self._was_cut = False

    @property
    def left(self) -> float:
        return self._end - self._clock()

    @property
    def left_for_test(self) -> float:
        return self._end_of_test - self._clock()

    def begin_test(self, later_tests: int) -> None:
        self._began = self._clock()
        self._was_cut = False
        each = max(self.left, 0) / (later_tests + 1)
        if self._needed:
            each = min(each, _MARGIN * statistics.fmean(self._needed))
        self._end_of_test = self._end - each * later_tests

    def end_test(self) -> None:
        # A test that was cut short has not shown how long it needs.
        if not self._was_cut:
            self._needed.append(self._clock() - self._began)

    def allows(self, seconds: float) -> bool:
        """Return whether the current test may spend that much more."""
        fits = seconds <= self.left_for_test
        if not fits:
            self._was_cut = True
        return fits
