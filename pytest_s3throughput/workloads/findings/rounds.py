"""The findings of a whole measurement, and those that it could not look for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...model.labels import Code
from ...model.result import Finding
from ..record import EpochRecord
from . import order, trends

Rounds = Sequence[Sequence[EpochRecord]]
_OF_REQUESTS = (
    Code.FAILED_GET,
    Code.HEAD_BEFORE_GET,
    Code.REPEATED_GET,
    Code.SLOW_LISTING,
    Code.READ_AHEAD_WASTE,
)


def findings_of(rounds: Rounds) -> list[Finding]:
    """The first of each code, with how often it came."""
    epochs = [epoch for one in rounds for epoch in _without_trial_stalls(one)]
    times = Counter(code for epoch in epochs for code in {one.code for one in epoch.findings})
    first = {found.code: found for epoch in epochs[::-1] for found in epoch.findings[::-1]}
    # Memory that stops growing was a cache.
    leaks = [any(found.code == Code.MEMORY_LEAK for found in one[-1].findings) for one in rounds]
    if sum(leaks) <= len(leaks) / 2:
        first.pop(Code.MEMORY_LEAK, None)
    for code, found in first.items() if epochs[1:] else ():
        how_often = f" (in {times[code]} of {len(epochs)} epochs)"
        first[code] = replace(found, message=found.message + how_often)
    alike = {*map(id, _alike(rounds[0]))}
    orders = [epoch.order for epoch in rounds[0] if epoch.order or id(epoch) in alike]
    whole = (
        order.about_orders(orders),
        trends.leak_between(
            [e.memory_left for one in rounds for e in _alike(one) if e.memory_left]
        ),
        trends.slowing([epoch.figures for epoch in _alike(rounds[0])]),
    )
    first |= {found.code: found for found in whole if found}
    return [first[code] for code in Code if code in first]


def _without_trial_stalls(epochs: Sequence[EpochRecord]) -> Iterator[EpochRecord]:
    """A trial run of two batches is all start-up."""
    alike = {*map(id, _alike(epochs))}
    for epoch in epochs:
        kept = (one for one in epoch.findings if one.code != Code.STALL or id(epoch) in alike)
        yield replace(epoch, findings=tuple(kept))


def _alike(epochs: Sequence[EpochRecord]) -> Sequence[EpochRecord]:
    """Without a framework's short trial run, or an epoch that is still open."""
    most = max(epoch.figures.samples for epoch in epochs)
    return [epoch for epoch in epochs if epoch.figures.samples > most / 2 or epoch.figures.complete]


def blind_spots(rounds: Rounds) -> dict[Code, str]:
    """What each would take."""
    epochs, spots = rounds[0], {}
    if not epochs[2:]:
        spots[Code.SLOWING_EPOCHS] = "epochs=3"
    if not epochs[1:]:
        spots[Code.SAME_ORDER] = "epochs=2"
    if not any(epoch.order for epoch in epochs):
        how = "your own loader with 16 samples, without ordered=True, and key= or a DataLoader"
        spots |= dict.fromkeys((Code.NOT_SHUFFLED, Code.SAME_ORDER), how)
    elif all(epoch.order.reads for epoch in epochs if epoch.order):
        spots[Code.NOT_SHUFFLED] = f"objects whose keys ascend; forbid {Code.SAME_ORDER} instead"
    if not epochs[0].request_log:
        how = "requests to the simulator, or through botocore"
        spots |= dict.fromkeys((*_OF_REQUESTS, Code.CLIENT_PER_SAMPLE), how)
        spots[Code.SHARED_CONNECTION] = "requests through botocore"
    elif all(epoch.may_repeat for epoch in epochs):
        spots[Code.REPEATED_GET] = "whole epochs, of a loader that is not resampled"
    if not any(epoch.has_fetches and epoch.settings.workers > 1 for epoch in epochs):
        spots |= dict.fromkeys((Code.SAME_SEED, Code.IDLE_WORKERS), "a DataLoader with 2 workers")
        if not epochs[0].ranks:
            spots[Code.STRAGGLER] = "a DataLoader with 2 workers, or ranks"
    if sum(map(len, rounds)) < 3 and trends.fills_buffers(epochs[-1].settings):
        spots[Code.MEMORY_LEAK] = "epochs=3"
    elif sum(map(len, rounds)) < 3 and epochs[-1].figures.seconds < 1:
        spots[Code.MEMORY_LEAK] = "an epoch of a second, or epochs=3"
    return spots
