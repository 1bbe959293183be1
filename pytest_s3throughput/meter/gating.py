"""What one meter's results are held to, how many rounds that takes, and their verdicts."""

from __future__ import annotations

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..findings.rounds import blind_spots
from ..gate import compare as comparison
from ..gate import outcome as findings
from ..gate import outcome as thresholds
from ..gate.baselines import History
from ..gate.compare import Judgement, Tolerances, changes
from ..gate.outcome import is_slow
from ..gate.policy import MAX_ROUNDS, Budget, Standing
from ..results.labels import BackendKind, Verdict
from ..results.result import Machine, Result
from ..results.units import format_seconds
from .measurement import Measurement
from .monitor import Monitor
from .options import ReadingOptions
from .slicing import Slicer

_log = logging.getLogger(__name__)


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
    profile: bool | None = None
    """None: only to explain a failure, or to be saved with a baseline."""
    forbid: tuple[str, ...] = ()
    backend: BackendKind = BackendKind.NONE
    inherited_memory: int | None = None


class Gate:
    """Against saved baselines, or a reference loader. Its subclasses compare two revisions.

    Judges anew each time, since a marker may bring a tolerance after the rounds have run.
    """

    def __init__(self, monitor: Monitor, budget: Budget | None = None) -> None:
        self.monitor, self.budget = monitor, budget
        self.measurements: dict[str, Measurement] = {}
        self._references: dict[Measurement, Measurement] = {}
        self._out_of_time: set[Measurement] = set()

    def pair(self, reference: Measurement, candidate: Measurement) -> None:
        reference.is_reference, self._references[candidate] = True, reference

    def is_paired(self, measurement: Measurement) -> bool:
        return measurement.is_reference or measurement in self._references

    def bounded(self, name: str, options: ReadingOptions) -> ReadingOptions:
        """The options with which the measurement of that name is to run."""
        return options

    def wants_round(self, measurement: Measurement, config: MeterConfig, repeats: bool) -> bool:
        """`repeats` is false where another round takes another call of the test function."""

        def standing() -> Standing:
            seen = self.judge(measurement, config)
            _log.debug("%s: %s (%s)", measurement.test, seen.comparison, seen.standing.name)
            return seen.standing

        policy, spent = measurement.policy, len(measurement.rounds)
        if measurement.error or not policy.wants_another(spent, standing):
            return False
        seconds = measurement.round_seconds * (1 + self.is_paired(measurement))
        return policy.owes(spent) or self.has_time(measurement, seconds)

    def wants_call(self, called: Sequence[Measurement], config: MeterConfig) -> bool:
        """Whether to call the test function again, for one of those that its last call measured."""
        wishes = [self.wants_round(one, config, False) for one in called]
        return any(wishes)

    def begin_round(
        self, measurement: Measurement, config: MeterConfig, may_cut: bool
    ) -> Slicer | None:
        """Returns the round's slicer, unless it is to be whole."""
        if not measurement.rounds and (config.history.saving or config.history.requested):
            level_the_heap()
        return None

    def wants_profile(self, measurement: Measurement, config: MeterConfig) -> bool:
        """Whether a round is due that only profiles. Asked when the measuring is done."""
        if measurement.profiled or measurement.error or config.profile is False:
            return False
        if not (result := self.checked(measurement, config)) or config.profile:
            return bool(result)
        is_due = config.history.saving or is_slow(result)
        if not is_due or result.backend == BackendKind.MOTO:
            return False
        return config.history.saving or self.has_time(measurement, measurement.round_seconds)

    def is_profile_asked(self, measurement: Measurement) -> bool:
        """Whether the round that `wants_round` has just granted is only to profile."""
        return False

    def after_profile(self, measurement: Measurement) -> None:
        """Called outside any loop, once the measurement has its profile."""

    def before_result(self, measurement: Measurement, config: MeterConfig) -> None:
        """Called when the user reads a result, and may wait for it."""

    def has_time(self, measurement: Measurement, seconds: float) -> bool:
        if self.budget and measurement not in self._out_of_time:
            fits, ranks = self.budget.allows(seconds), self.monitor.ranks
            if not all(ranks.gather(fits) if ranks else [fits]):
                self._out_of_time.add(measurement)
        return measurement not in self._out_of_time

    def measured(self, measurement: Measurement, config: MeterConfig) -> Result | None:
        result = measurement.result()
        return result and replace(result, inherited_memory=config.inherited_memory)

    def checked(self, measurement: Measurement, config: MeterConfig) -> Result | None:
        """With its thresholds, its forbidden findings and its verdict."""
        if not (result := self.measured(measurement, config)) or measurement.is_reference:
            return result
        judged = self.judge(measurement, config, result)
        result = replace(result, comparison=judged.comparison)
        if before := judged.before:
            result = replace(result, findings=findings.new_first(before, result))
            if result.comparison and (grown := changes(before.hotspots, result.hotspots)):
                seen = replace(result.comparison, changes=grown, stacks=before.stacks)
                result = replace(result, comparison=seen)
        ended = [one.epochs for one in measurement.rounds if one.epochs]
        forbid = () if result.is_checkpoint else config.forbid  # findings are a loader's
        blind = blind_spots(ended) if ended and forbid else {}
        checks = thresholds.check_thresholds(result, config.thresholds)
        checks += findings.check_findings(result, forbid, blind)
        new = [one.message for one in result.findings if one.is_new]
        warnings = (
            *new,
            *result.warnings,
            *judged.warnings,
            *findings.unchecked(forbid, blind),
        )
        return replace(result, checks=checks, warnings=list(dict.fromkeys(warnings)))

    def judge(
        self, measurement: Measurement, config: MeterConfig, result: Result | None = None
    ) -> Judgement:
        if not (result := result or self.measured(measurement, config)):
            return Judgement(None)
        found = self.compared(measurement, config, result)
        seen, is_cut = found.comparison, measurement in self._out_of_time
        if self.budget and is_cut and seen and seen.verdict == Verdict.INCONCLUSIVE:
            message = f"{seen.message}; {out_of(self.budget)}"
            return found._replace(comparison=replace(seen, message=message))
        return found

    def compared(self, measurement: Measurement, config: MeterConfig, result: Result) -> Judgement:
        most = measurement.policy.budget
        if measurement not in self._references:
            return config.history.judge(result, config.machine, config.tolerances, most)
        if before := self.measured(self._references[measurement], config):
            found = comparison.side_by_side(before, result, config.tolerances, most)
            return found._replace(before=before)
        return Judgement(None)


def level_the_heap() -> None:
    """Gives two processes that will be compared the same start, whatever each has done so far.

    A forked worker inherits a full collection that is nearly due, which with torch loaded takes
    0.3 s and 50 MB.
    """
    gc.collect()


def out_of(budget: Budget) -> str:
    return (
        f"--throughput-budget={format_seconds(budget.seconds).replace(' ', '')} left no more time"
    )


def batches_ahead(loader: object, options: ReadingOptions) -> int | None:
    """Known of a DataLoader over a map-style dataset. An iterable one may hold any number."""
    if options.prefetch is not None:
        return options.prefetch
    if type(loader).__name__ not in ("DataLoader", "StatefulDataLoader"):
        return None
    if hasattr(getattr(loader, "dataset", ()), "__iter__"):
        return None
    return int(getattr(loader, "num_workers", 0) * (getattr(loader, "prefetch_factor", 0) or 0))
