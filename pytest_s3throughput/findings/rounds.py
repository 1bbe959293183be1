"""The findings that span epochs and rounds, and those that a measurement could not look for."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from ..results.labels import Code
from ..results.metrics import Figures
from ..results.result import Finding, LoaderSettings, Rank
from ..results.traffic import Request
from ..results.units import format_number, format_seconds, format_size
from .order import Order, about_orders

QUARTERS = 4
"""A trend in memory needs a reading for each quarter of the window."""
_LEAK = 40e6
"""Allocators and lazy imports explain fewer bytes than this."""
_LEAK_PER_WORKER = 12e6
"""A healthy worker's heap creeps up by half of this as it fragments."""
_FIX_LEAK = (
    "find the list, dict or cache that keeps samples, and bound it; if there is none, the heap is "
    "fragmenting, which MALLOC_MMAP_THRESHOLD_=131072 stops at some cost in speed"
)
CACHE_OR_LEAK = "memory rose steadily through the only epoch, as it does with a cache or a leak"
FIX_CACHE_OR_LEAK = "measure two epochs, since a cache stops growing in the second"
_SLOWER = 0.8
"""The epochs of a healthy loader stay above this share of the first ones' rate."""
_SHORTEST_EPOCH = 0.1
"""The rate of an epoch of fewer seconds is mostly noise."""
_LONG_STEP = 0.4
"""A busy machine or a garbage collection holds a step up for fewer seconds than this."""
_LONG_STEPS_SHARE = 0.15
"""Long steps that take less of the epoch hardly move its rate."""
_FEWEST_WAVES = 13
"""Each worker needs this many batches for a trend: one to start, and three for each quarter."""
_LONG_ENOUGH = f"{_FEWEST_WAVES} batches for each worker"
_COSTLY_RESTART = 0.75
"""Forking workers and making a client in each takes fewer seconds than this."""
_RESTART_SHARE = 0.15
"""A start-up that takes less of each epoch is about as small as the gate's tolerance."""
_SLOW_FIRST_BATCH = 1.0
"""Clients, connections and lazy imports take fewer seconds than this."""
_EXPLAIN_LONG_WAITS = {
    Code.OVERSUBSCRIBED,
    Code.SLOW_SAMPLES,
    Code.RESTART_EACH_EPOCH,
    Code.GARBAGE_COLLECTION,
}
"""These findings explain long waits, so they replace a stall or a straggler."""


class StartUp(NamedTuple):
    """The seconds before an epoch's batches came at their usual pace, had the cores been free."""

    workers: float = 0.0
    first_batch: float = 0.0
    lost: float = 0.0
    """The part of those two times that was not spent on loading later batches ahead."""
    sampling: float = 0.0
    """The part of `first_batch` for which the workers waited for the sampler's first indices."""


class Epoch(Protocol):
    """What these rules read of the meter's record of an epoch."""

    @property
    def figures(self) -> Figures: ...
    @property
    def findings(self) -> Sequence[Finding]: ...
    @property
    def settings(self) -> LoaderSettings: ...
    @property
    def ranks(self) -> Sequence[Rank]: ...
    @property
    def order(self) -> Order | None: ...
    @property
    def request_log(self) -> Sequence[Request]: ...
    @property
    def memory_left(self) -> float | None: ...
    @property
    def has_grown_again(self) -> bool: ...
    @property
    def has_fetches(self) -> bool: ...
    @property
    def may_repeat(self) -> bool: ...
    @property
    def batches(self) -> int: ...
    @property
    def start_up(self) -> StartUp: ...


Rounds = Sequence[Sequence[Epoch]]


def _medians_of_parts(values: Sequence[float], parts: int) -> list[float]:
    cuts = [len(values) * part // parts for part in range(parts + 1)]
    return [statistics.median(values[start:stop]) for start, stop in itertools.pairwise(cuts)]


def _rises(levels: Sequence[float]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(levels)]


def leak_within(sizes: Sequence[float], samples: float, workers: int = 0) -> Finding | None:
    """Report private memory that rose in each quarter of the window. A buffer fills only once."""
    if len(sizes) < QUARTERS:
        return None
    rises = _rises(_medians_of_parts(sizes, QUARTERS))
    is_even = min(rises) >= sum(rises) / 6
    if sum(rises) < max(_LEAK, workers * _LEAK_PER_WORKER) or not is_even:
        return None
    growth = sum(rises) * 4 / 3  # The quarters' middles span three quarters of the window.
    return Finding.of(
        Code.MEMORY_LEAK,
        f"memory rose steadily through the epoch, by {format_size(growth)} "
        f"({format_size(growth / max(samples, 1))} a sample)",
        _FIX_LEAK,
    )


def may_be_cache(rounds: Rounds) -> bool:
    """Return whether memory rose, but only in a loader's first pass, in which a cache fills too."""
    if any(len(epochs) > 1 for epochs in rounds):
        return False
    if any(epoch.has_grown_again or not epoch.figures.complete for (epoch,) in rounds):
        return False
    return Code.MEMORY_LEAK in _findings_of_epochs(rounds)


def fills_buffers(settings: LoaderSettings) -> bool:
    """Return whether the built-in loader fetches whole shards, which looks like a leak at first."""
    return settings.format not in (None, "objects")


def is_short(batches: int, settings: LoaderSettings) -> bool:
    """Return whether an epoch is too short to show a trend in its rate or its memory."""
    return batches < _FEWEST_WAVES * max(settings.workers, 1)


def leak_between(levels: Sequence[float]) -> Finding | None:
    """Report memory that rose with each epoch. It must rise twice, since a cache fills once."""
    rises = _rises(levels)
    later = rises[1:]
    if not later or levels[-1] - levels[0] < _LEAK or sum(later) < _LEAK / 2:
        return None
    usual = statistics.median(rises)
    has_stopped = min(later[-3:]) < usual / 2
    is_one_jump = usual < sum(later) / len(later) / 2
    if has_stopped or is_one_jump:
        return None
    return Finding.of(
        Code.MEMORY_LEAK,
        f"memory rose by {format_size(usual)} an epoch, from {format_size(levels[0])} to "
        f"{format_size(levels[-1])} in {len(levels)} epochs",
        _FIX_LEAK,
    )


def slowing(epochs: Sequence[Figures]) -> Finding | None:
    """Report epochs that get slower throughout, by more than a neighbour took of the cores."""
    if len(epochs) < 3 or min(epoch.seconds for epoch in epochs) < _SHORTEST_EPOCH:
        return None
    rates = [epoch.samples / epoch.seconds for epoch in epochs]
    first, middle, last = _medians_of_parts(rates, 3)
    taken = (epochs[-1].cpu_taken_by_others or 0) - (epochs[0].cpu_taken_by_others or 0)
    falls_throughout = last < 0.97 * middle < 0.94 * first
    if last > _SLOWER * first * (1 - max(0.0, taken)) or not falls_throughout:
        return None
    return Finding.of(
        Code.SLOWING_EPOCHS,
        f"{len(rates)} epochs fell from {format_number(rates[0])} to {format_number(rates[-1])} "
        "samples/s",
        "find what grows from one to the next, such as a list that is searched, or transforms "
        "or threads that are added again",
    )


def long_steps(step_seconds: Sequence[float], epoch_seconds: float) -> Finding | None:
    """Report rare, long steps, which lower the rate and pass for a busy accelerator."""
    if len(step_seconds) < 8:
        return None
    steps = dict(enumerate(step_seconds[1:], start=2))  # The first step may compile.
    usual = statistics.median(steps.values())
    long = {batch: step for batch, step in steps.items() if step > max(_LONG_STEP, 10 * usual)}
    is_rare = 0 < len(long) <= max(1, len(steps) / 10)
    if not is_rare or sum(long.values()) < _LONG_STEPS_SHARE * epoch_seconds:
        return None
    return Finding.of(
        Code.STALL,
        f"the loop's own code took {format_seconds(sum(long.values()))} of a "
        f"{format_seconds(epoch_seconds)} epoch in {len(long)} of its steps, first after batch "
        f"{min(long):,}, where a step takes {format_seconds(usual)}",
        "if that is a checkpoint or a validation, run it in the background or less often",
    )


def restarts(epochs: Sequence[Epoch]) -> Finding | None:
    """Report a start-up that is paid again in the epochs after the first."""
    later = sorted(epochs[1:], key=lambda epoch: epoch.start_up.lost)
    if not later:
        return None
    usual = later[(len(later) - 1) // 2]
    seconds = usual.figures.seconds
    if usual.start_up.lost < max(_COSTLY_RESTART, _RESTART_SHARE * seconds):
        return None
    fix = "do what comes before the first batch once, and not in __iter__ or for each epoch"
    if usual.start_up.sampling > usual.start_up.lost / 2:
        fix = "most of that is the sampler; draw its order in numpy, or a block at a time"
    elif usual.start_up.workers:
        fix = "pass persistent_workers=True, so that the workers and what they have set up are kept"
    return Finding.of(
        Code.RESTART_EACH_EPOCH,
        f"the loader starts up again in every epoch, which takes "
        f"{format_seconds(usual.start_up.lost)} of {format_seconds(seconds)}",
        fix,
    )


def slow_first_batch(epochs: Sequence[Epoch]) -> Finding | None:
    """Report a first batch that takes most of the round, unless the epoch was cut short."""
    first = epochs[0]
    total = sum(epoch.figures.seconds for epoch in epochs)
    if not first.figures.complete or first.start_up.first_batch < max(_SLOW_FIRST_BATCH, total / 2):
        return None
    waited = first.figures.time_to_first_batch
    return long_wait(waited, first.figures.seconds, "for its first batches")


def long_wait(seconds: float, epoch_seconds: float, where: str) -> Finding:
    """Report one long wait for the loader. `where` ends the sentence, as "for batch 3 of 9"."""
    return Finding.of(
        Code.STALL,
        f"the loop waited {format_seconds(seconds)} of a {format_seconds(epoch_seconds)} epoch "
        f"{where}",
        "find what the loader does during the long wait, and shorten it or do it earlier",
    )


def uneven_ranks(batches: Sequence[int]) -> Finding | None:
    if len(set(batches)) < 2:
        return None
    fewest = min(batches)
    most = max(batches)
    return Finding.of(
        Code.UNEVEN_RANKS,
        f"rank {batches.index(most)} got {most:,} batches and rank {batches.index(fewest)} only "
        f"{fewest:,}, so a DistributedDataParallel step would wait for ever",
        "give every rank the same number, by dropping or repeating samples, or train under "
        "model.join()",
    )


def findings_of(rounds: Rounds) -> list[Finding]:
    """Return the first finding of each code, with how often it came, and those across epochs."""
    by_code = _findings_of_epochs(rounds)
    if may_be_cache(rounds):
        del by_code[Code.MEMORY_LEAK]
    first_round = rounds[0]
    orders = [epoch.order for epoch in first_round if epoch.order or _is_full(epoch, first_round)]
    levels = [epoch.memory_left for epochs in rounds for epoch in _full_epochs(epochs)]
    across_epochs = [
        about_orders(orders),
        leak_between([level for level in levels if level]),
        slowing([epoch.figures for epoch in _full_epochs(first_round)]),
        restarts(_full_epochs(first_round)),
        by_code.get(Code.STALL) or slow_first_batch(_full_epochs(first_round)),
    ]
    for finding in across_epochs:
        if finding:
            by_code[finding.code] = finding
    if Code.OVERSUBSCRIBED in by_code:  # Any sample may then wait long for its threads.
        by_code.pop(Code.SLOW_SAMPLES, None)
    if by_code.keys() & _EXPLAIN_LONG_WAITS:
        by_code.pop(Code.STALL, None)
        by_code.pop(Code.STRAGGLER, None)
    return [by_code[code] for code in Code if code in by_code]


def _findings_of_epochs(rounds: Rounds) -> dict[str, Finding]:
    first: dict[str, Finding] = {}
    times: Counter[str] = Counter()
    for epochs in rounds:
        for epoch in epochs:
            # A framework's trial run of two batches is all start-up, which is not a stall.
            findings = [
                finding
                for finding in epoch.findings
                if finding.code != Code.STALL or _is_full(epoch, epochs)
            ]
            times.update({finding.code for finding in findings})
            for finding in findings:
                first.setdefault(finding.code, finding)
    # Memory that has stopped growing by the last epoch of most rounds was a cache.
    last_codes = [{finding.code for finding in epochs[-1].findings} for epochs in rounds]
    if sum(Code.MEMORY_LEAK in codes for codes in last_codes) <= len(rounds) / 2:
        first.pop(Code.MEMORY_LEAK, None)
    total = sum(len(epochs) for epochs in rounds)
    if times[Code.SLOWING_WITHIN_EPOCH] <= total / 2:  # The machine was slow for a while.
        first.pop(Code.SLOWING_WITHIN_EPOCH, None)
    if total == 1:
        return first
    return {
        code: replace(finding, message=f"{finding.message} (in {times[code]} of {total} epochs)")
        for code, finding in first.items()
    }


def _is_full(epoch: Epoch, epochs: Sequence[Epoch]) -> bool:
    """Return False for a framework's short trial run, or an epoch that has only just begun."""
    if epoch.figures.complete:
        return True
    return epoch.figures.samples > max(other.figures.samples for other in epochs) / 2


def _full_epochs(epochs: Sequence[Epoch]) -> list[Epoch]:
    return [epoch for epoch in epochs if _is_full(epoch, epochs)]


_OF_REQUESTS = (
    Code.FAILED_GET,
    Code.HEAD_BEFORE_GET,
    Code.REPEATED_GET,
    Code.SLOW_LISTING,
    Code.READ_AHEAD_WASTE,
    Code.CLIENT_PER_SAMPLE,
)


def blind_spots(rounds: Rounds) -> dict[Code, str]:
    """Return the findings that could not be looked for, each with what it would take."""
    epochs = rounds[0]
    spots = {}
    if len(epochs) < 3:
        spots[Code.SLOWING_EPOCHS] = "epochs=3"
    if len(epochs) < 2:
        spots |= dict.fromkeys((Code.SAME_ORDER, Code.RESTART_EACH_EPOCH), "epochs=2")
    if not epochs[0].ranks or not epochs[0].figures.complete:
        spots[Code.UNEVEN_RANKS] = "whole epochs on several ranks"
    if not any(epoch.has_fetches for epoch in epochs):
        spots[Code.SLOW_SAMPLES] = "a DataLoader"
    if not any(epoch.has_fetches and epoch.settings.workers for epoch in epochs):
        of_workers = (Code.LARGE_DATASET, Code.OVERSUBSCRIBED, Code.COSTLY_HAND_OVER)
        spots |= dict.fromkeys(of_workers, "a DataLoader with workers")
    if is_short(epochs[0].batches, epochs[0].settings):
        spots[Code.SLOWING_WITHIN_EPOCH] = _LONG_ENOUGH
    orders = [epoch.order for epoch in epochs if epoch.order]
    if not orders:
        how = "your own loader with 16 samples, without ordered=True, and key= or a DataLoader"
        spots[Code.NOT_SHUFFLED] = how
        spots[Code.SAME_ORDER] = how
    elif all(order.reads for order in orders):
        spots[Code.NOT_SHUFFLED] = f"objects whose keys ascend; forbid {Code.SAME_ORDER} instead"
    if not epochs[0].request_log:
        spots |= dict.fromkeys(_OF_REQUESTS, "requests to the simulator, or through botocore")
        spots[Code.SHARED_CONNECTION] = "requests through botocore"
    elif all(epoch.may_repeat for epoch in epochs):
        spots[Code.REPEATED_GET] = "whole epochs, of a loader that is not resampled"
    if not any(epoch.has_fetches and epoch.settings.workers > 1 for epoch in epochs):
        spots |= dict.fromkeys((Code.SAME_SEED, Code.IDLE_WORKERS), "a DataLoader with 2 workers")
        if not epochs[0].ranks:
            spots[Code.STRAGGLER] = "a DataLoader with 2 workers, or ranks"
    if sum(len(round_epochs) for round_epochs in rounds) < 3:
        if fills_buffers(epochs[-1].settings):
            spots[Code.MEMORY_LEAK] = "epochs=3"
        elif epochs[-1].figures.seconds < 1 or is_short(epochs[-1].batches, epochs[-1].settings):
            spots[Code.MEMORY_LEAK] = f"an epoch of a second with {_LONG_ENOUGH}, or epochs=3"
    return spots
