"""The figures of an assessment that a verdict quotes: the main ones, and the one that decided."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from ..results.labels import Entry
from ..results.metrics import BLOCKED, LOAD, METRICS, PADDING, RATE, SAVE, Metric, rate_in
from ..results.result import Result
from . import counts
from .facts import (
    COLD_RATE,
    START,
    WARM_RATE,
    WHOLE_EPOCH,
    Assessment,
    Growth,
    MainFigures,
    Ruling,
    Span,
    Speed,
)
from .sides import Sides

_TIMES_OF_CHECKPOINTS = {
    Speed.SAVE: SAVE.name,
    Speed.LOAD: LOAD.name,
    Speed.RETURN_OF_SAVE: BLOCKED.name,
    Speed.SAVE_AND_LOAD: WHOLE_EPOCH,
}
_OF_CHECKPOINTS = "blocked_seconds save_seconds load_seconds request_count extra_memory".split()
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


def main_figures(before: Result | None, after: Result) -> MainFigures:
    """Return both sides' values of the figures that are shown with every verdict."""
    old = _main_figures(before) if before else {}
    figures: MainFigures = {}
    if after.unit and after.amount:
        rate = rate_in(after.unit)
        figures[rate.name] = [rate.of(before) if before else None, rate.of(after)]
    if after.padding is not None:
        figures[PADDING.name] = [before.padding if before else None, after.padding]
    return figures | {name: [old.get(name), value] for name, value in _main_figures(after).items()}


def _main_figures(result: Result) -> dict[str, float | None]:
    if result.is_checkpoint:
        return {name: METRICS[name].of(result) for name in _OF_CHECKPOINTS}
    cpu_seconds = None
    if result.cpu_utilization is not None and result.samples_per_second:
        cpu_seconds = result.cpu_utilization * result.cores / result.samples_per_second
    requests = result.requests_per_sample
    if requests is None and result.requests is not None:
        requests = counts.requests_per_sample(result)
    starts = {START: statistics.median(result.starts)} if result.starts else {}
    return starts | {
        "samples_per_second": result.samples_per_second,
        "seconds": result.seconds,
        "cpu_seconds_per_sample": cpu_seconds,
        "requests_per_sample": requests,
        "peak_memory": result.peak_memory,
        "time_to_first_batch": result.time_to_first_batch,
    }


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
