"""Flame graphs, as trees of boxes that the page nests in each other.

The two sides of a comparison are matched by function and file, since a change moves lines.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..results.labels import TimeKind
from ..results.result import Hotspot, Line, Stack
from ..results.units import format_seconds
from .formatting import shortened

_DEEPEST = 24
"""A deeper stack loses its middle, so that the graph fits on a screen."""
_MOST_BOXES = 300
"""This bounds the size of the page. The narrowest boxes are left out."""
_LEAST_GROWTH = 0.03
"""Growth by a smaller share of the whole time rests on too few of the profiler's samples."""
_NOISE = 0.1
"""Two profiles of the same code differ by up to this share of a function's time."""
_FRAME = re.compile(r"(.*?) \((.*?)(?::(\d{1,9}))?\)", re.DOTALL)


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
