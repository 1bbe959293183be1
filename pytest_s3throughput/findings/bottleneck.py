"""Names the bottleneck, with the evidence and the next thing to try."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..results.labels import BackendKind, Bottleneck, CacheState, Code, Task, TimeKind
from ..results.metrics import Figures
from ..results.result import Finding, LoaderSettings, Rank, Result, Workload, task_of
from ..results.units import format_number, format_seconds, format_size, plural
from . import checkpoints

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
_HELPS = 1.1
_UNSEEN = 4
"""Beside so little waiting in a known client, another one does the reading."""
_PLAIN_WAITS = ("sleep", "acquire", "flock", "lockf")
_FIRST_TO_FIX = {
    Code.CLIENT_PER_SAMPLE: Bottleneck.CPU,
    Code.IDLE_WORKERS: Bottleneck.IDLE_WORKERS,
    Code.STRAGGLER: Bottleneck.STRAGGLER,
    **dict.fromkeys((Code.HEAD_BEFORE_GET, Code.SLOW_LISTING), Bottleneck.LATENCY),
    **dict.fromkeys((Code.REPEATED_GET, Code.READ_AHEAD_WASTE), Bottleneck.BANDWIDTH),
}
NO_LATENCY = "no latency"


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    evidence: str
    advice: str


def diagnose(result: Result) -> Diagnosis:
    if result.is_checkpoint:
        return Diagnosis(*checkpoints.diagnose(result))
    found = {finding.code: finding for finding in result.findings}
    evidence = _evidence(result)
    if advice := checkpoints.advice_for_loop(result):
        return Diagnosis(Bottleneck.CHECKPOINT, evidence, advice)
    if slow := straggler_finding(result):
        return Diagnosis(Bottleneck.STRAGGLER, evidence, slow.fix)
    bottleneck, advice = _cause(result)
    if Code.STALL in found and bottleneck in (Bottleneck.ACCELERATOR, Bottleneck.UNKNOWN):
        return Diagnosis(Bottleneck.STALL, evidence, found[Code.STALL].fix)
    if bottleneck == Bottleneck.ACCELERATOR or LoaderSettings.of(result).client:
        return Diagnosis(bottleneck, evidence, advice)
    # More workers would only multiply waste.
    if code := next((code for code in _FIRST_TO_FIX if code in found), None):
        is_vague = bottleneck == Bottleneck.UNKNOWN or code in (Code.IDLE_WORKERS, Code.STRAGGLER)
        return Diagnosis(_FIRST_TO_FIX[code] if is_vague else bottleneck, evidence, found[code].fix)
    return Diagnosis(bottleneck, evidence, advice)


def more_workers(result: Result) -> str:
    """The name of that what-if."""
    return plural(2 * LoaderSettings.of(result).workers, "worker")


def _gain(result: Result, what_if: str) -> float | None:
    rate = result.what_ifs.get(what_if)
    return rate and rate / result.samples_per_second


def _tried_workers(result: Result) -> str | None:
    """In place of an estimate. Empty if they did not help, and None if they were not tried."""
    if (gain := _gain(result, name := more_workers(result))) is None:
        return None
    return f"{name} (measured: {format_number(result.what_ifs[name])} samples/s)" * (gain > _HELPS)


def straggler(result: Result) -> Rank | None:
    busy = [rank.own_wait + rank.own_step for rank in result.ranks]
    if result.slowest_rank is None or max(busy) - min(busy) <= _STRAGGLER:
        return None
    return result.ranks[result.slowest_rank]


def straggler_finding(result: Result) -> Finding | None:
    if result.is_checkpoint or not (slow := straggler(result)):
        return None
    least = min(rank.own_wait + rank.own_step for rank in result.ranks)
    part = "loader" if slow.own_wait > slow.own_step else "step"
    fix = f"find what slows the {part} of rank {slow.rank} on {slow.host}"
    message = (  # without its code, since users match this warning's first words
        f"rank {slow.rank} on {slow.host} holds the others up: it spends "
        f"{slow.own_wait:.0%} of the time on its loader and {slow.own_step:.0%} on its "
        f"step, while another rank waits {1 - least:.0%} of the time for the rest; {fix}"
    )
    return Finding(Code.STRAGGLER, message, fix)


def _by_kind(result: Result) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for line in (line for hotspot in result.hotspots for line in hotspot.lines):
        seconds[line.kind] += line.seconds_per_sample  # type: ignore[assignment]
    # A wait in curl, plain HTTP or native code is for the store, if the store was that busy.
    unseen = min(_opaque_waits(result), result.store_seconds_per_sample or 0)
    if unseen > _UNSEEN * seconds[TimeKind.S3]:
        seconds.update({TimeKind.S3: unseen, TimeKind.WAITING: -unseen})  # type: ignore[arg-type]
    return seconds


def _opaque_waits(result: Result) -> float:
    return sum(
        line.seconds_per_sample
        for hotspot in result.hotspots
        for line in hotspot.lines
        if line.kind == TimeKind.WAITING and not (line.call or "").endswith(_PLAIN_WAITS)
    )


def _heaviest(result: Result, kind: TimeKind) -> str:
    """Empty without a profile, or if that time is in no function of the user's."""
    shares = [
        (sum(line.seconds_per_sample for line in lines), hotspot, lines[0])
        for hotspot in result.hotspots
        if (lines := [line for line in hotspot.lines if line.kind == kind])
    ]
    if not shares:
        return ""
    seconds, hotspot, line = max(shares, key=lambda share: share[0])
    place = f"{hotspot.function} ({hotspot.file}:{line.line})"
    return f"{format_seconds(seconds)} a sample in {place}" * hotspot.is_own


def _evidence(result: Result) -> str:
    parts = [
        f"the loop spent {result.data_wait:.0%} waiting for data "
        f"and {1 - result.data_wait:.0%} in the step"
    ]
    stalls = [found.message for found in result.findings if found.code == Code.STALL]
    parts += [*checkpoints.evidence_in_loop(result), *stalls]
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
    kinds = _by_kind(result) if not settings.client else Counter()
    # A short epoch has no reading of the CPU, but may have a profile.
    cpu_seconds = result.worker_cpu_seconds_per_sample or kinds[TimeKind.COMPUTING]

    if kinds[TimeKind.WAITING] > max(kinds[TimeKind.COMPUTING], kinds[TimeKind.S3]):
        where = _heaviest(result, TimeKind.WAITING) or "most of its time"
        is_uncounted = result.requests is None and result.backend != BackendKind.SIMULATED
        if is_uncounted and _opaque_waits(result) > kinds[TimeKind.WAITING] / 2:
            return Bottleneck.WAITING, (
                f"the loader waits {where}; if that is for a store, read more at a time, and "
                "otherwise remove that lock or call, or make it once"
            )
        return Bottleneck.WAITING, (
            f"the loader waits {where}, and not for S3; remove that sleep, lock or call, or make "
            "it once"
        )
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

    # A user's loader: its CPU time, and what the store or a profile saw of it.
    in_store = max(result.store_seconds_per_sample or 0, kinds[TimeKind.S3])
    if (gain := _gain(result, NO_LATENCY)) and gain > _HELPS:
        in_store = max(in_store, pace * (1 - 1 / gain))
    is_explained = cpu_seconds + in_store >= pace / 2 or bool(kinds)
    if cpu_seconds >= _SATURATED * pace or (is_explained and cpu_seconds > in_store):
        return Bottleneck.CPU, _spare_cores_advice(result, busy, pace, goal)
    if is_explained and in_store:
        return _store_cause(result, min(in_store, pace), pace, goal)
    how = "--throughput-profile" if "::" in result.test else "Meter(profile=True)"
    return Bottleneck.UNKNOWN, (
        f"neither the CPU nor the store, as far as can be seen, explains the wait; {how} names "
        "the line"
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
    tried = _tried_workers(result)
    more = f"{more}, " if tried is None else tried and f"{tried}, "
    if is_large:
        speed = (result.bytes_delivered or 0) / result.samples / read
        each = f"reads {format_size(speed)}/s" if speed else "waits on long transfers"
        how = (
            f"concurrency={4 * settings.concurrency}"
            if settings.client
            else "parallel ranged reads"
        )
        return Bottleneck.BANDWIDTH, (
            f"each worker {each}; {more and more + 'or '}{how} for more connections, {outcome}"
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
        f"{more}{at_once}, or {layout}, {outcome}"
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
    own = min(seconds, result.worker_cpu_seconds_per_sample or seconds)
    text = f"each worker needs {format_seconds(own)} of CPU a sample"
    cheaper = f"cut the {at}" if (at := _heaviest(result, TimeKind.COMPUTING)) else ""
    if (tried := _tried_workers(result)) or (tried is None and workers < cores):
        wanted = min(_needed(seconds, goal), cores) if goal else cores
        more = tried or f"{max(wanted, workers + 1)} workers, up to one a core"
        return f"{text} while cores are free; try {more}" + f", or {cheaper}" * bool(cheaper)
    return (
        f"{text}, and there are no cores to spare; {cheaper or 'decode more cheaply'}, or add cores"
    )


def _all_cores_advice(result: Result, workers: int, shortfall: float | None) -> str:
    used = (result.cpu_utilization or 0) * result.cores
    text = f"all cores are busy, at {format_seconds(used / result.samples_per_second)} a sample"
    if shortfall:
        text += f"; this GPU needs about {math.ceil(used * shortfall)} cores"
    settings, tips = LoaderSettings.of(result), []
    if heaviest := _heaviest(result, TimeKind.COMPUTING):
        return f"{text}. Cut the {heaviest}, or add cores"
    if settings.decode == "pillow":
        tips.append("decode='turbo'")
    if (settings.format or Workload.of(result).format) == "objects":
        tips.append("shards, which cost less CPU than a request for each sample")
    elif workers > 2 * result.cores:
        tips.append(f"one worker a core, not {workers}")
    return f"{text}. Try {', or '.join([*tips, 'smaller images', 'more cores'])}"


# What to beware of in a result.

_NOISY = 0.15
_SLOW_START = 0.25
_SUSPECT_SPEEDUP = 1.5


def warnings_about(result: Result, rounds_run: int) -> Iterator[str]:
    yield from (one.message for one in result.findings if one.code == Code.IDLE_WORKERS)
    if not result.steady and result.samples_needed and task_of(result) is Task.READING:
        is_charged = result.batches_ahead is None and not result.settings.get("client")
        has_slow_start = result.time_to_first_batch > _SLOW_START * result.seconds
        vouch = ". If its start-up is no work on data, say so with prefetch=, the batches it holds"
        yield (
            "too short to reach a steady state, so the rate is a lower bound; "
            f"it needs about {result.samples_needed:,} samples an epoch"
        ) + vouch * (is_charged and has_slow_start)
    yield from (finding.message for finding in result.findings if finding.code != Code.IDLE_WORKERS)
    rates = [one.samples_per_second for one in result.rounds]
    if dropped := rounds_run - len(rates):
        yield (
            f"{dropped} of {rounds_run} rounds were served from a warm cache and are "
            "left out; pass a function that makes a fresh loader, or use epochs="
        )
    if (
        result.cache == CacheState.UNKNOWN
        and rates[1:]
        and min(rates[1:]) > _SUSPECT_SPEEDUP * rates[0]
    ):
        yield (
            f"later rounds ran {min(rates[1:]) / rates[0]:.1f} times as fast as the first, "
            "perhaps from a warm cache; the first is the cold one"
        )
    elif len(rates) > 2 and (noise := statistics.stdev(rates) / statistics.fmean(rates)) > _NOISY:
        more = "a larger state" if result.is_checkpoint else "more samples a round"
        yield f"rounds vary by {noise:.0%}; use a quieter machine, or {more}"
    peak, limit = result.peak_memory, result.memory_limit
    if peak and limit and peak > 0.9 * limit:
        fewer = "; use fewer workers" + ", or streaming=True" * bool(result.settings.get("client"))
        sizes = f"{format_size(peak)} of {format_size(limit)}"
        yield f"memory peaked at {sizes}" + fewer * (not result.is_checkpoint)


def is_warmer(later: Figures, first: Figures) -> bool:
    """Whether a later round was served by a cache that the first one filled."""
    if later.cache == CacheState.WARM and first.cache == CacheState.COLD:
        return True
    if later.bytes_fetched is None or not first.bytes_fetched:
        return False
    return later.bytes_fetched / later.samples < 0.5 * first.bytes_fetched / first.samples
