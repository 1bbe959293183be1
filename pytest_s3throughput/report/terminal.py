"""The summary in the terminal: tables that fit its width, and the notes beneath them."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..results.labels import OPEN_VERDICTS, Outcome, Verdict
from ..results.metrics import BLOCKED, LOAD, SAVE, Figures, Metric, columns_for
from ..results.result import Comparison, Rank, Result
from ..results.units import format_number, format_seconds, table
from . import formatting

Line = tuple[str, str | None]
"""Text, and its colour."""
_LEAST_NEEDED_FIRST = (
    *("start bytes", "MB/s", "start", "req/sample", "padding", "memory", "CPU", "wait", "GPU"),
    *("fetched/used", "requests", "load MB/s", "save MB/s", "extra memory"),
    "bottleneck",
)
"""The order in which columns make way in a narrow terminal."""
_LEGEND = {
    "GPU": "GPU: time it computed",
    "wait": "wait: time it waited for data",
    "start": "start: to the first batch",
    ">=": ">=: a lower bound",
}
_LONGEST_NAME = 32
"""No column makes way for a longer name, which gets a line of its own."""


class _Row(NamedTuple):
    name: str
    cells: dict[str, str] | None = None
    """By column. None for a heading."""
    colour: str | None = None


def summary(results: Sequence[Result], width: int | None = None) -> Iterator[Line]:
    """Yield a table of the loaders and one of the checkpoints, and then each test's notes."""
    for number, members in enumerate(formatting.by_table(results)):
        if number:
            yield "", None
        yield from table_of(members, width or sys.maxsize)
    groups = formatting.grouped(results)
    for (family, _), members in groups.items():
        notes = list(_notes(members))
        if notes and len(groups) > 1:
            yield "", None
            yield family, "bold"
        yield from notes


def _coloured(texts: Iterable[str], colour: str | None, prefix: str = "") -> list[Line]:
    return [(prefix + text, colour) for text in texts]


def table_of(results: Sequence[Result], width: int) -> Iterator[Line]:
    metrics = columns_for(results)
    measured = [name for name, metric in metrics.items() if {*map(metric.of, results)} != {None}]
    columns = [*measured, "bottleneck", ""]
    rows = [_Row("", {name: name for name in columns})]
    groups = formatting.grouped(results)
    all_sources = {sources for _, sources in groups}
    for (family, sources), members in groups.items():
        own = [row for result in members for row in _rows(result, metrics)]
        if len(all_sources) > 1:
            rows += [_Row(family, colour="bold"), _Row(sources), *own]
        elif [formatting.variant(result) for result in members] == ["-"]:
            rows += [own[0]._replace(name=family), *own[1:]]
        else:
            rows += [_Row(family, colour="bold"), *own]
    if len(all_sources) == 1:
        yield from _coloured(textwrap.wrap(all_sources.pop(), width), None)
    shown, room = _fitting(columns, rows, width)
    yield from _aligned(rows, shown, room, width)

    cells = [text for row in rows for text in (row.cells or {}).values()]
    used = {*shown, *(text[:2] for text in cells)}
    legend = "; ".join(text for word, text in _LEGEND.items() if word in used)
    yield from _coloured(textwrap.wrap(legend, width), "light")
    hidden = ", ".join(name for name in columns if name not in shown)
    if hidden:
        yield from _coloured(textwrap.wrap(f"a wider terminal also shows {hidden}", width), "light")


def _rows(result: Result, metrics: Mapping[str, Metric]) -> Iterator[_Row]:
    def cells(figures: Figures) -> dict[str, str]:
        return {name: metric.cell(figures) for name, metric in metrics.items()}

    words = {"bottleneck": str(result.bottleneck), "": formatting.outcome(result)}
    colour = "red" if result.outcome == Outcome.FAILED else None
    yield _Row(formatting.variant(result), cells(result) | words, colour)
    if len(result.epochs) > 1:
        for number, epoch in enumerate(result.epochs, start=1):
            yield _Row(f"  epoch {number}, {epoch.cache}", cells(epoch))
    for rank in result.ranks:
        mark = ", slowest" if rank.rank == result.slowest_rank else ""
        yield _Row(f"  rank {rank.rank}{mark}", dict(zip(metrics, _cells_of(rank), strict=False)))


def _cells_of(rank: Rank) -> list[str]:
    """Return a rank's figures, which belong in the first columns."""
    if rank.save_seconds is None:
        return [format_number(rank.samples_per_second)]
    return [format_seconds(getattr(rank, metric.name)) for metric in (BLOCKED, SAVE, LOAD)]


def _fitting(columns: list[str], rows: Sequence[_Row], width: int) -> tuple[list[str], int]:
    """Return the columns to show, and the room that they leave for names."""
    widths = {
        column: 2 + max(len(row.cells.get(column, "")) for row in rows if row.cells)
        for column in columns
    }
    needed = max(len(row.name) for row in rows if row.cells and len(row.name) <= _LONGEST_NAME)
    for column in _LEAST_NEEDED_FIRST:
        if width - sum(widths.values()) >= needed:
            break
        widths.pop(column, None)
    return list(widths), width - sum(widths.values())


def _aligned(rows: Sequence[_Row], columns: list[str], room: int, width: int) -> Iterator[Line]:
    """Yield the table's lines. A name that is too long for its place stands above its figures."""
    cells = [
        [row.name if len(row.name) <= room else "", *(row.cells.get(name, "") for name in columns)]
        for row in rows
        if row.cells
    ]
    of_words = [place for place, name in enumerate(columns, start=1) if name in ("bottleneck", "")]
    lines = iter(table(cells, left=(0, *of_words)))
    for row in rows:
        if not row.cells or len(row.name) > room:
            yield from _coloured(textwrap.wrap(row.name, width), row.colour)
        if row.cells:
            yield next(lines), row.colour


def _notes(results: Sequence[Result]) -> Iterator[Line]:
    """Yield what is to be said of one test function's results. A shared warning is said once."""
    all_remarks = [formatting.Remarks.of(result) for result in results]
    sharers = Counter(text for remarks in all_remarks for text in remarks.known)
    warned: dict[str, list[str]] = {}
    for result, remarks in zip(results, all_remarks, strict=True):
        name = formatting.variant(result)
        label = "" if name == "-" else f"{name}: "
        comparison = result.comparison
        if comparison:
            yield from _verdict(label, comparison, remarks.new)
        else:
            yield from _coloured(remarks.new, "yellow", label)

        warnings = remarks.warnings
        is_deserved = formatting.deserves_breakdown(result, results)
        times = formatting.breakdown(result) if is_deserved else None
        if times:
            if label and not comparison:
                yield label.rstrip(), None
            yield from _coloured(times.lines(), None, "  ")
        if times and comparison and comparison.changes:
            # A finding of this result alone may explain its table, and stands beneath it.
            own = [text for text in remarks.known if sharers[text] == 1]
            yield from _coloured(own, "yellow", "  ")
            warnings = [text for text in warnings if text not in own]
        yield from _coloured(_measurements(result), None, label)

        unjudged = [check.name for check in result.checks if check.outcome == Outcome.NOT_EVALUATED]
        if unjudged:
            warnings.append(f"not evaluated on moto: {', '.join(unjudged)}")
        for warning in warnings:
            warned.setdefault(warning, []).append(name)
    for warning, names in warned.items():
        which = "" if len(names) == len(results) else f" [{', '.join(names)}]"
        yield f"warning{which}: {warning}", "yellow"


def _verdict(label: str, comparison: Comparison, new_findings: list[str]) -> Iterator[Line]:
    has_regressed = comparison.verdict == Verdict.REGRESSED
    if has_regressed or comparison.verdict in OPEN_VERDICTS:
        loud = replace(comparison, verdict=comparison.verdict.upper())
        yield f"{label}{loud}", "red" if has_regressed else "yellow"
    else:
        yield f"{label}{comparison}", None
    yield from _coloured(new_findings, "yellow", "  ")
    figures = formatting.before_and_after(comparison)
    if figures:
        yield f"  {figures}", None
    if has_regressed and not comparison.gated:
        yield "  this fails nothing, since no tolerance was given", None


def _measurements(result: Result) -> list[str]:
    lines = formatting.other_measurements(result)
    if result.headroom is not None:
        lines.append(f"the loader could go {result.headroom:.2g} times as fast")
    if result.faults:
        faults = ", ".join(f"{count} {kind}" for kind, count in result.faults.items())
        lines.append(f"faults served: {faults}")
    return lines
