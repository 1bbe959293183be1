"""What the open loops of one meter share: probes, the watchdog, and the store's counters."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..hooks.devices import name_and_uuid
from ..results.traffic import Served, Traffic
from ..results.units import format_number
from ..runtime import limits
from ..runtime.progress import Progress
from .probes import (
    ContentionProbe,
    CpuProbe,
    MemoryProbe,
    ProportionalMemory,
    Sampler,
    TrafficProbe,
)
from .processes import ProcessTree
from .read_ahead import Service
from .timeline import Timeline
from .trace import Readings
from .watchdog import Stalled, Watchdog

if TYPE_CHECKING:
    from ..ranks.group import RankGroup
    from .nvml import NvmlProbe


# All the probes, under one sampler.

_IDLE_GPU = 0.05


class Gpu(NamedTuple):
    name: str
    nvml: NvmlProbe | None

    def was_busy(self, line: Timeline) -> bool:
        """The only sign of steps that replay a CUDA graph and then wait for it."""
        share = self.nvml.utilization(line.started, line.ended) if self.nvml else None
        return (share or 0) > _IDLE_GPU


class Instruments:
    def __init__(
        self,
        tree: ProcessTree,
        servers: Callable[[], Collection[int]],
        count_traffic: Callable[[], Traffic | None],
        clock: Callable[[], float],
    ) -> None:
        self._cores = limits.cores()
        tree.rescan()
        exact = ProportionalMemory(tree)
        self._cpu, self._memory = CpuProbe(tree), MemoryProbe(tree, exact)
        self._traffic = TrafficProbe(count_traffic)
        self._contention = ContentionProbe(tree, servers, self._cores)
        probes = self._cpu, self._contention, exact, self._memory, self._traffic
        self.sampler = Sampler(probes, clock)
        self._gpus: dict[int, Gpu] = {}

    def attach_gpu(self, device: int) -> Gpu:
        if device not in self._gpus:
            from .nvml import NvmlProbe

            name, uuid = name_and_uuid(device)
            nvml = NvmlProbe.open(uuid)
            if nvml:
                self.sampler.add(nvml)
            self._gpus[device] = Gpu(name, nvml)
        return self._gpus[device]

    def readings(self, gpu: Gpu | None = None) -> Readings:
        tracks = self._cpu.seconds, self._memory.size, self._traffic.requests, self._traffic.bytes
        seen = self._contention.seen
        nvml = gpu.nvml if gpu else None
        return Readings(self._cores, *tracks, nvml, seen, self._memory.unshared)

    def close(self) -> None:
        self.sampler.stop()
        for gpu in self._gpus.values():
            if gpu.nvml:
                gpu.nvml.close()


@dataclass(eq=False)
class Activity:
    """One open loop."""

    title: str
    on_active: Callable[[], None]
    line: Timeline | None = None
    batches: int = 0
    traffic: Traffic | None = None
    left_at: float | None = None
    """When another loop took over, if this one has asked for nothing since."""
    awaited: str = "batch"


class Monitor:
    """Runs threads only while a loop is open. Requests go to the loop that asked last."""

    def __init__(
        self,
        timeout: float | None = None,
        progress: Progress | None = None,
        ranks: RankGroup | None = None,
        servers: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """`servers` gives the PIDs of processes that are no part of the pipeline."""
        self.clock: Callable[[], float] = time.perf_counter
        self.count_traffic: Callable[[], Traffic | None] = lambda: None
        self.read_served: Callable[[float], list[Served]] = lambda seconds: []
        self.reseed: Callable[[int], None] = lambda number: None
        self.ranks, self._servers = ranks, servers
        self._timeout, self._progress = timeout, progress or Progress()
        self.active: Activity | None = None
        self.watchdog: Watchdog | None = None
        self._open: list[Activity] = []
        self._counted: Traffic | None = None
        self._excused = False
        self._processes = ProcessTree(servers)

    def cpu_seconds(self) -> float:
        """Return a running total of the pipeline's CPU time, that of ended processes included."""
        self._processes.read()
        return self._processes.pipeline_seconds

    def begin(self, activity: Activity) -> None:
        if not self._open:
            self.instruments = Instruments(
                self._processes, self._servers, self.count_traffic, self.clock
            )
            self.instruments.sampler.start()
            if self._timeout:
                self.watchdog = Watchdog(
                    self._timeout, self._sign_of_life, self._show_progress, activity.awaited
                )
        self._open.append(activity)
        self.switch_to(activity)

    def switch_to(self, activity: Activity | None) -> None:
        previous, self.active = self.active, activity
        if activity:
            activity.left_at = None
            activity.on_active()
        before, self._counted = self._counted, self.count_traffic()
        if previous:
            previous.left_at = previous.left_at or self.clock()
        # Once an inner loop has ended, the one around it is at work again.
        payer = previous or next((one for one in self._open[::-1] if one.left_at), None)
        if payer and before and self._counted:
            payer.traffic = (payer.traffic or Traffic()) + (self._counted - before)

    @property
    def is_recording(self) -> bool:
        return bool(self._open)

    def forget_traffic(self) -> None:
        self._counted = self.count_traffic()

    def traffic_of(self, activity: Activity) -> Traffic | None:
        before = self._counted
        if self.active is activity and before and (now := self.count_traffic()):
            return (activity.traffic or Traffic()) + (now - before)
        return activity.traffic

    def served(self, since: float, traffic: Traffic | None) -> Service | None:
        if not traffic or not traffic.bytes_fetched:
            return None
        points = self.read_served(self.clock() - since)
        service = Service.of(points, since, self.clock()) if points else None
        # Bytes that were another loop's prove nothing about this one.
        return service if service and service.total < 1.1 * traffic.bytes_fetched else None

    def end(self, activity: Activity) -> None:
        try:
            if self.active in (activity, None):
                self.switch_to(None)
        finally:
            self._open.remove(activity)
            if not self._open:
                self.instruments.close()
                if self.watchdog:
                    self.watchdog.close()
                self.watchdog = None
                self._progress.clear()

    def check(self) -> None:
        """A stall stays one, although something has swallowed its exception."""
        if self.watchdog and self.watchdog.report:
            raise Stalled(self.watchdog.report)

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For our own slow work, which is no stall of the loops that are open."""
        self._excused = True
        try:
            yield
        finally:
            self._excused = False

    def _sign_of_life(self) -> object:
        if self._excused or (self.ranks and self.ranks.waiting):  # a stalled rank says so itself
            return object()
        return [(activity, activity.batches) for activity in self._open]

    def _show_progress(self) -> None:
        if activity := self.active:
            text = activity.title
            if (line := activity.line) and line.samples:
                rate = line.samples / max(self.clock() - line.started, 1e-9)
                text += f": {line.samples:,} samples, {format_number(rate)}/s with start-up"
            self._progress.update(text)
