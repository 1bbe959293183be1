"""The wording that all reports share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..gate.outcome import as_forbidden
from ..results.labels import BackendKind, Outcome, Verdict
from ..results.metrics import (
    BLOCKED,
    BYTES,
    CHECKPOINT_COLUMNS,
    LOAD,
    NUMBER,
    RATE,
    RATIO,
    SAVE,
    SECONDS,
    SHARE,
    Unit,
)
from ..results.redaction import redact
from ..results.result import Change, Comparison, Hotspot, LoaderSettings, Result, Workload
from ..results.runs import Run
from ..results.traffic import Traffic
from ..results.units import format_number, format_seconds, format_size, plural, table

_ROWS = 5
"""A table of the profile has to fit beside a failure's other lines."""
_LEAST_SHARE = 0.03
"""A function with a smaller share of the time has too few of the profiler's samples."""
_NOTABLE_CORE_WAIT = 0.2
"""Some waiting for a core is usual. This share of the profile's time is worth a line."""
_SMALL_MATRIX = 4
"""In a larger matrix only failures get a table of their profile, to keep the summary short."""
_NOTABLE_SETUP_SECONDS = 0.1
"""Making a loader object takes less time than this, and is not worth a line."""
_COMPARED: dict[str, tuple[str, Unit]] = {
    "amount_per_second": ("{unit}/s", NUMBER),
    "tokens_per_second": ("tokens/s", NUMBER),
    "samples_per_second": ("samples/s", NUMBER),
    "padding": ("padding", SHARE),
    "cpu_seconds_per_sample": ("CPU per sample", SECONDS),
    "requests_per_sample": ("requests per sample", RATIO),
    "peak_memory": ("memory", BYTES),
    "time_to_first_batch": ("first batch", SECONDS),
    "start_seconds": ("launch to first batch", SECONDS),
    **{metric.name: (label, metric.unit) for label, metric in CHECKPOINT_COLUMNS.items()},
}
"""The label and the unit of each of `Comparison.figures`."""


def printable(text: str) -> str:
    """Return a user's text as one line, without credentials or control characters."""
    words = " ".join(redact(str(text)).split())
    return "".join(letter if letter.isprintable() else "?" for letter in words)


def shortened(text: str, width: int) -> str:
    """Cut out the middle of a long text, after redacting: half a credential matches no pattern."""
    whole = printable(text)
    head = width // 3
    return whole if len(whole) <= width else f"{whole[:head]}…{whole[head + 1 - width :]}"


@dataclass(frozen=True)
class Row:
    function: str
    place: str
    times: list[str]
    doing: str


@dataclass(frozen=True)
class Breakdown:
    """The few functions that explain a result, as the cells of a table."""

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


def deserves_breakdown(result: Result, matrix: Sequence[Result]) -> bool:
    return len(matrix) <= _SMALL_MATRIX or result.outcome == Outcome.FAILED


def has_regressed(result: Result) -> bool:
    return result.comparison is not None and result.comparison.verdict == Verdict.REGRESSED


def breakdown(result: Result, most: int = _ROWS) -> Breakdown | None:
    """Return the table of where the time went, or None without a profile."""
    changes = result.comparison.changes if result.comparison else []
    now = sum(hotspot.seconds_per_sample for hotspot in result.hotspots or changes)
    least = _LEAST_SHARE * max(now, sum(change.before for change in changes))
    if not least:
        return None
    notes = []
    wait = result.core_wait_per_sample or 0
    if wait > _NOTABLE_CORE_WAIT * now:
        notes.append(
            f"another {format_seconds(wait)} {result.each} went on waiting for a free core"
        )
    if changes:
        rows = _rows(_most_moved(changes, least, most))
    else:
        large = [hotspot for hotspot in result.hotspots if hotspot.seconds_per_sample >= least]
        rows = _rows(large[:most] or result.hotspots[:1])
    columns = ["before", "now"] if changes else ["now"]
    return Breakdown(f"where the time went, in ms {result.each}", columns, rows, notes)


def _most_moved(changes: Sequence[Change], least: float, most: int) -> Sequence[Hotspot]:
    """Return what grew or shrank most. What shrank explains a gain, or a renamed function."""
    large = [change for change in changes if max(_times(change)) >= least]
    if not large:
        return changes[:1]
    others = sorted(large[1:], key=lambda change: -abs(change.growth))
    kept = [large[0], *others[: most - 1]]
    return [change for change in large if change in kept]


def _times(hotspot: Hotspot) -> list[float]:
    if isinstance(hotspot, Change):
        return [hotspot.before, hotspot.seconds_per_sample]
    return [hotspot.seconds_per_sample]


def _rows(hotspots: Sequence[Hotspot]) -> list[Row]:
    longest_ms = max(1e-7, *(time for hotspot in hotspots for time in _times(hotspot))) * 1000
    decimals = max(1, 1 - math.floor(math.log10(longest_ms)))
    rows = []
    for hotspot in hotspots:
        place = f"{shortened(hotspot.file, 40)}:{hotspot.line}"
        times = [f"{time * 1000:,.{decimals}f}" for time in _times(hotspot)]
        doing = shortened(hotspot.kind, 20)
        if hotspot.call:
            doing += f", in {shortened(hotspot.call, 48)}"
        rows.append(Row(shortened(hotspot.function, 40), place, times, doing))
    return rows


def short_name(test: str) -> str:
    return test.partition("::")[2] or test


def family(result: Result) -> str:
    """Return the ID of the test function, without its parameters."""
    return result.test.partition("[")[0].partition(" #")[0]


def variant(result: Result) -> str:
    """Return what tells a result from the others of its test function, or "-" if nothing does."""
    parameters = result.test.removeprefix(family(result)).strip()
    return parameters.replace("[", "", 1).replace("]", "", 1) or "-"


def sources(result: Result) -> str:
    store = Workload.of(result).store
    accelerator = result.accelerator
    if result.gpu_utilization_source in ("nvml", "cuda-events"):
        accelerator += f" (utilisation from {result.gpu_utilization_source})"
    work = "checkpoints" if result.is_checkpoint else f"accelerator: {accelerator}"
    backend = f"{result.backend} ({store})" if store else result.backend
    return f"backend: {backend}; {work}"


def headline(result: Result) -> str:
    if result.is_checkpoint:
        times = (BLOCKED, SAVE, LOAD)
        return ", ".join(f"{metric.checkpoint_column} {metric.cell(result)}" for metric in times)
    return f"{RATE.cell(result)} samples/s"


def grouped(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """Group by test function and sources, so that unlike results never look comparable."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((family(result), sources(result)), []).append(result)
    for members in groups.values():
        # A matrix runs in an interleaved order for fairness, and is sorted for reading.
        if any("[" in result.test for result in members):
            members.sort(key=_place_in_matrix)
    return groups


def by_table(results: Sequence[Result]) -> list[list[Result]]:
    """Split results into those of loaders and those of checkpoints, which have other columns."""
    loaders = [result for result in results if not result.is_checkpoint]
    checkpoints = [result for result in results if result.is_checkpoint]
    return [members for members in (loaders, checkpoints) if members]


def _place_in_matrix(result: Result) -> tuple[object, ...]:
    settings = LoaderSettings.of(result)
    shard_size = Workload.of(result).shard_size or 0
    return shard_size, settings.client or "", settings.workers, len(result.ranks)


def stand_ins(results: Sequence[Result]) -> str:
    """List the stand-ins for S3 and for the GPU that these results used."""
    backends = {result.backend for result in results}
    used = {
        "simulated S3": BackendKind.SIMULATED in backends,
        "moto, no real speed": BackendKind.MOTO in backends,
        "emulated GPU": any(result.gpu_utilization_source == "emulated" for result in results),
    }
    return ", ".join(name for name, is_used in used.items() if is_used)


def configuration(result: Result) -> str:
    settings = LoaderSettings.of(result)
    workload = Workload.of(result)
    ranks = [plural(len(result.ranks), "rank")] if result.ranks else []
    if result.is_checkpoint:
        how = f"{workload.method} by {settings.client}" if settings.client else "own save and load"
        return ", ".join([how, f"{format_size(result.bytes_stored or 0)} stored", *ranks])
    parts = [settings.client or "own loader", plural(settings.workers, "worker")]
    if settings.concurrency > 1:
        parts.append(f"concurrency {settings.concurrency}")
    if workload.format == "objects":
        parts.append("one object per sample")
    elif workload.format:
        size = f"{format_size(workload.shard_size)} " if workload.shard_size else ""
        parts.append(f"{size}{workload.format} shards")
    return ", ".join([*parts, *ranks, plural(result.samples, "sample")])


def served(traffic: Traffic) -> str:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in traffic.requests.most_common())
    requests = plural(traffic.requests.total(), "request")
    if kinds:
        requests += f" ({kinds})"
    return f"served {requests} and {format_size(traffic.bytes_fetched)}"


def outcome(result: Result) -> str:
    unjudged = any(check.outcome == Outcome.NOT_EVALUATED for check in result.checks)
    if result.outcome == Outcome.PASSED and unjudged:
        return Outcome.NOT_EVALUATED
    return "FAILED" if result.outcome == Outcome.FAILED else result.outcome or ""


def outcome_counts(run: Run) -> Counter[str]:
    """Count the tests by their outcome. A script's result has none, and is only measured."""
    counts = Counter(outcome(result).lower() or "measured" for result in run.results)
    counts.update(test["outcome"] for test in run.unmeasured)
    return counts


def before_and_after(comparison: Comparison | None) -> str:
    """List both sides' main figures, or return "" without a verdict."""
    if not comparison:
        return ""
    figures = comparison.figures
    if comparison.rate_unit:  # The headline has the rates, with their change.
        figures = {name: figures[name] for name in figures if not name.endswith("_per_second")}
    parts = []
    for name, (label, unit) in _COMPARED.items():
        if any(value is not None for value in figures.get(name, ())):
            sides = ["n/a" if value is None else unit.in_cell(value) for value in figures[name]]
            parts.append(f"{label.format(unit=comparison.unit)} {' -> '.join(sides)}")
    return f"baseline -> now: {', '.join(parts)}" if parts else ""


def other_measurements(result: Result) -> list[str]:
    """Return a line for the test's set-up if that was notable, and one for the what-ifs."""
    lines = []
    seconds = result.setup_seconds or 0.0
    if seconds >= _NOTABLE_SETUP_SECONDS or result.setup_requests:
        text = f"before the loop: {format_seconds(seconds)}"
        if result.setup_requests:
            text += f" and {plural(result.setup_requests, 'request')}"
        lines.append(text)
    what_ifs = []
    for change, rate in result.what_ifs.items():
        shown = f"{rate:,.0f}" if rate >= 100 else format_number(rate)
        what_ifs.append(f"with {printable(change)}: {shown}")
    if what_ifs:
        lines.append("; ".join([f"measured {what_ifs[0]} samples/s", *what_ifs[1:]]))
    return lines


class Remarks(NamedTuple):
    """A result's findings and warnings, each in just one of the lists."""

    new: list[str]
    """Findings that the baseline lacks."""
    known: list[str]
    others: list[str]
    """Warnings that are not findings."""

    @classmethod
    def of(cls, result: Result, failures: Sequence[str] = ()) -> Remarks:
        """Leave out the forbidden findings among `failures`, which the verdict has shown."""
        findings = [finding for finding in result.findings if as_forbidden(finding) not in failures]
        of_findings = {finding.message for finding in result.findings}
        return cls(
            new=[f"new: {printable(finding.message)}" for finding in findings if finding.is_new],
            known=[printable(finding.message) for finding in findings if not finding.is_new],
            others=[warning for warning in result.warnings if warning not in of_findings],
        )

    @property
    def warnings(self) -> list[str]:
        return [*self.known, *self.others]


def diagnosis(result: Result) -> list[str]:
    evidence = result.evidence
    for finding in result.findings:  # Each finding has a line of its own.
        evidence = evidence.replace(finding.message, f"see the {finding.code} finding")
    return [
        f"bottleneck: {result.bottleneck}",
        f"evidence: {printable(evidence)}",
        f"next: {printable(result.advice)}",
    ]
