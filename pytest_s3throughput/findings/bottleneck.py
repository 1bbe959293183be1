"""Names a result's bottleneck, the largest entry of its account, with evidence and advice."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..results.labels import START_UP_ENTRIES, BackendKind, Bottleneck, Code, Entry, TimeKind
from ..results.result import Finding, Hotspot, LoaderSettings, Result, Workload
from ..results.units import format_number, format_seconds, format_size, plural
from . import LARGE_REQUEST, SATURATED, WASTE, checkpoints
from .plan import SampleCost, step_rate

_FED = 0.05
"""Below this data wait, the step sets the pace."""
_NOTABLE = 0.05
"""The evidence leaves out the entries that took less of the time."""
_STRAGGLER = 0.2
"""Healthy ranks differ by less than this in the share of the time for which they are busy."""
_NAMES = {
    **dict.fromkeys(START_UP_ENTRIES, Bottleneck.START_UP),
    Entry.STORE: Bottleneck.LATENCY,
    Entry.COMPUTING: Bottleneck.CPU,
    Entry.GARBAGE_COLLECTION: Bottleneck.GARBAGE_COLLECTION,
    Entry.HAND_OVER: Bottleneck.HAND_OVER,
    Entry.CORE: Bottleneck.CPU,
    Entry.WAITING: Bottleneck.WAITING,
    Entry.SLOWEST: Bottleneck.STRAGGLER,
    Entry.STEP: Bottleneck.ACCELERATOR,
    Entry.UNEXPLAINED: Bottleneck.UNKNOWN,
}
_ON_A_CORE = {
    Entry.COMPUTING: None,
    Entry.GARBAGE_COLLECTION: Code.GARBAGE_COLLECTION,
    Entry.HAND_OVER: Code.COSTLY_HAND_OVER,
}
"""The entries that need a core, each with the finding that blames it even on a busy machine."""
_OF_START_UP = {Code.LARGE_DATASET, Code.RESTART_EACH_EPOCH}
_OF_WORKERS = {Code.IDLE_WORKERS: Bottleneck.IDLE_WORKERS, Code.STRAGGLER: Bottleneck.STRAGGLER}
_FIRST_TO_FIX = (
    Code.CLIENT_PER_SAMPLE,
    *_OF_WORKERS,
    Code.HEAD_BEFORE_GET,
    Code.SLOW_LISTING,
    Code.REPEATED_GET,
    Code.READ_AHEAD_WASTE,
    Code.OVERSUBSCRIBED,
    Code.SLOW_SAMPLES,
    Code.SLOWING_WITHIN_EPOCH,
)
"""These findings' fixes come before other advice, since more workers would multiply the waste."""


class Diagnosis(NamedTuple):
    bottleneck: Bottleneck
    evidence: str
    advice: str


def diagnose(result: Result) -> Diagnosis:
    if result.is_checkpoint:
        return Diagnosis(*checkpoints.diagnose(result))
    bottleneck, advice = _cause(result)
    return Diagnosis(bottleneck, _evidence(result), advice)


def largest_entry(result: Result) -> Entry:
    """Return the entry of the account that holds the loop back most.

    That is the step only if the loop hardly waits. A start-up counts only if the rate includes it,
    or if a finding shows it to be a fault, since a test's epoch is shorter than a real one.
    """
    has_bad_start = any(finding.code in _OF_START_UP for finding in result.findings)
    if result.has_step and result.data_wait < _FED and not has_bad_start:
        return Entry.STEP
    seconds = {entry: (result.account or {}).get(entry, 0.0) for entry in Entry}
    del seconds[Entry.STEP]
    start_up = {entry: seconds.pop(entry) for entry in START_UP_ENTRIES}
    if has_bad_start or (not result.steady and not result.is_cut_short):
        seconds[max(start_up, key=start_up.__getitem__)] = sum(start_up.values())
    work = max(_ON_A_CORE, key=seconds.__getitem__)
    ours = result.cpu_taken_by_test or 0.0
    taken = ours + (result.cpu_taken_by_others or 0.0)
    is_fault = any(finding.code == _ON_A_CORE[work] for finding in result.findings)
    largest = max(seconds, key=seconds.__getitem__)
    has_free_cores = max(taken, result.cpu_utilization or 0.0) < SATURATED
    if seconds[largest] and largest is not Entry.CORE and has_free_cores and not is_fault:
        return largest
    # Time spent waiting for cores that the loader itself occupies counts as the loader's work.
    share_of_ours = ours / (taken or 1)
    self_inflicted = seconds[Entry.CORE] * (1.0 if is_fault else share_of_ours)
    seconds[work] += self_inflicted
    seconds[Entry.CORE] -= self_inflicted
    largest = max(seconds, key=seconds.__getitem__)
    return largest if seconds[largest] else Entry.UNEXPLAINED


def _cause(result: Result) -> tuple[Bottleneck, str]:
    if advice := checkpoints.advice_for_loop(result):
        return Bottleneck.CHECKPOINT, advice
    if straggler := straggler_finding(result):
        return Bottleneck.STRAGGLER, straggler.fix
    entry = largest_entry(result)
    bottleneck = _NAMES[entry]
    if entry is Entry.STORE and is_about_bandwidth(result):
        bottleneck = Bottleneck.BANDWIDTH
    fixes = {finding.code: finding.fix for finding in result.findings}
    has_no_line = entry is Entry.WAITING and not result.hotspots
    is_vague = has_no_line or entry in (Entry.STEP, Entry.UNEXPLAINED, Entry.FIRST_BATCH)
    if Code.STALL in fixes and is_vague:
        return Bottleneck.STALL, fixes[Code.STALL]
    has_bad_start = entry in START_UP_ENTRIES and fixes.keys() & _OF_START_UP
    if entry is not Entry.STEP and not has_bad_start:
        for code in filter(fixes.__contains__, _FIRST_TO_FIX):
            return _OF_WORKERS.get(code, bottleneck), fixes[code]
    return bottleneck, fix_for(result, entry)


def straggler_finding(result: Result) -> Finding | None:
    """Report a rank that is busy for much more of the time than another."""
    if result.is_checkpoint or result.slowest_rank is None:
        return None
    busy = [rank.own_wait + rank.own_step for rank in result.ranks]
    if max(busy) - min(busy) <= _STRAGGLER:
        return None
    slow = result.ranks[result.slowest_rank]
    part = "loader" if slow.own_wait > slow.own_step else "step"
    return Finding.of(
        Code.STRAGGLER,
        f"rank {slow.rank} on {slow.host} holds the others up: it spends "
        f"{slow.own_wait:.0%} of the time on its loader and {slow.own_step:.0%} on its "
        f"step, while another rank waits {1 - min(busy):.0%} of the time for the rest",
        f"find what slows the {part} of rank {slow.rank} on {slow.host}",
    )


def shares_of_time(result: Result) -> str:
    """Return the account in a sentence, the largest entry first."""
    entries = sorted((result.account or {}).items(), key=lambda item: -item[1])
    shares = [
        f"{seconds / result.seconds:.0%} {entry}"
        for entry, seconds in entries
        if seconds >= _NOTABLE * result.seconds
    ]
    if not shares:
        return ""
    return f"the {format_seconds(result.seconds)} measured were {', '.join(shares)}"


def _evidence(result: Result) -> str:
    parts = [
        f"the loop spent {result.data_wait:.0%} waiting for data "
        f"and {1 - result.data_wait:.0%} in the step"
    ]
    if saves := checkpoints.evidence_in_loop(result):
        parts.append(saves)
    parts += [finding.message for finding in result.findings if finding.code == Code.STALL]
    if shares := shares_of_time(result):
        parts.append(shares)
    if result.cpu_utilization is not None:
        parts.append(f"CPU at {result.cpu_utilization:.0%} of {result.cores:g} cores")
    return "; ".join(parts)


# What to do about each entry of the account. Advice names only what this loader can change.


NO_LATENCY = "no latency"
"""The name of the what-if in which the simulator answers at once."""

_HELPS = 1.1
"""A smaller gain may be noise, since a what-if has one round and a prediction is no better."""
_MOST_WORKERS = 256
"""A step that would need more workers than this is not a real one, but perhaps an empty loop."""
_BOLDEST_STEP = 4
"""With no step to feed, at most this many times the workers are suggested at once."""
_BUSY_NEIGHBOUR = 0.25
"""Other processes that take this share of the cores slow any loader that computes."""
_FINDINGS = {
    **dict.fromkeys(START_UP_ENTRIES, (Code.LARGE_DATASET, Code.RESTART_EACH_EPOCH)),
    Entry.GARBAGE_COLLECTION: (Code.GARBAGE_COLLECTION,),
    Entry.HAND_OVER: (Code.COSTLY_HAND_OVER,),
    Entry.CORE: (Code.OVERSUBSCRIBED,),
    Entry.SLOWEST: (Code.IDLE_WORKERS, Code.SLOW_SAMPLES, Code.STRAGGLER),
}
"""The findings that say why an entry is large."""

FIX_COLLECTOR = (
    "call gc.freeze() once the dataset is built, so that the collector no longer walks it, or keep "
    "its records in arrays"
)
FIX_HAND_OVER = (
    "have collate_fn pack a batch into a few tensors, since each tensor crosses between processes "
    "on its own, and all else is pickled"
)


def doubled_workers_name(result: Result) -> str:
    """Return the name of the what-if that doubles the workers."""
    return plural(2 * LoaderSettings.of(result).workers, "worker")


def is_about_bandwidth(result: Result) -> bool:
    """Return whether the loader waits for the store's bandwidth, as opposed to its latency."""
    return _is_link_full(result) or (result.bytes_per_read or 0) >= LARGE_REQUEST


def fix_for(result: Result, entry: str) -> str:
    """Return what would make this entry of the result's account smaller."""
    for finding in result.findings:
        if finding.code in _FINDINGS.get(Entry(entry), ()):
            return finding.fix
    match Entry(entry):
        case Entry.STEP:
            return _about_headroom(result)
        case Entry.STORE:
            return _about_store(result)
        case Entry.COMPUTING | Entry.CORE:
            return _about_cpu(result, Entry(entry))
        case Entry.WAITING:
            return _about_waiting(result)
        case Entry.GARBAGE_COLLECTION:
            return FIX_COLLECTOR
        case Entry.HAND_OVER:
            return _about_hand_over(result)
        case Entry.SLOWEST:
            return _about_slowest(result)
        case Entry.UNEXPLAINED:
            return (
                "neither the CPU nor the store, as far as can be seen, explains the wait; "
                f"{_how_to_profile(result)} names the line"
            )
    return _about_start_up(result, Entry(entry))


def _is_in_pytest(result: Result) -> bool:
    return "::" in result.test  # Only pytest's node IDs contain this.


def _how_to_profile(result: Result) -> str:
    return "--throughput-profile" if _is_in_pytest(result) else "Meter(profile=True)"


def _about_headroom(result: Result) -> str:
    if result.headroom is not None:
        return f"the loader keeps up, and could go {result.headroom:.2g} times as fast"
    how = "--throughput-headroom" if _is_in_pytest(result) else "run() without a step"
    return f"the loader keeps up; {how} shows by how much"


def _about_start_up(result: Result, entry: Entry) -> str:
    seconds = sum((result.account or {}).get(part, 0.0) for part in START_UP_ENTRIES)
    text = f"start-up took {format_seconds(seconds)} of {format_seconds(result.seconds)}"
    hotspot = next(iter(result.startup_hotspots), None)
    # Hotspots are of one epoch, and are summed over its workers.
    in_profile = sum(hotspot.seconds_per_sample for hotspot in result.startup_hotspots)
    whole = max(in_profile, seconds / max(len(result.epochs), 1))
    if hotspot and hotspot.is_own and hotspot.seconds_per_sample > whole / 2:
        text += f", most of it in {hotspot.function} ({hotspot.place})"
    remedy = "do that work once, when the data is prepared"
    if entry is Entry.FIRST_BATCH:
        remedy = "do less before the first batch, as with a smaller shuffle buffer or a saved index"
    elif entry is Entry.STARTING_WORKERS:
        remedy = "persistent_workers=True starts the workers only once"
    return f"{text}; {remedy}, and a longer epoch shows what limits the loader after that"


def _about_hand_over(result: Result) -> str:
    if LoaderSettings.of(result).client:
        return "the loop's process is busy receiving batches; use a larger batch_size"
    return f"the loop's process is busy receiving batches; use larger ones, and {FIX_HAND_OVER}"


def _about_slowest(result: Result) -> str:
    if result.ranks:
        return "the ranks wait for each other's batches; a larger prefetch_factor evens those out"
    return (
        "workers stand idle behind one whose batch takes longer; a larger prefetch_factor lets "
        "them go on"
    )


def _about_waiting(result: Result) -> str:
    where = _heaviest(result, TimeKind.WAITING) or "most of its time"
    lines = [line for hotspot in result.hotspots for line in hotspot.lines]
    waits = [line for line in lines if line.kind == TimeKind.WAITING]
    longest = max(waits, key=lambda line: line.seconds_per_sample, default=None)
    is_uncounted = result.requests is None and result.backend != BackendKind.SIMULATED
    if longest and longest.is_plain_wait:
        return (
            f"the loader waits {where}, and not for S3; remove that sleep or lock, or take it once"
        )
    if is_uncounted:
        text = f"the loader waits {where}; if that is for a store or a disk"
    else:
        text = f"the loader waits {where}, and not for S3; if that is for a disk"
    text += ", read more at a time, and otherwise remove that wait"
    return text if result.hotspots else f"{text}. {_how_to_profile(result)} names the line"


def _about_cpu(result: Result, entry: Entry) -> str:
    settings = LoaderSettings.of(result)
    cost = SampleCost.of(result)
    heaviest = _heaviest(result, TimeKind.COMPUTING)
    cheaper = f"cut the {heaviest}" if heaviest else "compute less for each sample"
    if settings.decode == "pillow":
        cheaper = "try decode='turbo'"
    elif settings.client and settings.format == "objects":
        cheaper = "use shards, which cost less CPU than a request for each sample"
    others = result.cpu_taken_by_others or 0.0
    if entry is Entry.CORE and others >= _BUSY_NEIGHBOUR:
        return (
            f"other processes took {others:.0%} of the cores, so the loader had to wait for one; "
            f"give it cores of its own, or {cheaper}"
        )
    if cost is None:
        return f"{cheaper}, or add cores"
    if settings.workers and cost.in_loop * _rate_of_rank(result) >= SATURATED:
        return (
            f"the loop's own process needs {format_seconds(cost.in_loop)} a sample, which no "
            f"worker takes off it; move that work into the dataset or collate_fn, or {cheaper}"
        )
    needs = f"a sample needs {format_seconds(cost.cpu)} of CPU"
    if more := _effect_of_adding_workers(result):
        return f"{needs} while cores are free; {more}, or {cheaper}"
    if others >= _BUSY_NEIGHBOUR:
        text = f"{needs}, and other processes took {others:.0%} of the cores"
    elif (result.cpu_utilization or 0.0) >= SATURATED:
        text = f"all cores are busy, and {needs}"
    else:
        text = f"{needs}, and more workers would gain little on {result.cores:g} cores"
    if result.plan:
        text += f"; {_consumer(result)} needs about {plural(result.plan.cores, 'core')}"
    return f"{text}; {cheaper}, or add cores"


def _rate_of_rank(result: Result) -> float:
    return result.samples_per_second / max(len(result.ranks), 1)


def _consumer(result: Result) -> str:
    return "the step" if result.gpu_utilization is None else "this GPU"


def _fetch_rate(result: Result) -> float:
    return (result.bytes_fetched or 0) / result.samples * _rate_of_rank(result)


def _is_link_full(result: Result) -> bool:
    return _fetch_rate(result) >= SATURATED * (result.link_bandwidth or math.inf)


def _about_store(result: Result) -> str:
    settings = LoaderSettings.of(result)
    if _is_link_full(result):
        return (
            f"the link is full at {format_size(_fetch_rate(result))}/s, and more workers will not "
            "help; store smaller samples, or cache them if there are several epochs"
        )
    if not settings.client and (waste := _wasted_requests(result)):
        return waste
    waited = (result.work_per_sample or {}).get(Entry.STORE, 0.0)
    if is_about_bandwidth(result):
        how = "parallel ranged reads"
        if settings.client:
            how = f"concurrency={4 * settings.concurrency}"
        remedy = f"use {how} for more connections"
    else:
        how = "send several requests at a time in each"
        if settings.client:
            how = f"use concurrency={8 * settings.concurrency}"
        remedy = f"{how}, or use {_better_layout(result)}"
    if more := _effect_of_adding_workers(result):
        remedy = f"{more}, or {remedy}"
    return f"each worker waits {format_seconds(waited)} a sample for the store; {remedy}"


def _better_layout(result: Result) -> str:
    settings = LoaderSettings.of(result)
    if (settings.format or Workload.of(result).format) in (None, "objects"):
        return "shards of 100 MB to 1 GB"
    if not settings.client:
        return "fewer and larger reads, such as each shard from start to end"
    return "access='sequential'" if settings.access == "random" else "larger shards"


def _effect_of_adding_workers(result: Result) -> str | None:
    """Return what more workers would do on this machine, or None if they would not help."""
    rate = _rate_of_rank(result)
    wanted = step_rate(result)
    name = doubled_workers_name(result)
    if (measured := result.what_ifs.get(name)) is not None:
        if measured <= _HELPS * result.samples_per_second:
            return None
        return f"{name} (measured: {format_number(measured)} samples/s) would raise the rate"
    cost = SampleCost.of(result)
    if cost is None:
        return None
    workers = max(LoaderSettings.of(result).workers, 1)
    ranks_on_host = max(sum(rank.host == result.ranks[0].host for rank in result.ranks), 1)
    cores = result.cores * (1 - (result.cpu_taken_by_others or 0.0)) / ranks_on_host
    if wanted:
        needed = max(cost.workers_for(wanted), workers + 1)
        if needed <= _MOST_WORKERS and cost.rate(needed, cores) >= wanted:
            return f"about {plural(needed, 'worker')} would feed {_consumer(result)}"
    # More workers are worth their memory only until they reach most of what is possible.
    most = cost.rate(_BOLDEST_STEP * workers, cores)
    counts = range(workers + 1, _BOLDEST_STEP * workers + 1)
    count = next(count for count in counts if _HELPS * cost.rate(count, cores) >= most)
    predicted = cost.rate(count, cores)
    if predicted <= _HELPS * max(rate, cost.rate(workers, cores)):
        return None
    text = f"{plural(count, 'worker')} would give about {float(f'{predicted:.2g}'):,g} samples/s"
    if result.plan and wanted:
        text += f" of the {format_number(wanted)} that {_consumer(result)} takes"
    return text


def _heaviest(result: Result, kind: TimeKind) -> str | None:
    """Describe the function with the most time of this kind, if it is one of the user's."""

    def seconds_in(hotspot: Hotspot) -> float:
        return sum(line.seconds_per_sample for line in hotspot.lines if line.kind == kind)

    hotspot = max(result.hotspots, key=seconds_in, default=None)
    if not (hotspot and hotspot.is_own and seconds_in(hotspot)):
        return None
    line = next(line for line in hotspot.lines if line.kind == kind)
    seconds = format_seconds(seconds_in(hotspot))
    return f"{seconds} a sample in {hotspot.function} ({hotspot.file}:{line.line})"


def _wasted_requests(result: Result) -> str | None:
    """Describe requests or bytes that more workers would only multiply."""
    others = dict(result.requests or {})
    gets = others.pop("GET", 0)
    kind = max(others, key=lambda kind: others[kind], default=None)
    if kind and others[kind] >= max((WASTE - 1) * gets, result.samples / 4):
        remedy = "list once, and keep the keys" if kind == "LIST" else "a GET gives the size too"
        return (
            f"it sent {plural(others[kind], f'{kind} request')} beside {plural(gets, 'GET')}, "
            f"and those fetch no data; drop them ({remedy})"
        )
    if (result.read_amplification or 0) >= WASTE:
        return (
            f"it fetched {result.read_amplification:.3g} times the bytes that it delivered; lower "
            "the client's read-ahead or block size, and fetch nothing twice"
        )
    return None
