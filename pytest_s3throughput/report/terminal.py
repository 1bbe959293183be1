"""The summary in the terminal: tables that fit its width, and the notes beneath them."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..findings.bottleneck import shares_of_time
from ..results.labels import OPEN_VERDICTS, Outcome
from ..results.metrics import BLOCKED, LOAD, SAVE, Figures, Metric, columns_for
from ..results.result import Rank, Result
from ..results.units import format_number, format_seconds, table
from . import formatting
from .verdict import FAILED, NOT_MEASURED, Statement, has_verdict, verdict_of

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
"""A longer name gets a line of its own, so that no column is hidden for its sake."""


class _Row(NamedTuple):
    name: str
    cells: dict[str, str] | None = None
    """By column. None for a heading."""
    colour: str | None = None


def summary(
    results: Sequence[Result],
    width: int | None = None,
    verbose: bool = False,
    explained: Collection[str] = (),
) -> Iterator[Line]:
    """Yield the verdicts, a table of the loaders and one of the checkpoints, and then the notes.

    `explained` are the tests whose failure has been printed, and that get only their rows.
    """
    unexplained = [result for result in results if result.test not in explained]
    verdicts = [
        line
        for members in formatting.grouped(unexplained).values()
        for result in members
        for line in _verdict(result, verbose, is_named=len(results) > 1)
    ]
    yield from verdicts
    for number, members in enumerate(formatting.by_table(results)):
        if number or verdicts:
            yield "", None
        yield from table_of(members, width or sys.maxsize)
    groups = formatting.grouped(results)
    for (family, _), members in groups.items():
        notes = list(_notes(members, explained))
        if notes and len(groups) > 1:
            yield "", None
            yield family, "bold"
        yield from notes


def _statement(result: Result, verbose: bool, is_named: bool) -> Statement:
    statement = verdict_of(result, verbose)
    if is_named:
        name = formatting.printable(formatting.short_name(result.test))
        statement = replace(statement, headline=f"{name}: {statement.headline}")
    return statement


def _verdict(result: Result, verbose: bool, is_named: bool) -> Iterator[Line]:
    """Yield a result's verdict. One that was only measured has none, and its row is enough."""
    if not has_verdict(result):
        return
    statement = _statement(result, verbose, is_named)
    first, *others = statement.lines()
    is_open = result.comparison and result.comparison.verdict in OPEN_VERDICTS
    if statement.outcome in (FAILED, NOT_MEASURED) or formatting.has_regressed(result):
        yield first, "red"
    else:
        yield first, "yellow" if is_open else None
    yield from _coloured(others, None)
    if verbose and (figures := formatting.before_and_after(result.comparison)):
        yield f"  {figures}", None


def before_profile(result: Result) -> str:
    """Return a line for a run that may be killed before it can give its verdict in full."""
    assert result.comparison
    base = result.comparison.baseline or "the baseline"
    text = f"{result.test}: {result.comparison.verdict} against {base}; taking a profile"
    return formatting.printable(text)


def explain_failure(result: Result, verbose: bool = False, is_named: bool = False) -> str:
    """Return the text of a test's failure: the verdict, and beneath it the evidence."""
    statement = _statement(result, verbose, is_named)
    remarks = formatting.Remarks.of(result, result.failed_checks)
    times = formatting.breakdown(result)
    details = [
        shares_of_time(result),
        *(times.lines() if times else []),
        *(f"warning: {warning}" for warning in remarks.warnings),
        formatting.before_and_after(result.comparison),
        *_measurements(result),
        f"configuration: {formatting.configuration(result)}",
        f"{formatting.sources(result)}; cache: {result.cache}",
    ]
    if verbose:
        details += formatting.diagnosis(result)
        details += str(result.plan or "").splitlines()
    return "\n".join([*statement.lines(), "", *(f"  {text}" for text in details if text)])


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


def _notes(matrix: Sequence[Result], explained: Collection[str]) -> Iterator[Line]:
    """Yield the notes on one test function's results. A shared warning is shown only once."""
    warned: dict[str, list[str]] = {}
    for result in matrix:
        if result.test in explained:
            continue
        name = formatting.variant(result)
        label = "" if name == "-" else f"{name}: "
        remarks = formatting.Remarks.of(result, result.failed_checks)
        if not has_verdict(result):
            yield from _coloured(remarks.new, "yellow", label)
        is_deserved = formatting.deserves_breakdown(result, matrix)
        if times := formatting.breakdown(result) if is_deserved else None:
            if label:
                yield label.rstrip(), None
            yield from _coloured(times.lines(), None, "  ")
        yield from _coloured(_measurements(result), None, label)

        warnings = remarks.warnings
        unjudged = [check.name for check in result.checks if check.outcome == Outcome.NOT_EVALUATED]
        if unjudged:
            warnings.append(f"not evaluated on moto: {', '.join(unjudged)}")
        for warning in warnings:
            warned.setdefault(warning, []).append(name)
    for warning, names in warned.items():
        which = "" if len(names) == len(matrix) else f" [{', '.join(names)}]"
        yield f"warning{which}: {warning}", "yellow"


def _measurements(result: Result) -> list[str]:
    lines = formatting.other_measurements(result)
    if result.headroom is not None:
        lines.append(f"the loader could go {result.headroom:.2g} times as fast")
    if result.faults:
        faults = ", ".join(f"{count} {kind}" for kind, count in result.faults.items())
        lines.append(f"faults served: {faults}")
    return lines
