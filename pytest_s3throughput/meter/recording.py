"""What a workload keeps of each epoch."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..results import metrics as pooling
from ..results.metrics import Figures
from ..results.result import Cadence, Finding, LoaderSettings, Rank
from ..results.traffic import Request
from .timeline import Steps
from .trace import Trace

if TYPE_CHECKING:
    from ..profiler.hotspots import Profile
    from ..ranks.group import RankGroup


class Order(NamedTuple):
    """That of an epoch's samples."""

    fingerprints: dict[int, int]
    """Of its beginnings, by their length, since a bounded epoch may end anywhere."""
    first: str
    """A few keys or indices, as text."""
    is_sorted: bool
    has_keys: bool
    reads: tuple[int, ...] = ()
    """Hashes of its GETs, if its indices ascend and they do not: a shuffle, or a manifest."""

    def is_like(self, other: Order) -> bool:
        both = self.fingerprints.keys() & other.fingerprints.keys()
        return bool(both) and all(self.fingerprints[at] == other.fingerprints[at] for at in both)


@dataclass(frozen=True)
class EpochRecord:
    figures: Figures
    whole: Figures
    """The same over the whole epoch, start-up included."""
    findings: tuple[Finding, ...]
    series: list[dict[str, float | None]]
    settings: LoaderSettings
    accelerator: str
    gpu_utilization_source: str | None
    cores: float
    warnings: tuple[str, ...] = ()
    ranks: tuple[Rank, ...] = ()
    cadence: Cadence | None = None
    order: Order | None = None
    request_log: Sequence[Request] = ()
    profile: Profile | None = None
    memory_left: float | None = None
    """After its end. A peak varies with what its forked workers happened to copy."""
    has_fetches: bool = False
    """Whether a DataLoader was seen at work."""
    may_repeat: bool = False
    steps: Steps | None = None


class Recorded(Protocol):
    """A round of any workload."""

    epochs: list[EpochRecord]
    error: Exception | None
    error_is_news: bool

    @property
    def open(self) -> Sequence[object]:
        """The epochs that have yet to end."""

    def so_far(self) -> list[EpochRecord]: ...

    def close(self, settle: bool = True) -> None: ...


@dataclass(eq=False)
class Finished:
    """A round that had ended before anyone saw it."""

    epochs: list[EpochRecord] = field(default_factory=list)
    error: Exception | None = None
    error_is_news: bool = False
    open: Sequence[object] = ()

    def so_far(self) -> list[EpochRecord]:
        return self.epochs

    def close(self, settle: bool = True) -> None:
        pass


def over_ranks(record: EpochRecord, trace: Trace, group: RankGroup) -> EpochRecord:
    line, figures = trace.line, record.figures
    seconds = max(line.ended - line.started, 1e-9)
    own = Rank(
        rank=group.rank,
        host=socket.gethostname(),
        samples=figures.samples,
        samples_per_second=figures.samples_per_second,
        own_wait=max(0.0, line.total_wait - trace.rank_wait) / seconds,
        own_step=1 - line.total_wait / seconds,
        gpu_utilization=figures.gpu_utilization,
    )
    everyone = group.gather((own, replace(record, series=[], request_log=(), steps=None)))
    ranks, parts = tuple(rank for rank, _ in everyone), [part for _, part in everyone]
    return combined(record, parts, ranks)


def combined(
    record: EpochRecord, parts: Sequence[EpochRecord], ranks: tuple[Rank, ...]
) -> EpochRecord:
    """`record` gives what is not pooled."""
    hosts = len({rank.host for rank in ranks})
    profiles = [part.profile for part in parts if part.profile]
    return replace(
        record,
        accelerator=" and ".join(dict.fromkeys(part.accelerator for part in parts)),
        order=parts[0].order,
        memory_left=sum(part.memory_left or 0 for part in parts) or None,
        profile=sum(profiles[1:], profiles[0]) if profiles else None,
        figures=pooling.over_ranks([part.figures for part in parts], hosts),
        whole=pooling.over_ranks([part.whole for part in parts], hosts),
        findings=tuple(finding for part in parts for finding in part.findings),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        ranks=ranks,
        cadence=None,
    )
