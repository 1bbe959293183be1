"""Probes, and the thread that reads them within a budget of CPU time."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import functools
import os
import random
import re
import shutil
import sys
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..results.traffic import Traffic
from ..runtime import limits
from .processes import PROCESS_IS_GONE
from .processes import ProcessTree as ProcessTree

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


# CPU, memory and requests of the whole pipeline: this process, its workers and mount daemons.


class CpuProbe(Probe):
    """Also keeps the tree's members up to date for the other probes."""

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self.seconds = Track()

    def read(self, now: float) -> None:
        self._tree.read()
        self.seconds.add(now, self._tree.pipeline_seconds)


def shared_memory() -> tuple[int, int] | None:
    """The used and the total bytes of /dev/shm."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return usage.used, usage.total


class ProportionalMemory(Probe):
    """Counts shared pages once, which takes the kernel milliseconds for each process."""

    interval = 1.0

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self.marks: dict[int, tuple[int, int]] = {}
        """By PID: the proportional size, and the private size at that moment."""

    def read(self, now: float) -> None:
        marks = {}
        for process in self._tree.members:
            with contextlib.suppress(*PROCESS_IS_GONE):
                marks[process.pid] = _proportional_size(process), _private_size(process)
        self.marks = marks


class MemoryProbe(Probe):
    """The last proportional reading, plus what each process has allocated since."""

    budget = 0.0015

    def __init__(self, tree: ProcessTree, exact: ProportionalMemory) -> None:
        self._tree, self._exact = tree, exact
        # Queued batches lie in /dev/shm and are mapped by no process. One rank counts for all.
        self._shared_before = None if int(os.environ.get("LOCAL_RANK", 0)) else shared_memory()
        self.size, self.unshared = Track(), Track()

    def read(self, now: float) -> None:
        total = 0
        for process in self._tree.members:
            if mark := self._exact.marks.get(process.pid):
                with contextlib.suppress(*PROCESS_IS_GONE):
                    total += max(0, mark[0] + _private_size(process) - mark[1])
        self.unshared.add(now, total)
        if self._shared_before and (shared := shared_memory()):
            total += max(0, shared[0] - self._shared_before[0])
        self.size.add(now, total)


def _private_size(process: psutil.Process) -> int:
    sizes = process.memory_info()
    return int(sizes.rss - getattr(sizes, "shared", 0))


def _proportional_size(process: psutil.Process) -> int:
    if sys.platform == "darwin":
        return _footprint(process)
    if not os.path.exists("/proc/self/smaps_rollup"):
        sizes = process.memory_full_info()
        return int(getattr(sizes, "pss", sizes.uss))
    with open(f"/proc/{process.pid}/smaps_rollup") as file:
        fields = dict(line.split()[:2] for line in file)
    return 1024 * (int(fields.get("Pss:", 0)) - int(fields.get("Pss_Shmem:", 0)))


class _Usage(ctypes.Structure):
    """The `rusage_info_v0` of macOS."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("earlier_fields", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("later_fields", ctypes.c_uint64 * 2),
    )


@functools.cache
def _system_library() -> Any:
    return ctypes.CDLL(None)


def _footprint(process: psutil.Process) -> int:
    """Return the size that Activity Monitor shows on macOS, or else the resident size.

    psutil's `memory_full_info` needs root there for any other process, and can block for ever.
    """
    usage = _Usage()
    version = 0
    if _system_library().proc_pid_rusage(process.pid, version, ctypes.byref(usage)):
        return int(process.memory_info().rss)
    return int(usage.phys_footprint)


class TrafficProbe(Probe):
    interval = 0.5
    budget = 0.001

    def __init__(self, count: Callable[[], Traffic | None]) -> None:
        self._count = count
        self.requests, self.bytes = Track(), Track()

    def read(self, now: float) -> None:
        if traffic := self._count():
            self.requests.add(now, traffic.requests.total())
            self.bytes.add(now, traffic.bytes_fetched)


# Who else uses our cores, and for how long our processes wait for one. Linux only.


@dataclass(frozen=True)
class Contention:
    """Running totals, in seconds. A track stays empty where the system does not tell."""

    own: Track = field(default_factory=Track)
    """The CPU time of the pipeline and of our servers."""
    taken: Track = field(default_factory=Track)
    """Anyone's time on our cores, less what the cores beyond our quota could hold."""
    in_quota: Track = field(default_factory=Track)
    """The CPU time of all that share our quota."""
    waited: Track = field(default_factory=Track)
    """For a core, by whichever of our processes waited most between two readings."""


class _Cores(NamedTuple):
    busy: float
    stolen: float
    spare: float


class _Thread(NamedTuple):
    ran: float
    queued: float


class ContentionProbe(Probe):
    budget = 0.001

    def __init__(
        self,
        tree: ProcessTree,
        servers: Callable[[], Collection[int]],
        cores: float,
        root: Path = Path("/"),
    ) -> None:
        self._tree, self._servers, self._cores, self._root = tree, servers, cores, root
        self._quota_group = limits.quota_group(root)
        self._last: tuple[float, _Cores] | None = None
        self._threads: dict[int, dict[str, _Thread]] = {}
        self._waited = self._pace = 0.0
        self.seen = Contention()

    def read(self, now: float) -> None:
        if not (cores := _read_cores(self._root, self._cores)):
            return
        seen, own, threads = self.seen, 0.0, {}
        members = {member.pid: member for member in self._tree.members}
        for pid in {*members, *self._servers()}:
            with contextlib.suppress(psutil.Error, OSError):
                process = members.get(pid) or psutil.Process(pid)
                own += sum(process.cpu_times()[:4])  # with its ended children's
                threads[pid] = _read_threads(self._root, pid)
        seen.own.add(now, max([own, *seen.own.values[-1:]]))
        seen.taken.add(now, cores.busy + cores.stolen - cores.spare)
        if self._quota_group and (used := limits.cpu_used(self._quota_group)) is not None:
            seen.in_quota.add(now, used)
        if any(one.ran for own_threads in threads.values() for one in own_threads.values()):
            self._waited += self._wait_since_last(now, cores, threads)
            seen.waited.add(now, self._waited)
        self._last, self._threads = (now, cores), threads

    def _wait_since_last(
        self, now: float, cores: _Cores, threads: dict[int, dict[str, _Thread]]
    ) -> float:
        if not self._last:
            return 0.0
        then, earlier = self._last
        # A hypervisor takes its share while a thread seems to run, so no queue shows that.
        steal = (cores.stolen - earlier.stolen) / max(cores.busy - earlier.busy, 0.01)

        def wait_of(pid: int) -> float:
            known, total = self._threads.get(pid, {}), 0.0
            for name, one in threads[pid].items():
                was = known.get(name, _Thread(0, 0))
                total += max(0.0, one.queued - was.queued + (one.ran - was.ran) * steal)
            return total

        wait, likely = max(map(wait_of, threads)), self._pace * (now - then)
        if now - then >= self.interval / 2:
            self._pace = min(1.0, wait / (now - then))
        # A thread that has ended took its last count with it.
        ended = any(old.keys() - threads.get(pid, {}).keys() for pid, old in self._threads.items())
        return max(wait, likely) if ended else wait


def _read_cores(root: Path, usable: float) -> _Cores | None:
    try:
        lines = (root / "proc/stat").read_text().partition("\nintr")[0].splitlines()
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    except (OSError, AttributeError):
        return None
    rows = [[*map(int, row[1:9])] for row in map(str.split, lines) if row[0] in ours and row[8:]]
    if not any(map(any, rows)):  # a sandbox may give only zeros
        return None
    tick = 1 / os.sysconf("SC_CLK_TCK")
    user, nice, system, idle, io, irq, soft, stolen = (
        sum(column) * tick for column in zip(*rows, strict=True)
    )
    busy = user + nice + system + irq + soft
    return _Cores(busy, stolen, (busy + stolen + idle + io) * max(0.0, 1 - usable / len(rows)))


def _read_threads(root: Path, pid: int) -> dict[str, _Thread]:
    folder, found = f"{root}/proc/{pid}/task", {}
    for name in os.listdir(folder):
        with (
            contextlib.suppress(OSError, ValueError),
            open(f"{folder}/{name}/schedstat", "rb") as f,
        ):
            ran, queued, _ = f.read().split()
            found[name] = _Thread(int(ran) / 1e9, int(queued) / 1e9)
    return found


# This process's peak of memory over a span, which no sampling would catch.


def memory_in_use() -> int:
    """After giving back what is free, which the allocator would reuse unseen."""
    with contextlib.suppress(OSError, AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return int(psutil.Process().memory_info().rss)


class Peak:
    def __init__(self) -> None:
        self.before = memory_in_use()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets the kernel's high-water mark
            self._is_reset = True
        except OSError:
            self._is_reset = False

    def rise(self) -> int:
        """0 where the system does not say."""
        status = Path("/proc/self/status").read_text() if self._is_reset else ""
        found = re.search(r"VmHWM:\s*(\d+)", status)
        return max(0, int(found[1]) * 1024 - self.before) if found else 0


# A fixed piece of work, whose CPU time tells how fast the machine is today.

_TRIES = 12
_SECOND_LOOKS, _PAUSE = 8, 0.3


def settled_reference(expected: float | None) -> float:
    """A shared host's cores slow down for a second or two at times, which must excuse nothing."""
    best = reference_seconds()
    for _ in range(_SECOND_LOOKS):
        if expected is None or best <= expected:
            break
        time.sleep(_PAUSE)
        best = min(best, reference_seconds())
    return best


def reference_seconds() -> float:
    """The best of several tries, in this thread's CPU time, which a neighbour leaves alone.

    The work is native and makes few objects, so that nothing the code under test switches on (a
    tracer, tracemalloc) passes for a slow machine. Saved runs hold its time: never change it.
    """
    draw = random.Random(0).random
    numbers = [draw() for _ in range(20_000)]
    text = bytes(int(32 * number * number) for number in numbers) * 2

    def timed() -> float:
        began = time.thread_time()
        sorted(numbers)
        for level in (1, 6, 9):
            zlib.decompress(zlib.compress(text, level))
        return time.thread_time() - began

    return min(timed() for _ in range(_TRIES))
