"""What limits a save and a load, and what saves cost a training loop."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ..results.labels import Bottleneck, Code, TimeKind
from ..results.metrics import Figures
from ..results.result import Finding, Result, Workload
from ..results.units import format_seconds, format_size, plural
from . import LARGE_REQUEST, SATURATED, WASTE

_NOTABLE = 0.05
"""Saves that take less of a loop's time are ignored, as a data wait of that size is."""
_ROOM_FOR_METADATA = 10**6
"""Names, headers and padding take fewer bytes than this."""


class _Phase(NamedTuple):
    name: str
    seconds: float
    cpu: float
    in_store: float | None
    """The sum of its requests' seconds, if that is known."""
    size: int
    requests: int


def diagnose(result: Result) -> tuple[Bottleneck, str, str]:
    """Return the bottleneck of the longer phase, and the evidence and the advice for both."""
    requests = Counter(result.requests or {})
    reads = requests["GET"] + requests["HEAD"]
    save = _Phase(
        name="save",
        seconds=result.save_seconds or 0,
        cpu=result.save_cpu_seconds or 0,
        in_store=result.save_store_seconds,
        size=result.bytes_stored or 0,
        requests=requests.total() - reads,
    )
    load = _Phase(
        name="load",
        seconds=result.load_seconds or 0,
        cpu=result.load_cpu_seconds or 0,
        in_store=result.load_store_seconds,
        size=result.bytes_fetched or result.bytes_delivered or 0,
        requests=reads,
    )
    longer, shorter = sorted((save, load), key=lambda phase: -phase.seconds)
    bottleneck, first_advice = _cause(result, longer)
    advice = [first_advice, _cause(result, shorter)[1]]
    if (result.read_amplification or 0) >= WASTE:
        advice.append(
            f"the load fetched {result.read_amplification:.3g} times the bytes that it returned, "
            "so read only what it needs, and once"
        )
    if result.blocked_seconds == result.save_seconds:
        is_built_in = Workload.of(result).method
        how = "method='async-dcp'" if is_built_in else "copy the state, and return a future"
        advice.append(f"training stops for the whole save, unless it runs in the background: {how}")
    evidence = [_evidence(save), _evidence(load)]
    if result.slowest_rank is not None:
        slow = result.ranks[result.slowest_rank]
        evidence.append(f"rank {slow.rank} on {slow.host} was the slowest")
    return bottleneck, "; ".join(evidence), "; ".join(advice)


def oversized(figures: Figures) -> Finding | None:
    """Report a checkpoint that takes far more room than the values that it holds."""
    stored = figures.bytes_stored or 0
    used = figures.bytes_delivered or 0
    if not used or stored < max(WASTE * used, used + _ROOM_FOR_METADATA):
        return None
    return Finding.of(
        Code.OVERSIZED_CHECKPOINT,
        f"the checkpoint takes {format_size(stored)} for {format_size(used)} of values",
        "clone the tensors that are views of larger ones, since torch saves the whole storage, "
        "and store nothing twice",
    )


def _evidence(phase: _Phase) -> str:
    text = f"the {phase.name} took {format_seconds(phase.seconds)}"
    text += f", with {format_seconds(phase.cpu)} of CPU"
    if phase.in_store is None:
        return text
    return f"{text} and {phase.in_store / max(phase.seconds, 1e-9):.2g} requests in flight"


def _cause(result: Result, phase: _Phase) -> tuple[Bottleneck, str]:
    name = phase.name
    seconds = max(phase.seconds, 1e-9)
    in_store = phase.in_store
    rate = phase.size / seconds
    ranks = max(len(result.ranks), 1)
    if result.link_bandwidth and rate >= SATURATED * result.link_bandwidth * ranks:
        return Bottleneck.BANDWIDTH, f"the {name} fills the link, so only fewer bytes would help"
    cores = phase.cpu / seconds
    is_store_idle = in_store is not None and in_store < seconds / 2
    is_one_core = cores >= SATURATED or (is_store_idle and cores >= 0.5)
    if cores >= SATURATED * result.cores or (is_one_core and (in_store is None or is_store_idle)):
        where = _heaviest(result, TimeKind.COMPUTING) or "copies, checksums and compression"
        return Bottleneck.CPU, f"the {name} is busy computing, so look at {where}"
    if is_store_idle:
        where = _heaviest(result, TimeKind.WAITING) or "its sleeps, locks and barriers"
        return Bottleneck.WAITING, f"the {name} waits, and not for S3, so look at {where}"
    if in_store is None:
        where = _heaviest(result, TimeKind.S3) or "--throughput-profile"
        return Bottleneck.UNKNOWN, f"the {name} waits, perhaps for the store; see {where}"
    each = phase.size / max(phase.requests, 1)
    if each < LARGE_REQUEST:
        return Bottleneck.LATENCY, (
            f"the {name} waits for {plural(phase.requests, 'request')} of {format_size(each)}, "
            "so send fewer and larger ones, or more at a time"
        )
    return Bottleneck.BANDWIDTH, (
        f"the {name} moves {format_size(phase.size / in_store)}/s on each connection, "
        "so use more connections"
    )


def _heaviest(result: Result, kind: TimeKind) -> str | None:
    """Name the user's function with the most time of this kind."""
    for hotspot in result.hotspots:
        if hotspot.is_own and hotspot.kind == kind:
            return f"{hotspot.function} ({hotspot.place})"
    return None


def evidence_in_loop(result: Result) -> str | None:
    """Describe what saves cost a training loop, if it had any."""
    lost = result.checkpoint_seconds
    if lost is None:
        return None
    stood = format_seconds(result.checkpoint_blocked_seconds or 0)
    text = f"checkpoints took {lost / result.seconds:.0%} of the time: the loop stood for {stood}"
    if result.checkpoint_slowdown is not None:
        text += f", and was {result.checkpoint_slowdown:.0%} slower during saves in the background"
    return text


def advice_for_loop(result: Result) -> str | None:
    """Return the advice for a training loop whose saves are its bottleneck, or else None."""
    lost = result.checkpoint_seconds or 0
    stood = result.checkpoint_blocked_seconds or 0
    if not lost or lost < max(_NOTABLE, result.data_wait / 2) * result.seconds:
        return None
    text = f"checkpoints took {lost / result.seconds:.0%} of the time"
    if stood >= lost / 2:
        return f"{text}; save less often, or in the background"
    return (
        f"{text}, since a save in the background slowed the loop by "
        f"{result.checkpoint_slowdown or 0:.0%}; save less often, or give the save fewer threads "
        "or a process of its own"
    )
