"""An epoch's waits, wave by wave: those that recur, and those that came once."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics

from ..model.labels import Code
from ..model.result import Finding
from ..model.units import format_seconds
from .queueing import TOLERANCE
from .span import Window, between
from .timeline import Timeline

_SHORTEST_STALL = 0.4
"""The tail of S3's latency stays below this."""
_STALL_SHARE = 0.05
_MANY_WAVES = 40
"""From here on, one wave more or less is within the tolerance."""


class Waves:
    """W workers deliver W batches at a time. Wave 0 ends with the last worker's first batch."""

    def __init__(self, line: Timeline, workers: int) -> None:
        self._line, self._period = line, max(workers, 1)
        self._row_waits = line.waits()
        rows = range(0, len(self._row_waits), self._period)
        self.waits = [sum(self._row_waits[row : row + self._period]) for row in rows]
        self.waits[0] += line.waited[0]
        later = self.waits[1:] or [0.0]
        self.usual_wait, self.longest = statistics.median(later), max(later)
        ends = line.arrived[self._period - 1 :: self._period]
        self.duration = statistics.median([b - a for a, b in itertools.pairwise(ends)] or [0.0])
        middle = (self.usual_wait + self.longest) / 2
        self.long = [wave for wave, wait in enumerate(self.waits) if wave and wait > middle]

    @property
    def burst(self) -> float:
        """How far the longest wait after start-up exceeds the usual one."""
        return self.longest - self.usual_wait

    def unpaid(self, window: Window) -> float:
        """The seconds of long waits that a late window lacks, if it spans no whole cycles."""
        first, last = (
            bisect.bisect_left(self._line.arrived, when) // self._period
            for when in (window.start, window.stop)
        )
        inside = [wave for wave in self.long if first < wave <= last]
        if first < 2 or not inside:
            return 0.0
        cycle = max(after - before for before, after in itertools.pairwise([first, *inside, last]))
        missing = max(0.0, (last - first) / cycle - len(inside))
        return (self.waits[inside[-1]] - self.usual_wait) * missing

    def whole_cycles(self) -> Window | None:
        """From the first long wait to the last, if they come like clockwork from end to end."""
        gaps = [after - before for before, after in itertools.pairwise(self.long)]
        if len(gaps) < 2 or self.burst < self.duration * max(0.5, len(self.waits) / 100):
            return None
        gap, tail = max(gaps), len(self.waits) - self.long[-1]
        slack = int(sum(gaps) >= _MANY_WAVES)
        if min(gaps) < gap - slack or max(self.long[0], tail) > gap + slack:
            return None
        waits = [self.waits[wave] for wave in self.long]
        half = len(waits) // 2
        drift = abs(statistics.fmean(waits[:half]) - statistics.fmean(waits[-half:]))
        if drift > TOLERANCE * (statistics.fmean(waits) + gap * self.duration):
            return None  # the waits were for different amounts of data, or had not settled
        first, last = ((wave + 1) * self._period - 1 for wave in (self.long[0], self.long[-1]))
        return between(self._line, first, last) if last < len(self._row_waits) else None

    def cycle_error(self) -> float:
        """The standard error of a cycle's length, as a share of it."""
        ends = [self._line.arrived[(wave + 1) * self._period - 1] for wave in self.long]
        pairs = zip(itertools.pairwise(ends), itertools.pairwise(self.long), strict=True)
        paces = [(stop - start) / (last - first) for (start, stop), (first, last) in pairs]
        return statistics.stdev(paces) / statistics.fmean(paces) / math.sqrt(len(paces))

    def stall(self) -> Finding | None:
        """A long wait that came once or twice, anywhere after the first batch."""
        line, waits = self._line, list(self.waits)
        waits[0] = max(0.0, waits[0] - 2 * line.waited[0])  # workers start one after another
        waits.append(line.wait_at_end / 2 if self._period > 1 else line.wait_at_end)
        order = sorted(range(len(waits)), key=waits.__getitem__, reverse=True)
        longest, second, third = [*(waits[wave] for wave in order[:3]), 0.0][:3]
        least = max(_SHORTEST_STALL, _STALL_SHARE * (line.ended - line.started), self.duration)
        if longest - second >= max(least, second):
            return self._finding(*self._wait_in(order[0]))
        # Two that are like the first batch's wait are the loader's rhythm, such as its shards.
        if second - third >= max(least, third) and second > 2 * line.waited[0]:
            (seconds, where), (later, where_later) = map(self._wait_in, sorted(order[:2]))
            return self._finding(seconds, f"{where}, and {format_seconds(later)} {where_later}")
        return None

    def _wait_in(self, wave: int) -> tuple[float, str]:
        line = self._line
        if wave == len(self.waits):
            return line.wait_at_end, "after its last batch, for the loader to end"
        rows = range(wave * self._period, min((wave + 1) * self._period, len(self._row_waits)))
        row = max(rows, key=self._row_waits.__getitem__)
        return self._row_waits[row], f"for batch {row * line.stride + 1:,} of {line.batches:,}"

    def slow_start(self, core_wait: float) -> Finding | None:
        """A start-up that takes most of the epoch, and would take a second on free cores."""
        line, seconds = self._line, self.waits[0] - max(self.duration, self.longest)
        if seconds * (1 - core_wait) < 1 or seconds < (line.ended - line.started) / 2:
            return None
        return self._finding(self.waits[0], "for its first batches")

    def _finding(self, seconds: float, where: str) -> Finding:
        epoch = format_seconds(self._line.ended - self._line.started)
        message = f"the loop waited {format_seconds(seconds)} of a {epoch} epoch {where}"
        fix = "find what the loader does during the long wait, and shorten it or do it earlier"
        return Finding.of(Code.STALL, message, fix)
