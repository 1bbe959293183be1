"""The summary table."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..results.labels import OPEN_VERDICTS, Outcome, Verdict
from ..results.metrics import BLOCKED, LOAD, SAVE, Figures, Metric, columns_for
from ..results.result import Rank, Result
from ..results.units import format_number, format_seconds, table
from . import formatting
from . import formatting as hotspots

Line = tuple[str, str | None]
"""Text, and its colour."""
_LEAST_NEEDED_FIRST = (
    *("start bytes", "MB/s", "start", "req/sample", "padding", "memory", "CPU", "wait", "GPU"),
    *("fetched/used", "requests", "load MB/s", "save MB/s", "extra memory"),
)
_LEGEND = {
    "GPU": "GPU: time it computed",
    "wait": "wait: time it waited for data",
    "start": "start: to the first batch",
    ">=": ">=: a lower bound",
}
_LONGEST_NAME = 32
"""No column makes way for a longer one."""


class _Row(NamedTuple):
    name: str
    cells: dict[str, str] | None = None
    """By column. None for a heading."""
    colour: str | None = None


def summary(results: Sequence[Result], width: int | None = None) -> Iterator[Line]:
    """One table that fits `width`, and a second for checkpoints; then what is to be said."""
    tables = [[one for one in results if one.is_checkpoint == kind] for kind in (False, True)]
    for number, members in enumerate(filter(None, tables)):
        if number:
            yield "", None
        yield from _table(members, width or sys.maxsize)
    groups = formatting.grouped(results)
    for (family, _), members in groups.items():
        if (notes := list(_notes(members))) and len(groups) > 1:
            yield from (("", None), (family, "bold"))
        yield from notes


def _table(results: Sequence[Result], width: int) -> Iterator[Line]:
    metrics, groups, rows = columns_for(results), formatting.grouped(results), []
    kinds = {sources for _, sources in groups}
    for (family, sources), members in groups.items():
        own = [row for one in members for row in _rows(one, metrics)]
        if len(kinds) == 1 and [formatting.variant(one) for one in members] == ["-"]:
            rows += [own[0]._replace(name=family), *own[1:]]
        else:
            rows += [_Row(family, colour="bold"), *[_Row(sources)] * (len(kinds) > 1), *own]
    if len(kinds) == 1:
        yield from ((text, None) for text in textwrap.wrap(kinds.pop(), width))
    measured = [name for name, metric in metrics.items() if {*map(metric.of, results)} != {None}]
    every = [*measured, "bottleneck", ""]
    header = _Row("", dict(zip(every, every, strict=True)))
    shown, room = _fitting(every, [header, *rows], width)
    yield from _aligned([header, *rows], shown, room, width)
    cells = [text for row in rows for text in (row.cells or {}).values()]
    used = {*shown, *(text[:2] for text in cells)}
    remarks = ["; ".join(text for word, text in _LEGEND.items() if word in used)]
    if hidden := [name for name in every if name not in shown]:
        remarks.append(f"a wider terminal also shows {', '.join(hidden)}")
    yield from ((text, "light") for remark in remarks for text in textwrap.wrap(remark, width))


def _rows(result: Result, metrics: Mapping[str, Metric]) -> Iterator[_Row]:
    def cells(figures: Figures) -> dict[str, str]:
        return {name: metric.cell(figures) for name, metric in metrics.items()}

    verdict = {"bottleneck": str(result.bottleneck), "": formatting.outcome(result)}
    colour = "red" if result.outcome == Outcome.FAILED else None
    yield _Row(formatting.variant(result), cells(result) | verdict, colour)
    for number, epoch in enumerate(result.epochs if result.epochs[1:] else (), start=1):
        yield _Row(f"  epoch {number}, {epoch.cache}", cells(epoch))
    for rank in result.ranks:
        name = f"  rank {rank.rank}" + ", slowest" * (rank.rank == result.slowest_rank)
        yield _Row(name, dict(zip(metrics, _of_rank(rank), strict=False)))


def _fitting(columns: list[str], rows: Sequence[_Row], width: int) -> tuple[list[str], int]:
    """The columns to show, and the room that they leave for names."""
    widths = {c: 2 + max(len(row.cells.get(c, "")) for row in rows if row.cells) for c in columns}
    needed = max(len(row.name) for row in rows if row.cells and len(row.name) <= _LONGEST_NAME)
    for name in (*_LEAST_NEEDED_FIRST, "bottleneck"):
        if width - sum(widths.values()) >= needed:
            break
        widths.pop(name, None)
    return list(widths), width - sum(widths.values())


def _aligned(rows: Sequence[_Row], columns: list[str], room: int, width: int) -> Iterator[Line]:
    """A name that is too long for its place stands above its figures."""
    figures = [
        [row.name if len(row.name) <= room else "", *(row.cells.get(c, "") for c in columns)]
        for row in rows
        if row.cells
    ]
    words = [at for at, name in enumerate(columns, start=1) if name in ("bottleneck", "")]
    lines = iter(table(figures, left=(0, *words)))
    for row in rows:
        if not row.cells or len(row.name) > room:
            yield from ((text, row.colour) for text in textwrap.wrap(row.name, width))
        if row.cells:
            yield next(lines), row.colour


def _of_rank(rank: Rank) -> list[str]:
    if rank.save_seconds is None:
        return [format_number(rank.samples_per_second)]
    return [format_seconds(getattr(rank, metric.name)) for metric in (BLOCKED, SAVE, LOAD)]


def _notes(results: Sequence[Result]) -> Iterator[Line]:
    warned: dict[str, list[str]] = {}
    remarked = [formatting.Remarks.of(result) for result in results]
    sharers = Counter(text for remarks in remarked for text in remarks.known)
    for result, remarks in zip(results, remarked, strict=True):
        name = formatting.variant(result)
        label = "" if name == "-" else f"{name}: "
        if seen := result.comparison:
            loud = seen.verdict == Verdict.REGRESSED or seen.verdict in OPEN_VERDICTS
            text = str(seen)
            if loud:
                text = text.replace(seen.verdict, seen.verdict.upper(), 1)
            yield (
                label + text,
                ("red" if seen.verdict == Verdict.REGRESSED else "yellow") if loud else None,
            )
            yield from ((f"  {text}", "yellow") for text in remarks.new)
            if figures := formatting.before_and_after(seen):
                yield f"  {figures}", None
            if seen.verdict == Verdict.REGRESSED and not seen.gated:
                yield "  this fails nothing, since no tolerance was given", None
        else:
            yield from ((label + text, "yellow") for text in remarks.new)
        own = []
        if hotspots.is_wanted(result, results) and (times := hotspots.breakdown(result)):
            if label and not seen:
                yield label.rstrip(), None
            yield from ((f"  {text}", None) for text in times.lines())
            own = [text for text in remarks.known if sharers[text] == 1 and seen and seen.changes]
            yield from ((f"  {text}", "yellow") for text in own)
        if setup := formatting.before_the_loop(result):
            yield label + setup, None
        if measured := formatting.what_ifs(result):
            yield label + measured, None
        if result.headroom is not None:
            yield f"{label}the loader could go {result.headroom:.2g} times as fast", None
        if faults := ", ".join(f"{n} {kind}" for kind, n in (result.faults or {}).items()):
            yield f"{label}faults served: {faults}", None
        unjudged = [check.name for check in result.checks if check.outcome == Outcome.NOT_EVALUATED]
        notes = [f"not evaluated on moto: {', '.join(unjudged)}"] if unjudged else []
        for warning in (*remarks.warnings, *notes):
            if warning not in own:
                warned.setdefault(warning, []).append(name)
    for warning, names in warned.items():
        which = "" if len(names) == len(results) else f" [{', '.join(names)}]"
        yield f"warning{which}: {warning}", "yellow"
