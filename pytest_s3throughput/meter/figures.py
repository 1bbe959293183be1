"""From a trace and its window to figures."""

from __future__ import annotations

import math
import statistics
from dataclasses import replace

from ..results import metrics as pooling
from ..results.labels import CacheState
from ..results.metrics import Figures
from ..results.traffic import Traffic
from .contents import Volume
from .counting import Tally
from .probes import Contention, Track
from .timeline import Timeline, Window
from .tokens import Tokens
from .trace import LoaderStats, Readings, Trace
from .window import OwnWork, find_window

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


# The figures that reading adds to the meter's: counts, bytes, requests and the workers' times.


def with_count(figures: Figures, tally: Tally, is_emulated: bool, overlaps: bool) -> Figures:
    """Restates figures that were recorded by another count than the final one.

    The emulated accelerator slept by that count. Where loading `overlaps` with the step, the
    effect of the right sleep cannot be known, and the worse outcome is taken.
    """
    factor = tally.samples / figures.samples
    figures = replace(
        figures, samples=tally.samples, fewest_samples=tally.fewest, most_samples=tally.most
    )
    if factor == 1:
        return figures
    busy = figures.gpu_utilization or 0.0 if is_emulated else 0.0
    more = busy * (factor - 1)
    hidden_wait = max(0.0, -more) if overlaps else 0.0
    stretch = 1 + more + hidden_wait
    return replace(
        figures,
        samples_per_second=figures.samples_per_second * factor / stretch,
        data_wait=min(1.0, (figures.data_wait + hidden_wait) / stretch),
        gpu_utilization=min(1.0, (busy + more) / stretch) if busy else figures.gpu_utilization,
        seconds=figures.seconds * stretch,
        window_seconds=figures.window_seconds * stretch,
        samples_needed=figures.samples_needed and round(figures.samples_needed * factor),
    )


def with_tokens(figures: Figures, tokens: Tokens, line: Timeline, window: Window) -> Figures:
    """Long samples may be no slower than short ones, so a window that has them earns nothing."""
    each = tokens.total / figures.samples
    if window.steady:
        inside = tokens.running.rate(line.samples_by(window.start), line.samples_by(window.stop))
        each *= min(1.0, (inside or math.inf) * tokens.running.times[-1] / max(tokens.total, 1))
    rate = figures.samples_per_second * each
    return replace(figures, tokens=tokens.total, tokens_per_second=rate, padding=tokens.padding)


def with_work(figures: Figures, stats: LoaderStats) -> Figures:
    work, timed = stats.work, stats.work.timed_samples or 1
    return replace(
        figures,
        cache=stats.cache,
        read_seconds_per_sample=work.read_seconds / timed,
        decode_seconds_per_sample=work.decode_seconds / timed,
        worker_cpu_seconds_per_sample=work.cpu_seconds / timed,
        bytes_per_read=work.bytes_read / work.reads if work.reads else None,
    )


def with_traffic(figures: Figures, volume: Volume, traffic: Traffic | None) -> Figures:
    samples = figures.samples
    if volume.bytes:
        figures = replace(
            figures,
            bytes_per_second=figures.samples_per_second * volume.bytes / samples,
            bytes_delivered=volume.bytes if volume.is_exact else None,
        )
    if traffic:
        fetched, gets = traffic.bytes_fetched, traffic.requests["GET"]
        figures = replace(
            figures,
            requests=dict(traffic.requests),
            bytes_fetched=fetched,
            faults=dict(traffic.faults),
            store_seconds_per_sample=traffic.seconds / samples or None,
            bytes_per_read=figures.bytes_per_read or (fetched / gets if gets else None),
            cache=volume.cache if figures.cache == CacheState.UNKNOWN else figures.cache,
        )
    return pooling.with_ratios(figures)


# The window of a pass, with what a built-in loader knows of its own work.

_NEIGHBOUR = 0.1


def window_of(trace: Trace, stats: LoaderStats | None) -> Window:
    own = None
    if stats and stats.settings.access == "sequential" and stats.settings.format != "objects":
        # A client may have fetched much of a shard before the window opened.
        work, workers = stats.work, stats.settings.busy_workers or 1
        worked = max(work.read_seconds + work.decode_seconds, 1e-9)
        own = OwnWork(workers * work.timed_samples / worked, stats.first_batch_seconds)
    _, others, waited = contention_in(trace.readings.contention, trace.readings.cores, *trace.span)
    core_wait = (waited or 0) * ((others or 0) > _NEIGHBOUR)
    return find_window(trace.line, trace.prefetch, trace.served, own, core_wait)
