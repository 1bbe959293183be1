"""The wording that all reports share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..result import Result
from ..units import format_number, format_seconds, format_size, plural

OPEN_VERDICTS = ("inconclusive", "incomparable", "new")


def short_name(test: str) -> str:
    return test.partition("::")[2] or test


def family(result: Result) -> str:
    """The test function, without its parameters."""
    return result.test.partition("[")[0].partition(" #")[0]


def variant(result: Result) -> str:
    return result.test[len(family(result)) :].strip().replace("[", "", 1).replace("]", "", 1) or "-"


def sources(result: Result) -> str:
    store = result.workload.get("store")
    accelerator = result.accelerator
    if result.gpu_utilization_source in ("nvml", "cuda-events"):
        accelerator += f" (utilisation from {result.gpu_utilization_source})"
    return f"backend: {result.backend}{f' ({store})' if store else ''}; accelerator: {accelerator}"


def grouped(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """By test function and sources, so that unlike results are never shown as comparable."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((family(result), sources(result)), []).append(result)
    return {key: sorted(members, key=_place) for key, members in groups.items()}


def _place(result: Result) -> tuple[object, ...]:
    """Runs are interleaved for fairness, and shown in order for reading."""
    settings = result.settings
    shard = result.workload.get("shard_size") or 0
    return shard, settings.get("client", ""), settings.get("workers", 0), len(result.ranks)


def stand_ins(results: Sequence[Result]) -> str:
    """What was not the real thing."""
    found = {
        "simulated S3": any(r.backend == "simulated" for r in results),
        "moto, no real speed": any(r.backend == "moto" for r in results),
        "emulated GPU": any(r.gpu_utilization_source == "emulated" for r in results),
    }
    return ", ".join(name for name, present in found.items() if present)


def configuration(result: Result) -> str:
    settings, shard = result.settings, result.workload.get("shard_size")
    parts = [settings.get("client", "own loader"), plural(settings.get("workers", 0), "worker")]
    if settings.get("concurrency", 1) > 1:
        parts.append(f"concurrency {settings['concurrency']}")
    if format := result.workload.get("format"):
        size = f"{format_size(shard)} " if shard else ""
        parts.append("one object per sample" if format == "objects" else f"{size}{format} shards")
    if result.ranks:
        parts.append(plural(len(result.ranks), "rank"))
    return ", ".join([*parts, f"{plural(result.samples, 'sample')} a round"])


def _shown(value: Any, show: Callable[[Any], str]) -> str:
    return "-" if value is None else show(value)


def rate(figures: Any) -> str:
    return (">=" if not figures.steady else "") + format_number(figures.samples_per_second)


def outcome(result: Result) -> str:
    unjudged = any(check.outcome == "not evaluated" for check in result.checks)
    if result.outcome == "passed" and unjudged:
        return "not evaluated"
    return "FAILED" if result.outcome == "failed" else result.outcome or ""


_PERCENT = "{:.0%}".format
COLUMNS: dict[str, Callable[[Any], str]] = {
    "samples/s": rate,
    "MB/s": lambda f: _shown(f.bytes_per_second, lambda value: format_number(value / 1e6)),
    "GPU": lambda f: _shown(f.gpu_utilization, _PERCENT),
    "wait": lambda f: _PERCENT(f.data_wait),
    "CPU": lambda f: _shown(f.cpu_utilization, _PERCENT),
    "memory": lambda f: _shown(f.peak_memory, format_size),
    "start": lambda f: format_seconds(f.time_to_first_batch),
    "req/sample": lambda f: _shown(f.requests_per_sample, "{:.3g}".format),
}


def failures(result: Result, strict: bool = False) -> list[str]:
    lines = [check.message for check in result.checks if check.outcome == "failed"]
    seen = result.comparison
    if seen and (seen.verdict == "regressed" or (strict and seen.verdict in OPEN_VERDICTS)):
        lines.append(
            verdict(result) + ("" if seen.verdict == "regressed" else " (--throughput-strict)")
        )
    return lines


def verdict(result: Result) -> str:
    seen = result.comparison
    assert seen
    return f"{seen.verdict}{f' against {seen.baseline}' if seen.baseline else ''}: {seen.message}"


def explain_failure(result: Result, problems: Sequence[str]) -> str:
    lines = [
        *problems,
        f"  configuration: {configuration(result)}",
        f"  {sources(result)}; cache: {result.cache}",
        f"  bottleneck: {result.bottleneck}",
        f"  evidence: {result.evidence}",
        f"  next: {result.advice}",
    ]
    return "\n".join([*lines, *(f"  warning: {warning}" for warning in result.warnings)])
