"""How much of a change since a saved baseline can be the machine's doing."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..results.labels import BackendKind, Verdict
from ..results.metrics import RATE, START_UP, Better, Figures
from ..results.result import Machine, Result
from ..results.units import format_seconds
from . import statistics as regression
from .compare import Judgement, Sides, Tolerances, against_baseline
from .policy import FEWEST_ROUNDS, Standing
from .statistics import Series

NOTICEABLE = 1.05
"""A smaller factor is within the error of these figures, and excuses nothing."""
_FULL = 0.85


class Stretch(NamedTuple):
    """At most how many times as long the machine made a round, and its start-up."""

    whole: float = 1.0
    start: float = 1.0


def stretch(one: Figures, of: Result, slowness: float = 1.0) -> Stretch:
    """Against a machine without neighbours, whose cores are `slowness` times as fast."""
    own, others = one.cpu_taken_by_test or one.cpu_utilization or 0.0, one.cpu_taken_by_others or 0
    if not own:
        return Stretch()
    waited = one.cpu_wait
    if waited is None:  # only a full machine must have held us up
        waited = min(own, others) * of.cores * (own + others >= _FULL)

    def factor(part: float, least: float = 0.0) -> float:
        """For a part of the round, in which all of the waiting and computing may have fallen."""
        # Our processes also wait for each other, so no more is excused than the others took.
        alone = max(part - min(waited, others * of.cores), part * own / (own + others))
        faster = alone - min(alone, own * of.cores) * (1 - 1 / slowness)
        return part / max(faster, least)

    # Time on the accelerator is not the cores' doing. CUDA events count a step's gaps as well.
    on_device = 0.0 if of.gpu_utilization_source == "cuda-events" else one.gpu_utilization or 0.0
    start = max(one.time_to_first_batch, 1e-9) / max(one.seconds, 1e-9)
    return Stretch(factor(1.0, on_device), factor(start))


def _noticed(factor: float) -> float:
    return 1.0 if 1 / NOTICEABLE < factor < NOTICEABLE else factor


def usual_stretch(result: Result, slowness: float = 1.0) -> Stretch:
    each = [stretch(one, result, slowness) for one in result.rounds]
    return Stretch(*map(statistics.geometric_mean, zip(*each, strict=True)))


def _usual_others(rounds: Sequence[Figures]) -> float | None:
    known = [one.cpu_taken_by_others for one in rounds if one.cpu_taken_by_others is not None]
    return statistics.median(known) if known else None


def others_share(rounds: Sequence[Figures]) -> str:
    return "an assumed 0%" if (share := _usual_others(rounds)) is None else f"{share:.0%}"


def cpu_per_sample(before: Result, after: Result, slowness: float = 1.0) -> Series | None:
    """What a neighbour hardly changes. The candidate's is divided by `slowness`."""
    sides = Sides.aligned(before, after)
    old, new = (
        [
            one.cpu_utilization * side.cores / one.samples_per_second / divisor
            for one in side.rounds
            if one.cpu_utilization and one.samples_per_second
        ]
        for side, divisor in ((sides.before, 1.0), (sides.after, slowness))
    )
    name = f"CPU time per {'checkpoint' if after.is_checkpoint else 'sample'}"
    return Series(name, old, new, Better.LOWER) if old and new else None


@dataclass(frozen=True)
class MachineChange:
    """The machine under a candidate, against the same one under its baseline."""

    before: Result
    before_on: Machine
    after: Result
    after_on: Machine

    @property
    def slowness(self) -> float:
        """The cores' time for the same work, now over then, as far as the pipeline felt it too."""
        was, now = self.before_on.reference_seconds, self.after_on.reference_seconds
        pythons = {on.versions.get("python") for on in (self.before_on, self.after_on)}
        if not (was and now and len(pythons) == 1):
            return 1.0
        if not (cpu := cpu_per_sample(self.before, self.after)):
            return 1.0
        felt = statistics.median(cpu.after) / statistics.median(cpu.before)
        return _noticed(statistics.median([now / was, felt, 1.0]))

    def _excuse(self, slowness: float) -> Callable[[Figures], Stretch]:
        usual, others = usual_stretch(self.before), _usual_others(self.before.rounds) or 0

        def of(one: Figures) -> Stretch:
            pairs = zip(stretch(one, self.after, slowness), usual, strict=True)
            factors = [now / was for now, was in pairs]
            if (one.cpu_taken_by_others or 0) <= others:
                # Newly colliding with a neighbour that was always there is the code's doing.
                alone = stretch(replace(one, cpu_taken_by_others=0.0), self.after, slowness)
                factors = [*map(min, factors, alone)]
            return Stretch(*map(_noticed, factors))

        return of

    def rounds(self, busier: bool, with_start: bool) -> list[Figures]:
        """The candidate's rounds that others held up more than the baseline's, or the rest."""
        excuse = self._excuse(1.0)
        return [r for r in self.after.rounds if (max(excuse(r)[: 1 + with_start]) > 1) == busier]

    def excused(self) -> Result:
        """The best that the candidate could have done on the machine as it was."""
        excuse, after = self._excuse(max(1.0, self.slowness)), self.after
        each = [excuse(one) for one in after.rounds]
        rounds = [
            replace(
                one,
                samples_per_second=one.samples_per_second * by.whole,
                seconds=one.seconds / by.whole,
                time_to_first_batch=one.time_to_first_batch / by.start,
                blocked_seconds=one.blocked_seconds and one.blocked_seconds / by.whole,
                save_seconds=one.save_seconds and one.save_seconds / by.whole,
                load_seconds=one.load_seconds and one.load_seconds / by.whole,
            )
            for one, by in zip(after.rounds, each, strict=True)
        ]
        warm = [rate * each[0].whole for rate in after.warm_rates]  # they keep no other figures
        return replace(after, rounds=rounds, warm_rates=warm)

    def describe(self, busy: Sequence[Figures]) -> str:
        """Empty unless the machine is worse than it was."""
        found = []
        if busy:
            when = f" in {len(busy)} of {len(self.after.rounds)} rounds"
            found.append(
                f"busier (other processes took {others_share(busy)} of the cores"
                f"{when * (len(busy) < len(self.after.rounds))}, against "
                f"{others_share(self.before.rounds)})"
            )
        if self.slowness > 1:
            found.append(f"slower ({self._references()})")
        return " and ".join(found)

    def flattery(self) -> str:
        """How the baseline's machine was the worse one. Empty if it was not."""
        now, found = usual_stretch(self.after).whole, []
        was = usual_stretch(self.before).whole
        old, new = (_usual_others(side.rounds) or 0 for side in (self.before, self.after))
        if was / now >= NOTICEABLE and old > new:
            found.append(
                f"busier (other processes took {others_share(self.before.rounds)} of the cores, "
                f"against {others_share(self.after.rounds)} now)"
            )
        if usual_stretch(self.before, max(1.0, 1 / self.slowness)).whole / was >= NOTICEABLE:
            found.append(f"slower ({self._references()} then)")
        return " and ".join(found)

    def _references(self) -> str:
        now, was = (on.reference_seconds or 0 for on in (self.after_on, self.before_on))
        return f"a fixed workload takes {format_seconds(now)}, against {format_seconds(was)}"


# The verdict against a saved baseline, where the machine may be to blame and not the code.
#
# The machine can turn `regressed` into `inconclusive`. Only rounds that were measured while it was
# quiet can make that `unchanged`.

_REMEDY = "--throughput-against=REF measures both revisions side by side"


def judge(change: MachineChange, tolerances: Tolerances, budget: int) -> Judgement:
    found = _judge(change, tolerances, budget)
    if change.after.backend == BackendKind.MOTO or not (how := change.flattery()):
        return found
    warning = (
        f"the baseline was saved while the machine was {how}, which can hide a regression or "
        "pass for an improvement; save a new one"
    )
    return found._replace(warnings=(*found.warnings, warning))


def warnings_on_saving(result: Result) -> tuple[str, ...]:
    if result.backend == BackendKind.MOTO or usual_stretch(result).whole < NOTICEABLE:
        return ()
    return (
        f"other processes took {others_share(result.rounds)} of the cores and held this test up, "
        "so as a baseline it can hide a regression; save it on a quiet machine",
    )


def _judge(change: MachineChange, tolerances: Tolerances, budget: int) -> Judgement:
    before, after = change.before, change.after
    measured = against_baseline(before, after, tolerances, budget)
    seen = measured.comparison
    if not seen or seen.verdict not in (Verdict.REGRESSED, Verdict.INCONCLUSIVE):
        return measured
    is_timed = after.backend != BackendKind.MOTO and any(m.is_speed for m in tolerances)
    if not is_timed or measured.standing is Standing.FINAL:  # as when a count grew
        return measured
    busy = change.rounds(busier=True, with_start=START_UP in tolerances)
    excused = change.excused()
    if excused == after or not (how := change.describe(busy)):
        return measured
    at_best = against_baseline(before, excused, tolerances, budget)
    assert at_best.comparison

    def saying(text: str, verdict: str, standing: Standing) -> Judgement:
        message = f"{seen.message}. The machine is {how}{text}"
        is_suspect = seen.suspect or seen.verdict == Verdict.REGRESSED
        said = replace(seen, verdict=verdict, message=message, suspect=is_suspect)
        return Judgement(said, standing, at_best.warnings)

    if at_best.comparison.verdict == Verdict.REGRESSED:
        standing = at_best.standing if seen.verdict == Verdict.REGRESSED else measured.standing
        return saying(", but that cannot explain it all", seen.verdict, standing)
    if seen.verdict == Verdict.REGRESSED and (growth := _cpu_growth(change, tolerances, budget)):
        return saying(f", but {growth}", seen.verdict, measured.standing)
    quiet = _on_quiet_rounds(change, tolerances, budget) if busy else Judgement(None)
    # A round that was left out may have been the only one to show something.
    if (said := quiet.comparison) and (said.suspect or not at_best.comparison.suspect):
        message = f"{said.message}. Rounds were left out, since the machine was {how}"
        is_suspect = said.suspect or seen.suspect  # a saved run would hold them all
        said = replace(said, message=message, suspect=is_suspect)
        return Judgement(said, quiet.standing, at_best.warnings)
    may_leave = bool(busy) and not after.warm_rounds  # with a cache, no cold round will come
    standing = Standing.OPEN if may_leave else at_best.standing
    return saying(f", which may be the cause; {_REMEDY}", Verdict.INCONCLUSIVE, standing)


def _cpu_growth(change: MachineChange, tolerances: Tolerances, budget: int) -> str:
    """Empty unless the code computes more, by enough to break the tolerance by itself."""
    series = cpu_per_sample(change.before, change.after, max(1.0, change.slowness))
    if not series or not (tolerance := tolerances.get(RATE, 1)) < 1:
        return ""
    seen = regression.judge(series, tolerance / (1 - tolerance), budget).comparison
    if seen.verdict != Verdict.REGRESSED:
        return ""
    growth = statistics.median(series.after) / statistics.median(series.before) - 1
    return f"{series.name} grew by {growth:.0%} more than that explains"


def _on_quiet_rounds(change: MachineChange, tolerances: Tolerances, budget: int) -> Judgement:
    """Empty unless they are enough to settle it."""
    rounds = change.rounds(busier=False, with_start=START_UP in tolerances)
    # Against a busy baseline, the quietest rounds would flatter the candidate.
    if len(rounds) < FEWEST_ROUNDS or usual_stretch(change.before).whole >= NOTICEABLE:
        return Judgement(None)
    found = _judge(replace(change, after=replace(change.after, rounds=rounds)), tolerances, budget)
    return Judgement(None) if found.standing is Standing.OPEN else found
