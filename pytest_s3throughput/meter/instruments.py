"""All the probes, under one sampler."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

from ..model.traffic import Traffic
from . import limits
from .contention import ContentionProbe
from .cuda import name_and_uuid
from .probes import Sampler
from .resources import CpuProbe, MemoryProbe, ProcessTree, ProportionalMemory, TrafficProbe
from .timeline import Timeline
from .trace import Readings

if TYPE_CHECKING:
    from .nvml import NvmlProbe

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
