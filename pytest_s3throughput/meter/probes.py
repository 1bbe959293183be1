"""Reads the CPU time and memory of a pipeline's processes, in a thread and within a budget."""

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
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from ..runtime import limits

_MAX_READINGS = 4096
"""This bounds a track's memory, and is far more than the points of a report's charts."""
_SECONDS_TO_THIN_OUT = 4
"""Readings thin out this slowly, so that a short epoch has enough of them for its figures."""
_SHORTEST_SLEEP = 0.05
"""The sampler wakes no more often than this, since it then takes the GIL from the loop."""
_INTERVAL = 0.2
"""This is the shortest time between two readings of most probes."""

Probe = Callable[[float], None]
"""A probe takes one reading, and is given the time of it."""


class Track:
    """One quantity over time. When it is full, it keeps the higher of each pair of readings."""

    def __init__(self, times: Iterable[float] = (), values: Iterable[float] = ()) -> None:
        self.times = list(times)
        self.values = list(values)

    def add(self, when: float, value: float) -> None:
        if len(self.times) == _MAX_READINGS:
            for at in range(_MAX_READINGS - 3, 0, -2):
                lower = at if self.values[at] <= self.values[at + 1] else at + 1
                del self.times[lower], self.values[lower]
        self.times.append(when)
        self.values.append(value)

    def increase(self, when: float, amount: float) -> None:
        """Add to a running total."""
        self.add(when, (self.latest or 0.0) + amount)

    @property
    def latest(self) -> float | None:
        return self.values[-1] if self.values else None

    def at(self, when: float) -> float:
        """Return the value on a straight line between two readings, or else the nearest one."""
        after = bisect.bisect_left(self.times, when)
        if after in (0, len(self.times)):
            return self.values[min(after, len(self.times) - 1)]
        share = (when - self.times[after - 1]) / (self.times[after] - self.times[after - 1])
        return self.values[after - 1] + share * (self.values[after] - self.values[after - 1])

    def rate(self, start: float, stop: float) -> float | None:
        """Return how fast a running total grew, or None if there are too few readings."""
        if len(self.times) < 2 or stop <= start:
            return None
        return (self.at(stop) - self.at(start)) / (stop - start)

    def within(self, start: float, stop: float) -> list[float]:
        first = bisect.bisect_left(self.times, start)
        last = bisect.bisect_right(self.times, stop)
        return self.values[first:last]


@dataclass
class _Schedule:
    probe: Probe
    budget: float
    interval: float
    due: float = 0.0


class Sampler:
    """Reads probes in a thread, each as often as its budget allows.

    With a `sparseness` above 1, the readings thin out until they are that many times as far apart.
    """

    def __init__(self, clock: Callable[[], float], sparseness: float) -> None:
        self._clock = clock
        self._sparseness = sparseness
        self._began = time.monotonic()
        self._schedules: list[_Schedule] = []
        self._lock = threading.RLock()  # The garbage collector may end a loop inside a reading.
        self._wake = threading.Event()
        self._is_stopping = False
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="s3throughput-probes", daemon=True)

    def add(self, probe: Probe, budget: float, interval: float = _INTERVAL) -> None:
        """Read the probe every `interval` seconds, or less often to keep within `budget` cores."""
        self._schedules.append(_Schedule(probe, budget, interval))

    def start(self) -> None:
        self.read_all()
        self._thread.start()

    def read_soon(self) -> None:
        """Have the thread read every probe, without waiting for it."""
        self._wake.set()

    def read_all(self) -> None:
        """Read every probe now. If the thread has failed, raise its error."""
        if self._error:
            raise self._error
        for schedule in self._schedules:
            self._read(schedule)

    def stop(self) -> None:
        self._is_stopping = True
        self._wake.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(5)

    def _read(self, schedule: _Schedule) -> None:
        with self._lock:
            began = time.thread_time()
            schedule.probe(self._clock())
            cost = time.thread_time() - began
        now = time.monotonic()
        sparseness = min(self._sparseness, 1 + (now - self._began) / _SECONDS_TO_THIN_OUT)
        schedule.due = now + sparseness * max(schedule.interval, cost / schedule.budget)

    def _run(self) -> None:
        try:
            while True:
                pause = min(schedule.due for schedule in self._schedules) - time.monotonic()
                was_woken = self._wake.wait(max(pause, _SHORTEST_SLEEP))
                self._wake.clear()
                if self._is_stopping:
                    return
                for schedule in self._schedules:
                    if was_woken or schedule.due <= time.monotonic():
                        self._read(schedule)
        except Exception as error:
            self._error = error


# The processes of a pipeline, and the CPU time that they have used.
#
# The kernel adds the CPU time of a process that has ended to that of the parent that reaps it. So
# the total is conserved even for processes that begin and end between two readings.

_PROCESS_IS_GONE = (psutil.Error, OSError)
"""A reading raises one of these if its process has ended, or is not ours to read."""


class _Status(NamedTuple):
    parent: int
    started: float
    """This tells a process from a later one that has the same PID."""
    own_seconds: float
    reaped_seconds: float
    """The CPU time of the children that it has waited for. macOS always gives 0."""


def _read_small_file(path: str) -> bytes:
    """Read a file of /proc with three system calls. Each one hands the GIL to another thread."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def _read_status(pid: int) -> _Status | None:
    try:
        return _read_from_proc(pid) if sys.platform == "linux" else _read_from_psutil(pid)
    except _PROCESS_IS_GONE:
        return None


def _read_from_proc(pid: int) -> _Status:
    """Read one file, which psutil would read three times. proc(5) describes its fields."""
    fields = _read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        raise ProcessLookupError(pid)
    ticks = os.sysconf("SC_CLK_TCK")
    reaped_user, reaped_system = map(int, fields[13:15])
    # The file's own times move in ticks of 10 ms, each of which makes an idle process look busy.
    cpu_clock = (~pid << 3) | 2  # This is the ID that clock_getcpuclockid(3) would give.
    return _Status(
        parent=int(fields[1]),
        started=int(fields[19]),
        own_seconds=time.clock_gettime(cpu_clock),
        reaped_seconds=(reaped_user + reaped_system) / ticks,
    )


def _read_from_psutil(pid: int) -> _Status:
    process = psutil.Process(pid)
    times = process.cpu_times()
    return _Status(
        parent=process.ppid(),
        started=process.create_time(),
        own_seconds=times.user + times.system,
        reaped_seconds=times.children_user + times.children_system,
    )


@dataclass
class _Member:
    process: psutil.Process
    counted: _Status
    """Its status at the last reading. These times are in the tree's totals."""
    is_server: bool = False


class ProcessTree:
    """This process and its descendants, and apart from them our servers and theirs.

    `servers` returns the PIDs of processes that we run but that are no part of the pipeline.
    A process that has been seen once stays in the tree until it ends, even if its parent ends.
    """

    def __init__(self, servers: Callable[[], Collection[int]]) -> None:
        self._servers = servers
        self._lock = threading.RLock()  # The garbage collector may end a loop inside a reading.
        self._root = os.getpid()
        self._members: dict[int, _Member] = {}
        """The members by PID, with each parent before its children."""
        self._examined: set[int] = set()
        self.pipeline_seconds = 0.0
        self.server_seconds = 0.0
        self.beneath: defaultdict[int, float] = defaultdict(float)
        """By PID, the CPU time of a process's descendants since the last `rescan`."""

    @property
    def members(self) -> list[psutil.Process]:
        """The pipeline's processes at the last reading."""
        return [member.process for member in list(self._members.values()) if not member.is_server]

    @property
    def pids_with_servers(self) -> list[int]:
        return list(self._members)

    def rescan(self) -> None:
        """Make the next reading examine every process, since PIDs are reused in a long pause."""
        with self._lock:
            self._examined = set()
            self.beneath = defaultdict(float)
            if self._root != os.getpid():  # We have been forked.
                self._root = os.getpid()
                self._members = {}

    def read(self) -> None:
        """Bring the members and the totals of CPU time up to date."""
        with self._lock:
            # This is read first, since beside a thread that holds the GIL each file takes
            # milliseconds, for which that thread computes on.
            own_seconds = time.process_time()
            servers = set(self._servers())
            self._add_new_members(servers)
            statuses = self._read_living_members()
            if own := statuses.get(self._root):
                statuses[self._root] = own._replace(own_seconds=own_seconds)
            counted_already = self._remove_ended_members(statuses.keys())
            for pid, status in statuses.items():
                if member := self._members.get(pid):
                    parent = self._members.get(status.parent)
                    if pid in servers or (parent and parent.is_server):
                        member.is_server = True
                    self._count(member, status, counted_already[pid])

    def _add_new_members(self, servers: set[int]) -> None:
        """Examine only the PIDs that are new, since no other process can become a descendant."""
        pids = set(psutil.pids())
        children = defaultdict(list)
        for pid in pids - self._examined:
            if status := _read_status(pid):
                children[status.parent].append(pid)
        self._examined = pids

        def add_family(pid: int) -> None:
            if pid not in self._members:
                self._add_member(pid)
            for child in children.pop(pid, ()):
                add_family(child)

        for pid in [self._root, *self._members, *(servers & pids)]:
            add_family(pid)

    def _add_member(self, pid: int) -> None:
        try:
            process = psutil.Process(pid)
        except _PROCESS_IS_GONE:
            return
        if status := _read_status(pid):
            self._members[pid] = _Member(process, status._replace(own_seconds=0, reaped_seconds=0))

    def _read_living_members(self) -> dict[int, _Status]:
        """Return statuses in which no time is missing, and none appears twice.

        Parents are read first, so a child that is still there is not yet in its parent's time.
        A child that is gone may have been reaped after its parent was read, so all are read again.
        """
        members = dict(self._members)
        while True:
            statuses = {}
            for pid, member in members.items():
                status = _read_status(pid)
                if status and status.started == member.counted.started:
                    statuses[pid] = status
            if len(statuses) == len(members):
                return statuses
            members = {pid: members[pid] for pid in statuses}

    def _remove_ended_members(self, living: Collection[int]) -> defaultdict[int, float]:
        """Return, for each parent, the time of its ended descendants that is in the totals."""
        counted_already: defaultdict[int, float] = defaultdict(float)
        for pid in reversed(list(self._members)):
            if pid not in living:
                last = self._members.pop(pid).counted
                seconds = last.own_seconds + last.reaped_seconds + counted_already.pop(pid, 0.0)
                counted_already[last.parent] += seconds
        return counted_already

    def _count(self, member: _Member, status: _Status, counted_already: float) -> None:
        reaped = status.reaped_seconds - member.counted.reaped_seconds
        # A parent that has not waited for its child gets none of its time, and none is taken back.
        of_children = max(0.0, reaped - counted_already)
        used = status.own_seconds - member.counted.own_seconds + of_children
        member.counted = status
        if member.is_server:
            self.server_seconds += used
            return
        self.pipeline_seconds += used
        if of_children:
            self.beneath[member.process.pid] += of_children
        while used and status.parent in self._members:
            self.beneath[status.parent] += used
            status = self._members[status.parent].counted


# The memory of the whole pipeline: this process, its workers and mount daemons.


def shared_memory() -> tuple[int, int] | None:
    """Return the used and the total bytes of /dev/shm, if there is one."""
    try:
        usage = shutil.disk_usage("/dev/shm")
    except OSError:
        return None
    return usage.used, usage.total


def pipeline_memory(servers: Callable[[], Collection[int]] = tuple) -> int:
    """Return the memory of this process and its descendants, as `peak_memory` counts it."""
    tree = ProcessTree(servers)
    tree.read()
    return sum(proportional for proportional, _ in _exact_sizes(tree).values())


def _exact_sizes(tree: ProcessTree) -> dict[int, tuple[int, int]]:
    """Return the proportional size and the private size of each process, by PID."""
    sizes = {}
    for process in tree.members:
        with contextlib.suppress(*_PROCESS_IS_GONE):
            sizes[process.pid] = _proportional_size(process), _private_size(process)
    return sizes


def release_free_memory() -> None:
    """Give back the pages that earlier work has freed, which could fill again unseen."""
    with contextlib.suppress(OSError, AttributeError):  # Only glibc has it.
        _system_library().malloc_trim(0)


class MemoryProbe:
    """Follows the pipeline's memory, in which each shared page counts once.

    An exact reading takes the kernel milliseconds for each process, so those are rare. A quick
    one adds what each process has allocated since. It misses a worker's copies of inherited pages.
    """

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._exact: dict[int, tuple[int, int]] = {}
        # Queued batches lie in /dev/shm and are mapped by no process. One rank counts for all.
        is_first_rank = int(os.environ.get("LOCAL_RANK", 0)) == 0
        self._shared_before = shared_memory() if is_first_rank else None
        self.size = Track()
        self.unshared = Track()
        """The size without the batches that wait in /dev/shm."""

    def read_exactly(self, now: float) -> None:
        self._exact = _exact_sizes(self._tree)

    def read(self, now: float) -> None:
        total = 0
        for process in self._tree.members:
            if sizes := self._exact.get(process.pid):
                proportional, private_then = sizes
                with contextlib.suppress(*_PROCESS_IS_GONE):
                    total += max(0, proportional + _private_size(process) - private_then)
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
    if not os.path.exists("/proc/self/smaps_rollup"):  # Old kernels and sandboxes lack it.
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


# Who else uses our cores, and for how long our processes wait for one. Linux only.


@dataclass(frozen=True)
class Contention:
    """Running totals, in seconds. A track stays empty where the system does not tell."""

    own: Track = field(default_factory=Track)
    """The CPU time of the pipeline and of our servers. It is noted with the pipeline's own."""
    taken: Track = field(default_factory=Track)
    """The CPU time of all processes on our cores, less the capacity beyond our quota."""
    in_quota: Track = field(default_factory=Track)
    """The CPU time of all processes that share our quota."""
    waited: Track = field(default_factory=Track)
    """The time spent waiting for a core. Each reading adds the longest wait of any process."""
    ran: Track = field(default_factory=Track)
    queued: Track = field(default_factory=Track)
    """The time for which the pipeline's threads ran, and for which they waited for a core."""

    def stretch(self, start: float, stop: float) -> float:
        """Return the seconds that a second of computing took, with its wait for a core."""
        ran = self.ran.rate(start, stop)
        return 1 + (self.queued.rate(start, stop) or 0.0) / ran if ran else 1.0


class _Cores(NamedTuple):
    """Running totals of the seconds of the cores that we may use."""

    busy: float
    stolen: float
    """What the hypervisor gave to other machines."""
    spare: float
    """The capacity of the cores beyond our quota."""


class _Thread(NamedTuple):
    ran: float = 0.0
    queued: float = 0.0


_Threads = dict[int, dict[str, _Thread]]
"""The times of threads, by PID and then by thread ID."""


class ContentionProbe:
    """Follows who uses our cores, and for how long our processes wait for one."""

    def __init__(self, tree: ProcessTree, cores: float, root: Path = Path("/")) -> None:
        self._tree = tree
        self._usable_cores = cores
        self._root = root
        self._quota_group = limits.quota_group(root)
        self._last: tuple[float, _Cores, _Threads] | None = None
        self._waiting_share = 0.0
        """The share of the latest interval that was spent waiting for a core."""
        self.seen = Contention()

    def read(self, now: float) -> None:
        cores = _read_cores(self._root, self._usable_cores)
        if cores is None:
            return
        threads = {}
        for pid in self._tree.pids_with_servers:
            with contextlib.suppress(OSError):
                threads[pid] = _read_threads(self._root, pid)
        self.seen.taken.add(now, cores.busy + cores.stolen - cores.spare)
        if self._quota_group and (total := limits.cpu_used(self._quota_group)) is not None:
            self.seen.in_quota.add(now, total)
        # A kernel without scheduler statistics gives only zeros.
        if any(thread.ran for process in threads.values() for thread in process.values()):
            used = self._used_since_last(cores, threads)
            self.seen.waited.increase(now, self._longest_wait(now, used, threads))
            own = [used[member.pid] for member in self._tree.members if member.pid in used]
            self.seen.ran.increase(now, sum(process.ran for process in own))
            self.seen.queued.increase(now, sum(process.queued for process in own))
        self._last = (now, cores, threads)

    def _used_since_last(self, cores: _Cores, threads: _Threads) -> dict[int, _Thread]:
        """Return by PID for how long its threads have run, and have waited for a core."""
        if not self._last:
            return {}
        _, cores_then, threads_then = self._last
        # A hypervisor takes its share while a thread seems to run, so no queue shows that.
        steal = (cores.stolen - cores_then.stolen) / max(cores.busy - cores_then.busy, 0.01)
        used = {}
        for pid, process in threads.items():
            ran = 0.0
            queued = 0.0
            for name, thread in process.items():
                before = threads_then.get(pid, {}).get(name, _Thread())
                ran += max(0.0, thread.ran - before.ran)
                stolen = (thread.ran - before.ran) * steal
                queued += max(0.0, thread.queued - before.queued + stolen)
            used[pid] = _Thread(ran, queued)
        return used

    def _longest_wait(self, now: float, used: dict[int, _Thread], threads: _Threads) -> float:
        """Return the seconds without a core of the process that waited most."""
        if not self._last:
            return 0.0
        then, _, threads_then = self._last
        wait = max(process.queued for process in used.values())
        likely_wait = self._waiting_share * (now - then)
        if now - then >= _INTERVAL / 2:
            self._waiting_share = min(1.0, wait / (now - then))
        # The last wait of a thread that has ended cannot be read, so assume the earlier share.
        if any(old.keys() - threads.get(pid, {}).keys() for pid, old in threads_then.items()):
            return max(wait, likely_wait)
        return wait


def _read_cores(root: Path, usable: float) -> _Cores | None:
    try:
        lines = (root / "proc/stat").read_text().partition("\nintr")[0].splitlines()
        ours = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    except (OSError, AttributeError):
        return None
    rows = []
    for line in lines:
        name, *ticks = line.split()
        if name in ours and len(ticks) >= 8:
            rows.append([int(count) for count in ticks[:8]])
    if not any(any(row) for row in rows):  # A sandbox may give only zeros.
        return None
    tick = 1 / os.sysconf("SC_CLK_TCK")
    totals = [sum(column) * tick for column in zip(*rows, strict=True)]
    user, nice, system, idle, io, irq, soft_irq, stolen = totals
    busy = user + nice + system + irq + soft_irq
    beyond_quota = max(0.0, 1 - usable / len(rows))
    return _Cores(busy, stolen, spare=(busy + stolen + idle + io) * beyond_quota)


def _read_threads(root: Path, pid: int) -> dict[str, _Thread]:
    folder = f"{root}/proc/{pid}/task"
    threads = {}
    for name in os.listdir(folder):
        with contextlib.suppress(OSError, ValueError):
            ran, queued, _ = _read_small_file(f"{folder}/{name}/schedstat").split()
            threads[name] = _Thread(int(ran) / 1e9, int(queued) / 1e9)
    return threads


# This process's peak of memory over a span, which no sampling would catch.


def memory_in_use() -> int:
    """Return the resident size, after giving back what the allocator would reuse unseen."""
    release_free_memory()
    return int(psutil.Process().memory_info().rss)


class Peak:
    """Follows this process's highest resident size from the moment that it is made."""

    def __init__(self) -> None:
        self.before = memory_in_use()
        try:
            Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
            self._is_reset = True
        except OSError:
            self._is_reset = False

    def rise(self) -> int:
        """Return how far the peak lies above the start, or 0 where the system does not say."""
        status = Path("/proc/self/status").read_text() if self._is_reset else ""
        found = re.search(r"VmHWM:\s*(\d+)", status)
        return max(0, int(found[1]) * 1024 - self.before) if found else 0


# A fixed piece of work, whose CPU time tells how fast the machine is today.

_TRIES = 12
"""The best of this many is free of interrupts and cold caches, and takes under 0.1 s."""
_SECOND_LOOKS = 8
_PAUSE = 0.3
"""Together these outlast the second or two for which a shared host's cores slow down at times."""


def settled_reference(expected: float | None) -> float:
    """Return the reference time. If it is above `expected`, wait for a slow spell to pass."""
    best = reference_seconds()
    for _ in range(_SECOND_LOOKS):
        if expected is None or best <= expected:
            break
        time.sleep(_PAUSE)
        best = min(best, reference_seconds())
    return best


def reference_seconds() -> float:
    """Return the best of several tries, in this thread's CPU time, which other load leaves alone.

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
