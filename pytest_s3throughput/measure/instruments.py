"""All the probes of one round, and the figures that they give for an epoch."""

from __future__ import annotations

import statistics
from typing import TYPE_CHECKING, Any

from . import limits
from .cuda import current_gpu
from .job import Surroundings
from .probes import Sampler, Track
from .resources import CpuProbe, MemoryProbe, ProcessTree, ProportionalMemory, TrafficProbe
from .timeline import Timeline
from .window import Window

if TYPE_CHECKING:
    from .nvml import NvmlProbe

_SHORTEST_CPU_SPAN = 0.2
"""The kernel counts CPU time in ticks of 10 ms."""
_POINTS_PER_EPOCH = 40


class Instruments:
    def __init__(self, around: Surroundings) -> None:
        self.cores = limits.cores()
        tree = ProcessTree(around.servers)
        exact = ProportionalMemory(tree)
        self._cpu, self._memory = CpuProbe(tree), MemoryProbe(tree, exact)
        self._traffic = TrafficProbe(
            lambda: None if around.dataset is None else around.dataset._traffic()
        )
        self.sampler = Sampler([tree, self._cpu, exact, self._memory, self._traffic], around.clock)
        self._nvml: NvmlProbe | None = None
        self.gpu_name: str | None = None

    def attach_gpu(self) -> None:
        if self.gpu_name is None:
            from .nvml import NvmlProbe

            self.gpu_name, uuid = current_gpu()
            self._nvml = NvmlProbe.open(uuid)
            if self._nvml:
                self.sampler.add(self._nvml)

    def close(self) -> None:
        self.sampler.stop()
        if self._nvml:
            self._nvml.close()

    def gpu_utilization(self, window: Window) -> float | None:
        measured = self._nvml.utilization(window.start, window.stop) if self._nvml else None
        return (
            None if measured is None else measured * (window.stop - window.start) / window.seconds
        )

    def figures(self, window: Window, began: float, ended: float) -> dict[str, Any]:
        span = window.start, window.stop
        cpu = self._cpu.seconds.rate(*span) if span[1] - span[0] >= _SHORTEST_CPU_SPAN else None
        sizes = self._memory.size.within(*span)
        quarter = len(sizes) // 4
        figures = {
            "cpu_utilization": None if cpu is None else min(1.0, cpu / self.cores),
            "peak_memory": int(max(self._memory.size.within(began, ended), default=0)) or None,
            "memory_growth": (
                int(statistics.median(sizes[-quarter:]) - statistics.median(sizes[:quarter]))
                if quarter
                else None
            ),
        }
        if self._nvml:
            power = self._nvml.power.within(*span)
            figures["gpu_power"] = statistics.fmean(power) if power else None
            figures["gpu_memory"] = max(self._nvml.memory.within(began, ended), default=None)
        return figures

    def series(
        self, line: Timeline, origin: float, epoch: int, has_accelerator: bool
    ) -> list[dict[str, float | None]]:
        stepped, busy = Track(), Track()
        for track, column, total in (
            (stepped, line.stepped, line.samples),
            (busy, line.busy, line.total_busy),
        ):
            track.times, track.values = [*line.arrived, line.ended], [*column, total]
        count = max(
            1, min(_POINTS_PER_EPOCH, line.batches, int((line.ended - line.started) / 0.25))
        )
        width = (line.ended - line.started) / count
        points = []
        for start in (line.started + number * width for number in range(count)):
            span = start, start + width
            cpu = self._cpu.seconds.rate(*span)
            point = {
                "time": span[1] - origin,
                "epoch": epoch,
                "samples_per_second": stepped.rate(*span),
                "gpu_utilization": busy.rate(*span) if has_accelerator else None,
                "cpu_utilization": None if cpu is None else min(1.0, cpu / self.cores),
                "memory": self._memory.size.at(span[1]),
                "requests_per_second": self._traffic.requests.rate(*span),
                "bytes_fetched_per_second": self._traffic.bytes.rate(*span),
            }
            points.append({name: value and round(value, 4) for name, value in point.items()})
        return points
