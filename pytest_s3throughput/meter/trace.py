"""What the meter records of one pass over a loader. Figures are pure functions of it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..model.traffic import Traffic
from .contention import Contention
from .prefetch import Prefetch
from .probes import Track
from .service import Service
from .timeline import Timeline

if TYPE_CHECKING:
    from .nvml import NvmlProbe


@dataclass(frozen=True)
class Readings:
    """What the probes saw. All but memory are running totals."""

    cores: float
    cpu_seconds: Track
    memory: Track
    requests: Track
    bytes_fetched: Track
    nvml: NvmlProbe | None = None
    contention: Contention = field(default_factory=Contention)
    unshared_memory: Track = field(default_factory=Track)
    """Without the batches that wait in /dev/shm."""


@dataclass(frozen=True)
class Trace:
    line: Timeline
    prefetch: Prefetch
    readings: Readings
    span: tuple[float, float]
    """From before the probes' first reading of the pass to after their last."""
    samples: int
    """With those that a rank read after the others had run out, which the timeline lacks."""
    complete: bool
    time_to_first_batch: float
    rank_wait: float
    step_cpu: float
    """The seconds of CPU that this process used in its steps, the first aside."""
    traffic: Traffic | None
    served: Service | None
    gpu: str | None
    """The CUDA device, if the steps used it."""
