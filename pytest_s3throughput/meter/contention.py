"""Who else uses our cores, and for how long our processes wait for one. Linux only."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from . import limits
from .probes import Probe, Track
from .resources import ProcessTree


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
