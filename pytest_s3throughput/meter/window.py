"""Finds an epoch's steady rate, or else gives its whole rate. docs/measurement.md has the reasons.

A window leaves time out, and work that was done in that time would be free. So every second
outside the window must be accounted for: it is either shown to be no such work, or charged.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from .prefetch import Prefetch
from .queueing import TOLERANCE, bridged_seconds, past_the_queue
from .service import Service
from .span import Window, too_short, whole_run
from .timeline import Timeline
from .waves import Waves

_MOST_OVER, _MOST_UNDER = 1.02, 0.955
"""A steady rate lies within these multiples of every rate that the evidence allows."""
_HICCUP = 0.2
"""A busy machine makes any loader pause for this many seconds."""
_TURN = 0.05
"""A loop that never has a core may see a batch this late, and so open its window late."""
_EVIDENCE = 0.25
"""The share of the bytes that the store must have served within the window, to vouch for it."""


class OwnWork(NamedTuple):
    """What a loader that times itself knows."""

    rate: float
    """That of its workers, first reads included, had they never been held up."""
    first_batch: float
    """The seconds of work that went into its first batch."""


def find_window(
    line: Timeline,
    prefetch: Prefetch,
    served: Service | None = None,
    own: OwnWork | None = None,
    core_wait: float = 0.0,
) -> Window:
    """`core_wait` is the share of the time for which the pipeline had no core."""
    if line.stride > 1:  # so long a run that no wave or queue matters
        prefetch = Prefetch(depth=0, is_bounded=prefetch.is_bounded, set_up=prefetch.set_up)
    waves = Waves(line, prefetch.workers)
    if stall := waves.stall():
        return replace(whole_run(line), findings=(stall,))
    window = _steady_window(line, prefetch, waves, served, own)
    shortest = _TURN * core_wait / TOLERANCE
    if window.steady and prefetch.workers and window.seconds < shortest:
        window = too_short(line, line.batches * max(2, shortest / max(window.seconds, 1e-3)))
    return replace(window, findings=(found,)) if (found := waves.slow_start(core_wait)) else window


def _steady_window(
    line: Timeline, prefetch: Prefetch, waves: Waves, served: Service | None, own: OwnWork | None
) -> Window:
    window, batches_needed = past_the_queue(line, prefetch)
    if window is None or not window.samples:
        return too_short(line, batches_needed)
    epoch, idle = line.ended - line.started, _idle_seconds(line, prefetch, served)
    outside = epoch - line.samples / window.rate
    is_bounded = _is_bounded(line, prefetch, window, served)
    is_lumpy = waves.burst > TOLERANCE * window.seconds
    # A map-style dataset may fetch a shard for one index, and serve the next ones from it.
    has_bursts = waves.burst > (max(_HICCUP, 2 * waves.duration) if is_bounded else 0)
    spared = 0.0  # by which the window may be too long, as it may be too short by `charged`
    if has_bursts and not own and (cycles := waves.whole_cycles()):
        # The start is one more of the long waits. A few cycles may also have been lucky.
        window, error = cycles, waves.cycle_error()
        unexplained = 0.0 if is_bounded else waves.waits[0] - idle - waves.longest
        charged = max(0.0, unexplained) + 3 * error * line.samples / window.rate
        spared = error * window.seconds
    elif batches_needed:
        charged = outside - idle
    elif own:
        hidden = max(waves.usual_wait, bridged_seconds(line, prefetch, window))
        charged = min(outside, own.first_batch - hidden)
    elif is_bounded:
        charged = min(outside, waves.burst) * has_bursts
    else:
        charged = outside - _explained(line, prefetch, window, served, is_lumpy)
        if is_lumpy:
            charged = max(charged, waves.unpaid(window) * line.samples / window.samples)
        spared = max(idle - outside, waves.burst * (waves.burst > waves.duration / 2), 0.0)

    lowest = line.samples / (line.samples / window.rate + max(charged, 0.0))
    window = window.slowed_to(own.rate) if own else window
    if _MOST_OVER * lowest >= _MOST_UNDER * window.samples / max(window.seconds - spared, 1e-9):
        return window.slowed_to(_MOST_OVER * lowest)
    longer = (max(charged, 0.0) + spared) / epoch / (_MOST_OVER / _MOST_UNDER - 1)
    short = too_short(line, batches_needed or line.batches * max(2, longer))
    return short if is_lumpy else short.slowed_to(window.rate)


def _is_bounded(line: Timeline, prefetch: Prefetch, window: Window, served: Service | None) -> bool:
    """Whether the loader's known depth is believed: not if the store was further ahead."""
    if not prefetch.is_bounded or not served:
        return prefetch.is_bounded
    in_flight = ((prefetch.depth or 0) + 1) * line.delivered[0]
    due = line.samples_by(window.start) + in_flight
    return served.share_by(served.sent, window.start) <= 1.1 * due / line.samples + TOLERANCE


def _idle_seconds(line: Timeline, prefetch: Prefetch, served: Service | None) -> float:
    """At the start, before anything but an index or the like was asked of the store."""
    asked = served.time_of(served.asked, 0.005) - line.started if served else 0.0
    return min(line.waited[0], max(prefetch.set_up, asked))


def _explained(
    line: Timeline, prefetch: Prefetch, window: Window, served: Service | None, is_lumpy: bool
) -> float:
    """The seconds outside the window that are shown to be no work for it."""
    idle = _idle_seconds(line, prefetch, served)
    explained = idle + min(line.waited[0] - idle, bridged_seconds(line, prefetch, window))
    steps = window.start - line.started - line.waited_by(window.start)
    usual = line.samples_by(window.start) * (window.seconds - window.waited) / window.samples
    slow_steps = max(0.0, steps - usual)
    # Jitter moves the lead by a wave. After a slow first step, that could also be stock.
    jitter = (prefetch.workers or 1) * line.delivered[0] * (slow_steps < TOLERANCE * window.seconds)
    if not served or not _keeps_pace(line, window, served, jitter):
        return explained
    asked_before = served.share_by(served.asked, window.start)
    if asked_before <= 1 - _EVIDENCE:  # what an object costs to open is in the window too
        if not is_lumpy:
            return line.ended - line.started
    elif asked_before > served.share_by(served.asked, line.arrived[0]):
        return explained
    return explained + slow_steps + line.wait_at_end


def _keeps_pace(line: Timeline, window: Window, served: Service, jitter: float) -> bool:
    """Whether, until its last byte, the store kept its lead and the loop the window's rate."""
    stop = min(window.stop, served.time_of(served.sent, 1))
    leads = [
        served.share_by(served.sent, when) * line.samples - delivered
        for when, delivered in zip(line.arrived, line.delivered, strict=True)
        if window.start <= when <= stop
    ]
    half, due = len(leads) // 2, window.rate * (stop - window.start)
    if half < 2 or served.share_by(served.sent, window.start) > 1 - _EVIDENCE:
        return False
    lost_lead = max(leads[:half]) - max(leads[half:])
    lag = due - (len(leads) + 1) * line.delivered[0]
    return max(2 * lost_lead, leads[0] - leads[-1], lag) <= TOLERANCE / 2 * due + jitter
