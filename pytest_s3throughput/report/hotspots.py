"""The few functions that explain a result, as the cells of a table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..model.labels import Outcome, Verdict
from ..model.profile import Change, Hotspot
from ..model.result import Result
from ..model.units import format_seconds, table
from .text import shortened

_ROWS = 5
_LEAST_SHARE = 0.03
_NOTABLE_GROWTH = 0.1
_NOTABLE_CORE_WAIT = 0.2
_SMALL_MATRIX = 4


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
