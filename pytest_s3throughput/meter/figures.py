"""Turns an epoch's trace into figures. Everything here is a pure function."""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import CacheState
from ..results.metrics import Figures, with_ratios
from ..results.traffic import Traffic
from .contents import Amount, Volume
from .counting import Tally
from .probes import Contention, Track
from .timeline import Timeline, Window
from .trace import LoaderStats, Readings, Trace
from .window import OwnWork, find_window

_SHORTEST_CPU_SPAN = 0.2
"""The kernel counts CPU time in ticks of 10 ms."""
_NEIGHBOUR = 0.1
"""Daemons and the kernel take up to this share of the cores on a quiet machine."""
_POINTS_PER_EPOCH = 40
"""This is enough for a chart, and keeps a saved run small."""
_SHORTEST_POINT = 0.25
"""The probes are read no more often than this, so a finer series would show nothing more."""


def window_of(trace: Trace, stats: LoaderStats | None, shuffle_buffer: int) -> Window:
    """Return the epoch's window, using what a built-in loader knows of its own work."""
    own = None
    if stats and stats.settings.access == "sequential" and stats.settings.format != "objects":
        # A client may have fetched much of a shard before the window opened.
        workers = stats.settings.busy_workers or 1
        worked = max(stats.work.read_seconds + stats.work.decode_seconds, 1e-9)
        own = OwnWork(workers * stats.work.timed_samples / worked, stats.first_batch_seconds)
    shares = contention_in(trace.readings.contention, trace.readings.cores, *trace.span)
    has_neighbour = (shares.others or 0) > _NEIGHBOUR
    core_wait = (shares.waited or 0.0) if has_neighbour else 0.0
    return find_window(
        trace.line, trace.prefetch, trace.served, own, core_wait, trace.complete, shuffle_buffer
    )


def gpu_utilization(trace: Trace, window: Window) -> tuple[float | None, str | None]:
    """Return the share of the window for which the accelerator was busy, and its source."""
    seconds = max(window.seconds, 1e-9)
    if trace.gpu and trace.gpu.nvml:
        share = trace.gpu.nvml.utilization(window.start, window.stop)
        if share is not None:
            return min(1.0, share * (window.stop - window.start) / seconds), "nvml"
    if trace.gpu or trace.line.total_busy:
        return min(1.0, window.busy / seconds), "cuda-events" if trace.gpu else "emulated"
    return None, None


def _cpu_share(readings: Readings, start: float, stop: float) -> float | None:
    track = readings.cpu_seconds
    if not track.times:
        return None
    cores_used = track.rate(start, min(stop, track.times[-1]))
    return None if cores_used is None else min(1.0, cores_used / readings.cores)


def _loader_cpu_per_sample(trace: Trace, window: Window, share: float) -> float:
    """Return all of the pipeline's CPU time for one sample, less the step's."""
    used = share * trace.readings.cores * (window.stop - window.start)
    in_step = trace.step_cpu / max(trace.line.samples - trace.line.batch_size, 1)
    return max(0.0, used / max(window.samples, 1) - in_step)


class CoreShares(NamedTuple):
    """The shares of the usable cores that our processes and other processes took."""

    ours: float | None = None
    others: float | None = None
    waited: float | None = None
    """The share of the time for which our processes waited for a core."""


def contention_in(seen: Contention, cores: float, start: float, stop: float) -> CoreShares:
    """Return the shares of the cores that we and that others took.

    Give it a whole epoch, since only at its ends are all probes read at the same moment.
    """
    if not seen.taken.times:
        return CoreShares()
    stop = min(stop, seen.taken.times[-1])
    own = seen.own.rate(start, stop)
    if own is None or stop - start < _SHORTEST_CPU_SPAN:
        return CoreShares()
    taken = max(own, seen.taken.rate(start, stop) or 0, seen.in_quota.rate(start, stop) or 0)
    ours = min(1.0, own / cores)
    waited = seen.waited.rate(start, stop)
    return CoreShares(
        ours=ours,
        others=min(1.0, taken / cores) - ours,
        waited=None if waited is None else min(1.0, waited),
    )


def _growth(sizes: list[float]) -> int | None:
    """Return by how much the last quarter of the readings lies above the first."""
    quarter = len(sizes) // 4
    if not quarter:
        return None
    return int(statistics.median(sizes[-quarter:]) - statistics.median(sizes[:quarter]))


def figures_of(trace: Trace, window: Window) -> Figures:
    """Return the figures that the timeline and the probes give for a window."""
    line = trace.line
    readings = trace.readings
    nvml = trace.gpu.nvml if trace.gpu else None
    power = nvml.power.within(window.start, window.stop) if nvml else None
    gpu_memory = nvml.memory.within(*trace.span) if nvml else None
    cpu = None
    if window.stop - window.start >= _SHORTEST_CPU_SPAN:
        cpu = _cpu_share(readings, window.start, window.stop)
    loader_cpu = None if cpu is None else _loader_cpu_per_sample(trace, window, cpu)
    shares = contention_in(readings.contention, readings.cores, *trace.span)
    sizes = readings.memory.within(*trace.span) or [0.0]
    return Figures(
        samples=trace.samples,
        seconds=line.seconds,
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
        cpu_taken_by_test=shares.ours,
        cpu_taken_by_others=shares.others,
        cpu_wait=shares.waited,
        worker_cpu_seconds_per_sample=loader_cpu,
        peak_memory=int(max(sizes)) or None,
        loader_memory=int(max(sizes) - sizes[0]) or None,
        memory_growth=_growth(readings.memory.within(window.start, window.stop)),
    )


def series_of(
    trace: Trace, origin: float, epoch: int, samples: int
) -> list[dict[str, float | None]]:
    """Return the epoch as a time series, whose times count from `origin`.

    `samples` is the epoch's final count, which the audit may have corrected.
    """
    line = trace.line
    readings = trace.readings
    times = [*line.arrived, line.ended]
    stepped = Track(
        times, (count * samples / trace.samples for count in [*line.stepped, line.samples])
    )
    busy = Track(times, [*line.busy, line.total_busy])
    count = max(1, min(_POINTS_PER_EPOCH, line.batches, int(line.seconds / _SHORTEST_POINT)))
    width = line.seconds / count
    points = []
    for number in range(count):
        start = line.started + number * width
        stop = start + width
        point = {
            "time": stop - origin,
            "epoch": epoch,
            "samples_per_second": stepped.rate(start, stop),
            "gpu_utilization": busy.rate(start, stop) if trace.gpu or line.total_busy else None,
            "cpu_utilization": _cpu_share(readings, start, stop),
            "memory": readings.memory.at(stop),
            "requests_per_second": readings.requests.rate(start, stop),
            "bytes_fetched_per_second": readings.bytes_fetched.rate(start, stop),
        }
        points.append({name: _rounded(value) for name, value in point.items()})
    return points


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


# The figures that reading adds to the meter's: counts, bytes, requests and the workers' times.


def with_count(figures: Figures, tally: Tally, is_emulated: bool, overlaps: bool) -> Figures:
    """Add the final count, and restate the figures if they were recorded by another one.

    The emulated accelerator slept by the other. Where loading `overlaps` with the step, the
    effect of the right sleep cannot be known, and the worse outcome is taken.
    """
    factor = tally.samples / figures.samples
    if tally.doubt:
        figures = replace(
            figures,
            samples=tally.samples,
            unconfirmed_count=tally.doubt.counted,
            suggested_count=tally.doubt.suggestion,
            slept_by_count=is_emulated or None,
        )
    else:
        figures = replace(
            figures, samples=tally.samples, fewest_samples=tally.samples, most_samples=tally.samples
        )
    if factor == 1:
        return figures
    busy = (figures.gpu_utilization or 0.0) if is_emulated else 0.0
    more = busy * (factor - 1)
    hidden_wait = max(0.0, -more) if overlaps else 0.0
    stretch = 1 + more + hidden_wait
    needed = figures.samples_needed
    return replace(
        figures,
        samples_per_second=figures.samples_per_second * factor / stretch,
        data_wait=min(1.0, (figures.data_wait + hidden_wait) / stretch),
        gpu_utilization=min(1.0, (busy + more) / stretch) if busy else figures.gpu_utilization,
        seconds=figures.seconds * stretch,
        window_seconds=figures.window_seconds * stretch,
        samples_needed=None if needed is None else round(needed * factor),
    )


def with_amount(figures: Figures, amount: Amount, line: Timeline, window: Window) -> Figures:
    """Add the amount. Its rate is not raised by a window that happens to have longer samples."""
    per_sample = amount.total / figures.samples
    if window.steady:
        inside = amount.running.rate(line.samples_by(window.start), line.samples_by(window.stop))
        if inside and amount.total:
            per_sample *= min(1.0, inside * amount.running.times[-1] / amount.total)
    return replace(
        figures,
        unit=amount.unit,
        amount=amount.total,
        amount_per_second=figures.samples_per_second * per_sample,
        padding=amount.padding,
        padding_error=amount.padding_error,
    )


def with_work(figures: Figures, stats: LoaderStats) -> Figures:
    """Add the times that a built-in loader took of its own work."""
    work = stats.work
    timed = work.timed_samples or 1
    return replace(
        figures,
        cache=stats.cache,
        read_seconds_per_sample=work.read_seconds / timed,
        decode_seconds_per_sample=work.decode_seconds / timed,
        worker_cpu_seconds_per_sample=work.cpu_seconds / timed,
        bytes_per_read=work.bytes_read / work.reads if work.reads else None,
    )


def with_traffic(figures: Figures, volume: Volume, traffic: Traffic | None) -> Figures:
    """Add the bytes that were delivered, and the requests that fetched them."""
    samples = figures.samples
    if volume.bytes:
        figures = replace(
            figures,
            bytes_per_second=figures.samples_per_second * volume.bytes / samples,
            bytes_delivered=volume.bytes if volume.is_exact else None,
        )
    if traffic:
        fetched = traffic.bytes_fetched
        gets = traffic.requests["GET"]
        figures = replace(
            figures,
            requests=dict(traffic.requests),
            bytes_fetched=fetched,
            faults=dict(traffic.faults),
            store_seconds_per_sample=traffic.seconds / samples or None,
            bytes_per_read=figures.bytes_per_read or (fetched / gets if gets else None),
            cache=volume.cache if figures.cache == CacheState.UNKNOWN else figures.cache,
        )
    return with_ratios(figures)
