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


@dataclass(frozen=True)
class Spent:
    """What the loader cost the loop's process, and the processes beneath it."""

    building: float = 0.0
    """The seconds of the function that makes the loader."""
    cpu: float = 0.0
    collecting: float = 0.0
    """This and `cpu` are of this process, while the loop waited for a batch after the first."""
    cpu_of_descendants: Mapping[int, float] = field(default_factory=dict)
    """These are by the PID of their ancestor, over the whole epoch."""


@dataclass(frozen=True)
class Trace:
    """One epoch, as it was recorded."""

    line: Timeline
    prefetch: Prefetch
    readings: Readings
    span: tuple[float, float]
    """From before the probes' first reading of the pass to after their last."""
    samples: int
    """Unlike `line`, this includes what a rank read after the others had run out."""
    complete: bool
    time_to_first_batch: float
    rank_wait: float
    """The seconds for which this rank had its batch and waited for the others'."""
    step_cpu: float
    """The seconds of CPU that this process used in its steps, the first aside."""
    traffic: Traffic | None
    served: Service | None
    gpu: Gpu | None
    """The CUDA device, if the steps used it."""
    spent: Spent

    @property
    def batches_ahead(self) -> int | None:
        """The most batches that the loader can have read and not delivered, if that is known."""
        return self.prefetch.batches_ahead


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
