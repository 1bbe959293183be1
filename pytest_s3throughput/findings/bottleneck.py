"""Names a result's bottleneck, which is the largest entry of its account, with the evidence."""

from __future__ import annotations

from typing import NamedTuple

from ..results.labels import START_UP_ENTRIES, Bottleneck, Code, Entry
from ..results.result import Finding, Result
from ..results.units import format_seconds
from . import SATURATED, checkpoints
from .advice import fix_for, is_about_bandwidth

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
