"""The processes of a pipeline, and the CPU time that they have used.

The kernel adds the CPU time of a process that has ended to that of the parent that reaps it. So
the total is conserved even for processes that begin and end between two readings.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

import psutil

PROCESS_IS_GONE = (psutil.Error, OSError)
"""What a reading raises if its process has ended, or is not ours to read."""


class _Status(NamedTuple):
    parent: int
    started: float
    """Tells a process from a later one that has the same PID."""
    own_seconds: float
    reaped_seconds: float
    """The CPU time of the children that it has waited for. macOS always gives 0."""


def read_small_file(path: str) -> bytes:
    """Read a file of /proc with three system calls. Each one hands the GIL to another thread."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, 4096)
    finally:
        os.close(descriptor)


def _read_status(pid: int) -> _Status | None:
    try:
        return _read_from_proc(pid) if sys.platform == "linux" else _read_from_psutil(pid)
    except PROCESS_IS_GONE:
        return None


def _read_from_proc(pid: int) -> _Status:
    """Read one file, which psutil would read three times. proc(5) describes its fields."""
    fields = read_small_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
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
        """By PID, with each parent before its children."""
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
        except PROCESS_IS_GONE:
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
