"""Probes, and the thread that reads them within a budget of CPU time."""

from __future__ import annotations

import bisect
import threading
import time
from collections.abc import Callable, Iterable

_MAX_READINGS = 4096


class Track:
    """One quantity over time. When it is full, it keeps the higher of each pair of readings."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.values: list[float] = []

    def add(self, when: float, value: float) -> None:
        if len(self.times) == _MAX_READINGS:
            for at in range(_MAX_READINGS - 3, 0, -2):
                lower = at if self.values[at] <= self.values[at + 1] else at + 1
                del self.times[lower], self.values[lower]
        self.times.append(when)
        self.values.append(value)

    def at(self, when: float) -> float:
        after = bisect.bisect_left(self.times, when)
        if after in (0, len(self.times)):
            return self.values[min(after, len(self.times) - 1)]
        share = (when - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        return self.values[after - 1] + share * (self.values[after] - self.values[after - 1])

    def rate(self, start: float, stop: float) -> float | None:
        """For a running total."""
        if len(self.times) < 2 or stop <= start:
            return None
        return (self.at(stop) - self.at(start)) / (stop - start)

    def within(self, start: float, stop: float) -> list[float]:
        first, last = bisect.bisect_left(self.times, start), bisect.bisect_right(self.times, stop)
        return self.values[first:last]


class Probe:
    interval = 0.2
    """The shortest time between readings."""
    budget = 0.002
    """The share of one core that readings may cost. Dear ones are taken less often."""

    def read(self, now: float) -> None:
        raise NotImplementedError

    def reconsider(self) -> None:
        """The pipeline's processes have just changed."""


class Sampler:
    def __init__(self, probes: Iterable[Probe], clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due = dict.fromkeys(probes, 0.0)
        self._lock = threading.RLock()  # the garbage collector may end a loop inside a reading
        self._wake = threading.Event()
        self._stopping = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="s3throughput-probes", daemon=True)

    def start(self) -> None:
        self.read_all()
        self._thread.start()

    def add(self, probe: Probe) -> None:
        self._due = self._due | {probe: 0.0}

    def read_soon(self) -> None:
        self._wake.set()

    def read_all(self) -> None:
        if self._error:
            raise self._error
        for probe in self._due:
            probe.reconsider()
            self._read(probe)

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)

    def _read(self, probe: Probe) -> None:
        with self._lock:
            began = time.thread_time()
            probe.read(self._clock())
            cost = time.thread_time() - began
        self._due[probe] = time.monotonic() + max(probe.interval, cost / probe.budget)

    def _run(self) -> None:
        try:
            while True:
                pause = min(self._due.values(), default=time.monotonic() + 1) - time.monotonic()
                woken = self._wake.wait(max(pause, 0.05))
                self._wake.clear()
                if self._stopping:
                    return
                if woken:
                    self.read_all()
                for probe, due in list(self._due.items()):
                    if due <= time.monotonic():
                        self._read(probe)
        except Exception as error:  # raised where the test can see it
            self._error = error
