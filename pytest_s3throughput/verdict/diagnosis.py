"""Names the bottleneck, with the evidence and the next thing to try."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..model.labels import Bottleneck
from ..model.result import Rank, Result
from ..model.setup import LoaderSettings, Workload
from ..model.units import format_seconds, format_size, plural

_FED = 0.05
"""Below this data wait, the step sets the pace."""
_SATURATED = 0.75
_NOTABLE_EDGES = 0.1
_MOST_WORKERS = 256
"""A step that more would take to feed is no real one, such as an empty loop."""
_WASTE = 1.5
_STRAGGLER = 0.2
_LARGE_READ = 2 * 10**6
"""From here on a request at S3's speed spends as long on its bytes as on its first one."""


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    evidence: str
    advice: str


def diagnose(result: Result) -> Diagnosis:
    if slow := straggler(result):
        part = "loader" if slow.own_wait > slow.own_step else "step"
        advice = (
            f"find what slows the {part} of rank {slow.rank} on {slow.host}; the others wait for it"
        )
        return Diagnosis(Bottleneck.STRAGGLER, _evidence(result), advice)
    bottleneck, advice = _cause(result)
    stalled = any(finding.code == Bottleneck.STALL for finding in result.findings)
    if stalled and bottleneck in (Bottleneck.ACCELERATOR, Bottleneck.UNKNOWN):
        bottleneck = Bottleneck.STALL
        advice = "find what the loader does during the long wait, and shorten it or do it earlier"
    return Diagnosis(bottleneck, _evidence(result), advice)


def straggler(result: Result) -> Rank | None:
    busy = [rank.own_wait + rank.own_step for rank in result.ranks]
    if result.slowest_rank is None or max(busy) - min(busy) <= _STRAGGLER:
        return None
    return result.ranks[result.slowest_rank]


def _evidence(result: Result) -> str:
    parts = [
        f"the loop spent {result.data_wait:.0%} waiting for data "
        f"and {1 - result.data_wait:.0%} in the step"
    ]
    stalls = [found.message for found in result.findings if found.code == Bottleneck.STALL]
    parts += stalls[:1]
    edges = result.time_to_first_batch + (result.wait_at_end or 0)
    if result.steady and not stalls and edges >= _NOTABLE_EDGES * result.seconds > 0:
        parts.append(
            f"outside the steady window it waited {format_seconds(edges)} "
            f"of {format_seconds(result.seconds)}"
        )
    read, decode = result.read_seconds_per_sample, result.decode_seconds_per_sample
    if read is not None and decode is not None and read + decode:
        parts.append(
            f"workers spent {read / (read + decode):.0%} reading ({format_seconds(read)} a sample)"
            f" and {decode / (read + decode):.0%} decoding ({format_seconds(decode)})"
        )
    if result.cpu_utilization is not None:
        parts.append(f"CPU at {result.cpu_utilization:.0%} of {result.cores:g} cores")
    return "; ".join(parts)


def _cause(result: Result) -> tuple[Bottleneck, str]:
    has_step = result.accelerator != "none"
    if has_step and result.data_wait < _FED:
        if result.headroom is None:
            how = "--throughput-headroom" if "::" in result.test else "run() without a step"
            return Bottleneck.ACCELERATOR, f"the loader keeps up; {how} shows by how much"
        return (
            Bottleneck.ACCELERATOR,
            f"the loader keeps up, and could go {result.headroom:.2g} times as fast",
        )

    ranks = max(len(result.ranks), 1)
    settings = LoaderSettings.of(result)
    workers = max(settings.workers, 1)
    busy = min(workers, settings.busy_workers or workers)
    rate = result.samples_per_second / ranks
    # What the step would take if it never waited; without a step, there is no such goal.
    goal = rate / max(1 - result.data_wait, 1e-6) if has_step else None
    cpu = result.cpu_utilization or 0.0
    read, decode = result.read_seconds_per_sample, result.decode_seconds_per_sample
    # The time that one worker has for a sample. Without workers, loader and step take turns.
    pace = (workers / rate) * (1 if settings.workers else result.data_wait)
    cpu_seconds = result.worker_cpu_seconds_per_sample or 0.0

    if cpu >= _SATURATED and (settings.workers or cpu_seconds >= _SATURATED * pace):
        return Bottleneck.CPU, _all_cores_advice(result, workers, goal and goal / rate)
    if busy < workers:
        return Bottleneck.IDLE_WORKERS, (
            f"only {busy} of {workers} workers have work; "
            f"use smaller shards or more samples, so that there are at least "
            f"{workers * ranks} shards"
        )
    fetch_rate = (result.bytes_fetched or 0) / result.samples * rate
    if result.link_bandwidth and fetch_rate >= _SATURATED * result.link_bandwidth:
        return Bottleneck.BANDWIDTH, (
            f"the link is full at {format_size(fetch_rate)}/s, and more workers will not help; "
            "store smaller samples, or cache them if there are several epochs"
        )
    if read is not None and decode is not None:
        worked = read + decode
        if decode > read or cpu_seconds > _SATURATED * worked:
            return Bottleneck.CPU, _spare_cores_advice(result, busy, cpu_seconds or worked, goal)
        return _store_cause(result, read, worked, goal)

    # A user's loader: all we have is its CPU time, and what the simulator saw of it.
    if cpu_seconds >= _SATURATED * pace:
        return Bottleneck.CPU, _spare_cores_advice(result, busy, pace, goal)
    if (in_store := result.store_seconds_per_sample or 0) >= pace / 2:
        return _store_cause(result, min(in_store, pace), pace, goal)
    return Bottleneck.UNKNOWN, (
        "neither the CPU nor the store, as far as can be seen, explains the wait; look for locks "
        "and sleeps" + ", or measure s3_dataset.loader() for comparison" * ("::" in result.test)
    )


def _needed(seconds_per_sample: float, goal: float) -> int:
    return math.ceil(seconds_per_sample * goal * 1.1)


def _store_cause(
    result: Result, read: float, worked: float, goal: float | None
) -> tuple[Bottleneck, str]:
    """Names only what this loader can change: `concurrency=` and `access=` are the built-in's."""
    settings, format = LoaderSettings.of(result), Workload.of(result).format
    is_large = (result.bytes_per_read or 0) >= _LARGE_READ
    if waste := _wasted_requests(result):
        return Bottleneck.BANDWIDTH if is_large else Bottleneck.LATENCY, waste
    more, outcome = "more workers", "would raise the rate"
    if goal and (needed := _needed(worked, goal)) <= _MOST_WORKERS:
        fed = "feed this GPU" if result.gpu_utilization is not None else "keep the step fed"
        more, outcome = f"about {plural(needed, 'worker')}", f"would {fed}"
    if is_large:
        speed = (result.bytes_delivered or 0) / result.samples / read
        each = f"reads {format_size(speed)}/s" if speed else "waits on long transfers"
        how = (
            f"concurrency={4 * settings.concurrency}"
            if settings.client
            else "parallel ranged reads"
        )
        return Bottleneck.BANDWIDTH, (
            f"each worker {each}; {more}, or {how} for more connections, {outcome}"
        )
    if (settings.format or format) in (None, "objects"):
        layout = "shards of 100 MB to 1 GB"
    elif not settings.client:
        layout = "fewer and larger reads, such as each shard from start to end"
    else:
        layout = "access='sequential'" if settings.access == "random" else "larger shards"
    at_once = "several requests at a time in each"
    at_once = f"concurrency={8 * settings.concurrency}" if settings.client else at_once
    return Bottleneck.LATENCY, (
        f"each worker waits {format_seconds(read)} a sample; "
        f"{more}, {at_once}, or {layout}, {outcome}"
    )


def _wasted_requests(result: Result) -> str | None:
    """More workers would only multiply these."""
    if LoaderSettings.of(result).client:
        return None
    requests = dict(result.requests or {})
    gets = requests.pop("GET", 0)
    kind = max(requests, key=requests.__getitem__, default=None)
    if kind and requests[kind] >= max((_WASTE - 1) * gets, result.samples / 4):
        remedy = "list once, and keep the keys" if kind == "LIST" else "a GET gives the size too"
        return (
            f"it sent {plural(requests[kind], f'{kind} request')} beside {plural(gets, 'GET')}, "
            f"and those fetch no data; drop them ({remedy})"
        )
    if (result.read_amplification or 0) >= _WASTE:
        return (
            f"it fetched {result.read_amplification:.3g} times the bytes that it delivered; lower "
            "the client's read-ahead or block size, and fetch nothing twice"
        )
    return None


def _spare_cores_advice(result: Result, workers: int, seconds: float, goal: float | None) -> str:
    cores = math.floor(result.cores)
    text = f"each worker needs {format_seconds(seconds)} of CPU a sample"
    if workers >= cores:
        return f"{text}, and there are no cores to spare; decode more cheaply, or add cores"
    wanted = min(_needed(seconds, goal), cores) if goal else cores
    return f"{text} while cores are free; try {max(wanted, workers + 1)} workers, up to one a core"


def _all_cores_advice(result: Result, workers: int, shortfall: float | None) -> str:
    used = (result.cpu_utilization or 0) * result.cores
    text = f"all cores are busy, at {format_seconds(used / result.samples_per_second)} a sample"
    if shortfall:
        text += f"; this GPU needs about {math.ceil(used * shortfall)} cores"
    settings, tips = LoaderSettings.of(result), []
    if settings.decode == "pillow":
        tips.append("decode='turbo'")
    if (settings.format or Workload.of(result).format) == "objects":
        tips.append("shards, which cost less CPU than a request for each sample")
    elif workers > 2 * result.cores:
        tips.append(f"one worker a core, not {workers}")
    return f"{text}. Try {', or '.join([*tips, 'smaller images', 'more cores'])}"
