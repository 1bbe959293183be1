"""When the store was asked for an epoch's bytes, and when it sent them."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.traffic import Served


@dataclass(frozen=True)
class Service:
    """Running totals from the epoch's start, on the meter's clock."""

    times: Sequence[float]
    asked: Sequence[float]
    sent: Sequence[float]

    @classmethod
    def of(cls, points: Sequence[Served], since: float, now: float) -> Service:
        first = points[0]
        return cls(
            [max(since, now - point.seconds_ago) for point in points],
            [point.asked - first.asked for point in points],
            [point.sent - first.sent for point in points],
        )

    @property
    def total(self) -> float:
        return self.sent[-1]

    def share_by(self, totals: Sequence[float], when: float) -> float:
        return totals[max(0, bisect.bisect_right(self.times, when) - 1)] / max(totals[-1], 1)

    def time_of(self, totals: Sequence[float], share: float) -> float:
        return self.times[bisect.bisect_left(totals, share * totals[-1])]
