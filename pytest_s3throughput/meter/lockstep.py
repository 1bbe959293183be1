"""The time that ranks lose in their steps while they wait for a peer that has no batch yet."""

from __future__ import annotations

import bisect
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from .span import Window
from .timeline import Timeline


class Steps(NamedTuple):
    """One rank's seconds for each batch of an epoch, or for the first ones of a very long epoch."""

    waits: Sequence[float]
    durations: Sequence[float]
    window: range
    """The batches that arrived in the window of the epoch's figures."""


def steps_of(line: Timeline, window: Window) -> Steps:
    arrived, waited = line.first_rows()
    waits = array("f")
    durations = array("f")
    for batch, arrival in enumerate(arrived):
        waits.append(waited[batch] - (waited[batch - 1] if batch else 0.0))
        if batch + 1 < len(arrived):
            next_wait = waited[batch + 1] - waited[batch]
            durations.append(arrived[batch + 1] - next_wait - arrival)
    if len(arrived) == line.batches:
        durations.append(max(0.0, line.ended - line.wait_at_end - arrived[-1]))
    first = bisect.bisect_right(arrived, window.start) if window.steady else 0
    return Steps(waits, durations, range(first, bisect.bisect_right(arrived, window.stop)))


def shares_lost_to_peers(ranks: Sequence[Steps], whole_epoch: bool) -> list[float]:
    """Return the share of its time for which each rank's steps waited for another's loader.

    A step cannot end before the rank with the longest wait has its batch. Ranks that do not meet
    in each step, as in validation or while they accumulate gradients, lose less. So no more is
    charged than the time by which a rank's steps outlasted the shortest of the same number.
    """
    longest_waits = [max(waits) for waits in zip(*(rank.waits for rank in ranks), strict=False)]
    shortest = [min(times) for times in zip(*(rank.durations for rank in ranks), strict=False)]
    shares = []
    for rank in ranks:
        behind = outlasted = seconds = 0.0
        for batch in range(len(shortest)):
            if whole_epoch or batch in rank.window:
                behind += longest_waits[batch] - rank.waits[batch]
                outlasted += rank.durations[batch] - shortest[batch]
                seconds += rank.waits[batch] + rank.durations[batch]
        shares.append(min(behind, outlasted) / seconds if seconds else 0.0)
    return shares
