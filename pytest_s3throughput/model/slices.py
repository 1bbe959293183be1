"""A round in short slices, between which another process has the machine."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto


@dataclass(frozen=True)
class Cadence:
    """Of a loop that can be paused without its loader working on."""

    batches: int
    batch_size: float
    workers: int
    depth: int
    step_seconds: float


@dataclass(frozen=True)
class SlicePlan:
    cadence: Cadence
    batches: int
    """In each slice but the last, which has the rest."""
    pauses: int
    round: int = 0


class Part(Enum):
    OPENING = auto()
    STEADY = auto()
    CLOSING = auto()


@dataclass(frozen=True)
class Slice:
    part: Part
    samples: float
    seconds: float
    cpu_seconds: float
    bytes_fetched: int | None = None
    paused_seconds: float = 0.0
    """Before it began."""
    paused_cpu_seconds: float = 0.0
