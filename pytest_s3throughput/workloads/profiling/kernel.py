"""Whether each thread of this process is running, and for how long it has. Linux only."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

SWITCH_INTERVAL = 0.0002
"""With Python's own 5 ms, short computing would be charged to the wait that follows it."""
LATE = 0.001
_WOKE = 5e-5
_MOST_FILES = 64
"""Descriptors are the loader's to use up."""


@dataclass
class State:
    """The times are since the thread's previous state."""

    is_running: bool | None = None
    cpu: float = 0.0
    queued: float = 0.0


class Threads:
    def __init__(self) -> None:
        self._cpu: dict[int, float] = {}
        self._queued: dict[int, float] = {}
        self._files: dict[tuple[int, str], int] = {}
        self._looks = 0

    def states(self, threads: Iterable[int], elapsed: float, late: float) -> dict[int, State]:
        """`late` is how long the sampler waited for this look. Ended threads are left out."""
        if sys.platform != "linux":
            return {thread: State() for thread in threads}
        found = {}
        for thread, total in _cpu_of(threads).items():
            # A fork server's worker has a wrong ID until its imports are done.
            cpu = total - self._cpu[thread] if thread in self._cpu else min(total, elapsed)
            self._cpu[thread], found[thread] = total, State(False, max(cpu, 0.0))
        awake = [thread for thread, state in found.items() if state.cpu > _WOKE]
        for thread, state in found.items():
            if thread in awake:  # however busy it was, it may have just begun to wait
                state.is_running = self._read(thread, "stat")[:1] == [b"R"]
            # Native code may have held the GIL while it waited, and have only just been woken.
            may_have_waited = state.is_running and late > LATE and state.cpu < late / 2
            is_due = thread in awake and (may_have_waited or self._looks % 8 == 0)
            if is_due or thread not in self._queued:
                total = int([*self._read(thread, "schedstat"), b"0", b"0"][1]) / 1e9
                state.queued = max(0.0, total - self._queued.get(thread, total))
                self._queued[thread] = total
            if may_have_waited and len(awake) == 1:
                state.is_running = state.cpu + state.queued >= late / 2
        # A thread that waits for the GIL seems asleep, but wakes at each switch interval.
        if awake[1:] and (asleep := _cpu_of(one for one in awake if not found[one].is_running)):
            time.sleep(1.5 * SWITCH_INTERVAL)
            for thread, total in _cpu_of(asleep).items():
                found[thread].is_running = total > asleep[thread]
        self._looks += 1
        return found

    def _read(self, thread: int, name: str) -> list[bytes]:
        """This lets go of the GIL, so that a thread which only waited for it is running again."""
        try:
            if (thread, name) not in self._files:
                if len(self._files) >= _MOST_FILES:
                    self.close()
                self._files[thread, name] = os.open(f"/proc/self/task/{thread}/{name}", os.O_RDONLY)
            return os.pread(self._files[thread, name], 512, 0).rpartition(b")")[2].split()
        except OSError:
            return []

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):  # A worker may close all that it does not know.
                os.close(self._files.popitem()[1])


def _cpu_of(threads: Iterable[int]) -> dict[int, float]:
    """By the kernel's own name for the clock: pthread_getcpuclockid crashes on an ended thread."""
    found = {}
    for thread in threads:
        with contextlib.suppress(OSError):
            found[thread] = time.clock_gettime((~thread << 3) | 6)
    return found
