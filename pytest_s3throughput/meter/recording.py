"""What is kept of each turn that a side takes. Every result is a function of these recordings."""

from __future__ import annotations

import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from ..findings.rounds import StartUp, uneven_ranks
from ..gate.slices import Cadence, Slice, SlicePlan
from ..results import metrics
from ..results.labels import BackendKind
from ..results.metrics import Figures
from ..results.result import Finding, LoaderSettings, Rank, Workload
from ..results.traffic import Request
from .timeline import Steps
from .trace import Trace

if TYPE_CHECKING:
    from ..findings.order import Order
    from ..profiler.hotspots import Profile
    from ..ranks import RankGroup

CANDIDATE = "candidate"
"""The side whose result is reported. Most measurements have no other."""
BASE = "base"
"""The side that the candidate is compared with: another loader, or another revision."""


class Purpose(Enum):
    ROUND = auto()
    """A cold start and then every epoch. The figures of a result come from these alone."""
    SLICE = auto()
    """A few batches of an epoch, after which the other side has the machine."""
    GLIMPSE = auto()
    """Another round that is cut short, as the first was, since the loader cannot be paused."""
    START = auto()
    """Another launch of a script, and its first read."""
    PROFILE = auto()
    """A round whose stacks are sampled, which explains a result."""
    WHAT_IF = auto()
    """A round of the candidate with one thing changed. Its side is named after that change."""
    NO_STEP = auto()
    """A short round of the loader alone, which shows a loss that its step has hidden."""


@dataclass(frozen=True)
class Turn:
    side: str = CANDIDATE
    purpose: Purpose = Purpose.ROUND
    number: int = 0
    """How many rounds the side has run before, or how many slices of this epoch."""
    plan: SlicePlan | None = None
    """How the epoch is cut, if the turn is a slice."""
    glimpse: float | None = field(default=None, compare=False)
    """If set, a side that can do so ends its epoch this many seconds after the first batch."""

    @property
    def explains(self) -> bool:
        """Whether the turn comes after the verdict, and only helps to explain it."""
        return self.purpose in (Purpose.PROFILE, Purpose.WHAT_IF, Purpose.NO_STEP)

    def following(self) -> Turn:
        return replace(self, number=self.number + 1)

    def __str__(self) -> str:
        if self.purpose is Purpose.ROUND:
            return f"round {self.number + 1}"
        if self.purpose is Purpose.WHAT_IF:
            return f"with {self.side}"
        if self.purpose is Purpose.NO_STEP:
            return "without its step"
        if self.purpose is Purpose.GLIMPSE:
            return f"short round {self.number + 1}"
        if self.purpose is Purpose.START:
            return f"launch {self.number + 1}"
        return "in turns, pauses included" if self.purpose is Purpose.SLICE else "profile"


@dataclass(frozen=True)
class Sources:
    """The facts of a result that no round measures, such as its workload and backend."""

    workload: Workload = field(default_factory=Workload)
    backend: BackendKind = BackendKind.NONE
    link_bandwidth: float | None = None
    warnings: tuple[str, ...] = ()
    cost: Callable[[Mapping[str, int], int], float] | None = None
    """Gives the price of some requests, and of the bytes that they fetched."""
    test: str = ""
    loader: str | None = None
    memory_limit: int | None = None
    inherited_memory: int | None = None


@dataclass(frozen=True)
class EpochRecord:
    figures: Figures
    whole: Figures
    """The same figures over the whole epoch, start-up included."""
    findings: tuple[Finding, ...]
    series: list[dict[str, float | None]]
    settings: LoaderSettings
    accelerator: str
    gpu_utilization_source: str | None
    cores: float
    warnings: tuple[str, ...] = ()
    ranks: tuple[Rank, ...] = ()
    cadence: Cadence | None = None
    """This is None unless the loader stands still when it is paused, as slices require."""
    batches_ahead: int | None = None
    order: Order | None = None
    request_log: Sequence[Request] = ()
    profile: Profile | None = None
    memory_left: float | None = None
    """The memory in use after the epoch. Its peak varies with what forked workers have copied."""
    has_grown_again: bool = False
    """Whether memory, which rose in this epoch, also rose in a further pass that no figure uses."""
    has_fetches: bool = False
    """Whether a DataLoader was seen at work."""
    may_repeat: bool = False
    is_cut_short: bool = False
    """Whether the meter chose to end it, before its own end and before the user's bounds."""
    steps: Steps | None = None
    batches: int = 0
    start_up: StartUp = field(default_factory=StartUp)
    start_up_profile: Profile | None = None


@dataclass(frozen=True)
class Recording:
    turn: Turn
    sources: Sources
    epochs: tuple[EpochRecord, ...] = ()
    open_epochs: tuple[EpochRecord, ...] = ()
    """The epochs that have not ended. They are neither audited nor pooled over ranks."""
    slice: Slice | None = None
    setup_seconds: float | None = None
    """How long a script took to reach its loader, if this turn began with its launch."""
    is_profiled: bool = False
    problem: str | None = None
    """Why the side can take no more turns like this one. It does not fail the test."""
    error: Exception | None = None
    """The error that voids the result, such as lost samples."""
    ended_at: float = field(default_factory=time.monotonic)

    @property
    def is_round(self) -> bool:
        return self.turn.purpose is Purpose.ROUND and bool(self.epochs or self.open_epochs)

    @property
    def is_glimpse(self) -> bool:
        """Whether it stands in for a whole round, which may yet follow."""
        return bool(self.turn.glimpse and self.epochs and self.epochs[0].is_cut_short)

    @property
    def seconds(self) -> float:
        return sum(epoch.figures.seconds for epoch in self.epochs)


def of_side(recordings: Iterable[Recording], side: str) -> list[Recording]:
    """Return the recordings that make up a side's result. What-ifs belong to the candidate's."""
    is_base = side == BASE
    return [recording for recording in recordings if (recording.turn.side == BASE) == is_base]


def rounds_of(recordings: Iterable[Recording], side: str) -> list[Recording]:
    return [recording for recording in of_side(recordings, side) if recording.is_round]


def taken_for(purpose: Purpose, recordings: Iterable[Recording]) -> list[Recording]:
    return [recording for recording in recordings if recording.turn.purpose is purpose]


def problems_in(recordings: Iterable[Recording]) -> list[str]:
    return [recording.problem for recording in recordings if recording.problem]


def launches_of(recordings: Iterable[Recording]) -> list[Recording]:
    return [recording for recording in recordings if recording.setup_seconds is not None]


def over_ranks(record: EpochRecord, trace: Trace, group: RankGroup) -> EpochRecord:
    """Meet the other ranks, and return the record of them all."""
    line = trace.line
    seconds = max(line.ended - line.started, 1e-9)
    own = Rank(
        rank=group.rank,
        host=socket.gethostname(),
        samples=record.figures.samples,
        samples_per_second=record.figures.samples_per_second,
        own_wait=max(0.0, line.total_wait - trace.rank_wait) / seconds,
        own_step=1 - line.total_wait / seconds,
        gpu_utilization=record.figures.gpu_utilization,
    )
    everyone = group.gather((own, replace(record, series=[], request_log=(), steps=None)))
    ranks = tuple(rank for rank, _ in everyone)
    return combined(record, [part for _, part in everyone], ranks)


def combined(
    record: EpochRecord, parts: Sequence[EpochRecord], ranks: tuple[Rank, ...]
) -> EpochRecord:
    """Pool one epoch's records from several ranks. What cannot be pooled comes from `record`."""
    hosts = len({rank.host for rank in ranks})
    profiles = [part.profile for part in parts if part.profile]
    findings = [finding for part in parts for finding in part.findings]
    is_own_loader = not record.settings.client
    if is_own_loader and all(part.figures.complete for part in parts):
        findings += filter(None, [uneven_ranks([part.batches for part in parts])])
    return replace(
        record,
        accelerator=" and ".join(dict.fromkeys(part.accelerator for part in parts)),
        order=parts[0].order,
        memory_left=sum(part.memory_left or 0 for part in parts) or None,
        profile=sum(profiles[1:], profiles[0]) if profiles else None,
        figures=metrics.over_ranks([part.figures for part in parts], hosts),
        whole=metrics.over_ranks([part.whole for part in parts], hosts),
        findings=tuple(findings),
        start_up=max((part.start_up for part in parts), key=lambda start_up: start_up.lost),
        warnings=tuple(warning for part in parts for warning in part.warnings),
        ranks=ranks,
        cadence=None,
    )
