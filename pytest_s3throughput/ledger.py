"""What the built-in loaders and the local servers tell the meter."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

STACK_SIGNAL = signal.SIGURG
"""Asks a worker for its stacks. Harmless to one that has no handler."""
STACKS_VARIABLE = "S3THROUGHPUT_STACKS_FILE"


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


@dataclass
class Work:
    """What workers did to produce batches, summed over workers."""

    bytes_delivered: int = 0
    reads: int = 0
    bytes_read: int = 0
    read_seconds: float = 0.0
    decode_seconds: float = 0.0
    cpu_seconds: float = 0.0
    timed_samples: int = 0

    def add(self, other: Work) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)


@dataclass
class Pass:
    """One pass of a built-in loader over its dataset."""

    settings: dict[str, Any]
    busy_workers: int
    iterator: Any
    """torch's own iterator, whose backlog the meter reads."""
    cache: str
    warnings: list[str]
    work: Work = field(default_factory=Work)
    traffic: Traffic | None = None
    """None where the client cannot count."""
    finished: bool = False
    seen: Any = None
    """How often each sample arrived, as a numpy array."""
    audit_ranks: Callable[[list[Any]], None] | None = None


@dataclass
class Ledger:
    """Shared by a dataset's loaders, so that the meter finds them inside a user's wrapper."""

    latest: Pass | None = None
