"""The wording that all reports share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..results.labels import BackendKind, Outcome, Verdict
from ..results.metrics import (
    BLOCKED,
    BYTES,
    LOAD,
    METRICS,
    NUMBER,
    RATE,
    RATIO,
    SAVE,
    SECONDS,
    Unit,
)
from ..results.redaction import redact
from ..results.result import Change, Comparison, Hotspot, LoaderSettings, Result, Workload
from ..results.traffic import Traffic
from ..results.units import format_number, format_seconds, format_size, plural, table

# Users' own text, such as the names of functions, files and keys, made fit to show.


def printable(text: str) -> str:
    """One line, with no credential and nothing that a terminal would obey."""
    words = " ".join(redact(str(text)).split())
    return "".join(letter if letter.isprintable() else "?" for letter in words)


def shortened(text: str, width: int) -> str:
    """Cut after redacting, since half a credential matches no pattern. Both ends are kept."""
    whole, head = printable(text), width // 3
    return whole if len(whole) <= width else f"{whole[:head]}…{whole[head + 1 - width :]}"


# The few functions that explain a result, as the cells of a table.

_ROWS = 5
_LEAST_SHARE = 0.03
_NOTABLE_GROWTH = 0.1
_NOTABLE_CORE_WAIT = 0.2
_SMALL_MATRIX = 4
_NOTABLE_SETUP_SECONDS = 0.1
"""Making a loader object takes less, and is not worth a line."""


@dataclass(frozen=True)
class Row:
    function: str
    place: str
    times: list[str]
    doing: str


@dataclass(frozen=True)
class Breakdown:
    title: str
    columns: list[str]
    """The heading of each of a row's times."""
    rows: list[Row]
    notes: list[str]

    def lines(self) -> list[str]:
        names = table([[row.function, row.place] for row in self.rows], left=(0, 1))
        cells = [[self.title, *self.columns, ""]] + [
            [f"  {name}", *row.times, row.doing] for name, row in zip(names, self.rows, strict=True)
        ]
        return [*table(cells, left=(0, len(self.columns) + 1)), *self.notes]


def is_wanted(result: Result, matrix: Sequence[Result]) -> bool:
    """A table for each result would bury a large matrix."""
    return len(matrix) <= _SMALL_MATRIX or result.outcome == Outcome.FAILED


def breakdown(result: Result, most: int = _ROWS) -> Breakdown | None:
    seen = result.comparison
    changes = seen.changes if seen else []
    now = sum(one.seconds_per_sample for one in result.hotspots or changes)
    least = _LEAST_SHARE * max(now, sum(one.before for one in changes))
    if not least:
        return None
    shown = _moved(changes, least, most) if changes else _heaviest(result.hotspots, least, most)
    notes = []
    if changes and seen and seen.verdict == Verdict.REGRESSED and not _has_grown(changes, least):
        example = ", such as fewer workers" * (not result.is_checkpoint)
        notes.append(f"no function grew notably, so the cause is elsewhere{example}")
    if (wait := result.core_wait_per_sample or 0) > _NOTABLE_CORE_WAIT * now:
        notes.append(
            f"another {format_seconds(wait)} {result.each} went on waiting for a free core"
        )
    title = f"where the time went, in ms {result.each}"
    return Breakdown(title, ["before", "now"] if changes else ["now"], _rows(shown), notes)


def _heaviest(hotspots: Sequence[Hotspot], least: float, most: int) -> Sequence[Hotspot]:
    return [one for one in hotspots if one.seconds_per_sample >= least][:most] or hotspots[:1]


def _moved(changes: Sequence[Change], least: float, most: int) -> Sequence[Hotspot]:
    """What shrank most is kept too: it explains a gain, or a function that was only renamed."""
    large = [one for one in changes if max(_times(one)) >= least]
    kept = large[:1] + sorted(large[1:], key=lambda one: -abs(one.growth))[: most - 1]
    return [one for one in large if one in kept] or changes[:1]


def _has_grown(changes: Sequence[Change], least: float) -> bool:
    return any(one.growth >= max(least, _NOTABLE_GROWTH * one.before) for one in changes)


def _times(one: Hotspot) -> list[float]:
    return (
        [one.before, one.seconds_per_sample]
        if isinstance(one, Change)
        else [one.seconds_per_sample]
    )


def _rows(shown: Sequence[Hotspot]) -> list[Row]:
    longest = max(1e-7, *(time for one in shown for time in _times(one))) * 1000
    decimals = max(1, 1 - math.floor(math.log10(longest)))
    return [
        Row(
            shortened(one.function, 40),
            f"{shortened(one.file, 40)}:{one.line}",
            [f"{time * 1000:,.{decimals}f}" for time in _times(one)],
            shortened(one.kind, 20) + (f", in {shortened(one.call, 48)}" if one.call else ""),
        )
        for one in shown
    ]


_COMPARED: dict[str, tuple[str, Unit]] = {
    "tokens_per_second": ("tokens/s", NUMBER),
    "samples_per_second": ("samples/s", NUMBER),
    "seconds": ("round", SECONDS),
    "cpu_seconds_per_sample": ("CPU per sample", SECONDS),
    "requests_per_sample": ("requests per sample", RATIO),
    "peak_memory": ("memory", BYTES),
    "time_to_first_batch": ("start-up", SECONDS),
    **{m.name: (m.checkpoint_column, m.unit) for m in METRICS.values() if m.checkpoint_column},
}


def short_name(test: str) -> str:
    return test.partition("::")[2] or test


def family(result: Result) -> str:
    """The test function, without its parameters."""
    return result.test.partition("[")[0].partition(" #")[0]


def variant(result: Result) -> str:
    return result.test[len(family(result)) :].strip().replace("[", "", 1).replace("]", "", 1) or "-"


def sources(result: Result) -> str:
    store = Workload.of(result).store
    accelerator = result.accelerator
    if result.gpu_utilization_source in ("nvml", "cuda-events"):
        accelerator += f" (utilisation from {result.gpu_utilization_source})"
    work = "checkpoints" if result.is_checkpoint else f"accelerator: {accelerator}"
    return f"backend: {result.backend}{f' ({store})' if store else ''}; {work}"


def headline(result: Result) -> str:
    if result.is_checkpoint:
        return ", ".join(f"{m.checkpoint_column} {m.cell(result)}" for m in (BLOCKED, SAVE, LOAD))
    return f"{RATE.cell(result)} samples/s"


def grouped(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """By test function and sources, so that unlike results are never shown as comparable."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((family(result), sources(result)), []).append(result)
    return {
        key: sorted(members, key=_place) if any("[" in one.test for one in members) else members
        for key, members in groups.items()
    }


def _place(result: Result) -> tuple[object, ...]:
    """A matrix's runs are interleaved for fairness, and shown in order for reading."""
    settings, shard = LoaderSettings.of(result), Workload.of(result).shard_size
    return shard or 0, settings.client or "", settings.workers, len(result.ranks)


def stand_ins(results: Sequence[Result]) -> str:
    """What was not the real thing."""
    found = {
        "simulated S3": any(r.backend == BackendKind.SIMULATED for r in results),
        "moto, no real speed": any(r.backend == BackendKind.MOTO for r in results),
        "emulated GPU": any(r.gpu_utilization_source == "emulated" for r in results),
    }
    return ", ".join(name for name, present in found.items() if present)


def configuration(result: Result) -> str:
    settings, workload = LoaderSettings.of(result), Workload.of(result)
    if result.is_checkpoint:
        how = f"{workload.method} by {settings.client}" if settings.client else "own save and load"
        ranks = f", {plural(len(result.ranks), 'rank')}" * bool(result.ranks)
        return f"{how}, {format_size(result.bytes_stored or 0)} stored{ranks}"
    parts = [settings.client or "own loader", plural(settings.workers, "worker")]
    if settings.concurrency > 1:
        parts.append(f"concurrency {settings.concurrency}")
    if format := workload.format:
        size = f"{format_size(workload.shard_size)} " if workload.shard_size else ""
        parts.append("one object per sample" if format == "objects" else f"{size}{format} shards")
    if result.ranks:
        parts.append(plural(len(result.ranks), "rank"))
    return ", ".join([*parts, f"{plural(result.samples, 'sample')} a round"])


def served(traffic: Traffic) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in traffic.requests.most_common())
    requests = plural(traffic.requests.total(), "request") + f" ({kinds})" * bool(kinds)
    return f"served {requests} and {format_size(traffic.bytes_fetched)}"


def outcome(result: Result) -> str:
    unjudged = any(check.outcome == Outcome.NOT_EVALUATED for check in result.checks)
    if result.outcome == Outcome.PASSED and unjudged:
        return Outcome.NOT_EVALUATED
    return "FAILED" if result.outcome == Outcome.FAILED else result.outcome or ""


def before_and_after(seen: Comparison | None) -> str:
    """Empty without a verdict."""
    parts = [
        f"{label} "
        + " -> ".join("n/a" if v is None else (unit.brief or unit.show)(v) for v in pair)
        for name, (label, unit) in _COMPARED.items()
        if seen and (pair := seen.figures.get(name))
    ]
    return f"baseline -> now: {', '.join(parts)}" if parts else ""


def before_the_loop(result: Result) -> str:
    """Describe what the test did before its loop began, or return "" if it did little."""
    seconds = result.setup_seconds or 0.0
    if seconds < _NOTABLE_SETUP_SECONDS and not result.setup_requests:
        return ""
    text = f"before the loop: {format_seconds(seconds)}"
    if result.setup_requests:
        text += f" and {plural(result.setup_requests, 'request')}"
    return text


def what_ifs(result: Result) -> str:
    """Empty if none was measured."""
    parts = [
        f"with {printable(change)}: {f'{rate:,.0f}' if rate >= 100 else format_number(rate)}"
        for change, rate in result.what_ifs.items()
    ]
    return "; ".join([f"measured {parts[0]} samples/s", *parts[1:]]) if parts else ""


@dataclass(frozen=True)
class Remarks:
    """What is wrong with a result, with each finding in just one of the lists."""

    problems: list[str]
    new: list[str]
    known: list[str]
    """Findings that are not new."""
    others: list[str]
    """Warnings that are no findings."""

    @classmethod
    def of(cls, result: Result, problems: Sequence[str] = ()) -> Remarks:
        problems, new, known = list(problems), [], []
        for finding in result.findings:
            text = printable(finding.message)
            if (forbidden := f"forbidden {finding.message}") in problems:
                problems[problems.index(forbidden)] = f"forbidden {text}{' (new)' * finding.is_new}"
            elif finding.is_new:
                new.append(f"new: {text}")
            else:
                known.append(text)
        found = {finding.message for finding in result.findings}
        return cls(problems, new, known, [text for text in result.warnings if text not in found])

    @property
    def warnings(self) -> list[str]:
        return [*self.known, *self.others]


def _evidence(result: Result) -> str:
    """It may quote a finding, which has a line of its own."""
    evidence = result.evidence
    for finding in result.findings:
        evidence = evidence.replace(finding.message, f"see the {finding.code} finding")
    return evidence


def diagnosis(result: Result) -> list[str]:
    return [
        f"bottleneck: {result.bottleneck}",
        f"evidence: {printable(_evidence(result))}",
        f"next: {printable(result.advice)}",
    ]


def explain_failure(result: Result, problems: Sequence[str], with_table: bool = True) -> str:
    remarks, table = Remarks.of(result, problems), breakdown(result) if with_table else None
    causes = [
        *remarks.new,
        before_and_after(result.comparison),
        *([*table.lines(), *remarks.known] if table else ()),
        before_the_loop(result),
        what_ifs(result),
    ]
    lines = [
        *remarks.problems,
        *(f"  {text}" for text in causes if text),
        f"  configuration: {configuration(result)}",
        f"  {sources(result)}; cache: {result.cache}",
        *(f"  {text}" for text in diagnosis(result)),
    ]
    warnings = remarks.others if table else remarks.warnings
    return "\n".join([*lines, *(f"  warning: {warning}" for warning in warnings)])
