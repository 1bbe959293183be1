"""One self-contained page: the answer first, then the plots, the tables and a few close-ups.

Flame graphs and request logs are laid out here as boxes of HTML, which unlike SVG's keep their
text legible at any width.
"""

from __future__ import annotations

import importlib.util
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..gate.outcome import failures
from ..results.errors import MissingPartError
from ..results.labels import Outcome, TimeKind
from ..results.metrics import columns_for
from ..results.redaction import redact
from ..results.result import Comparison, LoaderSettings, Result, Stack
from ..results.runs import Run, cleaned
from ..results.traffic import Request
from ..results.units import format_seconds, format_size, plural
from . import formatting
from .formatting import Breakdown, breakdown, shortened
from .timeline import Timeline

COLOURS: dict[str, str] = {
    TimeKind.COMPUTING: "computing",
    TimeKind.S3: "on-s3",
    TimeKind.WAITING: "waiting",
}
"""The page's class for each kind of time."""
_DEEPEST = 24
"""A deeper stack loses its middle, so that the graph fits on a screen."""
_MOST_FRAMES = 250
"""This bounds the size of the page."""
_NARROWEST_PERCENT = 0.2
"""A narrower frame would be about a pixel wide."""
_COLOURED_OPERATIONS = ("get", "head", "list")
_MOST_TICKS = 5
"""More labels on the axis of time would overlap on a phone."""
_CLOSE_UPS_A_SECTION = 4
_CLOSE_UPS_A_PAGE = 12
"""A close-up has hundreds of boxes, so one for each cell of a matrix would bloat the page."""
_ROWS = 10
"""A page has more room for a profile's table than a terminal has."""
_AS_FAST = 0.98
"""A rate this close to the best one is within the noise."""


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        raise MissingPartError(
            "the HTML report needs the 'html' extra (pip install matplotlib jinja2)"
        )


def render(runs: Sequence[Run]) -> str:
    """Return the page of the last run. The others are its history, from the oldest."""
    require_extra()
    from .plots import plots_for

    # Earlier runs give the page only numbers, so only the last one needs to be redacted.
    whole = runs[-1].results
    latest = replace(runs[-1], results=[_cleaned(result) for result in whole])
    history = [*runs[:-1], latest]
    drawn = {id(result) for result in chosen_for_close_ups(whole)}
    close_ups = {}
    undrawn = set()
    for shown, original in zip(latest.results, whole, strict=True):
        if id(original) in drawn:
            close_ups[id(shown)] = CloseUp.of(original)
        elif _has_close_up(original):
            undrawn.add(id(shown))

    sections = []
    for (family, sources), results in formatting.grouped(latest.results).items():
        comparisons = [result.comparison for result in results if result.comparison]
        with_close_up = [result for result in results if id(result) in close_ups]
        section = {
            "name": formatting.short_name(family),
            "sources": sources,
            "results": results,
            "columns": columns_for(results),
            "best": _best_of(results),
            "failed": [result for result in results if result.outcome == Outcome.FAILED],
            "noted": [(result, notes) for result in results if (notes := _notes(result))],
            "verdicts": Counter(comparison.verdict for comparison in comparisons),
            "worst": _worst_of(comparisons),
            "plots": list(plots_for(results, history)),
            "close_ups": [(result, close_ups[id(result)]) for result in with_close_up],
            "undrawn": sum(id(result) in undrawn for result in results),
        }
        sections.append(section)

    return _filled(
        "page.html",
        run=latest,
        outcomes=formatting.outcome_counts(latest),
        sections=sections,
        is_drawn=lambda result: id(result) in close_ups,
    )


def render_history(range: str, timelines: Sequence[Timeline]) -> str:
    """Return the page of `s3throughput history`, with a curve for each measurement."""
    require_extra()
    from .plots import curve_of

    sections = [(timeline, curve_of(timeline)) for timeline in timelines]
    return _filled("history.html", range=formatting.printable(range), sections=sections)


def _filled(template: str, **values: object) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    environment.globals.update(formatting=formatting, failures=failures)
    environment.globals.update(plural=plural, kinds=COLOURS)
    return environment.get_template(template).render(values)


def _cleaned(result: Result) -> Result:
    """Redact a result without its stacks and requests, which are most of it, and seldom drawn."""
    comparison = replace(result.comparison, stacks=[]) if result.comparison else None
    slim = replace(result, stacks=[], request_log=[], comparison=comparison)
    return Result.from_dict(cleaned(slim.to_dict()))


def _best_of(results: Sequence[Result]) -> Result:
    """Return the result with the fewest workers among the fastest that did not fail."""
    passed = [result for result in results if result.outcome != Outcome.FAILED]
    candidates = sorted(passed or results, key=lambda result: -result.samples_per_second)
    least = _AS_FAST * candidates[0].samples_per_second
    fastest = [result for result in candidates if result.samples_per_second >= least]
    return min(fastest, key=lambda result: LoaderSettings.of(result).workers)


def _worst_of(comparisons: Sequence[Comparison]) -> Comparison | None:
    timed = [comparison for comparison in comparisons if comparison.ratio]
    return min(timed, key=lambda comparison: comparison.ratio or 1, default=None)


def _notes(result: Result) -> list[str]:
    """Return what neither a failure's explanation nor the list of verdicts says."""
    if result.outcome == Outcome.FAILED:
        return []
    remarks = formatting.Remarks.of(result)
    new = [] if result.comparison else remarks.new
    return [*new, *remarks.warnings, *formatting.other_measurements(result)]


@dataclass(frozen=True)
class CloseUp:
    """The drawings of one result's profile and requests."""

    table: Breakdown | None
    flames: list[Flame]
    waterfall: Waterfall | None

    @classmethod
    def of(cls, result: Result) -> CloseUp:
        return cls(breakdown(result, _ROWS), flames_for(result), waterfall_for(result.request_log))


def _has_close_up(result: Result) -> bool:
    return bool(result.hotspots or result.stacks or result.request_log)


def _is_troubled(result: Result) -> bool:
    return result.outcome == Outcome.FAILED or formatting.has_regressed(result)


def chosen_for_close_ups(results: Sequence[Result]) -> list[Result]:
    """Choose the troubled results, then each section's best, then the rest of small sections."""
    ranked: list[tuple[tuple[int, int], Result]] = []
    for section in formatting.grouped(results).values():
        best = _best_of(section)
        drawable = [result for result in section if _has_close_up(result)]
        troubled = [result for result in drawable if _is_troubled(result)]
        troubled.sort(key=lambda result: result.outcome != Outcome.FAILED)
        sound = [result for result in drawable if not _is_troubled(result)]
        if len(drawable) > _CLOSE_UPS_A_SECTION:
            sound = [result for result in sound if result is best]
        troubled = troubled[: _CLOSE_UPS_A_SECTION - len(sound)]
        ranked += [((0, place), result) for place, result in enumerate(troubled)]
        ranked += [((1, result is not best), result) for result in sound]
    ranked.sort(key=lambda entry: entry[0])
    return [result for _, result in ranked[:_CLOSE_UPS_A_PAGE]]


@dataclass(frozen=True)
class Box:
    """A box of a flame graph. `left` and `width` are percentages of the graph."""

    left: float
    width: float
    depth: int
    name: str
    title: str


@dataclass(frozen=True)
class Flame:
    title: str
    columns: list[Box]
    """A box for each stack, as deep as the stack. Its name is the class of its colour."""
    frames: list[Box]
    """The outlines that are drawn over the columns, since a frame may span several colours."""


def flames_for(result: Result) -> list[Flame]:
    """Return the flame graphs of the baseline, if it has one, and of the result, on one scale."""
    before = _drawn(result.comparison.stacks if result.comparison else [])
    now = _drawn(result.stacks)
    if not now:
        return []
    sides = {"Before": before, "Now": now} if before else {"In all": now}
    scale = 100 / max(map(_seconds, sides.values()))
    return [_flame(name, stacks, scale, result.each) for name, stacks in sides.items()]


def _seconds(stacks: Sequence[Stack]) -> float:
    return sum(stack.seconds_per_sample for stack in stacks)


def _drawn(stacks: Sequence[Stack]) -> list[Stack]:
    """Sort the stacks by name, so that a function keeps its place on both sides."""
    timed = [stack for stack in stacks if stack.seconds_per_sample > 0]
    kept = [replace(stack, frames=_shallow(stack.frames)) for stack in timed]
    return sorted(kept, key=lambda stack: (stack.frames, stack.kind))


def _shallow(frames: list[str]) -> list[str]:
    if len(frames) <= _DEEPEST:
        return frames or ["(unknown)"]
    return [*frames[: _DEEPEST // 2 - 1], "(more frames)", *frames[-_DEEPEST // 2 :]]


def _flame(name: str, stacks: Sequence[Stack], scale: float, each: str) -> Flame:
    columns = []
    left = 0.0
    for stack in stacks:
        width = stack.seconds_per_sample * scale
        title = _box_title(stack.frames[-1], [stack], each)
        colour = COLOURS.get(stack.kind, "waiting")
        columns.append(Box(left, width, len(stack.frames), colour, title))
        left += width
    frames = sorted(_frames(stacks, scale, 0.0, 0, each), key=lambda box: -box.width)[:_MOST_FRAMES]
    return Flame(f"{name}: {format_seconds(_seconds(stacks))} {each}", columns, frames)


def _frames(
    stacks: Sequence[Stack], scale: float, left: float, depth: int, each: str
) -> Iterator[Box]:
    for names, group in itertools.groupby(stacks, lambda stack: stack.frames[depth : depth + 1]):
        beneath = list(group)
        width = _seconds(beneath) * scale
        if names and width >= _NARROWEST_PERCENT:
            yield Box(
                left, width, depth, shortened(names[0], 80), _box_title(names[0], beneath, each)
            )
            yield from _frames(beneath, scale, left, depth + 1, each)
        left += width


def _box_title(frame: str, stacks: Sequence[Stack], each: str) -> str:
    kinds = sorted({stack.kind for stack in stacks})
    parts = []
    for kind in kinds:
        seconds = format_seconds(_seconds([stack for stack in stacks if stack.kind == kind]))
        parts.append(f"{seconds} {shortened(kind, 20)}" if len(kinds) > 1 else shortened(kind, 20))
    return f"{shortened(frame, 160)}: {format_seconds(_seconds(stacks))} {each}, {', '.join(parts)}"


@dataclass(frozen=True)
class Bar:
    """One request in a waterfall. `left` and `width` are percentages of the axis."""

    left: float
    width: float
    colour: str
    has_failed: bool
    title: str


@dataclass(frozen=True)
class Waterfall:
    """A request log, with a row for each connection, and time from left to right."""

    lanes: list[tuple[int | None, list[Bar]]]
    """The bars of each row, with their connection if that is known."""
    ticks: list[tuple[float, str]]
    legend: dict[str, str]
    """Each operation's colour."""
    requests: int
    failed: int


def waterfall_for(log: Sequence[Request]) -> Waterfall | None:
    if not log:
        return None
    first = min(request.start for request in log)
    last = max(request.end for request in log)
    step = _step(max(last - first, 1e-3))
    origin = math.floor(round(first / step, 9)) * step
    steps = max(1, math.ceil((last - origin) / step))
    scale = 100 / (steps * step)

    def bar(request: Request) -> Bar:
        left = (request.start - origin) * scale
        width = max(0, request.end - request.start) * scale
        return Bar(left, width, _colour(request), _has_failed(request), _request_title(request))

    unit, factor = ("ms", 1000) if step < 0.1 and last < 10 else ("s", 1)
    return Waterfall(
        [(lane[0].connection, [bar(request) for request in lane]) for lane in _lanes(log)],
        [(100 * n / steps, f"{(origin + n * step) * factor:g} {unit}") for n in range(steps + 1)],
        {shortened(request.operation, 24): _colour(request) for request in log},
        len(log),
        sum(map(_has_failed, log)),
    )


def _step(span: float) -> float:
    """Return a round distance between the ticks of an axis of that length."""
    power = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(n * power for n in (1, 2, 5, 10, 20) if n * power * _MOST_TICKS >= span)


def _lanes(log: Sequence[Request]) -> list[list[Request]]:
    """Give each connection a row, or several if processes that share it overlap."""
    lanes: list[list[Request]] = []
    for request in sorted(log, key=lambda request: request.start):
        for lane in lanes:
            if lane[-1].connection == request.connection and lane[-1].end <= request.start:
                lane.append(request)
                break
        else:
            lanes.append([request])
    return sorted(lanes, key=lambda lane: (lane[0].connection is None, lane[0].connection or 0))


def _colour(request: Request) -> str:
    operation = request.operation.lower()
    return next((name for name in _COLOURED_OPERATIONS if operation.startswith(name)), "other")


def _has_failed(request: Request) -> bool:
    return request.status == 0 or request.status >= 400


def _request_title(request: Request) -> str:
    parts = [f"{shortened(request.operation, 24)} {shortened(request.key, 160)}"]
    if request.offset is not None:
        end = f"{request.offset + request.size - 1:,}" if request.size else ""
        parts.append(f"bytes {request.offset:,}-{end}")
    if request.size:
        parts.append(format_size(request.size))
    parts.append(
        f"{format_seconds(request.end - request.start)} from {format_seconds(request.start)}"
    )
    if _has_failed(request):
        parts.append(f"failed with {request.status or 'no reply'}")
    return ", ".join(parts)
