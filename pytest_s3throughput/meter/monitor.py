"""What the open loops of one meter share: probes, the watchdog, and the store's counters."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..hooks.devices import name_and_uuid
from ..hooks.tap import Sent
from ..results.traffic import Traffic
from ..results.units import format_number
from ..runtime import limits
from ..runtime.progress import Progress
from .probes import ContentionProbe, MemoryProbe, ProcessTree, Sampler, Track, release_free_memory
from .read_ahead import Service
from .timeline import Timeline
from .trace import Gpu, Readings
from .watchdog import Stalled, Watchdog

if TYPE_CHECKING:
    from ..backends.base import Backend
    from ..ranks import RankGroup
    from ..simulator.control import Server


class Instruments:
    """The probes of CPU, memory, requests and GPUs, and the sampler that reads them."""

    def __init__(
        self,
        tree: ProcessTree,
        count_traffic: Callable[[], Traffic | None],
        clock: Callable[[], float],
        sparseness: float,
    ) -> None:
        release_free_memory()
        tree.rescan()
        self._tree = tree
        self._count_traffic = count_traffic
        self._gpus: dict[int, Gpu] = {}
        cores = limits.cores()
        contention = ContentionProbe(tree, cores)
        memory = MemoryProbe(tree)
        self._readings = Readings(
            cores=cores,
            cpu_seconds=Track(),
            memory=memory.size,
            requests=Track(),
            bytes_fetched=Track(),
            contention=contention.seen,
            unshared_memory=memory.unshared,
        )
        # The budgets, with a GPU's, add up to under 1% of a core.
        self.sampler = Sampler(clock, sparseness)
        self.sampler.add(self._read_cpu, budget=0.002)  # It finds the processes for the others.
        self.sampler.add(contention.read, budget=0.001)
        self.sampler.add(memory.read_exactly, budget=0.002, interval=1.0)
        self.sampler.add(memory.read, budget=0.0015)
        self.sampler.add(self._read_traffic, budget=0.001, interval=0.5)  # It asks another process.
        self.sampler.start()

    def _read_cpu(self, now: float) -> None:
        tree = self._tree
        tree.read()
        self._readings.cpu_seconds.add(now, tree.pipeline_seconds)
        self._readings.contention.own.add(now, tree.pipeline_seconds + tree.server_seconds)

    def _read_traffic(self, now: float) -> None:
        if traffic := self._count_traffic():
            self._readings.requests.add(now, traffic.requests.total())
            self._readings.bytes_fetched.add(now, traffic.bytes_fetched)

    def attach_gpu(self, device: int) -> Gpu:
        if device not in self._gpus:
            from .nvml import NvmlProbe

            name, uuid = name_and_uuid(device)
            nvml = NvmlProbe.open(uuid)
            if nvml:
                self.sampler.add(nvml.read, budget=0.002)
            self._gpus[device] = Gpu(name, nvml)
        return self._gpus[device]

    def readings(self) -> Readings:
        """Return the tracks, to which the sampler goes on adding."""
        return self._readings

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
    """When another loop took over, unless this one has asked for a batch since."""
    awaited: str = "batch"
    """What the loop waits for, as the report of a stall names it."""
    identity: object = field(default_factory=object)
    """Tells this loop from any other, without holding its loader."""


class Monitor:
    """Runs the probes and the watchdog while any loop is open.

    The store's requests are charged to the active loop, which is the last that asked for a batch.
    """

    def __init__(
        self,
        timeout: float | None = None,
        progress: Progress | None = None,
        ranks: RankGroup | None = None,
        servers: Callable[[], Collection[int]] = tuple,
        sparseness: float = 1,
    ) -> None:
        """`servers` gives the PIDs of processes that are no part of the pipeline.

        A `sparseness` above 1 makes the probes cheaper, as `Sampler` describes.
        """
        self.clock: Callable[[], float] = time.perf_counter
        self.store: Backend | Server | None = None
        """The store from which the loops read, if it may count their requests."""
        self.ranks = ranks
        self.timeout = timeout
        self._sparseness = sparseness
        self.progress = progress or Progress()
        self.active: Activity | None = None
        self.watchdog: Watchdog | None = None
        self._open: list[Activity] = []
        self._counted: Traffic | None = None
        """The store's totals when the active loop took over."""
        self._excused = False
        self._processes = ProcessTree(servers)

    def count_traffic(self) -> Traffic | None:
        """Return the store's requests so far, if it counts them."""
        return self.store.traffic() if self.store else None

    def take_log(self) -> list[Sent] | None:
        """Empty the store's log of requests, if it keeps one, and return what that held."""
        return self.store.take_log() if self.store else None

    def cpu_seconds(self) -> float:
        """Return a running total of the pipeline's CPU time, that of ended processes included."""
        self._processes.read()
        return self._processes.pipeline_seconds

    def cpu_of_descendants(self) -> dict[int, float]:
        """Return running totals by the PID of their ancestor, as of the probes' last reading."""
        return dict(self._processes.beneath)

    def begin(self, activity: Activity) -> None:
        if not self._open:
            self.instruments = Instruments(
                self._processes, self.count_traffic, self.clock, self._sparseness
            )
            if self.timeout:
                self.watchdog = Watchdog(
                    self.timeout, self._sign_of_life, self._show_progress, activity.awaited
                )
        self._open.append(activity)
        self.switch_to(activity)

    def switch_to(self, activity: Activity | None) -> None:
        """Make a loop the active one, and charge the requests so far to the one before it."""
        previous = self.active
        self.active = activity
        if activity:
            activity.left_at = None
            activity.on_active()
        before = self._counted
        self._counted = self.count_traffic()
        if previous and not previous.left_at:
            previous.left_at = self.clock()
        # Once an inner loop has ended, the one around it is at work again.
        payer = previous or next((loop for loop in reversed(self._open) if loop.left_at), None)
        if payer and before and self._counted:
            payer.traffic = (payer.traffic or Traffic()) + (self._counted - before)

    @property
    def is_recording(self) -> bool:
        return bool(self._open)

    def forget_traffic(self) -> None:
        """Charge the requests since the last switch to no loop."""
        self._counted = self.count_traffic()

    def traffic_of(self, activity: Activity) -> Traffic | None:
        """Return the requests of a loop so far, even if it is still at work."""
        before = self._counted
        if self.active is activity and before and (now := self.count_traffic()):
            return (activity.traffic or Traffic()) + (now - before)
        return activity.traffic

    def served(self, since: float, traffic: Traffic | None) -> Service | None:
        """Return when the store served a loop's bytes, if it served little else in that time."""
        if not (self.store and traffic and traffic.bytes_fetched):
            return None
        points = self.store.served(self.clock() - since)
        if not points:
            return None
        service = Service.of(points, traffic.requests["GET"], since, self.clock())
        return service if service.total < 1.1 * traffic.bytes_fetched else None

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
                self.progress.clear()

    def check(self) -> None:
        """Raise `Stalled` again if there was a stall, and something swallowed its exception."""
        if self.watchdog and self.watchdog.report:
            raise Stalled(self.watchdog.report)

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """Keep the watchdog from taking our own slow work for a stall of the open loops."""
        self._excused = True
        try:
            yield
        finally:
            self._excused = False

    def _sign_of_life(self) -> object:
        if self._excused or (self.ranks and self.ranks.waiting):  # A stalled rank says so itself.
            return object()
        # The watchdog keeps this, so it must not hold a loop, whose loader its thread might free.
        return [(activity.identity, activity.batches) for activity in self._open]

    def _show_progress(self) -> None:
        activity = self.active
        if activity is None:
            return
        text = activity.title
        line = activity.line
        if line and line.samples:
            rate = line.samples / max(self.clock() - line.started, 1e-9)
            text += f": {line.samples:,} samples, {format_number(rate)}/s with start-up"
        self.progress.update(text)
