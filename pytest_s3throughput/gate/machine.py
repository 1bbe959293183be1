"""How much of a change since a saved baseline can be the machine's doing.

There is no second rule here. `compare.assess` is asked again about the candidate as it would have
been on the machine as it was. That can turn `regressed` into `inconclusive`, and only rounds that
were measured while the machine was quiet can make it `unchanged`.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..results.labels import BackendKind, Verdict
from ..results.metrics import BLOCKED, LOAD, METRICS, RATE, SAVE, START_UP, Better, Figures
from ..results.result import Machine, Result
from .compare import Tolerances, assess, rule_on
from .facts import (
    Against,
    Assessment,
    BeforeAndAfter,
    Blame,
    BusyWhileSaving,
    WorseBaseline,
    WorseMachine,
)
from .policy import FEWEST_ROUNDS, Standing
from .sides import Series, Sides

NOTICEABLE = 1.05
"""A smaller factor is within the error of these figures, and excuses nothing."""
_FULL = 0.85
"""With this share of the cores in use, some process is usually waiting for one."""


class Stretch(NamedTuple):
    """At most how many times as long the machine made a round, and its start-up."""

    whole: float = 1.0
    start: float = 1.0


def _stretch(figures: Figures, result: Result, slowness: float = 1.0) -> Stretch:
    """Compare a round with one on a machine without neighbours, and `slowness` times as fast."""
    own = figures.cpu_taken_by_test or figures.cpu_utilization
    if not own:
        return Stretch()
    others = figures.cpu_taken_by_others or 0
    waited = figures.cpu_wait
    if waited is None:  # Only a full machine must have held the test up.
        waited = min(own, others) * result.cores if own + others >= _FULL else 0.0
    # Our processes also wait for each other, so no more is excused than the others took.
    held_up = min(waited, others * result.cores)

    def factor(part: float, least: float = 0.0) -> float:
        """Assume that all of the waiting and computing fell in this part of the round."""
        alone = max(part - held_up, part * own / (own + others))
        faster = alone - min(alone, own * result.cores) * (1 - 1 / slowness)
        return part / max(faster, least)

    # Time on the accelerator is not the cores' doing. CUDA events count a step's gaps as well.
    is_device_timed = result.gpu_utilization_source != "cuda-events"
    on_device = (figures.gpu_utilization or 0.0) if is_device_timed else 0.0
    start = max(figures.time_to_first_batch, 1e-9) / max(figures.seconds, 1e-9)
    return Stretch(factor(1.0, on_device), factor(start))


def _usual_stretch(result: Result, slowness: float = 1.0) -> Stretch:
    stretches = [_stretch(figures, result, slowness) for figures in result.rounds]
    return Stretch(*map(statistics.geometric_mean, zip(*stretches, strict=True)))


def _noticed(factor: float) -> float:
    return 1.0 if 1 / NOTICEABLE < factor < NOTICEABLE else factor


def _usual_load(rounds: Sequence[Figures]) -> float | None:
    """Return the share of the cores that other processes usually took, if that is known."""
    loads = [figures.cpu_taken_by_others for figures in rounds]
    known = [load for load in loads if load is not None]
    return statistics.median(known) if known else None


def _cpu_per_sample(result: Result) -> list[float]:
    return [
        figures.cpu_utilization * result.cores / figures.samples_per_second
        for figures in result.rounds
        if figures.cpu_utilization and figures.samples_per_second
    ]


@dataclass(frozen=True)
class MachineChange:
    """The machine under a candidate, against the same one under its baseline."""

    before: Result
    before_on: Machine
    after: Result
    after_on: Machine

    @cached_property
    def cpu(self) -> Series | None:
        """Both sides' CPU time for a sample, which a neighbour hardly changes."""
        sides = Sides.aligned(self.before, self.after)
        old = _cpu_per_sample(sides.before)
        new = _cpu_per_sample(sides.after)
        return Series(METRICS["cpu_utilization"], old, new, Better.LOWER) if old and new else None

    @cached_property
    def reference(self) -> BeforeAndAfter:
        return BeforeAndAfter(self.before_on.reference_seconds, self.after_on.reference_seconds)

    @cached_property
    def slowness(self) -> float:
        """The cores' time for the same work, now over then, as far as the pipeline felt it too."""
        old, new = self.reference
        pythons = {machine.versions.get("python") for machine in (self.before_on, self.after_on)}
        if not (old and new and self.cpu) or len(pythons) > 1:
            return 1.0
        felt = statistics.median(self.cpu.after) / statistics.median(self.cpu.before)
        return _noticed(statistics.median([new / old, felt, 1.0]))

    @cached_property
    def baseline_stretch(self) -> Stretch:
        return _usual_stretch(self.before)

    def _excuse(self, figures: Figures, slowness: float) -> Stretch:
        """Return how much more the machine stretched this round than the baseline's."""
        stretch = _stretch(figures, self.after, slowness)
        whole = stretch.whole / self.baseline_stretch.whole
        start = stretch.start / self.baseline_stretch.start
        if (figures.cpu_taken_by_others or 0) <= (_usual_load(self.before.rounds) or 0):
            # Newly colliding with a neighbour that was always there is the code's doing.
            alone = _stretch(replace(figures, cpu_taken_by_others=0.0), self.after, slowness)
            whole = min(whole, alone.whole)
            start = min(start, alone.start)
        return Stretch(_noticed(whole), _noticed(start))

    def is_busier(self, figures: Figures, tolerances: Tolerances) -> bool:
        """Return whether others held a gated part of this round up more than the baseline's."""
        excuse = self._excuse(figures, slowness=1.0)
        return excuse.whole > 1 or (START_UP in tolerances and excuse.start > 1)

    def excused(self) -> Result:
        """Return the best that the candidate could have done on the machine as it was."""
        excuses = [self._excuse(figures, max(1.0, self.slowness)) for figures in self.after.rounds]
        rounds = list(map(_unstretched, self.after.rounds, excuses))
        # Warm rounds keep no figures but their rates, so they borrow the first round's excuse.
        warm_rates = [rate * excuses[0].whole for rate in self.after.warm_rates]
        return replace(self.after, rounds=rounds, warm_rates=warm_rates)

    def worse_baseline(self) -> WorseBaseline | None:
        """Return how the machine was worse under the baseline than now, if it was."""
        load = BeforeAndAfter(_usual_load(self.before.rounds), _usual_load(self.after.rounds))
        stretch = self.baseline_stretch.whole
        was_held_up = stretch / _usual_stretch(self.after).whole >= NOTICEABLE
        was_busier = was_held_up and (load.before or 0) > (load.after or 0)
        on_slow_cores = _usual_stretch(self.before, max(1.0, 1 / self.slowness)).whole
        was_slower = on_slow_cores / stretch >= NOTICEABLE
        if not (was_busier or was_slower):
            return None
        return WorseBaseline(load if was_busier else None, self.reference if was_slower else None)


def _unstretched(figures: Figures, stretch: Stretch) -> Figures:
    checkpoint_times = {
        metric.name: metric.of(figures) / stretch.whole
        for metric in (BLOCKED, SAVE, LOAD)
        if metric.of(figures)
    }
    return replace(
        figures,
        samples_per_second=figures.samples_per_second * stretch.whole,
        seconds=figures.seconds / stretch.whole,
        time_to_first_batch=figures.time_to_first_batch / stretch.start,
        **checkpoint_times,
    )


def busy_while_saving(result: Result) -> BusyWhileSaving | None:
    if result.backend == BackendKind.MOTO or _usual_stretch(result).whole < NOTICEABLE:
        return None
    return BusyWhileSaving(_usual_load(result.rounds))


def assess_on_machine(change: MachineChange, tolerances: Tolerances, max_rounds: int) -> Assessment:
    """Compare with a saved run, and blame the code for no more than the machine leaves."""
    found = assess(change.before, change.after, tolerances, max_rounds, Against.SAVED_RUN)
    if change.after.backend == BackendKind.MOTO:
        return found
    found = _with_blame(found, change, tolerances, max_rounds)
    flattery = change.worse_baseline()
    return replace(found, warnings=(*found.warnings, flattery)) if flattery else found


def _with_blame(
    measured: Assessment, change: MachineChange, tolerances: Tolerances, max_rounds: int
) -> Assessment:
    is_timed = any(metric.is_speed for metric in tolerances)
    is_loss = measured.verdict in (Verdict.REGRESSED, Verdict.INCONCLUSIVE)
    # What is final, such as a count that grew, does not depend on the machine.
    if not (is_timed and is_loss) or measured.standing is Standing.FINAL:
        return measured
    rounds = change.after.rounds
    busy = [figures for figures in rounds if change.is_busier(figures, tolerances)]
    excused = change.excused()
    if excused == change.after or not (busy or change.slowness > 1):
        return measured

    at_best = assess(change.before, excused, tolerances, max_rounds, Against.SAVED_RUN)
    has_regressed = measured.verdict == Verdict.REGRESSED
    load = BeforeAndAfter(_usual_load(change.before.rounds), _usual_load(busy)) if busy else None
    reference = change.reference if change.slowness > 1 else None

    def blamed(found: Assessment, blame: Blame, cpu_growth: float | None = None) -> Assessment:
        machine = WorseMachine(blame, load, reference, len(busy), len(rounds), cpu_growth)
        # Whatever the verdict, a saved run would hold the slow rounds, and be a poor baseline.
        is_suspect = found.is_suspect or measured.is_suspect or has_regressed
        machines = (*found.machine, machine)
        return replace(found, machine=machines, is_suspect=is_suspect, warnings=at_best.warnings)

    if at_best.verdict == Verdict.REGRESSED:
        standing = at_best.standing if has_regressed else measured.standing
        return blamed(replace(measured, standing=standing), Blame.CANNOT_EXPLAIN)
    cpu_growth = _cpu_growth(change, tolerances, max_rounds) if has_regressed else None
    if cpu_growth is not None:
        return blamed(measured, Blame.CODE_COMPUTES_MORE, cpu_growth)
    quiet = _on_quiet_rounds(change, tolerances, max_rounds) if busy else None
    # A round that was left out may have been the only one to show something.
    if quiet and (quiet.is_suspect or not at_best.is_suspect):
        return blamed(quiet, Blame.ROUNDS_LEFT_OUT)
    # The neighbour may leave, but with a cache no cold round will come to show that.
    may_improve = busy and not change.after.warm_rounds
    standing = Standing.OPEN if may_improve else at_best.standing
    undecided = replace(measured, verdict=Verdict.INCONCLUSIVE, standing=standing)
    return blamed(undecided, Blame.MAY_BE_THE_CAUSE)


def _cpu_growth(change: MachineChange, tolerances: Tolerances, max_rounds: int) -> float | None:
    """Return how much more the code computes, if that breaks the tolerance by itself."""
    tolerance = tolerances.get(RATE, 1)
    if not change.cpu or tolerance >= 1:
        return None
    on_old_cores = [seconds / max(1.0, change.slowness) for seconds in change.cpu.after]
    series = replace(change.cpu, after=on_old_cores)
    if not rule_on(series, tolerance / (1 - tolerance), max_rounds).decision.has_regressed:
        return None
    return statistics.median(series.after) / statistics.median(series.before) - 1


def _on_quiet_rounds(
    change: MachineChange, tolerances: Tolerances, max_rounds: int
) -> Assessment | None:
    """Return the verdict of the quiet rounds alone, if they are enough to settle it."""
    rounds = [
        figures for figures in change.after.rounds if not change.is_busier(figures, tolerances)
    ]
    # Against a busy baseline, the quietest rounds would flatter the candidate.
    if len(rounds) < FEWEST_ROUNDS or change.baseline_stretch.whole >= NOTICEABLE:
        return None
    quiet = replace(change, after=replace(change.after, rounds=rounds))
    found = assess(quiet.before, quiet.after, tolerances, max_rounds, Against.SAVED_RUN)
    found = _with_blame(found, quiet, tolerances, max_rounds)
    return None if found.standing is Standing.OPEN else found
