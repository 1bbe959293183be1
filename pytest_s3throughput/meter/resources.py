"""CPU, memory and requests of the whole pipeline: this process, its workers and mount daemons."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Callable, Collection
from typing import Any

import psutil

from ..model.traffic import Traffic
from .probes import Probe, Track

_GONE = (psutil.Error, OSError)


class ProcessTree(Probe):
    """Finding descendants reads every process on the machine, so it has a budget of its own."""

    interval = 1.0
    budget = 0.001

    def __init__(self, leave_out: Callable[[], Collection[int]]) -> None:
        self._leave_out = leave_out
        self._root = psutil.Process()
        self.members = [self._root]

    def read(self, now: float) -> None:
        servers = self._leave_out()
        descendants = self._root.children(recursive=True)
        self.members = [self._root, *(child for child in descendants if child.pid not in servers)]


class CpuProbe(Probe):
    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self.seconds = Track()

    def read(self, now: float) -> None:
        total = 0.0
        for process in self._tree.members:
            with contextlib.suppress(*_GONE):
                total += sum(process.cpu_times()[:4])  # its own, and its ended children's
        self.seconds.add(now, max([total, *self.seconds.values[-1:]]))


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
            with contextlib.suppress(*_GONE):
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
                with contextlib.suppress(*_GONE):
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
