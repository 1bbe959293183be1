"""What the built-in loaders tell the meter of their own work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...model.labels import CacheState
from ...model.setup import LoaderSettings
from ...model.traffic import Traffic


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
class LoaderStats:
    """Of one pass over the dataset."""

    settings: LoaderSettings
    cache: CacheState
    idle: tuple[str, str] | None
    """Which workers have no work, and the fix."""
    seen: Any
    """How often each sample arrived, as a numpy array."""
    with_fields: bool = False
    sequence_length: int = 0
    """0 unless its samples are tokens."""
    iterator: Any = None
    """torch's own iterator, whose backlog the meter reads."""
    work: Work = field(default_factory=Work)
    first_batch_seconds: float = 0.0
    """Of reading and decoding, without the start of its worker."""
    traffic: Traffic | None = None
    """None where the client cannot count."""
    finished: bool = False
    audit_ranks: Callable[[list[Any]], None] | None = None


class ReportsStats:
    """Tells its listeners of each pass, which lets a meter find a loader inside a wrapper."""

    stats_listeners: list[Callable[[LoaderStats], None]]
