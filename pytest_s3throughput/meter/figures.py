"""From a trace and its window to figures."""

from __future__ import annotations

import statistics

from ..model.metrics import Figures
from .contention import Contention
from .probes import Track
from .span import Window
from .trace import Readings, Trace

_SHORTEST_CPU_SPAN = 0.2
"""The kernel counts CPU time in ticks of 10 ms."""
_POINTS_PER_EPOCH = 40


def gpu_utilization(trace: Trace, window: Window) -> tuple[float | None, str | None]:
    """The share, and its source."""
    nvml, seconds = trace.readings.nvml, max(window.seconds, 1e-9)
    if trace.gpu and nvml and (share := nvml.utilization(window.start, window.stop)) is not None:
        return min(1.0, share * (window.stop - window.start) / seconds), "nvml"
    if trace.gpu or trace.line.total_busy:
        return min(1.0, window.busy / seconds), "cuda-events" if trace.gpu else "emulated"
    return None, None


def _cpu_share(readings: Readings, start: float, stop: float) -> float | None:
    used = readings.cpu_seconds.rate(start, min(stop, *readings.cpu_seconds.times[-1:], stop))
    return None if used is None else min(1.0, used / readings.cores)


def _loader_cpu(trace: Trace, window: Window, share: float) -> float:
    """For one sample: all of the pipeline's CPU time but the step's."""
    line, used = trace.line, share * trace.readings.cores * (window.stop - window.start)
    in_step = trace.step_cpu / max(line.samples - line.delivered[0], 1)
    return max(0.0, used / max(window.samples, 1) - in_step)


def contention_in(
    seen: Contention, cores: float, start: float, stop: float
) -> tuple[float | None, float | None, float | None]:
    """The shares of the cores that we and that others took, and the share of time that we waited.

    Give it a whole epoch: only at its ends are all of our processes known.
    """
    stop = min([stop, *seen.own.times[-1:]])
    if stop - start < _SHORTEST_CPU_SPAN or (own := seen.own.rate(start, stop)) is None:
        return None, None, None
    taken = max(own, *(track.rate(start, stop) or 0 for track in (seen.taken, seen.in_quota)))
    ours, waited = min(1.0, own / cores), seen.waited.rate(start, stop)
    return ours, min(1.0, taken / cores) - ours, waited and min(1.0, waited)


def figures_of(trace: Trace, window: Window) -> Figures:
    line, readings, span = trace.line, trace.readings, (window.start, window.stop)
    nvml = readings.nvml if trace.gpu else None
    sizes = readings.memory.within(*span)
    quarter = len(sizes) // 4
    power = nvml.power.within(*span) if nvml else None
    gpu_memory = nvml.memory.within(*trace.span) if nvml else None
    cpu = _cpu_share(readings, *span) if span[1] - span[0] >= _SHORTEST_CPU_SPAN else None
    ours, others, waited = contention_in(readings.contention, readings.cores, *trace.span)
    return Figures(
        samples=trace.samples,
        seconds=line.ended - line.started,
        samples_per_second=window.rate,
        data_wait=min(1.0, window.waited / max(window.seconds, 1e-9)),
        time_to_first_batch=trace.time_to_first_batch,
        steady=window.steady,
        complete=trace.complete,
        samples_needed=window.samples_needed,
        window_seconds=window.seconds,
        wait_p50=line.wait_at(0.5),
        wait_p99=line.wait_at(0.99),
        wait_max=line.longest_wait if line.batches > 1 else None,
        wait_at_end=line.wait_at_end,
        gpu_utilization=gpu_utilization(trace, window)[0],
        gpu_power=statistics.fmean(power) if power else None,
        gpu_memory=int(max(gpu_memory)) if gpu_memory else None,
        cpu_utilization=cpu,
        cpu_taken_by_test=ours,
        cpu_taken_by_others=others,
        cpu_wait=waited,
        worker_cpu_seconds_per_sample=None if cpu is None else _loader_cpu(trace, window, cpu),
        peak_memory=int(max(readings.memory.within(*trace.span), default=0)) or None,
        memory_growth=(
            int(statistics.median(sizes[-quarter:]) - statistics.median(sizes[:quarter]))
            if quarter
            else None
        ),
    )


def series_of(trace: Trace, origin: float, epoch: int) -> list[dict[str, float | None]]:
    line, readings = trace.line, trace.readings
    stepped, busy = Track(), Track()
    stepped.times = busy.times = [*line.arrived, line.ended]
    stepped.values, busy.values = [*line.stepped, line.samples], [*line.busy, line.total_busy]
    count = max(1, min(_POINTS_PER_EPOCH, line.batches, int((line.ended - line.started) / 0.25)))
    width = (line.ended - line.started) / count
    points = []
    for start in (line.started + number * width for number in range(count)):
        span = start, start + width
        point = {
            "time": span[1] - origin,
            "epoch": epoch,
            "samples_per_second": stepped.rate(*span),
            "gpu_utilization": busy.rate(*span) if trace.gpu or line.total_busy else None,
            "cpu_utilization": _cpu_share(readings, *span),
            "memory": readings.memory.at(span[1]),
            "requests_per_second": readings.requests.rate(*span),
            "bytes_fetched_per_second": readings.bytes_fetched.rate(*span),
        }
        points.append({name: value and round(value, 4) for name, value in point.items()})
    return points
