"""What one meter's results are held to, and their checks and verdicts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..history.baselines import History
from ..model.labels import BackendKind
from ..model.pooling import over_epochs
from ..model.result import Result
from ..model.setup import LoaderSettings, Machine
from ..verdict import comparison
from ..verdict.comparison import Judgement, Tolerances
from ..verdict.rounds import MAX_ROUNDS
from ..verdict.warnings import is_warmer
from ..workloads.reading.options import ReadingOptions
from .measurement import Measurement


@dataclass(frozen=True)
class MeterConfig:
    """The defaults are those of a meter outside pytest."""

    test: str | None = None
    thresholds: Mapping[str, float] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=dict)
    history: History = field(default_factory=History)
    machine: Machine = field(default_factory=Machine)
    epochs: int = 1
    rounds: int | None = None
    forced_rounds: int | None = None
    max_rounds: int = MAX_ROUNDS
    headroom: bool = False
    backend: BackendKind = BackendKind.NONE
    inherited_memory: int | None = None


class Gate:
    """Judges anew each time, since a marker may bring a tolerance after the rounds have run."""

    def __init__(self) -> None:
        self._references: dict[Measurement, Measurement] = {}
        self._ahead: dict[Measurement, int | None] = {}

    def pair(self, reference: Measurement, candidate: Measurement) -> None:
        reference.is_reference, self._references[candidate] = True, reference

    def note_loader(self, of: Measurement, loader: object, options: ReadingOptions) -> None:
        self._ahead[of] = _batches_ahead(loader) if options.prefetch is None else options.prefetch

    def measured(self, measurement: Measurement, config: MeterConfig) -> Result | None:
        """Its result, with what a later comparison needs to know about it."""
        if not (result := measurement.result()):
            return None
        ahead, settings = self._ahead.get(measurement), LoaderSettings.of(result)
        if settings.client and settings.access == "random":
            ahead = settings.workers * (settings.prefetch_factor or 2)
        ended = [[epoch.figures for epoch in r.epochs] for r in measurement.rounds if r.epochs]
        warm = [over_epochs(one) for one in ended[1:] if is_warmer(one[0], ended[0][0])]
        return replace(
            result,
            inherited_memory=config.inherited_memory,
            warm_rounds=len(warm),
            warm_rates=[max(one.samples, 1) / max(one.seconds, 1e-9) for one in warm],
            batches_ahead=ahead,
        )

    def judge(
        self, measurement: Measurement, config: MeterConfig, result: Result | None = None
    ) -> Judgement:
        budget = measurement.policy.budget
        if not (result := result or self.measured(measurement, config)):
            return Judgement(None)
        if measurement not in self._references:
            return config.history.judge(result, config.machine, config.tolerances, budget)
        if before := self.measured(self._references[measurement], config):
            return comparison.side_by_side(before, result, config.tolerances, budget)
        return Judgement(None)


def _batches_ahead(loader: object) -> int | None:
    """Known of a DataLoader over a map-style dataset. An iterable one may hold any number."""
    if type(loader).__name__ not in ("DataLoader", "StatefulDataLoader"):
        return None
    if hasattr(getattr(loader, "dataset", ()), "__iter__"):
        return None
    return int(getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0))
