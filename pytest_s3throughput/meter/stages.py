"""Reads a short epoch's rate from its two stages: the store that sends, and the loop that takes.

A loader that reads ahead spends much of a short epoch filling its buffers and draining them. A long
run does neither, and goes at the pace of the slower stage.

Both stages work in cycles, such as a shard for each thread. An epoch begins and ends with a cycle,
and each cycle has its pause at the start. So of all spans from the epoch's middle to either end,
the slowest is made of whole cycles, and we need not know where they lie.
"""

from __future__ import annotations

import bisect
import math
import statistics
from typing import NamedTuple

from .read_ahead import EVIDENCE, Service
from .timeline import Timeline, Window, between

_UNEVEN_SHARDS = 0.05
"""A cycle may end this share of the epoch later than it would with shards of one size."""
_SHORTEST_HALF = 0.5
"""A lucky request saves 15 ms, which must stay within 3% of half an epoch."""
_SAME_PACE = 0.02
"""A loop that follows the store differs from it by less, though it is a shard behind."""
_NEARLY_ALWAYS = 0.8
"""Workers that ask the store for less of the time are held up by something else as well."""
_MANY_REQUESTS = 64
"""Among fewer, a slow first cycle may be the usual one, and the others lucky."""
_MANY_AT_ONCE = 12
"""A worker with more downloads at once may be filling its cache, and then go on more slowly."""
_ROUNDS_TO_FILL = 3
"""LitData asks for 16 shards at once, twice, and only in a third round for one at a time."""


class Stages(NamedTuple):
    window: Window
    """The loop's last whole cycles."""
    lowest: float
    highest: float
    """The long run's rate lies between these two."""
    lost_lead: float
    """The share of the epoch by which the store was further ahead in its first half than later."""


def stages_of(line: Timeline, wave: int, served: Service) -> Stages | None:
    """Return what a complete epoch shows of its stages, or None if it shows too little."""
    last = len(line.arrived) - 1
    first_cycle = served.share_asked_by(served.time_sent(EVIDENCE))
    middle = max(0.5, first_cycle) + _UNEVEN_SHARDS
    # With one round of requests, a loader that reads ahead is like one that fetches all first.
    if last < 4 * wave or first_cycle > 1 - EVIDENCE:
        return None
    at_once = served.most_share_owed()
    if at_once * served.downloads > _MANY_AT_ONCE * wave and _ROUNDS_TO_FILL * at_once > 1:
        return None
    has_begun_late = served.share_sent_by(line.arrived[wave]) > middle
    has_ended_early = line.samples_by(served.time_sent(1)) < EVIDENCE * line.samples
    if has_begun_late or has_ended_early:  # The stages were hardly seen at work together.
        return None

    rows = [row for row in range(last) if EVIDENCE <= line.delivered[row] / line.samples <= middle]
    store = served.slowest_pace_to_end(EVIDENCE, middle) * line.samples
    if not rows or not store:
        return None
    late = min((between(line, row, last) for row in rows), key=lambda window: window.rate)
    leads = [
        served.share_sent_by(when) - stepped / line.samples
        for when, stepped in zip(line.arrived, line.stepped, strict=True)
    ]
    lost_lead = max(leads) - max(leads[rows[-1] :])
    early = max(min(_early_rates(line, wave, rows)), _rate_between_peaks(line, served, leads))
    lowest = min(early, late.rate, store)
    if line.samples / 2 / lowest < _SHORTEST_HALF:
        return None
    # The store's pauses may have been for the loop, so only its pace while it was asked limits.
    while_asked = line.samples / max(served.busy_seconds(line.started, line.ended), 1e-9)
    highest = min(max(early, late.rate), max(store, while_asked))
    # If both stages kept one pace to the end, a faster start may have lived on the store's lead.
    # If no lead was lost, it was a late hiccup of the machine that held both up.
    if math.isclose(late.rate, store, rel_tol=_SAME_PACE):
        without_lead = early * (1 - lost_lead / EVIDENCE)
        highest = min(highest, max(late.rate, store, without_lead))
    if wave > 1 and lowest > _NEARLY_ALWAYS * while_asked:
        # Workers that wait for the store together may drift apart, and fill each other's pauses.
        never_waiting = late.samples / max(late.seconds - late.waited, 1e-9)
        highest = max(highest, min(never_waiting, served.usual_pace() * line.samples))
    return Stages(late, lowest, highest, lost_lead)


def _early_rates(line: Timeline, wave: int, rows: list[int]) -> list[float]:
    """Return the loop's rates from its first wave to the wave after each of these rows.

    Unlike its last cycles, these had to share the cores and the GIL with the downloads.
    """
    warm_up = 0.0
    if wave == 1:  # The first step, which may compile, then lies inside.
        steps = line.step_seconds()
        warm_up = max(0.0, steps[0] - statistics.median(steps))
    last = len(line.arrived) - 1
    windows = [between(line, wave - 1, min(row + wave, last)) for row in rows]
    return [window.samples / max(window.seconds - warm_up, 1e-9) for window in windows]


def _rate_between_peaks(line: Timeline, served: Service, leads: list[float]) -> float:
    """Return the loop's rate between two moments at which it was furthest behind the store, or 0.

    Those lie whole cycles apart, even if the first cycle is longer than the rest. Ray Data's is,
    since its first tasks share the link until they all end.
    """
    if len(set(served.asked)) < _MANY_REQUESTS:
        return 0.0
    fed = range(bisect.bisect_right(line.arrived, served.time_sent(1)))
    first = max(fed[: len(fed) // 2], key=lambda row: leads[row], default=0)
    later = fed[bisect.bisect_left(line.stepped, line.stepped[first] + EVIDENCE * line.samples) :]
    last = max(later, key=lambda row: leads[row], default=None)
    if last is None or last in (later[0], later[-1]):  # The peak may lie outside those rows.
        return 0.0
    return between(line, first, last).rate
