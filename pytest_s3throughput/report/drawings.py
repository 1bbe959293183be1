"""Lays out the drawings of drawings.html: flame graphs, request waterfalls and the account."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..results.labels import Entry, TimeKind
from ..results.result import Hotspot, Line, Result, Stack
from ..results.traffic import Request
from ..results.units import format_seconds, format_size
from .formatting import has_regressed, shortened

_DEEPEST = 24
"""A deeper stack loses its middle, so that the graph fits on a screen."""
_MOST_BOXES = 300
"""This bounds the size of the page. The narrowest boxes are left out."""
_LEAST_GROWTH = 0.03
"""Growth by a smaller share of the whole time rests on too few of the profiler's samples."""
_NOISE = 0.1
"""Two profiles of the same code differ by up to this share of a function's time."""
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d{1,9}))?\)", re.DOTALL)
_COLOURED_OPERATIONS = ("get", "head", "list")
_MOST_TICKS = 5
"""More labels on the axis of time would overlap on a phone."""
_LEAST_ENTRY = 0.01
"""Entries with a smaller share of the time are added up in one row, to keep the account short."""


# Flame graphs are trees of boxes that the page nests in each other. The two sides of a comparison
# are matched by function and file, since a change moves lines.


class Frame(NamedTuple):
    function: str
    file: str = ""
    """Empty for a native call."""
    line: int = 0
    """0 if the profile has no lines."""

    @classmethod
    def parse(cls, text: str) -> Frame:
        """Read 'function (file:line)', 'function (file)', or the name of a native call."""
        match = _FRAME.fullmatch(text)
        return cls(match[1], match[2], int(match[3] or 0)) if match else cls(text)

    @property
    def place(self) -> str:
        file = shortened(self.file, 80)
        return f"{file}:{self.line}" if self.line else file


Path = tuple[Frame, ...]


@dataclass
class Box:
    """A frame, with the time of everything beneath it."""

    frame: Frame
    kinds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Its seconds, by the kind of time."""
    growth: float = 0.0
    """The seconds by which it grew since the baseline, or 0 if that is within the noise."""
    is_blamed: bool = False
    calls: list[Line] = field(default_factory=list)
    """The calls that the frame makes as its source names them, the heaviest first."""
    children: list[Box] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return sum(self.kinds.values())

    @property
    def name(self) -> str:
        name = shortened(self.frame.function, 80)
        if self.frame.file:
            name += f" ({self.frame.place})"
        if self.frame.line and self.calls:
            name += f" → {shortened(self.calls[0].call or '', 80)}"
        return name

    @property
    def colour_stops(self) -> tuple[float, float]:
        """The shares of its width at which computing ends, and at which waiting on S3 ends."""
        computing = self.kinds.get(TimeKind.COMPUTING, 0.0)
        on_s3 = self.kinds.get(TimeKind.S3, 0.0)
        return computing / self.seconds, (computing + on_s3) / self.seconds

    def description(self, each: str) -> str:
        kinds = [shortened(kind, 20) for kind in sorted(self.kinds)]
        if len(kinds) > 1:
            times = [format_seconds(self.kinds[kind]) for kind in sorted(self.kinds)]
            kinds = [f"{time} {kind}" for time, kind in zip(times, kinds, strict=True)]
        time = f"{format_seconds(self.seconds)} {each}".strip()
        text = f"{self.name}: {time}, {', '.join(kinds)}."
        if self.growth:
            text += f" It grew by {format_seconds(self.growth)}."
        if self.is_blamed:
            text += " The verdict blames it."
        for line in self.calls[1:] if self.frame.line else self.calls:
            text += f" Line {line.line} calls {shortened(line.call or '', 80)}."
        return text


@dataclass(frozen=True)
class Flame:
    name: str
    each: str
    """What the times are for, such as 'a sample'. It is empty if they are totals."""
    seconds: float
    width: float
    """Its share of the page's width, which gives both sides of a comparison one scale."""
    boxes: list[Box]
    has_blame: bool

    @property
    def title(self) -> str:
        return f"{self.name}: {format_seconds(self.seconds)} {self.each}".strip()


class _Leaf(NamedTuple):
    path: Path
    kind: str
    seconds: float


def flames_of(
    name: str,
    each: str,
    stacks: Sequence[Stack],
    hotspots: Sequence[Hotspot],
    blamed: tuple[str | None, int | None] = (None, None),
    baseline: Sequence[Stack] = (),
) -> list[Flame]:
    """Return the graph of a profile, and after it the baseline's if there is one.

    `blamed` is the file and the line that the verdict names.
    """
    now = _leaves(stacks)
    before = _leaves(baseline)
    if not now:
        return []
    culprits = _culprits(now, hotspots, *blamed)
    boxes = _boxes(now)
    for path, box in boxes.items():
        box.is_blamed = path[-1] in culprits
        box.calls = _calls(path[-1], hotspots)
    if not before:
        return [Flame(name, each, _seconds(now), 1.0, _roots(boxes), bool(culprits))]
    _mark_growth(boxes, now, before, culprits)
    longest = max(_seconds(now), _seconds(before))
    earlier = _roots(_boxes(before))
    return [
        Flame("Now", each, _seconds(now), _seconds(now) / longest, _roots(boxes), bool(culprits)),
        Flame("Before", each, _seconds(before), _seconds(before) / longest, earlier, False),
    ]


def _leaves(stacks: Sequence[Stack]) -> list[_Leaf]:
    return [
        _Leaf(tuple(map(Frame.parse, _shallow(stack.frames))), stack.kind, stack.seconds_per_sample)
        for stack in stacks
        if stack.seconds_per_sample > 0
    ]


def _shallow(frames: list[str]) -> list[str]:
    if len(frames) <= _DEEPEST:
        return frames or ["(unknown)"]
    return [*frames[: _DEEPEST // 2 - 1], "(more frames)", *frames[-_DEEPEST // 2 :]]


def _seconds(leaves: Iterable[_Leaf]) -> float:
    return sum(leaf.seconds for leaf in leaves)


def _prefixes(path: Path) -> list[Path]:
    return [path[:depth] for depth in range(1, len(path) + 1)]


def _without_lines(path: Path) -> Path:
    return tuple(Frame(frame.function, frame.file) for frame in path)


def _boxes(leaves: Sequence[_Leaf]) -> dict[Path, Box]:
    boxes: dict[Path, Box] = {}
    for leaf in leaves:
        for path in _prefixes(leaf.path):
            boxes.setdefault(path, Box(path[-1])).kinds[leaf.kind] += leaf.seconds
    return boxes


def _roots(boxes: dict[Path, Box]) -> list[Box]:
    """Nest the boxes in the order of their names, so that each has one place on both sides."""
    # A box comes after its callers and is no wider than they are, so they are kept whenever it is.
    kept = set(sorted(boxes, key=lambda path: -boxes[path].seconds)[:_MOST_BOXES])
    for path, box in boxes.items():
        if box.is_blamed:
            kept.update(_prefixes(path))
    roots: list[Box] = []
    for path in sorted(kept):
        siblings = boxes[path[:-1]].children if path[:-1] else roots
        siblings.append(boxes[path])
    return roots


def _culprits(
    leaves: Sequence[_Leaf], hotspots: Sequence[Hotspot], file: str | None, line: int | None
) -> set[Frame]:
    """Return the frames of the blamed line, or those of its function if no frame has that line."""

    def is_blamed(name: str) -> bool:
        # Git names a file from the top of the repository, and a profile from the current folder.
        return bool(file and name) and f"/{file}".endswith(f"/{name}")

    in_file = {frame for leaf in leaves for frame in leaf.path if is_blamed(frame.file)}
    exact = {frame for frame in in_file if frame.line == line}
    functions = {
        hotspot.function
        for hotspot in hotspots
        if is_blamed(hotspot.file)
        and line in {hotspot.line, *(entry.line for entry in hotspot.lines)}
    }
    return exact or {frame for frame in in_file if frame.function in functions}


def _calls(frame: Frame, hotspots: Sequence[Hotspot]) -> list[Line]:
    """Return the frame's named calls. The frames beneath it may be only a library's wrappers."""
    calls: dict[tuple[int, str], Line] = {}
    for hotspot in hotspots:
        if (hotspot.function, hotspot.file) == (frame.function, frame.file):
            heaviest = Line(hotspot.line, hotspot.call, hotspot.kind, hotspot.seconds_per_sample)
            for line in hotspot.lines or [heaviest]:
                if line.call and frame.line in (0, line.line):
                    calls.setdefault((line.line, line.call), line)
    return list(calls.values())


def _mark_growth(
    boxes: dict[Path, Box], now: Sequence[_Leaf], before: Sequence[_Leaf], culprits: set[Frame]
) -> None:
    """Set each box's growth to that of its stacks, up to the net growth of its function."""
    gained: defaultdict[Path, float] = defaultdict(float)
    for leaf, growth in _growth_of_leaves(now, before, culprits):
        for path in _prefixes(leaf.path):
            gained[path] += growth
    # A stack that has vanished is in no box, so a renamed callee would pass for growth.
    net: defaultdict[Path, float] = defaultdict(float)
    for sign, leaves in ((1, now), (-1, before)):
        for leaf in leaves:
            for path in _prefixes(_without_lines(leaf.path)):
                net[path] += sign * leaf.seconds
    least = _LEAST_GROWTH * _seconds(now)
    for path, box in boxes.items():
        growth = min(gained[path], net[_without_lines(path)])
        if growth >= max(least, _NOISE * (box.seconds - growth)):
            box.growth = growth


def _growth_of_leaves(
    now: Sequence[_Leaf], before: Sequence[_Leaf], culprits: set[Frame]
) -> Iterable[tuple[_Leaf, float]]:
    """Divide growth among stacks that differ only in line numbers, blamed lines first."""
    earlier: defaultdict[Path, float] = defaultdict(float)
    for leaf in before:
        earlier[_without_lines(leaf.path)] += leaf.seconds
    alike: defaultdict[Path, list[_Leaf]] = defaultdict(list)
    for leaf in now:
        alike[_without_lines(leaf.path)].append(leaf)
    for path, leaves in alike.items():
        growth = _seconds(leaves) - earlier[path]
        blamed = [leaf for leaf in leaves if culprits.intersection(leaf.path)]
        others = [leaf for leaf in leaves if leaf not in blamed]
        of_blamed = min(max(growth, 0.0), _seconds(blamed)) if others else growth
        for group, share in ((blamed, of_blamed), (others, growth - of_blamed)):
            yield from ((leaf, share * leaf.seconds / _seconds(group)) for leaf in group)


# A waterfall shows a log of requests as bars on an axis of time.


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


# The account of time is a table with bars.


class AccountRow(NamedTuple):
    entry: str
    cells: list[str]
    bars: list[float]
    """Each side's time, as a share of the longest in the table."""
    has_grown: bool


@dataclass(frozen=True)
class Account:
    """The account of time as a table, with the baseline's beside it if there is one."""

    title: str
    is_compared: bool
    rows: list[AccountRow]
    totals: list[str]

    @classmethod
    def of(cls, result: Result) -> Account | None:
        comparison = result.comparison
        compared = comparison.account if comparison else {}
        sides = compared or {entry: [time] for entry, time in (result.account or {}).items()}
        totals = [sum(times) for times in zip(*sides.values(), strict=True)]
        whole = max(totals, default=0.0)
        if whole <= 0:
            return None
        # One unit and one precision for the whole table let the eye compare down a column.
        unit, factor = ("ms", 1000) if whole < 1 else ("s", 1)
        decimals = max(0, 2 - math.floor(math.log10(whole * factor)))

        def cells(times: Sequence[float]) -> list[str]:
            amounts = [round(time * factor, decimals) + 0.0 for time in times]  # Never -0.0.
            texts = [f"{amount:,.{decimals}f}" for amount in amounts]
            if compared:
                return [*texts, f"{amounts[1] - amounts[0]:+,.{decimals}f}"]
            return [*texts, f"{times[0] / whole:.0%}"]

        shown = _notable_entries(sides, _LEAST_ENTRY * whole)
        longest = max(max(times) for times in shown.values())
        grown = comparison.grown_entry if comparison and has_regressed(result) else None
        rows = [
            AccountRow(
                entry, cells(times), [max(0, time) / longest for time in times], entry == grown
            )
            for entry, times in shown.items()
        ]
        each = f" {result.each}" if compared else ""
        return cls(f"The account of time, in {unit}{each}", bool(compared), rows, cells(totals))


def _notable_entries(sides: Mapping[str, list[float]], least: float) -> dict[str, list[float]]:
    """Return the entries in their usual order, with the small ones as one at the end."""
    ordered = {entry: sides[entry] for entry in [*Entry, *sides] if entry in sides}
    notable = {entry: times for entry, times in ordered.items() if max(map(abs, times)) >= least}
    small = [times for entry, times in ordered.items() if entry not in notable]
    rest = [sum(times) for times in zip(*small, strict=True)]
    return notable | {"all else": rest} if any(rest) else notable
