"""The sentences that describe a comparison. Nothing here decides anything."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence

from ..results.labels import Verdict
from ..results.metrics import MEMORY, PADDING, RATE, Metric
from ..results.result import SHUFFLE_BUFFER, Difference, LoaderSettings, Result
from ..results.units import format_seconds, format_size, plural
from . import evidence
from .facts import (
    Absence,
    Against,
    Assessment,
    BeforeAndAfter,
    Blame,
    BusyWhileSaving,
    Fact,
    Growth,
    LostHeadroom,
    Note,
    Ruling,
    SlowerSetup,
    Span,
    Speed,
    Ungated,
    Unmeasured,
    WorseBaseline,
    WorseMachine,
)
from .policy import FEWEST_ROUNDS

NOTHING_GATED = (
    "nothing is gated, so no slowdown can fail this test; --benchmark-compare needs "
    "max_regression= on the marker, or --throughput-max-regression"
)
DONE_EARLY = (
    "the base's loader had finished its work before its loop began, so its speed is unknown; pass "
    "a function that makes the loader"
)
UNKNOWN_HEADROOM = "the step sets the pace and may hide a slower loader; measure it without a step"
_OF_REQUESTS = ("requests_per_sample", "request_count")
_OPERATIONS = {"GET": "GetObject", "HEAD": "HeadObject", "LIST": "ListObjects", "PUT": "PutObject"}
_IN_FLIGHT = 0.1
"""A run that is cut short leaves up to this share of its pairs of requests half sent."""
_SPEEDS = {
    Speed.STEADY: "the steady rate",
    Speed.WHOLE_EPOCH: "the whole epoch",
    Speed.COLD_ROUND: "the first, cold round",
    Speed.WARM_ROUNDS: "the warm rounds",
    Speed.SAVE: "the speed of the save",
    Speed.LOAD: "the speed of the load",
    Speed.RETURN_OF_SAVE: "the speed with which the save returns",
    Speed.SAVE_AND_LOAD: "the save and the load",
}


def message(found: Assessment) -> str:
    """Return `Comparison.message`, which also says how each figure was judged."""
    text = "; ".join(sentence(fact, found) for fact in found.reasons)
    if found.verdict == Verdict.INCOMPARABLE and found.differences:
        unlike = "; ".join(map(difference, found.differences))
        why = f"{found.origin or 'the base'} measured something else: {unlike}"
        return f"{text}; nothing else was compared, since {why}" if text else why
    parts = [_rates(found) + text, *_circumstances(found)]
    if found.changed and found.against is not Against.LOADER:
        parts.append(f"settings changed: {', '.join(map(difference, found.changed))}")
    return "; ".join(parts)


def notes(found: Assessment) -> list[str]:
    """Return what is to be said beside the figure that decided, in no words of statistics."""
    others = found.reasons[1:] if evidence.decisive(found).values else found.reasons
    facts = [fact for fact in others if not isinstance(fact, Ruling) or _is_another_loss(fact)]
    texts = [
        _another_loss(fact, found) if isinstance(fact, Ruling) else sentence(fact, found)
        for fact in facts
    ]
    if _is_slower_only_at_the_ends(found):
        texts.insert(
            0, "the rate within an epoch has held, so the time is lost at its start or end"
        )
    return [*texts, *_circumstances(found)]


def _is_slower_only_at_the_ends(found: Assessment) -> bool:
    decisions = {fact.subject: fact.decision for fact in found.reasons if isinstance(fact, Ruling)}
    steady = decisions.get(Speed.STEADY)
    whole = decisions.get(Speed.WHOLE_EPOCH)
    return bool(steady and whole and whole.has_regressed and not steady.is_suspect)


def _is_another_loss(ruling: Ruling) -> bool:
    """A loader that is slower is so in a whole epoch too, which would be no news."""
    is_of_rate = ruling.subject in (Speed.STEADY, Speed.WHOLE_EPOCH)
    return ruling.decision.has_regressed and not is_of_rate


def _another_loss(ruling: Ruling, found: Assessment) -> str:
    subject = _subject(ruling.subject, found)
    return f"the change is {ruling.decision.ratio - 1:+.0%} for {subject}, beyond its tolerance too"


def _circumstances(found: Assessment) -> list[str]:
    texts = [_worse_machine(machine, found) for machine in found.machine]
    if found.newer_origin and found.verdict == Verdict.REGRESSED:
        texts.append(
            f"the saved run {found.newer_origin} is newer, but a run needs {FEWEST_ROUNDS} rounds "
            "to become the baseline"
        )
    return texts


def sentence(fact: Fact, found: Assessment) -> str:
    match fact:
        case Ruling():
            return _ruling(fact, found)
        case Growth():
            return _growth(fact, found)
        case Unmeasured(metric):
            return f"{metric.tolerance} was not checked, since a side has no {metric.name}"
        case Ungated(metric):
            old = metric.unit.show(metric.of(found.before))
            new = metric.unit.show(metric.of(found.after))
            return f"{metric.name} grew from {old} to {new}; {metric.tolerance}= would gate it"
        case WorseBaseline():
            return _worse_baseline(fact)
        case Note():
            return _note(fact, found)


def absence(cause: Absence, tolerances: Iterable[Metric], former_name: str | None) -> str:
    """Return the message for a test that has no saved baseline."""
    match cause:
        case Absence.NOT_REQUESTED:
            names = ", ".join(str(metric.tolerance) for metric in tolerances)
            return f"{names} was not evaluated without --throughput-against or --benchmark-compare"
        case Absence.NO_SAVED_RUN:
            return "no baseline was found; save one with --benchmark-autosave"
        case Absence.ALL_REGRESSED:
            return "every saved run of this test had regressed"
        case Absence.NO_SUCH_TEST if former_name:
            return f"the baseline has no such test. Was it renamed from {former_name}?"
        case Absence.NO_SUCH_TEST:
            return "the baseline has no such test; save one that has, with --benchmark-autosave"


def busy_while_saving(fact: BusyWhileSaving) -> str:
    return (
        f"other processes took {_share(fact.load)} of the cores and held this test up, "
        "so as a baseline it can hide a regression; save it on a quiet machine"
    )


def slower_setup(grown: SlowerSetup) -> str:
    old, new = (format_seconds(seconds or 0) for seconds in grown.seconds)
    requests = grown.requests
    if requests.before != requests.after and None not in requests:
        old += f" and {plural(int(requests.before or 0), 'request')}"
        new += f" and {plural(int(requests.after or 0), 'request')}"
    return f"the work before the loop grew from {old} to {new}"


def requests_of_setup(grown: SlowerSetup) -> list[str]:
    old, new = grown.requests
    if old is None or new is None or new <= old:
        return []
    return [f"it now sends {plural(int(new), 'S3 request')} before its loop, up from {old:,}"]


def one_off_setup(grown: SlowerSetup) -> str:
    return f"{slower_setup(grown)}, but only in the test's first call, as with a new import"


def lost_headroom(lost: LostHeadroom) -> str:
    text = (
        f"the step hides a slower loader, whose headroom fell from about {lost.before:.1f} to "
        f"{lost.after:.1f} times the step's rate"
    )
    old, new = lost.cpu_seconds_per_sample
    if old is not None and new is not None:
        text += f" (CPU per sample {format_seconds(old)} -> {format_seconds(new)})"
    return f"{text}; to gate that, measure it without a step"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rates(found: Assessment) -> str:
    """Return both sides' rates, if the verdict rests on them."""
    decisive = evidence.decisive(found)
    if not decisive.rate_unit:
        return ""
    return f"{' -> '.join(map(number, decisive.values))} {decisive.rate_unit}/s, "


def _ruling(ruling: Ruling, found: Assessment) -> str:
    subject = _subject(ruling.subject, found)
    if ruling.glimpses:
        short_rounds = plural(ruling.glimpses, "short round")
        basis = f"a whole round and {short_rounds}" if ruling.rounds else short_rounds
    elif ruling.pairs_of_slices is None:
        basis = f"{plural(ruling.rounds, 'round')} for {subject}"
    elif ruling.rounds:
        basis = f"a round and {plural(ruling.pairs_of_slices, 'pair')} of slices"
    else:
        basis = f"{plural(ruling.pairs_of_slices, 'pair')} of slices for {subject}"
    decision = ruling.decision
    change = round(decision.ratio, 6) - 1  # Rounded, so that no change reads -0.0%.
    low, high = decision.interval
    return (
        f"{change:+.1%} ({low - 1:+.1%} to {high - 1:+.1%}) in {basis}, "
        f"at a tolerance of {decision.tolerance * 100:g}%"
    )


def _subject(subject: Speed | Span | Metric, found: Assessment) -> str:
    if isinstance(subject, Span):
        return "the time from the launch to the first batch"
    if isinstance(subject, Speed):
        return f"{_SPEEDS[subject]} in {found.unit}" if found.unit else _SPEEDS[subject]
    if subject is MEMORY and (found.after.inherited_memory or 0) > MEMORY.floor:
        return f"{subject.name} less what earlier tests left"
    return subject.name


def _growth(growth: Growth, found: Assessment) -> str:
    text = count(growth.metric, growth.before, growth.after, found.after.is_checkpoint)
    return text + added_requests(growth.metric.name, evidence.requests(found))


def count(metric: Metric, old: float, new: float, is_checkpoint: bool) -> str:
    """Return the sentence for a count that has grown."""
    if metric is PADDING:
        return f"padding now takes {new:.0%} of each batch, up from {old:.0%}"
    each = "the checkpoint" if is_checkpoint else "each sample"
    if metric.name in _OF_REQUESTS:
        noun = "S3 request" if number(new) == "1" else "S3 requests"
        return f"{each} now takes {number(new)} {noun}, up from {number(old)}"
    if metric.name == "read_amplification":
        return f"{number(new)} bytes are now fetched for each that is used, up from {number(old)}"
    verb = "stores" if metric.name == "bytes_stored" else "fetches"
    return f"{each} now {verb} {format_size(new)}, up from {format_size(old)}"


def added_requests(figure: str, requests: Mapping[str, Sequence[float]]) -> str:
    """Return a clause that says which requests were added, if the figure is their count."""
    added = {kind: new - old for kind, (old, new) in requests.items() if new > old}
    if figure not in _OF_REQUESTS or not added:
        return ""
    kind = max(added, key=added.__getitem__)
    _, gets = requests.get("GET", (0, 0))
    if kind == "HEAD" and math.isclose(added[kind], gets, rel_tol=_IN_FLIGHT):
        return ": a HeadObject for every GetObject"
    return f": the added ones are mostly {_OPERATIONS.get(kind, kind)} calls"


def _note(note: Note, found: Assessment) -> str:
    before = found.before
    after = found.after
    match note:
        case Note.SPEED_NOT_JUDGED_ON_MOTO:
            return "speed is not evaluated on moto"
        case Note.COUNTS_AS_BEFORE:
            return "the counts are as before"
        case Note.COUNTS_NOT_GATED:
            growths = "; ".join(_growth(growth, found) for growth in found.growths)
            return f"{growths}; {RATE.tolerance}= would fail this"
        case Note.MEMORY_MAY_HIDE_GROWTH:
            return (
                f"earlier tests left {format_size(before.inherited_memory or 0)} in the baseline's "
                f"run and {format_size(after.inherited_memory or 0)} in this one, which may hide a "
                "growth of peak_memory; run the same tests on both sides"
            )
        case Note.ONE_COLD_ROUND:
            return (
                "the loader caches its data, so only its first read could be compared; pass a "
                "function that makes a fresh loader"
            )
        case Note.SHORT_BASELINE:
            return (
                f"the baseline has too few rounds ({len(before.rounds)}); save it again with "
                f"--throughput-rounds={FEWEST_ROUNDS} or more"
            )
        case Note.FEWER_SAMPLES:
            return (
                f"the loader now delivers {after.samples:,} samples, "
                f"where the baseline's had {before.samples:,}"
            )
        case Note.ONLY_THE_START:
            return "only the epoch's start was compared, so a loss later on would not show"
        case Note.OTHER_BUFFER:
            old, new = (
                LoaderSettings.of(side).arguments[SHUFFLE_BUFFER] for side in (before, after)
            )
            return (
                f"its shuffle buffer went from {old:,} to {new:,} samples, and filling that can "
                "distort the rate in a part of an epoch; compare whole epochs, in a test of "
                "the loader that has no batches=, seconds= or break"
            )
        case Note.NO_COMMON_COUNT:
            return (
                f"the batches changed from {_counted(before)} to {_counted(after)} and nothing "
                "confirms their count; pass count="
            )


def _counted(result: Result) -> str:
    return result.unconfirmed_count or "a confirmed count"


def difference(change: Difference) -> str:
    return f"{change.name} {change.before} -> {change.after}"


def _worse_machine(machine: WorseMachine, found: Assessment) -> str:
    ways = []
    if machine.load:
        load = f"other processes took {_share(machine.load.after)} of the cores"
        if machine.busy_rounds < machine.rounds:
            load += f" in {machine.busy_rounds} of {machine.rounds} rounds"
        ways.append(f"busier ({load}, against {_share(machine.load.before)})")
    if machine.reference:
        ways.append(f"slower ({_reference(machine.reference)})")
    how = " and ".join(ways)
    match machine.blame:
        case Blame.CANNOT_EXPLAIN:
            return f"the machine is {how}, but that cannot explain it all"
        case Blame.CODE_COMPUTES_MORE:
            unit = "checkpoint" if found.after.is_checkpoint else "sample"
            return (
                f"the machine is {how}, but CPU time per {unit} grew by "
                f"{machine.cpu_growth:.0%} more than that explains"
            )
        case Blame.ROUNDS_LEFT_OUT:
            return f"some rounds were left out, since the machine was {how}"
        case Blame.MAY_BE_THE_CAUSE:
            return (
                f"the machine is {how}, which may be the cause; --throughput-against=REF "
                "measures both revisions side by side"
            )


def _worse_baseline(fact: WorseBaseline) -> str:
    ways = []
    if fact.load:
        ways.append(
            f"busier (other processes took {_share(fact.load.before)} of the cores, "
            f"against {_share(fact.load.after)} now)"
        )
    if fact.reference:
        ways.append(f"slower ({_reference(fact.reference)} then)")
    return (
        f"the baseline was saved while the machine was {' and '.join(ways)}, which can hide a "
        "regression or pass for an improvement; save a new one"
    )


def _share(load: float | None) -> str:
    return "an assumed 0%" if load is None else f"{load:.0%}"


def _reference(seconds: BeforeAndAfter) -> str:
    now = format_seconds(seconds.after or 0)
    return f"a fixed workload takes {now}, against {format_seconds(seconds.before or 0)}"
