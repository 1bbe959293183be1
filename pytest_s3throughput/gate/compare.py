"""A candidate against a baseline: a saved run, another revision or another loader.

`assess` is the whole comparison. It aligns the two sides, lets each gated figure vote by the one
rule in `statistics.decide`, and takes the worst vote. It returns facts, which `wording` describes.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import BackendKind, Verdict
from ..results.metrics import MEMORY, RATE, START_UP, TOLERANCES, Metric
from ..results.result import (
    Comparison,
    Difference,
    Result,
    setting_differences,
    workload_differences,
)
from . import counts, evidence, start, wording
from .facts import (
    COLD_RATE,
    WARM_RATE,
    Against,
    Assessment,
    Fact,
    Growth,
    Note,
    Ruling,
    Speed,
    Ungated,
    Unmeasured,
)
from .glimpses import Glimpse, GlimpsedTrial
from .policy import FEWEST_ROUNDS, Standing, looks
from .sides import Series, Sides, Terms
from .slices import Part, SlicedRounds, SlicedTrial, is_quiet, shows_cache, whole_ratios
from .statistics import DEFAULT_TOLERANCE, FALSE_ALARMS, Decision, as_last_word, decide, plain_loss

Tolerances = Mapping[Metric, float]

_WORST_FIRST = (Verdict.REGRESSED, Verdict.INCONCLUSIVE, Verdict.IMPROVED, Verdict.UNCHANGED)
_LEAST_CERTAIN_FIRST = (Standing.OPEN, Standing.SETTLED, Standing.FINAL)
_LARGE_GROWTH = 1.25
"""An ungated figure brings a warning if it grows by this factor, and by more than its noise."""


class Judgement(NamedTuple):
    comparison: Comparison | None
    standing: Standing = Standing.FINAL
    warnings: tuple[str, ...] = ()
    before: Result | None = None
    """What the result was compared with."""


class _Vote(NamedTuple):
    fact: Fact
    verdict: Verdict
    standing: Standing


def compare(
    before: Result,
    after: Result,
    tolerances: Tolerances,
    max_rounds: int,
    against: Against,
    slices: SlicedRounds | None = None,
    glimpses: Sequence[Glimpse] = (),
) -> Judgement:
    """Compare two results that ran in turn. Without a tolerance, only a revision is gated."""
    is_gated = bool(tolerances) or against is Against.REVISION
    if against is Against.REVISION or not tolerances:
        tolerances = {RATE: DEFAULT_TOLERANCE, **tolerances}
    found = assess(before, after, tolerances, max_rounds, against, slices, glimpses)
    return in_words(found, is_gated)


def in_words(found: Assessment, is_gated: bool = True) -> Judgement:
    """Turn an assessment into the `Comparison` and the warnings that a result carries."""
    decisive = evidence.decisive(found)
    comparison = Comparison(
        verdict=found.verdict,
        message=wording.message(found),
        ratio=found.ratio,
        interval=found.interval,
        rounds=found.rounds,
        tolerance=found.tolerance,
        baseline=None if found.verdict == Verdict.INCOMPARABLE else found.origin,
        figures=found.figures,
        gated=is_gated,
        suspect=found.is_suspect,
        decided_by=decisive.name,
        values=list(decisive.values),
        rate_unit=decisive.rate_unit,
        notes=wording.notes(found),
        settings={name: [old, new] for name, old, new in found.changed},
        requests=evidence.requests(found),
        account=evidence.account(found),
        unit=found.after.unit,
        changed=[*map(wording.difference, found.changed)],
    ).with_packages(found.packages)
    warnings = tuple(wording.sentence(fact, found) for fact in found.warnings)
    return Judgement(comparison, found.standing, warnings, found.before)


def assess(
    before: Result,
    after: Result,
    tolerances: Tolerances,
    max_rounds: int,
    against: Against,
    slices: SlicedRounds | None = None,
    glimpses: Sequence[Glimpse] = (),
) -> Assessment:
    """Return what comparing `after` with `before` finds."""
    if against is Against.REVISION and (unlike := workload_differences(before, after)):
        return incomparable(before, after, against, unlike)
    sides = Sides.aligned(before, after, paired=against is not Against.SAVED_RUN)
    if sides.terms is Terms.NOTHING:
        return replace(incomparable(before, after, against, []), reasons=(Note.NO_COMMON_COUNT,))
    growths = _growths(sides, tolerances)
    figures = evidence.main_figures(sides.before if sides.terms is Terms.EPOCHS else before, after)
    if after.is_cut_short and not growths:  # Most of any difference would be its read-ahead.
        figures["requests_per_sample"] = [None, None]
    sliced = slices or SlicedRounds()
    on_moto = after.backend == BackendKind.MOTO

    votes = _votes_of_rounds(sides, tolerances, max_rounds)
    # Between revisions, the rate can be decided before there are enough whole rounds.
    if against is Against.REVISION and not (on_moto or growths):
        trial = SlicedTrial(sides, sliced)
        if rulings := _rulings_of_slices(trial, tolerances[RATE], votes):
            figures |= trial.figures()
        if rulings := rulings or _rulings_of_few_rounds(sides, glimpses, tolerances[RATE]):
            others = {metric: limit for metric, limit in tolerances.items() if metric is not RATE}
            votes = [*map(_final_vote, rulings), *_votes_of_rounds(sides, others, max_rounds)]
    # More rounds would not help, since only another launch gives another start.
    if RATE in tolerances and after.starts:
        has_cache = shows_cache(before, after, sliced)
        votes += map(_final_vote, start.losses(before, after, tolerances[RATE], has_cache))

    on_rate = _ruling_on_rate(sides, votes)
    rate = on_rate.decision
    if _depends_on_buffer(sides, rate, growths):
        unknown = incomparable(before, after, against, [])
        # A whole round may yet follow, and decide.
        return replace(unknown, reasons=(Note.OTHER_BUFFER,), standing=Standing.SETTLED)
    if on_rate.value and (name := _name_of_rate(on_rate, sides)):
        figures[name] = [on_rate.value / rate.ratio, on_rate.value]

    votes.sort(key=lambda vote: (_WORST_FIRST.index(vote.verdict), not _is_suspect(vote)))
    verdict, standing = _worst(votes)
    decisive = votes[0].fact if votes else None
    decisive_tolerance = decisive.decision.tolerance if isinstance(decisive, Ruling) else None
    found = Assessment(
        before=before,
        after=after,
        against=against,
        verdict=verdict,
        figures=figures,
        standing=standing,
        reasons=tuple(vote.fact for vote in votes),
        growths=growths,
        ratio=None if on_moto and not sides.paired else rate.ratio,
        interval=None if on_moto else rate.interval,
        tolerance=tolerances.get(RATE, decisive_tolerance),
        rounds=len(after.rounds),
        is_suspect=any(map(_is_suspect, votes)),
        unit=after.unit if sides.terms is Terms.AMOUNT else None,
        changed=setting_differences(before, after),
    )
    found = _with_counts(found, sides, is_rate_gated=RATE in tolerances)
    reasons = (*found.reasons, *_limits_of_pass(found, sliced))
    return replace(found, reasons=reasons, warnings=(*_warnings(found, sides, tolerances),))


def _with_counts(found: Assessment, sides: Sides, is_rate_gated: bool) -> Assessment:
    """Fail a count that grew. Only another loader may trade requests for speed."""
    if found.growths and found.against is Against.LOADER:
        return replace(found, reasons=(*found.reasons, *found.growths))
    if not (found.growths and is_rate_gated):
        return replace(found, reasons=_with_context(found, sides))
    is_proven_slower = found.verdict == Verdict.REGRESSED and found.rounds >= FEWEST_ROUNDS
    reasons = (*found.reasons, *found.growths) if is_proven_slower else found.growths
    standing = _standing_of_counts(sides)
    return replace(found, verdict=Verdict.REGRESSED, standing=standing, reasons=reasons)


def _limits_of_pass(found: Assessment, sliced: SlicedRounds) -> Iterator[Note]:
    """Yield a note if the comparison has passed without reaching the end of an epoch."""
    after = found.after
    is_timed = found.against is Against.REVISION and after.backend != BackendKind.MOTO
    has_seen_end = not after.is_cut_short or after.warm_rounds or sliced.pairs(Part.CLOSING)
    if is_timed and found.verdict != Verdict.REGRESSED and not has_seen_end:
        yield Note.ONLY_THE_START


def _warnings(found: Assessment, sides: Sides, tolerances: Tolerances) -> Iterator[Fact]:
    """Yield what has got worse and fails nothing."""
    before = found.before
    after = found.after
    yield from _ungated_growths(sides, tolerances)
    padding = counts.padding_growth(before, after)
    if padding and padding not in found.growths:
        yield padding
    if found.against is Against.LOADER:
        return
    is_whole = sides.terms is Terms.SAMPLES and counts.are_whole(before, after)
    if is_whole and after.samples < before.samples:
        yield Note.FEWER_SAMPLES
    if found.growths and RATE not in tolerances:
        yield Note.COUNTS_NOT_GATED


def incomparable(
    before: Result, after: Result, against: Against, unlike: list[Difference]
) -> Assessment:
    return Assessment(
        before=before,
        after=after,
        against=against,
        verdict=Verdict.INCOMPARABLE,
        figures=evidence.main_figures(before, after),
        differences=unlike,
    )


def assess_counts(
    before: Result, after: Result, tolerances: Tolerances, unlike: list[Difference]
) -> Assessment:
    """Compare with a run from other hardware, from which only the counts carry over."""
    found = incomparable(before, after, Against.SAVED_RUN, unlike)
    sides = Sides.aligned(before, after)
    if sides.terms is Terms.NOTHING:
        return found
    growths = _growths(sides, tolerances)
    if not (growths or counts.are_known(before, after)):
        return found
    if growths and RATE in tolerances:
        standing = _standing_of_counts(sides)
        return replace(found, verdict=Verdict.REGRESSED, standing=standing, reasons=growths)
    return replace(found, reasons=growths or (Note.COUNTS_AS_BEFORE,))


def _growths(sides: Sides, tolerances: Tolerances) -> tuple[Growth, ...]:
    """Return the counts that grew, with the padding if it costs more than the rate may lose."""
    growths: tuple[Growth, ...] = ()
    if not start.explains_counts(sides.before, sides.after):
        growths = counts.growths(sides.before, sides.after)
    padding = counts.padding_growth(sides.before, sides.after)
    if padding and counts.lost_to_padding(padding) > tolerances.get(RATE, DEFAULT_TOLERANCE):
        return (*growths, padding)
    return growths


def _depends_on_buffer(sides: Sides, rate: Decision, growths: Sequence[Growth]) -> bool:
    """Return whether the verdict depends on which side of a shuffle buffer the work is done."""
    least = 1 - rate.tolerance
    if growths and sides.gain_of_filling > 1:  # Filling it takes more bytes for each sample.
        return rate.ratio >= least
    return (rate.ratio < least) != (rate.ratio / sides.gain_of_filling < least)


def rule_on(series: Series, tolerance: float, max_rounds: int, figures: int = 1) -> Ruling:
    """Rule on whole rounds. The chance of a false alarm is divided among looks and `figures`."""
    chance = FALSE_ALARMS / len(looks(max_rounds)) / figures
    decision = decide(series.estimate(tolerance), tolerance, chance, series.better, series.noise)
    return Ruling(
        series.subject, decision, len(series.after), value=statistics.median(series.after)
    )


def _votes_of_rounds(sides: Sides, tolerances: Tolerances, max_rounds: int) -> list[_Vote]:
    gated = {metric: sides.series(metric) for metric in tolerances if _is_real(metric, sides)}
    every = [(metric, series) for metric in gated for series in gated[metric]]
    warm_rounds = max(sides.before.warm_rounds if sides.paired else 0, sides.after.warm_rounds)
    has_warm_series = any(series.subject is Speed.WARM_ROUNDS for _, series in every)
    votes = []
    for metric, series in every:
        # Once a cache has shown itself, no more cold rounds will come, so this is the last look.
        is_last_look = warm_rounds > 1 and series.subject is not Speed.WARM_ROUNDS
        rounds = len(series.after) if is_last_look else max_rounds
        tolerance = tolerances[metric]
        is_cold = is_last_look or series.subject is Speed.COLD_ROUND
        ruling = rule_on(series, tolerance, rounds, len(every))
        if is_cold and metric is RATE:
            ruling = ruling._replace(decision=as_last_word(ruling.decision, series.better))
        verdict = ruling.decision.verdict
        # The warm rounds vouch for a cold one that is within the tolerance.
        is_vouched = is_last_look and has_warm_series and metric is RATE
        if is_vouched and verdict == Verdict.INCONCLUSIVE and not ruling.decision.is_suspect:
            verdict = Verdict.UNCHANGED
        is_settled = is_last_look or ruling.decision.is_settled
        votes.append(_Vote(ruling, verdict, Standing.SETTLED if is_settled else Standing.OPEN))

    gaps: list[Fact] = [Unmeasured(metric) for metric in gated if not gated[metric]]
    if gated.get(MEMORY) and _may_hide_growth(sides, 1 + tolerances[MEMORY]):
        gaps.append(Note.MEMORY_MAY_HIDE_GROWTH)
    votes += [_Vote(gap, Verdict.INCONCLUSIVE, Standing.FINAL) for gap in gaps]
    if len(gated) < len(tolerances):
        votes.append(_Vote(Note.SPEED_NOT_JUDGED_ON_MOTO, Verdict.UNCHANGED, Standing.FINAL))
    return votes


def _rulings_of_slices(trial: SlicedTrial, tolerance: float, whole: list[_Vote]) -> list[Ruling]:
    """Slices never overrule a failure of the whole rounds. Only more of those can."""
    rulings = trial.rulings(tolerance) if trial.is_sound() else []
    have_rounds_failed = any(vote.verdict == Verdict.REGRESSED for vote in whole)
    have_slices_failed = any(ruling.decision.has_regressed for ruling in rulings)
    return [] if have_rounds_failed and not have_slices_failed else rulings


def _rulings_of_few_rounds(
    sides: Sides, glimpses: Sequence[Glimpse], tolerance: float
) -> list[Ruling]:
    """Rule on the short rounds, or else on a plain loss in the first two whole ones."""
    trial = GlimpsedTrial(sides, glimpses, tolerance)
    if ruling := trial.cold_loss() or trial.ruling():
        return [ruling]
    ratios = whole_ratios(sides)
    is_early = len(ratios) < FEWEST_ROUNDS and is_quiet(*sides.before.rounds, *sides.after.rounds)
    loss = plain_loss(ratios, tolerance) if is_early else None
    subject = Speed.SAVE_AND_LOAD if sides.after.is_checkpoint else Speed.WHOLE_EPOCH
    return [Ruling(subject, loss, rounds=len(ratios))] if loss else []


def _ruling_on_rate(sides: Sides, votes: list[_Vote]) -> Ruling:
    """Return the ruling whose ratio is reported: the first that regressed, may have, or any."""
    rulings = [vote.fact for vote in votes if isinstance(vote.fact, Ruling)]
    rates = [ruling for ruling in rulings if isinstance(ruling.subject, Speed)]
    if not rates:
        return rule_on(sides.series(RATE)[0], tolerance=1, max_rounds=1)
    return max(
        rates, key=lambda ruling: (ruling.decision.has_regressed, ruling.decision.is_suspect)
    )


def _name_of_rate(ruling: Ruling, sides: Sides) -> str | None:
    """Return the name of a rate with cold or warm caches, which is none of the main figures."""
    if ruling.subject is Speed.WARM_ROUNDS:
        return WARM_RATE
    is_cold = ruling.subject is Speed.COLD_ROUND or sides.after.warm_rounds
    return COLD_RATE if is_cold and not sides.after.is_checkpoint else None


def _final_vote(ruling: Ruling) -> _Vote:
    return _Vote(ruling, ruling.decision.verdict, Standing.FINAL)


def _is_suspect(vote: _Vote) -> bool:
    return isinstance(vote.fact, Ruling) and vote.fact.decision.is_suspect


def _worst(ranked: list[_Vote]) -> tuple[Verdict, Standing]:
    """One certain regression is enough to stop, while any other verdict needs every vote."""
    if not ranked:
        return Verdict.UNCHANGED, Standing.FINAL
    verdict = ranked[0].verdict
    if verdict == Verdict.REGRESSED:
        standings = [vote.standing for vote in ranked if vote.verdict == verdict]
        return verdict, max(standings, key=_LEAST_CERTAIN_FIRST.index)
    return verdict, min((vote.standing for vote in ranked), key=_LEAST_CERTAIN_FIRST.index)


def _standing_of_counts(sides: Sides) -> Standing:
    """How far a bounded run has read ahead varies, so one round of it is not enough."""
    return Standing.FINAL if counts.are_whole(sides.before, sides.after) else Standing.SETTLED


def _with_context(found: Assessment, sides: Sides) -> tuple[Fact, ...]:
    """Add what was compared where speed was not, and why an open verdict could not be settled."""
    reasons = found.reasons
    if reasons == (Note.SPEED_NOT_JUDGED_ON_MOTO,):
        is_as_before = counts.are_known(sides.before, sides.after) and not found.growths
        return (Note.COUNTS_AS_BEFORE, *reasons) if is_as_before else reasons
    if found.verdict != Verdict.INCONCLUSIVE:
        return reasons
    if sides.before.warm_rounds or sides.after.warm_rounds:
        return (*reasons, Note.ONE_COLD_ROUND)
    if len(sides.before.rounds) < FEWEST_ROUNDS and not sides.paired:
        return (*reasons, Note.SHORT_BASELINE)
    return reasons


def _is_real(metric: Metric, sides: Sides) -> bool:
    return not (metric.is_speed and sides.after.backend == BackendKind.MOTO)


def _may_hide_growth(sides: Sides, allowed_factor: float) -> bool:
    """Return whether the verdict on memory depends on what the earlier tests' memory is.

    It may be rubbish, or libraries that this test needs too.
    """
    old_left = sides.before.inherited_memory or 0
    new_left = sides.after.inherited_memory or 0
    if abs(new_left - old_left) <= MEMORY.floor:
        return False
    old = (sides.before.peak_memory or 0) - old_left
    least = (sides.after.peak_memory or 0) - new_left
    if old_left > new_left:
        return least > old * allowed_factor
    most = (sides.after.peak_memory or 0) - old_left
    return most > old * allowed_factor and least * allowed_factor < old


def _ungated_growths(sides: Sides, tolerances: Tolerances) -> Iterator[Ungated]:
    for metric in TOLERANCES.values():
        if metric is RATE or metric in tolerances or not _is_real(metric, sides):
            continue
        if metric is START_UP and sides.after.starts:  # It is gated as a part of those.
            continue
        for series in sides.series(metric):
            old = statistics.median(series.before)
            # No test is made here, so the growth must dwarf both the noise and the floor.
            factor = max(_LARGE_GROWTH, math.exp(3 * metric.noise))
            if statistics.median(series.after) > max(old * factor, old + 5 * metric.floor):
                yield Ungated(metric)
