"""The layout of flame graphs. Boxes of HTML, unlike SVG's, keep their text legible at any width."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..model.labels import TimeKind
from ..model.profile import Stack
from ..model.result import Result
from ..model.units import format_seconds
from .text import shortened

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
            Box(left, width, len(stack.frames), colour, _title(stack.frames[-1], [stack], each))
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
            yield Box(left, width, depth, shortened(names[0], 80), _title(names[0], beneath, each))
            yield from _frames(beneath, scale, left, depth + 1, each)
        left += width


def _title(frame: str, stacks: Sequence[Stack], each: str) -> str:
    kinds = sorted({stack.kind for stack in stacks})
    parts = [
        f"{format_seconds(_seconds([one for one in stacks if one.kind == kind]))} "
        * (len(kinds) > 1)
        + shortened(kind, 20)
        for kind in kinds
    ]
    return f"{shortened(frame, 160)}: {format_seconds(_seconds(stacks))} {each}, {', '.join(parts)}"
