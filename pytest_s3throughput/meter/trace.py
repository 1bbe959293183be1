"""What the meter records of one pass over a loader. Figures are pure functions of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..results.labels import CacheState
from ..results.result import LoaderSettings
from ..results.traffic import Traffic
from .probes import Contention, Track
from .read_ahead import Prefetch, Service
from .timeline import Timeline

if TYPE_CHECKING:
    from .nvml import NvmlProbe


@dataclass(frozen=True)
class Readings:
    """What the probes have seen. Each track is a running total, except those of memory."""

    cores: float
    cpu_seconds: Track
    memory: Track
    requests: Track
    bytes_fetched: Track
    contention: Contention
    unshared_memory: Track
    """The memory without the batches that wait in /dev/shm."""


class Gpu(NamedTuple):
    name: str
    nvml: NvmlProbe | None


@dataclass
class Trace:
    """One epoch, as its recorder has noted it. Times are in seconds."""

    line: Timeline
    readings: Readings
    span: tuple[float, float]
    """From before the probes' first reading of the epoch to after their last."""
    prefetch: Prefetch = field(default_factory=Prefetch)
    samples: int = 0
    """Unlike `line`, this includes what a rank read after the others had run out."""
    complete: bool = False
    """Whether the loader ran out of batches."""
    building: float = 0.0
    """The time in the function that makes the loader."""
    time_to_first_batch: float = 0.0
    rank_wait: float = 0.0
    """The time for which this rank had its batch and waited for the other ranks."""
    step_cpu: float = 0.0
    """The CPU time of this process in each step after the first."""
    loader_cpu: float = 0.0
    """The CPU time of this process between those steps."""
    collecting: float = 0.0
    """The time in the garbage collector between those steps."""
    cpu_of_descendants: Mapping[int, float] = field(default_factory=dict)
    """By PID, the CPU time of the descendants of a process over the whole epoch."""
    traffic: Traffic | None = None
    served: Service | None = None
    gpu: Gpu | None = None
    """The CUDA device, if the steps used it."""


# What the built-in loaders tell the meter of their own work.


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
    """What a built-in loader reports of one pass over its dataset."""

    settings: LoaderSettings
    cache: CacheState
    idle: tuple[str, str] | None
    """Which workers have no work, and the fix."""
    seen: Any
    """How often each sample arrived, as a numpy array."""
    with_fields: bool = False
    sequence_length: int = 0
    """The tokens in a sample, or 0 if its samples are not tokens."""
    iterator: Any = None
    """torch's own iterator, whose backlog the meter reads."""
    work: Work = field(default_factory=Work)
    first_batch_seconds: float = 0.0
    """The time to read and decode the first batch, without the start of its worker."""
    traffic: Traffic | None = None
    """Its requests, or None if the client cannot count them."""
    finished: bool = False
    audit_ranks: Callable[[list[Any]], None] | None = None


class ReportsStats:
    """Tells its listeners of each pass, which lets a meter find a loader inside a wrapper."""

    stats_listeners: list[Callable[[LoaderStats], None]]
