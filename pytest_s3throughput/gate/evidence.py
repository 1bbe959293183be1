"""The figures of an assessment that a verdict quotes: the one that decided, and the account."""

from __future__ import annotations

from typing import NamedTuple

from ..results.labels import Entry
from ..results.metrics import BLOCKED, LOAD, RATE, SAVE, Metric, rate_in
from .facts import COLD_RATE, START, WARM_RATE, WHOLE_EPOCH, Assessment, Growth, Ruling, Span, Speed
from .sides import Sides

_TIMES_OF_CHECKPOINTS = {
    Speed.SAVE: SAVE.name,
    Speed.LOAD: LOAD.name,
    Speed.RETURN_OF_SAVE: BLOCKED.name,
    Speed.SAVE_AND_LOAD: WHOLE_EPOCH,
}
_ONCE_AN_EPOCH = (Entry.BUILDING, Entry.STARTING_WORKERS, Entry.FIRST_BATCH)


class Decisive(NamedTuple):
    """The figure on which a verdict rests, as the fields of a `Comparison` have it."""

    name: str | None = None
    values: tuple[float, ...] = ()
    rate_unit: str | None = None


def decisive(found: Assessment) -> Decisive:
    """Return the figure that decided.

    The baseline's value is worked out from the candidate's and their ratio. Its own median would
    disagree with the percentage beside it, which the statistics take from pairs of turns.
    """
    match found.reasons[:1]:
        case [Growth() as growth]:
            return Decisive(growth.metric.name, (growth.before, growth.after))
        case [Ruling() as ruling]:
            return _ruled_on(ruling, found)
    return Decisive()


def _ruled_on(ruling: Ruling, found: Assessment) -> Decisive:
    subject = ruling.subject
    ratio = ruling.decision.ratio
    if isinstance(subject, Metric | Span):
        value = ruling.value or 0.0
        name = subject.name if isinstance(subject, Metric) else START
        return Decisive(name, (value / ratio, value))
    if subject in _TIMES_OF_CHECKPOINTS:  # These were ruled on as speeds.
        seconds = 1 / ruling.value if ruling.value else found.after.seconds
        return Decisive(_TIMES_OF_CHECKPOINTS[subject], (seconds * ratio, seconds))

    after = found.after
    unit = found.unit or "samples"
    name = rate_in(found.unit).name if found.unit else RATE.name
    if subject is Speed.STEADY:
        # Slices give the better ratio, and an unbroken round the better rate, if it got as far.
        rate = found.figures[name][1] or 0.0
        unbroken = getattr(after, name) or 0.0
        has_missed_loss = after.is_cut_short and rate < (1 - ruling.decision.tolerance) * unbroken
        if after.steady and not has_missed_loss:
            rate = unbroken
        return Decisive(name, (rate / ratio, rate), unit)
    rate = ruling.value or after.samples / after.seconds
    if found.unit:
        rate *= (after.amount or 0) / after.samples
    names = {Speed.COLD_ROUND: COLD_RATE, Speed.WARM_ROUNDS: WARM_RATE}
    return Decisive(names.get(subject, WHOLE_EPOCH), (rate / ratio, rate), unit)


def account(found: Assessment) -> dict[str, list[float]]:
    """Return both sides' seconds a sample by entry, or nothing unless both have an account."""
    if not (found.before.account and found.after.account):
        return {}
    sides = Sides.aligned(found.before, found.after)
    results = (sides.before, sides.after)
    # Of two epochs that were cut short, the slower has fewer samples to spread the same start over.
    is_whole = all(result.complete for result in results)
    most_samples = max(result.samples for result in results)
    return {
        entry: [
            (result.account or {}).get(entry, 0.0)
            / max(result.samples if is_whole or entry not in _ONCE_AN_EPOCH else most_samples, 1)
            for result in results
        ]
        for entry in map(str, {**found.before.account, **found.after.account})
    }


def requests(found: Assessment) -> dict[str, list[float]]:
    """Return both sides' requests for each sample, or each checkpoint, by their kind."""
    if found.before.requests is None or found.after.requests is None:
        return {}
    results = (found.before, found.after)
    return {
        kind: [
            (result.requests or {}).get(kind, 0)
            / (1 if result.is_checkpoint else max(result.samples, 1))
            for result in results
        ]
        for kind in {**found.before.requests, **found.after.requests}
    }
