"""Asks Linux whether each thread of this process is running, and for how long it has."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

SWITCH_INTERVAL = 0.0002
"""With Python's own switch interval of 5 ms, short computing would be charged to the next wait."""
PATIENCE = 1.5 * SWITCH_INTERVAL
"""A thread that waits for the GIL wakes and asks for it this often, given the kernel's delays."""
LATE = 0.001
"""A tick that is this late was held up by native code, since this is five switch intervals."""
_LEAST_CPU_WHEN_AWAKE = 5e-5
"""A thread that has used less since the last look has done no more than wake and sleep again."""
_LEAST_SHARE_WHEN_AWAKE = 0.005
"""A thread with a smaller share of a core is hardly ever found running, and asking is costly."""
_MOST_FILES = 64
"""The most files of /proc that stay open, so that the loader does not run out of descriptors."""
_MOST_LAPS = 256
"""These reach back over 100 ms, which is longer than a look takes beside many busy threads."""
_FILE_BYTES = 512
"""The fields that we need are well within the start of their files."""
_SECONDS_BETWEEN_QUEUE_READINGS = 0.08
"""The time in the run queue is a total, so it need not be read at each look."""


class Clocks(NamedTuple):
    """The CPU clocks of some threads at one moment."""

    at: float
    cpu: dict[int, float]
    """The seconds of each thread that had not ended, by its native ID. Only Linux tells them."""

    @classmethod
    def read(cls, threads: Iterable[int]) -> Clocks:
        at = time.monotonic()
        cpu = {}
        for thread in threads if sys.platform == "linux" else ():
            # This is Linux's ID of the clock. pthread_getcpuclockid crashes on an ended thread.
            clock = (~thread << 3) | 6
            with contextlib.suppress(OSError):
                cpu[thread] = time.clock_gettime(clock)
        return cls(at, cpu)

    def since(self, earlier: Clocks) -> dict[int, float]:
        """Return the CPU seconds that each thread has used since an earlier reading."""
        used = {}
        for thread, total in self.cpu.items():
            if thread in earlier.cpu:
                used[thread] = max(total - earlier.cpu[thread], 0.0)
            else:  # A fork server's worker has a wrong ID until its imports are done.
                used[thread] = min(total, self.at - earlier.at)
        return used

    def still_since(self, earlier: Clocks) -> set[int]:
        """Return the threads that have not run at all since an earlier reading."""
        return {thread for thread, total in self.cpu.items() if total == earlier.cpu.get(thread)}


@dataclass
class State:
    """What the kernel says of a thread. The times are since its previous state."""

    is_running: bool | None = None
    cpu: float = 0.0
    queued: float = 0.0
    share: float = 1.0
    """Its part of the moment before the look. Threads that take turns share that moment out."""
    may_have_slept: bool = False
    """Whether it ran only well after the look. It lacked a core until then, or was still asleep."""


class Threads:
    """Reads the threads' clocks, and their files in /proc. Several looks may use it at once."""

    def __init__(self, start: Clocks) -> None:
        self._laps = deque([start], maxlen=_MOST_LAPS)
        self._queued: dict[int, float] = {}
        self._files: dict[str, int] = {}
        self._may_be_running: set[int] = set()
        self._queue_due = 0.0

    def end_lap(self, threads: Iterable[int]) -> tuple[Clocks, Clocks]:
        """Read the clocks, and return them as they were at the start of the lap and at its end."""
        last_lap = self._laps[-1]
        now = Clocks.read(threads)
        self._laps.append(now)
        return last_lap, now

    def states(
        self, last_look: Clocks, last_lap: Clocks, now: Clocks, late: float
    ) -> dict[int, State]:
        """Return the state of each thread, for a look that came `late` seconds after its tick."""
        elapsed = now.at - last_look.at
        states = {thread: State(False, cpu) for thread, cpu in now.since(last_look).items()}
        # A thread that was running and has had no CPU since may still be waiting for a core.
        least_cpu = max(_LEAST_CPU_WHEN_AWAKE, _LEAST_SHARE_WHEN_AWAKE * elapsed)
        awake = [
            thread
            for thread, state in states.items()
            if state.cpu > least_cpu or thread in self._may_be_running
        ]
        self._may_be_running.update(awake)  # The next look may begin before this one knows.
        is_queue_due = now.at >= self._queue_due
        if is_queue_due:
            self._queue_due = now.at + _SECONDS_BETWEEN_QUEUE_READINGS
        running = self._running_among(awake, now)
        for thread in running & self._still_after(now):
            states[thread].may_have_slept = True
        for thread, state in states.items():
            # Native code may have held the GIL while it waited, and have only just been woken.
            may_have_waited = (
                awake == [thread] and thread in running and late > LATE and state.cpu < late / 2
            )
            if may_have_waited or (thread in awake and is_queue_due) or thread not in self._queued:
                state.queued = self._queued_since_last(thread, elapsed)
            if may_have_waited and state.cpu + state.queued < late / 2:
                running.remove(thread)
            state.is_running = thread in running
        if len(running) > 1:
            for thread, share in shares(running, last_lap, now).items():
                states[thread].share = share
        self._may_be_running.difference_update(awake)
        self._may_be_running.update(running)
        return states

    def _running_among(self, awake: list[int], look: Clocks) -> set[int]:
        """Return the threads that ran at a look, or lacked only the GIL or a core.

        However busy a thread has been, it may have just begun to wait.
        """
        if len(awake) < 2:  # Only we can have kept it from the GIL, and reading lets go of that.
            return set(filter(self._is_runnable, awake))

        # A thread that waits for the GIL seems asleep, but it wakes to ask for it.
        time.sleep(PATIENCE)
        still = Clocks.read(awake).still_since(look)
        asleep = [thread for thread in still if not self._is_runnable(thread)]
        # One that lacked a core may have had it, and finished its work, while we read the files.
        return set(awake) - Clocks.read(asleep).still_since(look)

    def _still_after(self, look: Clocks) -> set[int]:
        """Return the threads that had not run again by the time that a waiter for the GIL would."""
        later = [lap for lap in self._laps.copy() if lap.at >= look.at + PATIENCE]
        return later[0].still_since(look) if later else set()

    def _is_runnable(self, thread: int) -> bool:
        return self._read(thread, "stat")[:1] == [b"R"]

    def _queued_since_last(self, thread: int, elapsed: float) -> float:
        """Return the seconds for which the thread has waited for a core since the last call."""
        fields = self._read(thread, "schedstat")
        total = int(fields[1]) / 1e9 if len(fields) > 1 else 0.0
        before = self._queued.get(thread, max(total - elapsed, 0.0))
        self._queued[thread] = max(total, before)  # Another look may have overtaken this one.
        return self._queued[thread] - before

    def _read(self, thread: int, name: str) -> list[bytes]:
        """Return the fields of a file in /proc.

        This lets go of the GIL, so that a thread which only waited for it is running again.
        """
        path = f"/proc/self/task/{thread}/{name}"
        try:
            if path in self._files:
                text = os.pread(self._files[path], _FILE_BYTES, 0)
            else:
                text = self._read_anew(path)
        except OSError:  # The thread has ended, or a worker has closed all that it does not know.
            return []
        return text.rpartition(b")")[2].split()

    def _read_anew(self, path: str) -> bytes:
        """Open a file and read it. It stays open if there is room, and no other look was first."""
        file = os.open(path, os.O_RDONLY)
        is_kept = len(self._files) < _MOST_FILES and self._files.setdefault(path, file) == file
        try:
            return os.pread(file, _FILE_BYTES, 0)
        finally:
            if not is_kept:
                os.close(file)

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):
                os.close(self._files.popitem()[1])


def shares(running: Collection[int], last_lap: Clocks, now: Clocks) -> dict[int, float]:
    """Return each running thread's part of the moment before a look.

    Most of them only wait for the GIL or a core, wherever they last woke up. The CPU time that they
    had before the last lap was spent on lines that they have left.
    """
    used = now.since(last_lap)
    # Native code that has let go of the GIL runs beside the rest, and has the whole lap too.
    whole = min(sum(used[thread] for thread in running), now.at - last_lap.at)
    return {thread: min(used[thread] / whole, 1.0) if whole > 0 else 0.0 for thread in running}
