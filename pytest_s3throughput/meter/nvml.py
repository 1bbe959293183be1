"""A GPU's utilisation, memory and power, from NVIDIA's management library."""

from __future__ import annotations

import contextlib
import statistics
import time
from typing import Any

import pynvml

from .probes import Track

_LONGEST_PERIOD = 1.0
"""NVML averages utilisation over 1/6 s to 1 s, by product."""


class NvmlProbe:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.busy_seconds = Track()
        """A running total, from the driver's own time-stamped samples."""
        self.polled = Track()
        """The utilisation at each reading, for a driver that keeps no samples."""
        self.memory = Track()
        self.power = Track()
        self._last_stamp = 0

    @classmethod
    def open(cls, uuid: str) -> NvmlProbe | None:
        """Find a device by its UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES."""
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError:
            return None
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        for kind in ("GPU", "MIG"):
            with contextlib.suppress(pynvml.NVMLError):
                return cls(pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{bare}"))
        pynvml.nvmlShutdown()
        return None

    def close(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def read(self, now: float) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            self._read_samples(now - time.time())
        if not self.busy_seconds.times:
            with contextlib.suppress(pynvml.NVMLError):
                self.polled.add(now, pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu / 100)
        with contextlib.suppress(pynvml.NVMLError):
            self.memory.add(now, pynvml.nvmlDeviceGetMemoryInfo(self._handle).used)
        with contextlib.suppress(pynvml.NVMLError):
            self.power.add(now, pynvml.nvmlDeviceGetPowerUsage(self._handle) / 1000)

    def _read_samples(self, clock_offset: float) -> None:
        kind = pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = pynvml.nvmlDeviceGetSamples(self._handle, kind, self._last_stamp)
        for sample in sorted(samples, key=lambda sample: sample.timeStamp):
            if sample.timeStamp <= self._last_stamp:
                continue
            busy = 0.0
            if self.busy_seconds.values:
                period = (sample.timeStamp - self._last_stamp) / 1e6
                busy = self.busy_seconds.values[-1] + period * sample.sampleValue.uiVal / 100
            self.busy_seconds.add(sample.timeStamp / 1e6 + clock_offset, busy)
            self._last_stamp = sample.timeStamp

    def utilization(self, start: float, stop: float) -> float | None:
        """Return the busy share, or None if NVML has none (MIG) or is too coarse for the span."""
        if stop - start < 2 * _LONGEST_PERIOD:
            return None
        times = self.busy_seconds.times
        if len(times) > 1:
            first = max(start, times[0])
            last = min(stop, times[-1])
            if last - first > 0.75 * (stop - start):  # The samples cover most of the span.
                return self.busy_seconds.rate(first, last)
        readings = self.polled.within(start + _LONGEST_PERIOD, stop)
        return statistics.fmean(readings) if len(readings) >= 3 else None
