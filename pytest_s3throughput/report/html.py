"""One self-contained page: the answer first, then the plots and the tables."""

from __future__ import annotations

import importlib.util
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..gate.outcome import failures
from ..results.errors import MissingPartError
from ..results.labels import Outcome, TimeKind, Verdict
from ..results.metrics import columns_for
from ..results.redaction import redact
from ..results.result import LoaderSettings, Result, Stack
from ..results.runs import Run, cleaned
from ..results.traffic import Request
from ..results.units import format_seconds, format_size, plural
from . import formatting
from .formatting import Breakdown, breakdown, shortened

# The layout of flame graphs. Boxes of HTML, unlike SVG's, keep their text legible at any width.

COLOURS: dict[str, str] = {
    TimeKind.COMPUTING: "computing",
    TimeKind.S3: "on-s3",
    TimeKind.WAITING: "waiting",
}
"""The page's class for each kind of time."""
_DEEPEST = 24
_MOST_FRAMES = 250
_NARROWEST = 0.2


@dataclass(frozen=True)
class Box:
    """`left` and `width` are percentages of the graph."""

    left: float
    width: float
    depth: int
    name: str
    title: str


@dataclass(frozen=True)
class Flame:
    title: str
    columns: list[Box]
    """One a stack, as deep as it, and named for its colour. A frame may span several kinds."""
    frames: list[Box]
    """Outlines, drawn over the columns."""


def flames_for(result: Result) -> list[Flame]:
    """The baseline's, if it has one, and the result's, on one scale."""
    before, now = (
        _drawn(result.comparison.stacks if result.comparison else []),
        _drawn(result.stacks),
    )
    if not now:
        return []
    sides = {"Before": before, "Now": now} if before else {"In all": now}
    scale = 100 / max(map(_seconds, sides.values()))
    return [_flame(name, stacks, scale, result.each) for name, stacks in sides.items()]


def _seconds(stacks: Sequence[Stack]) -> float:
    return sum(stack.seconds_per_sample for stack in stacks)


def _drawn(stacks: Sequence[Stack]) -> list[Stack]:
    """Sorted by name, so that a function keeps its place on both sides."""
    kept = [
        replace(one, frames=_shallow(one.frames)) for one in stacks if one.seconds_per_sample > 0
    ]
    return sorted(kept, key=lambda stack: (stack.frames, stack.kind))


def _shallow(frames: list[str]) -> list[str]:
    if len(frames) <= _DEEPEST:
        return frames or ["(unknown)"]
    return [*frames[: _DEEPEST // 2 - 1], "(more frames)", *frames[-_DEEPEST // 2 :]]


def _flame(name: str, stacks: Sequence[Stack], scale: float, each: str) -> Flame:
    columns, left = [], 0.0
    for stack in stacks:
        width, colour = stack.seconds_per_sample * scale, COLOURS.get(stack.kind, "waiting")
        columns.append(
            Box(left, width, len(stack.frames), colour, _box_title(stack.frames[-1], [stack], each))
        )
        left += width
    frames = sorted(_frames(stacks, scale, 0.0, 0, each), key=lambda box: -box.width)[:_MOST_FRAMES]
    return Flame(f"{name}: {format_seconds(_seconds(stacks))} {each}", columns, frames)


def _frames(
    stacks: Sequence[Stack], scale: float, left: float, depth: int, each: str
) -> Iterator[Box]:
    for names, group in itertools.groupby(stacks, lambda stack: stack.frames[depth : depth + 1]):
        beneath = list(group)
        width = _seconds(beneath) * scale
        if names and width >= _NARROWEST:
            yield Box(
                left, width, depth, shortened(names[0], 80), _box_title(names[0], beneath, each)
            )
            yield from _frames(beneath, scale, left, depth + 1, each)
        left += width


def _box_title(frame: str, stacks: Sequence[Stack], each: str) -> str:
    kinds = sorted({stack.kind for stack in stacks})
    parts = [
        f"{format_seconds(_seconds([one for one in stacks if one.kind == kind]))} "
        * (len(kinds) > 1)
        + shortened(kind, 20)
        for kind in kinds
    ]
    return f"{shortened(frame, 160)}: {format_seconds(_seconds(stacks))} {each}, {', '.join(parts)}"


# The layout of a request log: a row for each connection, and time from left to right.

_COLOURED = ("get", "head", "list")
_MOST_STEPS = 5


@dataclass(frozen=True)
class Bar:
    """`left` and `width` are percentages of the axis."""

    left: float
    width: float
    colour: str
    has_failed: bool
    title: str


@dataclass(frozen=True)
class Waterfall:
    lanes: list[tuple[int | None, list[Bar]]]
    """Each with its connection, if that is known."""
    ticks: list[tuple[float, str]]
    legend: dict[str, str]
    """Each operation's colour."""
    requests: int
    failed: int


def waterfall_for(log: Sequence[Request]) -> Waterfall | None:
    if not log:
        return None
    first, last = min(one.start for one in log), max(one.end for one in log)
    step = _step(max(last - first, 1e-3))
    origin = math.floor(round(first / step, 9)) * step
    steps = max(1, math.ceil((last - origin) / step))
    scale = 100 / (steps * step)

    def bar(one: Request) -> Bar:
        left, width = (one.start - origin) * scale, max(0, one.end - one.start) * scale
        return Bar(left, width, _colour(one), _has_failed(one), _request_title(one))

    unit, factor = ("ms", 1000) if step < 0.1 and last < 10 else ("s", 1)
    return Waterfall(
        [(lane[0].connection, [bar(one) for one in lane]) for lane in _lanes(log)],
        [(100 * n / steps, f"{(origin + n * step) * factor:g} {unit}") for n in range(steps + 1)],
        {shortened(one.operation, 24): _colour(one) for one in log},
        len(log),
        sum(map(_has_failed, log)),
    )


def _step(span: float) -> float:
    power = 10.0 ** math.floor(math.log10(span / _MOST_STEPS))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_STEPS >= span)


def _lanes(log: Sequence[Request]) -> list[list[Request]]:
    """Requests that overlap never share a row, though processes may share a connection."""
    lanes: list[list[Request]] = []
    for one in sorted(log, key=lambda one: one.start):
        for lane in lanes:
            if lane[-1].connection == one.connection and lane[-1].end <= one.start:
                lane.append(one)
                break
        else:
            lanes.append([one])
    return sorted(lanes, key=lambda lane: (lane[0].connection is None, lane[0].connection or 0))


def _colour(one: Request) -> str:
    return next((name for name in _COLOURED if one.operation.lower().startswith(name)), "other")


def _has_failed(one: Request) -> bool:
    return one.status == 0 or one.status >= 400


def _request_title(one: Request) -> str:
    parts = [f"{shortened(one.operation, 24)} {shortened(one.key, 160)}"]
    if one.offset is not None:
        end = f"{one.offset + one.size - 1:,}" if one.size else ""
        parts.append(f"bytes {one.offset:,}-{end}")
    if one.size:
        parts.append(format_size(one.size))
    parts.append(f"{format_seconds(one.end - one.start)} from {format_seconds(one.start)}")
    if _has_failed(one):
        parts.append(f"failed with {one.status or 'no reply'}")
    return ", ".join(parts)


# The few results whose profile and requests the page draws.

_A_SECTION = 4
_A_PAGE = 12
_ROWS = 10


@dataclass(frozen=True)
class CloseUp:
    table: Breakdown | None
    flames: list[Flame]
    waterfall: Waterfall | None

    @classmethod
    def of(cls, result: Result) -> CloseUp:
        return cls(breakdown(result, _ROWS), flames_for(result), waterfall_for(result.request_log))


def has_close_up(result: Result) -> bool:
    return bool(result.hotspots or result.stacks or result.request_log)


def chosen(sections: Sequence[tuple[Sequence[Result], Result]]) -> list[Result]:
    """Given each section's results and its best: the troubled, the best, a small one's rest."""
    ranked = []
    for results, best in sections:
        drawable = list(filter(has_close_up, results))
        troubled = sorted(filter(_is_troubled, drawable), key=lambda r: r.outcome != Outcome.FAILED)
        sound = [result for result in drawable if not _is_troubled(result)]
        if len(drawable) > _A_SECTION:
            sound = [result for result in sound if result is best]
        ranked += [(0, place, one) for place, one in enumerate(troubled[: _A_SECTION - len(sound)])]
        ranked += [(1, one is not best, one) for one in sound]
    return [result for *_, result in sorted(ranked, key=lambda entry: entry[:2])[:_A_PAGE]]


def _is_troubled(result: Result) -> bool:
    seen = result.comparison
    return result.outcome == Outcome.FAILED or bool(seen and seen.verdict == Verdict.REGRESSED)


def without_drawings(result: Result) -> Result:
    """Stacks and requests are most of a result, and too slow to redact for all."""
    seen = result.comparison and replace(result.comparison, stacks=[])
    return replace(result, stacks=[], request_log=[], comparison=seen)


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        raise MissingPartError(
            "the HTML report needs the 'html' extra (pip install matplotlib jinja2)"
        )


def best_of(results: Sequence[Result]) -> Result:
    """Of those within 2% of the fastest, the one with the fewest workers."""
    candidates = [result for result in results if result.outcome != Outcome.FAILED] or results
    fastest = max(result.samples_per_second for result in candidates)
    close = [result for result in candidates if result.samples_per_second >= 0.98 * fastest]
    return min(close, key=lambda r: (LoaderSettings.of(r).workers, -r.samples_per_second))


def _cleaned(result: Result) -> Result:
    return Result.from_dict(cleaned(without_drawings(result).to_dict()))


def _notes(result: Result) -> list[str]:
    """What neither a failure's explanation nor the list of verdicts has."""
    if result.outcome == Outcome.FAILED:
        return []
    remarks = formatting.Remarks.of(result)
    new = [] if result.comparison else remarks.new
    measured = [formatting.before_the_loop(result), formatting.what_ifs(result)]
    return [text for text in (*new, *remarks.warnings, *measured) if text]


def render(runs: Sequence[Run]) -> str:
    """`runs` are in order of time. The page is about the last, and the others are its history."""
    require_extra()
    import jinja2

    from .plots import plots_for

    whole = runs[-1].results
    runs = [replace(run, results=[_cleaned(result) for result in run.results]) for run in runs]
    latest = runs[-1]
    matrices = formatting.grouped(whole).values()
    drawn = set(map(id, chosen([(results, best_of(results)) for results in matrices])))
    pairs = list(zip(latest.results, whole, strict=True))
    close_ups = {id(clean): CloseUp.of(one) for clean, one in pairs if id(one) in drawn}
    undrawn = {id(clean) for clean, one in pairs if has_close_up(one)} - set(close_ups)
    outcomes = Counter(
        formatting.outcome(result).lower() or "measured" for result in latest.results
    )
    outcomes.update(test["outcome"] for test in latest.unmeasured)
    sections = [
        {
            "name": formatting.short_name(family),
            "sources": sources,
            "results": results,
            "columns": columns_for(results),
            "best": best_of(results),
            "failed": [result for result in results if result.outcome == Outcome.FAILED],
            "noted": [(result, notes) for result in results if (notes := _notes(result))],
            "verdicts": Counter(r.comparison.verdict for r in results if r.comparison),
            "worst": min(
                (r.comparison for r in results if r.comparison and r.comparison.ratio),
                key=lambda comparison: comparison.ratio or 1,
                default=None,
            ),
            "plots": list(plots_for(results, runs)),
            "close_ups": [(r, close_ups[id(r)]) for r in results if id(r) in close_ups],
            "undrawn": sum(id(result) in undrawn for result in results),
        }
        for (family, sources), results in formatting.grouped(latest.results).items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    environment.globals.update(formatting=formatting, failures=failures)
    environment.globals.update(plural=plural, kinds=COLOURS)
    environment.globals.update(is_drawn=lambda result: id(result) in close_ups)
    page = environment.get_template("page.html")
    return page.render(run=latest, outcomes=outcomes, sections=sections)
