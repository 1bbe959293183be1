"""What takes longer than in the baseline."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..model.profile import Change, Hotspot

_MATCHES: tuple[Callable[[Hotspot], object], ...] = (
    lambda one: (one.file, one.qualname),
    lambda one: (os.path.basename(one.file), one.qualname),
    lambda one: one.qualname,
)
"""A function may have moved, and its lines do with any edit above it."""


def changes(before: Sequence[Hotspot], after: Sequence[Hotspot]) -> list[Change]:
    if not (before and after):
        return []
    left, earlier = list(before), {}
    for name_of in _MATCHES:
        for at, now in enumerate(after):
            twin = next((old for old in left if name_of(old) == name_of(now)), None)
            if twin and at not in earlier:
                earlier[at] = left.pop(left.index(twin))
    found = [_change(earlier.get(at), now) for at, now in enumerate(after)]
    found += [_change(old, replace(old, seconds_per_sample=0.0, lines=[])) for old in left]
    return sorted(found, key=lambda change: -change.growth)


def _change(old: Hotspot | None, now: Hotspot) -> Change:
    change = Change(**vars(now), before=old.seconds_per_sample if old else 0.0)
    if not (old and now.lines) or change.growth <= 0.1 * change.before:
        return change
    growth: Counter[tuple[str | None, str]] = Counter()
    for sign, side in ((1, now), (-1, old)):
        for line in side.lines:
            growth[line.call, line.kind] += sign * line.seconds_per_sample  # type: ignore[assignment]
    grown = max(now.lines, key=lambda line: growth[line.call, line.kind])
    return replace(change, line=grown.line, call=grown.call, kind=grown.kind)
