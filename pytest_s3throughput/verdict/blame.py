"""The verdict against a saved baseline, where the machine may be to blame and not the code.

The machine can turn `regressed` into `inconclusive`. Only rounds that were measured while it was
quiet can make that `unchanged`.
"""

from __future__ import annotations

import statistics
from dataclasses import replace

from ..model.labels import BackendKind, Verdict
from ..model.metrics import RATE, START_UP
from ..model.result import Result
from . import regression
from .comparison import Judgement, Tolerances, against_baseline
from .machine import NOTICEABLE, MachineChange, cpu_per_sample, others_share, usual_stretch
from .rounds import FEWEST_ROUNDS, Standing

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
