"""What a store was asked for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Served(NamedTuple):
    """Running totals of a store's bytes at one moment."""

    seconds_ago: float
    asked: int
    sent: int


@dataclass
class Traffic:
    """Requests and bytes, counted by a server or a client."""

    requests: Counter[str] = field(default_factory=Counter)
    bytes_fetched: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    """Time for which requests were in flight, summed. Only the simulator knows it."""

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests + other.requests,
            self.bytes_fetched + other.bytes_fetched,
            self.faults + other.faults,
            self.seconds + other.seconds,
        )

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests - other.requests,
            self.bytes_fetched - other.bytes_fetched,
            self.faults - other.faults,
            self.seconds - other.seconds,
        )
