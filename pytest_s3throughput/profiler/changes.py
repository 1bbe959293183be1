"""Compares two profiles, to find the functions and the lines whose time has grown."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..results.result import Change, Hotspot

_IDENTITIES: tuple[Callable[[Hotspot], object], ...] = (
    lambda hotspot: (hotspot.file, hotspot.qualname),
    lambda hotspot: (os.path.basename(hotspot.file), hotspot.qualname),
    lambda hotspot: hotspot.qualname,
)
"""The ways to recognise a function, from the strictest. It may have moved to another file."""
_NOTABLE_GROWTH = 0.1
"""Below this, which line grew most is a matter of the sampler's luck."""


def changes(before: Sequence[Hotspot], after: Sequence[Hotspot]) -> list[Change]:
    """Return each function's time in both profiles, with the one that grew most first."""
    if not (before and after):
        return []
    unmatched = list(before)
    matches: dict[int, Hotspot] = {}
    for identity in _IDENTITIES:
        for place, new in enumerate(after):
            match = next((old for old in unmatched if identity(old) == identity(new)), None)
            if match and place not in matches:
                matches[place] = match
                unmatched.remove(match)
    found = [_change(matches.get(place), new) for place, new in enumerate(after)]
    found += [_change(old, replace(old, seconds_per_sample=0.0, lines=[])) for old in unmatched]
    return sorted(found, key=lambda change: -change.growth)


def _change(old: Hotspot | None, new: Hotspot) -> Change:
    change = Change(**vars(new), before=old.seconds_per_sample if old else 0.0)
    if not (old and new.lines) or change.growth <= _NOTABLE_GROWTH * change.before:
        return change
    # Lines are matched by what they call, since their numbers move with any edit above them.
    growth: dict[tuple[str | None, str], float] = defaultdict(float)
    for line in new.lines:
        growth[line.call, line.kind] += line.seconds_per_sample
    for line in old.lines:
        growth[line.call, line.kind] -= line.seconds_per_sample
    grown = max(new.lines, key=lambda line: growth[line.call, line.kind])
    return replace(change, line=grown.line, call=grown.call, kind=grown.kind)
