"""Finds an epoch's steady rate, or else gives its whole rate. docs/measurement.md has the reasons.

A window leaves time out, and work that was done in that time would be free. So every second
outside the window must be accounted for: it is either shown to be no such work, or charged.

W workers deliver W batches at a time, which is a wave. The stock is the batches that are ready.
"""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

from ..findings.rounds import long_wait
from ..results.result import Finding
from ..results.units import format_seconds
from .read_ahead import EVIDENCE, Prefetch, Service
from .timeline import Timeline, Window, between, gaps, whole_run

_TOLERANCE = 0.03
"""An effect that moves the rate by less than this share is ignored."""
_MOST_OVER = 1.02
_MOST_UNDER = 0.955
"""A steady rate lies within these multiples of every rate that the evidence allows."""
_FEWEST_BATCHES = 4
"""The jitter of a single batch would set the rate of a shorter window."""
_NO_WAIT = 0.0002
"""Any loader takes this many seconds to return a batch."""
_HAND_OVER = 0.005
"""Even a batch that is ready can take this long to come from a worker."""
_HICCUP = 0.2
"""A busy machine makes any loader pause for this many seconds."""
_SCHEDULER_TURN = 0.05
"""A loop that never has a core may see a batch this late, and so open its window late."""
_SHORTEST_STALL = 0.4
"""The tail of S3's latency stays below this."""
_STALL_SHARE = 0.05
"""A wait that takes less of the epoch is not worth a finding."""
_MANY_WAVES = 40
"""Among this many waves, one more or less is within the tolerance."""
_INDEX_SHARE = 0.005
"""Requests for less of the bytes than this are for an index or a manifest, and not for data."""


class OwnWork(NamedTuple):
    """What a loader that times itself knows."""

    rate: float
    """The rate of its workers, first reads included, had they never been held up."""
    first_batch: float
    """The seconds of work that went into its first batch."""


def find_window(
    line: Timeline,
    prefetch: Prefetch,
    served: Service | None = None,
    own: OwnWork | None = None,
    core_wait: float = 0.0,
    is_complete: bool = True,
    shuffle_buffer: int = 0,
) -> Window:
    """Return the steady window, or the whole epoch if it has none.

    `core_wait` is the share of the time for which the pipeline had no core. `shuffle_buffer` is the
    samples of each worker's WebDataset, which reads two for each that it delivers until it is full.
    """
    past_filling = 2 * shuffle_buffer * (prefetch.workers or 1)
    if not is_complete and line.samples < past_filling:
        return _too_short(line, past_filling / max(line.batch_size, 1))
    if line.stride > 1:  # The epoch is so long that no wave or queue matters.
        prefetch = Prefetch(depth=0, is_bounded=prefetch.is_bounded, set_up=prefetch.set_up)
    waves = _Waves(line, prefetch.workers)
    is_stalled = waves.stall(excused=_late_worker(line, prefetch))
    window = whole_run(line) if is_stalled else _steady_window(line, prefetch, waves, served, own)
    finding = waves.stall()
    # Only in a complete epoch are the bytes that were served those of the samples that came.
    may_use_stages = is_complete and not own and not window.steady
    if is_stalled and waves.wait_at_edges >= _SHORTEST_STALL:  # No cycle would hold that wait.
        may_use_stages = False
    if may_use_stages and served and (staged := _slower_stage(line, prefetch, served)):
        window = staged
        if is_stalled:  # The long wait began the second of two cycles.
            finding = None
    shortest = _SCHEDULER_TURN * core_wait / _TOLERANCE
    if window.steady and prefetch.workers and window.seconds < shortest:
        window = _too_short(line, line.batches * max(2, shortest / max(window.seconds, 1e-3)))
    return replace(window, findings=(finding,)) if finding else window


def _settled(window: Window, lowest: float, highest: float) -> Window | None:
    """Return the window at a rate that is near to both bounds, or None if they are far apart."""
    rate = _MOST_OVER * lowest
    return window.slowed_to(rate) if rate >= _MOST_UNDER * highest else None


def _too_short(line: Timeline, batches_needed: float) -> Window:
    """Return the whole epoch, with the number of samples that a steady rate would need."""
    samples = math.ceil(batches_needed) * math.ceil(line.batch_size)
    return replace(whole_run(line), samples_needed=max(samples, line.samples + 1))


# Step 1: find a window that did not use up the stock.


class _Estimate(NamedTuple):
    window: Window | None
    batches_needed: float = 0
    """This is above 0 if the window may have used up batches that were ready before it."""


def _past_the_queue(line: Timeline, prefetch: Prefetch) -> _Estimate:
    """Return a window of whole waves that opens after the first, or once the stock had run out."""
    wave = prefetch.workers or 1
    depth = prefetch.depth
    waits = line.waits()
    last = _last_full_row(line, wave) if line.stride == 1 else len(waits) - 1
    shortest = max(2 * wave, _FEWEST_BATCHES)
    fewest = max(wave + shortest, (depth or 0) + 2 * wave) + 1

    def opening_at(first: int) -> Window | None:
        length = (last - first) // wave * wave
        return between(line, first, first + length) if length >= shortest else None

    window = opening_at(wave)
    if window is None:
        return _Estimate(None, fewest)
    if depth == 0:
        return _Estimate(window)

    # A loop that had to wait has no stock left. Without a known depth, that takes more proof.
    batches = window.samples / max(line.batch_size, 1)
    notable_wait = max(window.waited / 2, 0.02 * window.seconds) / max(batches, 1)
    rows = _starved_rows(line, prefetch, waits[: last + 1], notable_wait)
    if rows and rows[0] == wave and (depth or len(rows) > 1):
        return _Estimate(window)
    starved = opening_at(rows[0]) if rows else None
    if starved and starved.waited > _TOLERANCE * starved.seconds and (depth or len(rows) >= 3):
        most_from_stock = 1 if depth is None else depth / batches + _TOLERANCE
        if starved.rate >= window.rate * (1 - most_from_stock):
            return _Estimate(starved if starved.rate < window.rate else window)

    # The loop was never starved. A longer one would be, if the stock was running down.
    if prefetch.has_backlog and depth:
        drained = _share_from_stock(line, depth, wave, last)
        if drained is None:
            return _Estimate(window, fewest)
        if drained <= _TOLERANCE:
            return _Estimate(window)
        return _Estimate(window, max(fewest, 2 * line.batches, depth / drained + depth + shortest))
    if depth is not None:
        return _Estimate(window, 0 if depth / batches <= _TOLERANCE else depth / _TOLERANCE)
    return _Estimate(window, 2 * line.batches if _ends_starved(rows, waits, window) else 0)


def _last_full_row(line: Timeline, wave: int) -> int:
    """Return the last row before the short batches with which each worker may end."""
    last = len(line.arrived) - 1
    for _ in range(wave):
        if last and line.delivered[last] - line.stepped[last] < line.batch_size:
            last -= 1
    return last


def _starved_rows(
    line: Timeline, prefetch: Prefetch, waits: list[float], notable_wait: float
) -> list[int]:
    """Return the rows whose wait proves that the stock had run out."""
    wave = prefetch.workers or 1
    rows = [row for row in range(wave, len(waits)) if waits[row] >= max(notable_wait, _NO_WAIT)]
    long_rows = {row for row in rows if waits[row] >= _HAND_OVER}
    depth = prefetch.depth
    if not prefetch.has_backlog or not depth:
        return sorted(long_rows) if prefetch.workers else rows

    def is_starved(row: int) -> bool:
        asked_for = min(depth, len(line.arrived) - 1 - row)
        stock = asked_for - line.backlog[row]
        if stock < (wave if row in long_rows else 1):
            return True
        # One worker that is late in every wave holds the loop up, whatever the others have ready.
        return {row, row + wave, row + 2 * wave} <= long_rows

    return [row for row in rows if is_starved(row)]


def _share_from_stock(line: Timeline, depth: int, wave: int, last: int) -> float | None:
    """Return the share of batches that workers did not replace, or None if too few show it."""
    last_request = last - depth  # Later rows ask the workers for nothing more.
    span = (last_request - wave) // wave * wave
    if span == 0:
        span = wave
    row = wave + span
    if span < 0 or row > last_request + 1:
        return None
    backlog = line.backlog[row]
    if row + depth >= len(line.arrived):  # A longer epoch would have asked for another batch.
        backlog += 1
    growth = backlog - line.backlog[wave]
    if backlog <= wave:  # Each batch is ready within a wave, and a growth of one is jitter.
        return growth / span if growth > 1 else 0.0
    # The backlog does not show how much of each worker's current batch was done.
    return (growth + wave) / span


def _ends_starved(rows: list[int], waits: list[float], window: Window) -> bool:
    """Return whether the last few batches, and only they, were waited for."""
    if len(rows) < 2 or rows[-1] < len(waits) - 2:
        return False
    is_unbroken = rows == list(range(rows[0], rows[-1] + 1))
    return is_unbroken and window.waited > _TOLERANCE * window.seconds


# Step 2: account for the time outside the window.


def _steady_window(
    line: Timeline, prefetch: Prefetch, waves: _Waves, served: Service | None, own: OwnWork | None
) -> Window:
    """Return the window if the evidence pins its rate down, or else the whole epoch."""
    window, batches_needed = _past_the_queue(line, prefetch)
    if window is None or not window.samples:
        return _too_short(line, batches_needed)
    idle = _idle_seconds(line, prefetch, served)
    outside = line.seconds - line.samples / window.rate
    is_bounded = _is_bounded(line, prefetch, window, served)
    is_lumpy = waves.burst > _TOLERANCE * window.seconds
    # A map-style dataset may fetch a shard for one index, and serve the next ones from it.
    has_bursts = waves.burst > (max(_HICCUP, 2 * waves.duration) if is_bounded else 0)
    cycles = waves.whole_cycles() if has_bursts and not own else None

    # The epoch's work may take `charged` seconds more than the window's rate implies, and the
    # window may hold `spared` seconds that a long run would not have.
    spared = 0.0
    while_fed = math.inf
    if cycles:
        # The start is one more of the long waits. A few cycles may also have been lucky.
        window = cycles
        error = waves.cycle_error()
        unexplained = 0.0 if is_bounded else waves.waits[0] - idle - waves.longest
        charged = max(0.0, unexplained) + 3 * error * line.samples / window.rate
        spared = error * window.seconds
    elif batches_needed:
        charged = outside - idle
    elif own:
        hidden = max(waves.usual_wait, _bridged_seconds(line, prefetch, window))
        charged = min(outside, own.first_batch - hidden)
    elif is_bounded:
        charged = min(outside, waves.burst) if has_bursts else 0.0
    else:
        charged = outside - _explained_seconds(line, prefetch, window, served, is_lumpy)
        if is_lumpy:
            charged = max(charged, waves.missing_waits(window) * line.samples / window.samples)
        elif served:
            while_fed = _rate_while_fed(line, prefetch, window, served)
        if served:
            stock = _unseen_stock(line, prefetch, window, served)
            for_stock = stock / window.rate * line.samples / window.samples
            charged = max(charged, for_stock, min(outside, served.opening_seconds()))
        spared = max(idle - outside, 0.0)
        if waves.burst > waves.duration / 2:
            spared = max(spared, waves.burst)
    charged = max(charged, 0.0)

    lowest = line.samples / (line.samples / window.rate + charged)
    if own:
        window = window.slowed_to(own.rate)
    highest = window.samples / max(window.seconds - spared, 1e-9)
    if steady := _settled(window.slowed_to(while_fed), min(lowest, while_fed), highest):
        return steady
    if not batches_needed:
        times_longer = (charged + spared) / line.seconds / (_MOST_OVER / _MOST_UNDER - 1)
        batches_needed = line.batches * max(2, times_longer)
    whole = _too_short(line, batches_needed)
    return whole if is_lumpy else whole.slowed_to(window.rate)


def _is_bounded(line: Timeline, prefetch: Prefetch, window: Window, served: Service | None) -> bool:
    """Return whether to believe the loader's depth. It is wrong if the store was further ahead."""
    if not prefetch.is_bounded or not served:
        return prefetch.is_bounded
    in_flight = ((prefetch.depth or 0) + 1) * line.batch_size
    due = line.samples_by(window.start) + in_flight
    # The tenth allows for samples that are larger than the rest.
    return served.share_sent_by(window.start) <= 1.1 * due / line.samples + _TOLERANCE


def _idle_seconds(line: Timeline, prefetch: Prefetch, served: Service | None) -> float:
    """Return the time at the start before the loader worked on any data."""
    idle = prefetch.set_up
    late = _late_worker(line, prefetch)
    if served:
        asked = served.time_asked_for(_INDEX_SHARE) - line.started
        idle = max(idle, asked - served.opening_seconds())
    if served and late:
        came = prefetch.first_arrivals[-1]
        late -= served.busy_seconds(came - late, came)
    return min(line.waited[0], idle) + late


def _late_worker(line: Timeline, prefetch: Prefetch) -> float:
    """Return how long the loop waited for a worker that began long after all the others.

    Workers run the same code, so what only one of them does at its start is no work on data.
    """
    arrivals = prefetch.first_arrivals
    if not 2 <= len(arrivals) == prefetch.workers <= len(line.waited):
        return 0.0
    late = min(arrivals[-1] - arrivals[-2], line.waited[prefetch.workers - 1])
    others = arrivals[-2] - line.started - prefetch.set_up
    # Unless the epoch then went on for longer, the wait may be one that keeps coming back.
    return late if max(_HICCUP, 2 * others) < late < line.seconds / 2 else 0.0


def _bridged_seconds(line: Timeline, prefetch: Prefetch, window: Window) -> float:
    """Return the pause of the workers that the loop would not notice, given the stock it had."""
    depth = prefetch.depth or 0
    row = len(line.arrived) - 2 - depth  # Near the end, workers are asked for nothing more.
    if not prefetch.has_backlog or row < prefetch.workers:
        return 0.0
    stock = depth - max(line.backlog[row - prefetch.workers : row + 1])
    step = (window.seconds - window.waited) / window.samples * line.batch_size
    return max(0.0, stock * step)


def _explained_seconds(
    line: Timeline, prefetch: Prefetch, window: Window, served: Service | None, is_lumpy: bool
) -> float:
    """Return the seconds outside the window in which, provably, none of its work was done."""
    idle = _idle_seconds(line, prefetch, served)
    first_wait = max(0.0, line.waited[0] - idle)
    explained = idle + min(first_wait, _bridged_seconds(line, prefetch, window))
    slow_steps = _slow_first_steps(line, window)
    # Jitter moves the store's lead by a wave. After a slow first step, that could also be stock.
    jitter = 0.0
    if slow_steps < _TOLERANCE * window.seconds:
        jitter = (prefetch.workers or 1) * line.batch_size
    if not served or not _keeps_pace(line, window, served, jitter):
        return explained
    asked_before = served.share_asked_by(window.start)
    if asked_before <= 1 - EVIDENCE:  # What an object costs to open is in the window too.
        if not is_lumpy:
            return line.seconds
    elif asked_before > served.share_asked_by(line.arrived[0]):
        return explained
    return explained + slow_steps + line.wait_at_end


def _slow_first_steps(line: Timeline, window: Window) -> float:
    """Return the seconds by which the steps before the window outlasted as many within it."""
    first_steps = window.start - line.started - line.waited_by(window.start)
    usual = line.samples_by(window.start) * (window.seconds - window.waited) / window.samples
    return max(0.0, first_steps - usual)


def _unseen_stock(line: Timeline, prefetch: Prefetch, window: Window, served: Service) -> float:
    """Return the most samples that a queue which we cannot see had ready when the window opened.

    A slow first step gives it the time to decode all that the store has sent.
    """
    first = bisect.bisect_left(line.arrived, window.start)
    if prefetch.has_backlog or not prefetch.in_background or line.waits()[first] >= _HAND_OVER:
        return 0.0
    sent = served.share_sent_by(window.start) * line.samples - line.delivered[first]
    return min(sent, _slow_first_steps(line, window) * window.rate)


def _rate_while_fed(line: Timeline, prefetch: Prefetch, window: Window, served: Service) -> float:
    """Return the window's rate up to the store's last byte, after which a shuffle buffer drains."""
    wave = prefetch.workers or 1
    first = bisect.bisect_left(line.arrived, window.start)
    last = bisect.bisect_right(line.arrived, min(window.stop, served.time_sent(1))) - 1
    fed = between(line, first, first + max(0, last - first) // wave * wave)
    return fed.rate if fed.samples >= window.samples / 2 else math.inf


def _keeps_pace(line: Timeline, window: Window, served: Service, jitter: float) -> bool:
    """Return whether, until its last byte, the store kept its lead and the loop its rate."""
    stop = min(window.stop, served.time_sent(1))
    leads = [
        served.share_sent_by(when) * line.samples - delivered
        for when, delivered in zip(line.arrived, line.delivered, strict=True)
        if window.start <= when <= stop
    ]
    half = len(leads) // 2
    if half < 2 or served.share_sent_by(window.start) > 1 - EVIDENCE:
        return False
    due = window.rate * (stop - window.start)
    lost_lead = max(leads[:half]) - max(leads[half:])
    lag = due - (len(leads) + 1) * line.batch_size
    return max(2 * lost_lead, leads[0] - leads[-1], lag) <= _TOLERANCE / 2 * due + jitter


class _Waves:
    """An epoch's waits, wave by wave: those that recur, and those that came once.

    Wave 0 ends with the last worker's first batch, and includes the start-up.
    """

    def __init__(self, line: Timeline, workers: int) -> None:
        self._line = line
        self._size = max(workers, 1)
        self._row_waits = line.waits()
        first_rows = range(0, len(self._row_waits), self._size)
        self.waits = [sum(self._row_waits[row : row + self._size]) for row in first_rows]
        self.waits[0] += line.waited[0]
        later = self.waits[1:] or [0.0]
        self.usual_wait = statistics.median(later)
        self.longest = max(later)
        self._ends = line.arrived[self._size - 1 :: self._size]
        self.duration = statistics.median(gaps(self._ends) or [0.0])
        """The usual seconds from the end of one wave to that of the next."""
        middle = (self.usual_wait + self.longest) / 2
        self._long = [wave for wave in range(1, len(self.waits)) if self.waits[wave] > middle]

    @property
    def burst(self) -> float:
        """How far the longest wait after start-up exceeds the usual one."""
        return self.longest - self.usual_wait

    @property
    def wait_at_edges(self) -> float:
        """The longer of the waits for the end, and for the first wave beyond the usual start-up."""
        return max(self._line.wait_at_end, self.waits[0] - 2 * self._line.waited[0])

    def missing_waits(self, window: Window) -> float:
        """Return the seconds of long waits that a late window lacks, if it cuts a cycle short."""
        first = bisect.bisect_left(self._line.arrived, window.start) // self._size
        last = bisect.bisect_left(self._line.arrived, window.stop) // self._size
        inside = [wave for wave in self._long if first < wave <= last]
        if first < 2 or not inside:
            return 0.0
        cycle = max(gaps([first, *inside, last]))
        missing = max(0.0, (last - first) / cycle - len(inside))
        return (self.waits[inside[-1]] - self.usual_wait) * missing

    def whole_cycles(self) -> Window | None:
        """Return the window from the first long wait to the last, if they come at even gaps."""
        cycles = gaps(self._long)
        if len(cycles) < 2 or self.burst < self.duration * max(0.5, len(self.waits) / 100):
            return None
        cycle = max(cycles)
        head = self._long[0]
        tail = len(self.waits) - self._long[-1]
        slack = 1 if sum(cycles) >= _MANY_WAVES else 0
        if min(cycles) < cycle - slack or max(head, tail) > cycle + slack:
            return None
        waits = [self.waits[wave] for wave in self._long]
        half = len(waits) // 2
        drift = abs(statistics.fmean(waits[:half]) - statistics.fmean(waits[-half:]))
        if drift > _TOLERANCE * (statistics.fmean(waits) + cycle * self.duration):
            return None  # The waits were for different amounts of data, or had not settled.
        first = (self._long[0] + 1) * self._size - 1
        last = (self._long[-1] + 1) * self._size - 1
        return between(self._line, first, last) if last < len(self._row_waits) else None

    def cycle_error(self) -> float:
        """Return the standard error of a cycle's length, as a share of it."""
        paces = [
            (self._ends[last] - self._ends[first]) / (last - first)
            for first, last in itertools.pairwise(self._long)
        ]
        return statistics.stdev(paces) / statistics.fmean(paces) / math.sqrt(len(paces))

    def stall(self, excused: float = 0.0) -> Finding | None:
        """Report a long wait that came once or twice, anywhere after the first batch.

        `excused` seconds of the first wave are known to be start-up.
        """
        line = self._line
        waits = list(self.waits)
        start_up = 2 * line.waited[0] + excused  # Workers start one after another.
        waits[0] = max(0.0, waits[0] - start_up)
        waits.append(line.wait_at_end / 2 if self._size > 1 else line.wait_at_end)
        order = sorted(range(len(waits)), key=lambda wave: waits[wave], reverse=True)
        longest = waits[order[0]]
        second = waits[order[1]]
        third = waits[order[2]] if len(order) > 2 else 0.0
        least = max(_SHORTEST_STALL, _STALL_SHARE * line.seconds, self.duration)
        if longest - second >= max(least, second):
            seconds, where = self._wait_in(order[0])
            return long_wait(seconds, self._line.seconds, where)
        # Two that are like the first batch's wait are the loader's rhythm, such as its shards.
        if second - third >= max(least, third) and second > 2 * line.waited[0]:
            seconds, where = self._wait_in(min(order[:2]))
            later, where_later = self._wait_in(max(order[:2]))
            both = f"{where}, and {format_seconds(later)} {where_later}"
            return long_wait(seconds, self._line.seconds, both)
        return None

    def _wait_in(self, wave: int) -> tuple[float, str]:
        """Return the longest wait in a wave, and words for where it fell."""
        line = self._line
        if wave == len(self.waits):
            return line.wait_at_end, "after its last batch, for the loader to end"
        rows = range(wave * self._size, min((wave + 1) * self._size, len(self._row_waits)))
        row = max(rows, key=lambda row: self._row_waits[row])
        return self._row_waits[row], f"for batch {row * line.stride + 1:,} of {line.batches:,}"


# Where no window will do: read a short epoch's rate from its two stages, the store and the loop.
#
# A loader that reads ahead spends much of a short epoch filling its buffers and draining them. A
# long run does neither, and goes at the pace of the slower stage.
#
# Both stages work in cycles, such as a shard for each thread. An epoch begins and ends with a
# cycle, and each cycle has its pause at the start. So of all spans from the epoch's middle to
# either end, the slowest is made of whole cycles, and we need not know where they lie.

_UNEVEN_SHARDS = 0.05
"""A cycle may end this share of the epoch later than it would with shards of one size."""
_SHORTEST_HALF = 0.5
"""Half an epoch must last this many seconds, so that a lucky request's 15 ms are within 3%."""
_SAME_PACE = 0.02
"""A loop that keeps up with the store has its pace to within this share."""
_NEARLY_ALWAYS = 0.8
"""Workers that wait for the store for a smaller share of the time have another limit too."""
_MANY_REQUESTS = 64
"""With fewer requests, a slow first cycle may be the usual one, and the others lucky."""
_MANY_AT_ONCE = 12
"""A worker with more downloads at once may be filling its cache, and then go on more slowly."""
_ROUNDS_TO_FILL = 3
"""LitData asks for 16 shards at once, twice, and only in a third round for one at a time."""


def _slower_stage(line: Timeline, prefetch: Prefetch, served: Service) -> Window | None:
    """Return a window at the pace of the slower stage, if the evidence pins that pace down."""
    stages = _stages_of(line, prefetch.workers or 1, served)
    # Batches that were ready hide the pace of the workers, which lie between the two stages.
    if stages is None or _past_the_queue(line, prefetch).batches_needed:
        return None
    opening = served.opening_seconds() / line.samples
    lowest = 1 / (1 / stages.lowest + opening)
    highest = 1 / (1 / stages.highest + opening)
    # No long run is slower than this epoch was, unless it began with a lead that it could not keep.
    # If the cycles are slower, they held a hiccup, which counts double in half an epoch.
    since_first_request = line.samples / (line.ended - served.times[1])
    if _MOST_OVER * lowest < since_first_request * (1 - stages.lost_lead):
        return None
    at_work = line.samples / (line.seconds - _idle_seconds(line, prefetch, served))
    return _settled(stages.window.slowed_to(highest), lowest, max(highest, at_work))


class _Stages(NamedTuple):
    """What a complete epoch shows of the paces of the store and the loop."""

    window: Window
    """The loop's last whole cycles."""
    lowest: float
    highest: float
    """The long run's rate lies between these two."""
    lost_lead: float
    """The share of the epoch by which the store was further ahead in its first half than later."""


def _stages_of(line: Timeline, wave: int, served: Service) -> _Stages | None:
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
    # If both stages kept one pace to the end, a faster start may have used up the store's lead.
    # If no lead was lost, it was a late hiccup of the machine that held both up.
    if math.isclose(late.rate, store, rel_tol=_SAME_PACE):
        without_lead = early * (1 - lost_lead / EVIDENCE)
        highest = min(highest, max(late.rate, store, without_lead))
    if wave > 1 and lowest > _NEARLY_ALWAYS * while_asked:
        # Workers that wait for the store together may drift apart, and fill each other's pauses.
        never_waiting = late.samples / max(late.seconds - late.waited, 1e-9)
        highest = max(highest, min(never_waiting, served.usual_pace() * line.samples))
    return _Stages(late, lowest, highest, lost_lead)


def _early_rates(line: Timeline, wave: int, rows: list[int]) -> list[float]:
    """Return the loop's rates from its first wave to the wave after each of these rows.

    Unlike the last cycles, the early ones had to share the cores and the GIL with the downloads.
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
