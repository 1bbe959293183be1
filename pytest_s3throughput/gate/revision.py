"""The working tree against a base revision: whole rounds, and slices where there are any."""

from __future__ import annotations

from dataclasses import replace

from ..results.labels import BackendKind, Verdict
from ..results.metrics import RATE
from ..results.result import Comparison, Part, Result, changes, workload_differences
from ..results.units import format_number
from . import compare as comparison
from . import compare as counts
from .compare import WORST_FIRST, Judgement, Sides, Tolerances
from .policy import FEWEST_ROUNDS, Standing
from .slices import SlicedRounds, whole_ratios
from .statistics import Ruling, plain_loss


def wants_slices(before: Result, after: Result, slices: SlicedRounds, limits: Tolerances) -> bool:
    """Whether more of them could change the verdict."""
    if after.backend == BackendKind.MOTO or workload_differences(before, after):
        return False
    sides = Sides.aligned(before, after)
    if sides.before is not before and not sides.by_tokens:  # a count is in doubt
        return False
    before, after, slices = _in_one_unit(before, after, slices)
    if (
        counts.grown_counts(before, after)
        or slices.is_exhausted
        or not slices.are_sound(before, after)
    ):
        return False
    rulings = slices.judge(before, after, limits[RATE])
    has_failed = any(_has_failed(one) and one.is_settled for one in rulings)
    return not (has_failed or (rulings and all(sure for _, sure in rulings)))


def lacks_only_openings(before: Result, after: Result, slices: SlicedRounds, limit: float) -> bool:
    before, after, slices = _in_one_unit(before, after, slices)
    return slices.lacks_only_openings(before, after, limit)


def _in_one_unit(
    before: Result, after: Result, slices: SlicedRounds
) -> tuple[Result, Result, SlicedRounds]:
    if not (sides := Sides.aligned(before, after)).by_tokens:
        return before, after, slices
    return sides.before, sides.after, slices.with_base_scaled(sides.before.samples / before.samples)


def against_revision(
    before: Result, after: Result, slices: SlicedRounds, tolerances: Tolerances, budget: int
) -> Judgement:
    if differences := workload_differences(before, after):
        why = f"the base measured something else: {'; '.join(differences)}"
        figures = comparison.main_figures(before, after)
        return Judgement(Comparison(Verdict.INCOMPARABLE, why, figures=figures))
    found = comparison.against_baseline(before, after, tolerances, budget, paired=True)
    whole, limit = found.comparison, tolerances[RATE]
    assert whole
    measured, (before, after, slices) = (before, after), _in_one_unit(before, after, slices)
    if after.backend == BackendKind.MOTO or counts.grown_counts(before, after):
        return found
    rulings = slices.judge(before, after, limit) if slices.are_sound(before, after) else []
    figures, has_tokens = dict(whole.figures), bool(before.tokens and after.tokens)
    if rulings and has_tokens:
        each = (after.tokens or 0) / after.samples
        rates = slices.figures(before, after)["samples_per_second"]
        figures["tokens_per_second"] = [(rate or 0) * each for rate in rates]
    elif rulings:
        figures |= slices.figures(before, after)
    # Slices never overrule a failure of the whole rounds; only more of those can.
    if whole.verdict == Verdict.REGRESSED and not any(map(_has_failed, rulings)):
        rulings, figures = [], whole.figures
    if not rulings and len(ratios := whole_ratios(before, after)) < FEWEST_ROUNDS:
        basis = f"2 rounds for the {'save and the load' if after.is_checkpoint else 'whole epoch'}"
        rulings = [*filter(None, [plain_loss(ratios, basis, limit)])]
    if rulings:
        others = {metric: one for metric, one in tolerances.items() if metric is not RATE}
        rest = comparison.against_baseline(*measured, others, budget, paired=True)
        found = _merged(rulings, rest, replace(whole, figures=figures))
    seen = found.comparison or whole
    message = seen.message
    if not after.is_checkpoint:  # whose three times have a line of their own
        unit = "tokens" if has_tokens else "samples"
        old, new = (format_number(rate or 0) for rate in figures[f"{unit}_per_second"])
        is_steady = bool(slices.pairs(Part.STEADY)) or (before.steady and after.steady)
        if is_steady and "for the whole epoch" in message.partition(";")[0]:
            message = f"steady rate {old} -> {new} {unit}/s; {message}"
        else:
            message = f"{old} -> {new} {unit}/s, {message}"
    if changed := ", ".join(changes(before.settings, after.settings)):
        message += f"; changed since the base: {changed}"
    return found._replace(comparison=replace(seen, message=message))


def _has_failed(ruling: Ruling) -> bool:
    return ruling.comparison.verdict == Verdict.REGRESSED


def _merged(rulings: list[Ruling], rest: Judgement, whole: Comparison) -> Judgement:
    """`rest` is the whole rounds' verdict on memory and start-up."""
    rates = [seen for seen, _ in rulings]
    every = [*rates, *filter(None, [rest.comparison])]
    ranked = [seen for verdict in WORST_FIRST for seen in every if seen.verdict == verdict]
    rate = next((seen for seen in rates if seen.verdict == Verdict.REGRESSED), rates[0])
    seen = replace(
        whole,
        verdict=ranked[0].verdict,
        message="; ".join(one.message for one in ranked),
        ratio=rate.ratio,
        interval=rate.interval,
        suspect=any(one.suspect for one in ranked),
    )
    has_failed = rate.verdict == Verdict.REGRESSED
    return Judgement(seen, Standing.FINAL if has_failed else rest.standing, rest.warnings)
