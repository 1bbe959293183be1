"""All the probes, under one sampler."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from ..model.traffic import Traffic
from . import limits
from .contention import ContentionProbe
from .cuda import current_gpu
from .probes import Sampler
from .resources import CpuProbe, MemoryProbe, ProcessTree, ProportionalMemory, TrafficProbe
from .timeline import Timeline
from .trace import Readings

if TYPE_CHECKING:
    from .nvml import NvmlProbe

_IDLE_GPU = 0.05


class Instruments:
    def __init__(
        self,
        servers: Callable[[], Collection[int]],
        count_traffic: Callable[[], Traffic | None],
        clock: Callable[[], float],
    ) -> None:
        self._cores = limits.cores()
        tree = ProcessTree(servers)
        exact = ProportionalMemory(tree)
        self._cpu, self._memory = CpuProbe(tree), MemoryProbe(tree, exact)
        self._traffic = TrafficProbe(count_traffic)
        self._contention = ContentionProbe(tree, servers, self._cores)
        probes = tree, self._cpu, self._contention, exact, self._memory, self._traffic
        self.sampler = Sampler(probes, clock)
        self._nvml: NvmlProbe | None = None
        self.gpu_name: str | None = None

    def attach_gpu(self) -> None:
        if self.gpu_name is None:
            from .nvml import NvmlProbe

            self.gpu_name, uuid = current_gpu()
            self._nvml = NvmlProbe.open(uuid)
            if self._nvml:
                self.sampler.add(self._nvml)

    def gpu_was_busy(self, line: Timeline) -> bool:
        """The only sign of steps that replay a CUDA graph and then wait for it."""
        share = self._nvml.utilization(line.started, line.ended) if self._nvml else None
        return (share or 0) > _IDLE_GPU

    def readings(self) -> Readings:
        tracks = self._cpu.seconds, self._memory.size, self._traffic.requests, self._traffic.bytes
        seen = self._contention.seen
        return Readings(self._cores, *tracks, self._nvml, seen, self._memory.unshared)

    def close(self) -> None:
        self.sampler.stop()
        if self._nvml:
            self._nvml.close()
