"""Results as plain data. What could not be measured is None, never 0."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The figures of one epoch, one round or a whole result. See docs/reference.md."""

    samples: int
    seconds: float
    samples_per_second: float
    data_wait: float
    time_to_first_batch: float
    steady: bool = True
    complete: bool = True
    cache: str = "unknown"
    samples_needed: int | None = None
    window_seconds: float = 0.0
    bytes_per_second: float | None = None
    gpu_utilization: float | None = None
    gpu_memory: int | None = None
    gpu_power: float | None = None
    cpu_utilization: float | None = None
    peak_memory: int | None = None
    memory_growth: int | None = None
    wait_p50: float | None = None
    wait_p99: float | None = None
    wait_max: float | None = None
    bytes_delivered: int | None = None
    bytes_fetched: int | None = None
    requests: dict[str, int] | None = None
    faults: dict[str, int] | None = None
    requests_per_sample: float | None = None
    read_amplification: float | None = None
    read_seconds_per_sample: float | None = None
    decode_seconds_per_sample: float | None = None
    worker_cpu_seconds_per_sample: float | None = None
    store_seconds_per_sample: float | None = None
    bytes_per_read: float | None = None


@dataclass(frozen=True)
class Check:
    """One threshold: 'passed', 'failed' or 'not evaluated'."""

    name: str
    required: float
    measured: float | None
    outcome: str
    message: str


@dataclass(frozen=True)
class Comparison:
    """A candidate against a baseline. `ratio` is the candidate's rate over the baseline's."""

    verdict: str
    message: str
    ratio: float | None = None
    interval: tuple[float, float] | None = None
    rounds: int = 0
    tolerance: float | None = None
    baseline: str | None = None
    """Where the baseline came from."""


@dataclass(frozen=True)
class Rank:
    rank: int
    host: str
    samples: int
    samples_per_second: float
    own_wait: float
    """The share of the epoch spent on this rank's own loader, not waiting for the others."""
    own_step: float
    gpu_utilization: float | None


@dataclass(frozen=True, kw_only=True)
class Result(Figures):
    """The medians of a measurement's rounds, with their sources."""

    test: str = ""
    backend: str = "none"
    accelerator: str = "none"
    gpu_utilization_source: str | None = None
    workload: dict[str, Any] = field(default_factory=dict)
    """What was asked for. Baselines match on it."""
    settings: dict[str, Any] = field(default_factory=dict)
    """How the loader and its client were set up."""
    cores: float = 1.0
    memory_limit: int | None = None
    link_bandwidth: float | None = None
    cost_per_epoch: float | None = None
    rounds: list[Figures] = field(default_factory=list)
    epochs: list[Figures] = field(default_factory=list)
    series: list[dict[str, float | None]] = field(default_factory=list)
    ranks: list[Rank] = field(default_factory=list)
    slowest_rank: int | None = None
    bottleneck: str = "unknown"
    evidence: str = ""
    advice: str = ""
    headroom: float | None = None
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    comparison: Comparison | None = None
    outcome: str | None = None

    def __repr__(self) -> str:
        return (
            f"<Result {self.samples_per_second:.1f} samples/s, data_wait={self.data_wait:.3f}, "
            f"bottleneck={self.bottleneck}, backend={self.backend}>"
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Result:
        nested: dict[str, Any] = {
            name: [_build(kind, item) for item in data.get(name, ())]
            for name, kind in (
                ("rounds", Figures),
                ("epochs", Figures),
                ("ranks", Rank),
                ("checks", Check),
            )
        }
        if comparison := data.get("comparison"):
            interval = comparison.get("interval")
            comparison = comparison | {"interval": interval and tuple(interval)}
            nested["comparison"] = _build(Comparison, comparison)
        return _build(cls, data | nested)


def _build(kind: type[T], data: dict[str, Any]) -> T:
    names = {item.name for item in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in data.items() if name in names})
