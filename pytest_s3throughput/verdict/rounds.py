"""How many rounds a measurement gets. One policy serves `run`, `watch`, `compare` and the gate."""

from __future__ import annotations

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
