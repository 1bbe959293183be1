"""What limits a save and a load, and what saves cost a training loop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..results.labels import Bottleneck, TimeKind
from ..results.result import Result, Workload
from ..results.units import format_seconds, format_size, plural

_SATURATED = 0.75
_NOTABLE = 0.05
_LARGE_REQUEST = 2 * 10**6
_WASTE = 1.5


class _Phase(NamedTuple):
    name: str
    seconds: float
    cpu: float
    in_store: float | None
    size: int
    requests: int


def diagnose(result: Result) -> tuple[Bottleneck, str, str]:
    """The bottleneck of the longer phase, the evidence, and the advice for both."""
    requests = Counter(result.requests or {})
    reads = requests["GET"] + requests["HEAD"]
    save = _Phase(
        *("save", result.save_seconds or 0, result.save_cpu_seconds or 0),
        *(result.save_store_seconds, result.bytes_stored or 0, requests.total() - reads),
    )
    load = _Phase(
        *("load", result.load_seconds or 0, result.load_cpu_seconds or 0),
        *(result.load_store_seconds, result.bytes_fetched or result.bytes_delivered or 0, reads),
    )
    causes = [_cause(result, one) for one in sorted((save, load), key=lambda one: -one.seconds)]
    advice = [text for _, text in causes]
    if (result.read_amplification or 0) >= _WASTE:
        advice.append(
            f"the load fetched {result.read_amplification:.3g} times the bytes that it returned, "
            "so read only what it needs, and once"
        )
    if result.blocked_seconds == result.save_seconds:
        how = "method='async-dcp'" if Workload.of(result).method else "copy the state, and return"
        how += " a future" * (not Workload.of(result).method)
        advice.append(f"training stops for the whole save, unless it runs in the background: {how}")
    evidence = [_evidence(one) for one in (save, load)]
    if result.slowest_rank is not None:
        slow = result.ranks[result.slowest_rank]
        evidence.append(f"rank {slow.rank} on {slow.host} was the slowest")
    return causes[0][0], "; ".join(evidence), "; ".join(advice)


def _evidence(phase: _Phase) -> str:
    text = f"the {phase.name} took {format_seconds(phase.seconds)}"
    text += f", with {format_seconds(phase.cpu)} of CPU"
    if phase.in_store is None:
        return text
    return f"{text} and {phase.in_store / max(phase.seconds, 1e-9):.2g} requests in flight"


def _cause(result: Result, phase: _Phase) -> tuple[Bottleneck, str]:
    name, seconds, ranks = phase.name, max(phase.seconds, 1e-9), max(len(result.ranks), 1)
    rate, in_store = phase.size / seconds, phase.in_store
    if result.link_bandwidth and rate >= _SATURATED * result.link_bandwidth * ranks:
        return Bottleneck.BANDWIDTH, f"the {name} fills the link, so only fewer bytes would help"
    cores = phase.cpu / seconds
    is_store_idle = in_store is not None and in_store < seconds / 2
    is_one_core = cores >= _SATURATED or (is_store_idle and cores >= 0.5)
    if cores >= _SATURATED * result.cores or (is_one_core and (in_store is None or is_store_idle)):
        where = _heaviest(result, TimeKind.COMPUTING) or "copies, checksums and compression"
        return Bottleneck.CPU, f"the {name} is busy computing, so look at {where}"
    if is_store_idle:
        where = _heaviest(result, TimeKind.WAITING) or "its sleeps, locks and barriers"
        return Bottleneck.WAITING, f"the {name} waits, and not for S3, so look at {where}"
    if in_store is None:
        where = _heaviest(result, TimeKind.S3) or "--throughput-profile"
        return Bottleneck.UNKNOWN, f"the {name} waits, perhaps for the store; see {where}"
    if (each := phase.size / max(phase.requests, 1)) < _LARGE_REQUEST:
        return Bottleneck.LATENCY, (
            f"the {name} waits for {plural(phase.requests, 'request')} of {format_size(each)}, "
            "so send fewer and larger ones, or more at a time"
        )
    return Bottleneck.BANDWIDTH, (
        f"the {name} moves {format_size(phase.size / in_store)}/s on each connection, "
        "so use more connections"
    )


def _heaviest(result: Result, kind: TimeKind) -> str:
    """Of the user's own functions."""
    own = (one for one in result.hotspots if one.is_own and one.kind == kind)
    return next((f"{one.function} ({one.place})" for one in own), "")


def evidence_in_loop(result: Result) -> Iterator[str]:
    if (lost := result.checkpoint_seconds) is None:
        return
    stood = format_seconds(result.checkpoint_blocked_seconds or 0)
    text = f"checkpoints took {lost / result.seconds:.0%} of the time: the loop stood for {stood}"
    if result.checkpoint_slowdown is not None:
        text += f", and was {result.checkpoint_slowdown:.0%} slower during saves in the background"
    yield text


def advice_for_loop(result: Result) -> str | None:
    """None unless they are its bottleneck."""
    lost, stood = result.checkpoint_seconds or 0, result.checkpoint_blocked_seconds or 0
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
