"""The rounds of one `run`, `watch` or side of a `compare`, and the result that they add up to."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ..findings.bottleneck import diagnose, is_warmer, straggler_finding, warnings_about
from ..findings.rounds import findings_of
from ..gate.policy import RoundPolicy
from ..profiler.hotspots import Profile
from ..results import metrics as pooling
from ..results.labels import BackendKind, CacheState
from ..results.metrics import Figures
from ..results.result import Cadence, Comparison, Result, Workload
from ..runtime import limits
from .recording import EpochRecord, Recorded

if TYPE_CHECKING:
    from ..backends.scratch_area import ScratchArea
    from ..clients.base import LocalPaths


@dataclass(frozen=True)
class Sources:
    """What a result says that no round measures."""

    workload: Workload = field(default_factory=Workload)
    backend: BackendKind = BackendKind.NONE
    link_bandwidth: float | None = None
    warnings: tuple[str, ...] = ()
    cost: Callable[[Mapping[str, int], int], float] | None = None
    """Of requests, and the bytes that they fetched."""


@dataclass(frozen=True)
class CheckpointPlace:
    """What the `s3_checkpoint` fixture lends to the meter."""

    area: ScratchArea
    sources: Sources
    client: str
    paths: LocalPaths
    new_uri: Callable[[], str]
    """Of a checkpoint. Also restarts the store's faults."""
    allow: Callable[[int], None]


@dataclass(eq=False)
class Measurement:
    name: str
    test: str
    sources: Sources
    policy: RoundPolicy
    rounds: list[Recorded] = field(default_factory=list)
    batches_ahead: int | None = None
    headroom: float | None = None
    what_ifs: dict[str, float] | None = None
    """None until they have been tried."""
    profiled: Recorded | None = None
    """It is among `rounds` only where the loader could not be read once more."""
    problems: list[str] = field(default_factory=list)
    """Of the rounds that only explain, and so fail nothing."""
    side_by_side: Comparison | None = None
    is_reference: bool = False
    """The baseline side of a comparison, to which no threshold applies."""

    @property
    def error(self) -> Exception | None:
        return next((one.error for one in self.rounds if one.error), None)

    @property
    def round_seconds(self) -> float:
        """Of the latest round."""
        return sum(epoch.figures.seconds for one in self.rounds[-1:] for epoch in one.epochs)

    @property
    def cadence(self) -> Cadence | None:
        """None unless its rounds can be cut into slices."""
        epochs = self.rounds[0].epochs if self.rounds else []
        return epochs[0].cadence if len(epochs) == 1 and not self.sources.workload.faults else None

    @property
    def profile(self) -> Profile:
        epochs = self.profiled.epochs if self.profiled else ()
        return sum((epoch.profile for epoch in epochs if epoch.profile), Profile())

    def title(self, purpose: str) -> str:
        return f"{self.test.rpartition('::')[2] or 'measuring'}, {purpose}"

    def first(self, rounds: int) -> Measurement:
        return replace(self, rounds=self.rounds[:rounds])

    def figures(self) -> list[Figures]:
        """Of each round."""
        return [pooling.over_epochs(one) for one in _alike([one.epochs for one in self.rounds])]

    def result(self) -> Result | None:
        """None until a batch has come."""
        run = [records for one in self.rounds if (records := one.so_far())]
        if not run:
            return None
        kept = [run[0], *(r for r in run[1:] if not is_warmer(r[0].figures, run[0][0].figures))]
        by_round = _alike(kept)
        rounds = [pooling.over_epochs(one) for one in by_round]
        figures, last, sources = pooling.over_rounds(rounds), kept[-1][-1], self.sources
        epochs = [pooling.over_rounds(same) for same in zip(*by_round, strict=False)]
        warnings = [*sources.warnings, *(text for epoch in kept[-1] for text in epoch.warnings)]
        workload, settings = sources.workload, last.settings
        if stand_in := settings.client_options.get("stand_in"):
            workload = replace(workload, client=f"stand-in ({stand_in})")
            settings = replace(settings, client=workload.client)
            warnings += [f"the mount-s3 on PATH is not Mountpoint: its file system is {stand_in}"]
        ahead = self.batches_ahead
        if settings.client and settings.access == "random":
            ahead = settings.workers * (settings.prefetch_factor or 2)
        ended = [[epoch.figures for epoch in one.epochs] for one in self.rounds if one.epochs]
        warm = [pooling.over_epochs(one) for one in ended[1:] if is_warmer(one[0], ended[0][0])]
        slowest = max(last.ranks, key=lambda rank: rank.own_wait + rank.own_step, default=None)
        profile = self.profile
        warnings += self.problems
        if self.profiled and self.profiled.epochs and not profile.seconds:
            warnings.append("the profile is empty, since the loader took no time that can be seen")
        result = Result(
            **vars(_rated_if_read(figures)),
            test=self.test,
            backend=sources.backend,
            accelerator=last.accelerator,
            gpu_utilization_source=last.gpu_utilization_source,
            workload=workload.to_dict(),
            settings=settings.to_dict(),
            cores=last.cores,
            memory_limit=limits.memory(),
            link_bandwidth=sources.link_bandwidth,
            cost_per_epoch=(
                sources.cost(figures.requests, figures.bytes_fetched or 0) / len(epochs)
                if sources.cost and figures.requests is not None and figures.complete
                else None
            ),
            rounds=list(map(_rated_if_read, rounds)),
            warm_rounds=len(warm),
            warm_rates=[max(one.samples, 1) / max(one.seconds, 1e-9) for one in warm],
            batches_ahead=ahead,
            epochs=list(map(_rated_if_read, epochs)),
            series=[point for epoch in kept[0] for point in epoch.series],
            ranks=list(last.ranks),
            slowest_rank=slowest.rank if slowest else None,
            findings=findings_of(kept),
            request_log=list(kept[0][0].request_log),
            hotspots=profile.hotspots(),
            stacks=profile.stacks(),
            core_wait_per_sample=profile.core_wait / profile.samples if profile.samples else None,
            what_ifs=dict(self.what_ifs or {}),
            headroom=self.headroom,
            comparison=self.side_by_side,
        )
        if slow := straggler_finding(result):
            others = [found for found in result.findings if found.code != slow.code]
            result = replace(result, findings=[slow, *others])
        warnings = list(dict.fromkeys([*warnings, *warnings_about(result, len(run))]))
        return replace(result, **diagnose(result)._asdict(), warnings=warnings)


def _rated_if_read(figures: Figures) -> Figures:
    """Take the MB/s from what read nothing from the store.

    This comes after pooling, so that a round keeps its rate if only its later epochs were cached.
    """
    is_warm_and_unseen = figures.bytes_fetched is None and figures.cache == CacheState.WARM
    if figures.bytes_fetched == 0 or is_warm_and_unseen:
        return replace(figures, bytes_per_second=None)
    return figures


def _alike(rounds: list[list[EpochRecord]]) -> list[list[Figures]]:
    """An epoch that was too short in one round is given whole in all, so that they compare."""
    short = {
        number: epoch.figures.samples_needed
        for one in rounds
        for number, epoch in enumerate(one)
        if epoch.figures.samples_needed
    }
    return [
        [
            replace(epoch.whole, samples_needed=short[number])
            if number in short and epoch.figures.steady
            else epoch.figures
            for number, epoch in enumerate(one)
        ]
        for one in rounds
    ]
