"""What a store was asked for."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Served(NamedTuple):
    """Running totals of a store's bytes at one moment."""

    seconds_ago: float
    asked: int
    sent: int


@dataclass(frozen=True)
class Request:
    """One attempt. Its times are seconds since its epoch began."""

    operation: str
    key: str
    """The prefix, for a listing."""
    start: float
    end: float
    connection: int | None = None
    """Numbered in order of first use."""
    offset: int | None = None
    """None unless it asked for a range."""
    size: int = 0
    """Of the object's bytes in the reply."""
    status: int = 200
    """0 without a reply."""


@dataclass
class Traffic:
    """Requests and bytes, counted by a server or a client."""

    requests: Counter[str] = field(default_factory=Counter)
    bytes_fetched: int = 0
    faults: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    """Time for which requests were in flight, summed. Only the simulator knows it."""
    bytes_written: int = 0

    @classmethod
    def of(cls, plain: dict[str, Any]) -> Traffic:
        """From its fields, as JSON has them."""
        counts: dict[str, Any] = {name: Counter(plain[name]) for name in ("requests", "faults")}
        return cls(**plain | counts)

    def plain(self) -> dict[str, Any]:
        """Its fields for JSON, copied, so that later requests do not change them."""
        return vars(self) | {"requests": self.requests.copy(), "faults": self.faults.copy()}

    def __add__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests + other.requests,
            self.bytes_fetched + other.bytes_fetched,
            self.faults + other.faults,
            self.seconds + other.seconds,
            self.bytes_written + other.bytes_written,
        )

    def __sub__(self, other: Traffic) -> Traffic:
        return Traffic(
            self.requests - other.requests,
            self.bytes_fetched - other.bytes_fetched,
            self.faults - other.faults,
            self.seconds - other.seconds,
            self.bytes_written - other.bytes_written,
        )
