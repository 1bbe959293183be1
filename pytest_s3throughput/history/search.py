"""Chooses the pairs of commits to compare. It runs nothing itself, and reads no clock.

Commits are numbered from the oldest. The range is cut into links, each with one reading, and a link
that seems to hold a change is cut again. Those readings only steer. A change is reported only if
the gate's own rule proves it in one more comparison, which is made for that purpose.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from ..gate.statistics import DEFAULT_TOLERANCE
from ..results.labels import Label
from ..results.result import Result

_FIRST_PARTS = 4
"""The range is always cut into this many parts, since a recovery can hide a slowdown."""
_NOTABLE = 0.7
"""An estimate of this share of the tolerance is followed up, since it may have come out low."""
_NEGLIGIBLE = 0.2
"""The ends of a creep are left out of it where they change by less than this share."""
_FINEST_TOLERANCE = 0.01
"""Below this, every estimate would be followed up."""


class Direction(Label):
    SLOWER = "slower"
    FASTER = "faster"


@dataclass(frozen=True)
class Reading:
    """What one comparison says about its candidate."""

    ratio: float | None
    """The candidate's rate over the base's, or None if the two cannot be compared."""
    is_proven_slower: bool = False
    hint: Direction | None = None
    """Where another figure than the rate points, such as the time to the first batch."""
    tolerance: float = DEFAULT_TOLERANCE
    message: str = ""
    result: Result | None = None

    def in_tolerances(self, ratio: float) -> float:
        """Return the size of a change, where -1 is the loss that is just tolerated."""
        return math.log(ratio) / -math.log(1 - min(max(self.tolerance, _FINEST_TOLERANCE), 0.99))

    @property
    def size(self) -> float:
        return self.in_tolerances(self.ratio or 1)

    @property
    def direction(self) -> Direction | None:
        if self.size < -_NOTABLE:
            return Direction.SLOWER
        return self.hint or (Direction.FASTER if self.size > _NOTABLE else None)

    @property
    def is_flat(self) -> bool:
        return self.ratio is not None and not self.direction


Compare = Callable[[int, int, bool], Reading]
"""Compares a base with a candidate side by side, or raises `CannotRun` or `OutOfTime`.

The last argument asks for a final comparison, which runs to its verdict and explains it. Any other
needs only an estimate.
"""


class CannotRun(Exception):
    def __init__(self, commit: int, reason: str) -> None:
        super().__init__(reason)
        self.commit = commit


class OutOfTime(Exception):
    """The budget allows no further comparison."""


class Kind(Label):
    STEP = "step"
    """A change in one commit, or among commits that cannot run and the one after them."""
    CREEP = "creep"
    UNPROVEN = "unproven"
    INCOMPARABLE = "incomparable"
    UNFINISHED = "unfinished"


@dataclass(frozen=True)
class Change:
    """Something that happened after the commit `before`, up to and including `after`."""

    kind: Kind
    before: int
    after: int
    direction: Direction | None
    ratio: float | None
    """The rate of `after` over that of `before`."""
    reading: Reading
    """For a step or a creep, its candidate is whichever of the two commits is slower."""


@dataclass(frozen=True)
class History:
    curve: dict[int, float] = field(default_factory=dict)
    """The rate of each measured commit over the first one's. It is empty if nothing ran."""
    changes: list[Change] = field(default_factory=list)
    doubts: list[Change] = field(default_factory=list)
    """What may be a change, and is not proven to be one."""
    skipped: dict[int, str] = field(default_factory=dict)
    """Why each commit that was tried in vain cannot run, in the order in which they were tried."""
    overall: Reading | None = None
    """The comparison of the curve's two ends."""
    is_finished: bool = True


def search(commits: int, compare: Compare) -> History:
    """Find the changes among that many commits, of which the first is only the starting point."""
    return _Search(compare).run(commits - 1)


class _State(Enum):
    GUESSED = auto()
    """The link's reading was inferred from others, and must be measured before it is used."""
    OPEN = auto()
    """The link is cut or confirmed, unless its reading is flat."""
    CLOSED = auto()
    """A final comparison has decided on the link."""


@dataclass
class _Link:
    """A range of commits, with the reading that compares its two ends."""

    before: int
    after: int
    reading: Reading
    state: _State = _State.OPEN
    found: Change | None = None

    @property
    def needs_work(self) -> bool:
        is_worth_a_look = self.state is _State.OPEN and not self.reading.is_flat
        return is_worth_a_look or self.state is _State.GUESSED


class _Search:
    def __init__(self, compare: Compare) -> None:
        self._compare = compare
        self._links: list[_Link] = []
        """They cover the range in order, from the first commit that runs to the last."""
        self._suspects: list[_Link] = []
        """Each range whose own comparison showed more than the tolerance."""
        self._creeps: list[Change] = []
        self._has_run: set[int] = set()
        self._skipped: dict[int, str] = {}

    def run(self, last: int) -> History:
        overall = None
        is_finished = False
        with contextlib.suppress(OutOfTime):
            if whole := self._find_ends(last):
                overall = whole.reading
                self._links = [whole]
                self._extend_ends(last)
                if len(self._links) > 1:
                    overall = None
                self._cut_into_parts(whole)
                self._narrow()
                self._recheck_suspects()
                self._narrow()
                for stretch in self._stretches():
                    for direction in Direction:
                        self._look_for_creep(stretch, direction)
            is_finished = True
        return self._history(overall, is_finished)

    def _history(self, overall: Reading | None, is_finished: bool) -> History:
        curve = {link.before: 1.0 for link in self._links[:1]}
        found = [*self._creeps]
        for link in self._links:
            reading = link.reading
            curve[link.after] = curve[link.before] * (reading.ratio or 1)
            if link.found:
                found.append(link.found)
            elif link.needs_work and not reading.is_flat:
                span = link.before, link.after
                found.append(
                    Change(Kind.UNFINISHED, *span, reading.direction, reading.ratio, reading)
                )
        found.sort(key=lambda change: change.after)
        changes = [change for change in found if change.kind in (Kind.STEP, Kind.CREEP)]
        doubts = [change for change in found if change not in changes]
        return History(curve, changes, doubts, self._skipped, overall, is_finished)

    # Comparing.

    def _read(self, base: int, candidate: int, is_final: bool = False) -> Reading | None:
        """Compare two commits, or return None if one cannot run. One that ran before is retried."""
        for _ in range(2):
            try:
                reading = self._compare(base, candidate, is_final)
            except CannotRun as failure:
                reason = str(failure)
                if failure.commit not in self._has_run:
                    self._skipped[failure.commit] = reason
                    return None
            else:
                self._has_run |= {base, candidate}
                return reading
        return Reading(None, message=reason)

    def _link(self, before: int, after: int) -> _Link | None:
        reading = self._read(before, after)
        if not reading:
            return None
        link = _Link(before, after, reading)
        if reading.hint or abs(reading.size) > 1:
            self._suspects.append(replace(link))
        return link

    # The commits that run.

    def _find_ends(self, newest: int) -> _Link | None:
        """Return a link between an early and a late commit that both run.

        An end that cannot run moves inwards in growing strides, so a wrong command fails soon.
        """
        first = 0
        last = newest
        while first < last:
            if whole := self._link(first, last):
                return whole
            half = (last - first + 1) // 2
            if first in self._skipped:
                first += min(max(first, 1), half)
            else:
                last -= min(max(newest - last, 1), half)
        return None

    def _extend_ends(self, newest: int) -> None:
        """Extend the range over the commits that run, and that `_find_ends` has passed over."""
        while True:
            first = self._links[0].before
            outer = max((commit for commit in self._skipped if commit < first), default=-1)
            if first - outer < 2:
                break
            if link := self._link((outer + first) // 2, first):
                self._links.insert(0, link)
        while True:
            last = self._links[-1].after
            outer = min((commit for commit in self._skipped if commit > last), default=newest + 1)
            if outer - last < 2:
                break
            if link := self._link(last, (last + outer) // 2):
                self._links.append(link)

    # Steps.

    def _cut(self, link: _Link, share: float) -> _Link | None:
        """Split the link at about this share of its length, and return the second part.

        Only the first part is measured. The second gets the change that the first does not explain.
        """
        left = None
        while not left:
            middle = self._middle_of(link, share)
            if middle is None:
                return None
            left = self._link(link.before, middle)
        whole = link.reading
        ratio = whole.ratio and left.reading.ratio and whole.ratio / left.reading.ratio
        rest = Reading(ratio, hint=whole.hint, tolerance=whole.tolerance, message=whole.message)
        # The gate stops early on a large change, so what remains after one is hardly known.
        state = _State.OPEN if left.reading.is_flat and ratio else _State.GUESSED
        right = _Link(left.after, link.after, rest, state)
        place = self._links.index(link)
        self._links[place : place + 1] = [left, right]
        self._join_leftovers(place + 1)
        return self._links[place + 1]

    def _join_leftovers(self, place: int) -> None:
        """Join two guessed links that both seem flat, so that one comparison checks them."""
        links = self._links[place : place + 2]
        if not all(link.state is _State.GUESSED and link.reading.is_flat for link in links):
            return
        joined = replace(_joined(links), state=_State.GUESSED)
        first_part = (self._links[-1].after - self._links[0].before) / _FIRST_PARTS
        if joined.after - joined.before <= first_part:
            self._links[place : place + 2] = [joined]

    def _middle_of(self, link: _Link, share: float) -> int | None:
        inside = range(link.before + 1, link.after)
        broken = [commit for commit in self._skipped if commit in inside]
        if len(broken) == len(inside):
            return None
        wanted = max(link.before + round(share * (link.after - link.before)), inside[0])
        if wanted not in broken:
            return wanted
        # Commits that cannot run come in runs, so the best chance is far from them.
        gaps = itertools.pairwise(sorted([link.before, *broken, link.after]))
        return sum(max(gaps, key=lambda gap: gap[1] - gap[0])) // 2

    def _cut_into_parts(self, whole: _Link) -> None:
        rest = whole
        for parts in range(_FIRST_PARTS, 1, -1):
            rest = self._cut(rest, 1 / parts) or rest
        if rest is not whole:
            rest.state = _State.GUESSED

    def _narrow(self) -> None:
        """Bisect each link that shows a change. The largest goes first, in case time runs out."""
        while waiting := [link for link in self._links if link.needs_work]:
            link = max(waiting, key=lambda link: abs(link.reading.size))
            if link.state is _State.GUESSED:
                measured = self._link(link.before, link.after)
                assert measured
                link.reading = measured.reading
                link.state = _State.OPEN
            elif not self._cut(link, 1 / 2):
                self._confirm(link)

    def _confirm(self, link: _Link) -> None:
        """Run the final comparison of a link that cannot be split further."""
        direction = link.reading.direction or Direction.SLOWER
        change = self._prove(Kind.STEP, link, direction)
        seen = Reading(change.ratio, tolerance=change.reading.tolerance).direction
        if not change.reading.is_proven_slower and seen and seen is not direction:
            change = self._prove(Kind.STEP, link, seen)
        reading = change.reading
        link.reading = Reading(change.ratio, tolerance=reading.tolerance)
        link.state = _State.CLOSED
        if reading.is_proven_slower:
            link.found = change
        elif reading.ratio is None:
            link.found = replace(change, kind=Kind.INCOMPARABLE, direction=None)
        elif reading.size < -1 or reading.hint is Direction.SLOWER:
            link.found = replace(change, kind=Kind.UNPROVEN)

    def _prove(self, kind: Kind, span: _Link, direction: Direction) -> Change:
        """Run a final comparison of the span's ends.

        A gain is proven as a loss of the older commit, so that it gets the same rule and a cause.
        """
        is_loss = direction is Direction.SLOWER
        pair = (span.before, span.after) if is_loss else (span.after, span.before)
        reading = self._read(*pair, is_final=True)
        assert reading
        ratio = reading.ratio if is_loss else reading.ratio and 1 / reading.ratio
        return Change(kind, span.before, span.after, direction, ratio, reading)

    def _recheck_suspects(self) -> None:
        """Measure a range's links once more if they do not add up to the change that it showed."""
        for suspect in self._suspects:
            links = [link for link in self._links if _holds(suspect, link)]
            if not any(link.found for link in links) and _joined(links).reading.is_flat:
                for link in links:
                    link.state = _State.GUESSED

    # Creeps.

    def _stretches(self) -> Iterator[list[_Link]]:
        """Yield the runs of links that lie between the steps."""

        def is_smooth(link: _Link) -> bool:
            return not link.found or link.found.kind is Kind.UNPROVEN

        for smooth, links in itertools.groupby(self._links, is_smooth):
            if smooth:
                yield list(links)

    def _look_for_creep(self, stretch: Sequence[_Link], direction: Direction) -> None:
        doubt = None
        for span in self._likely_creeps(stretch, direction):
            change = self._prove(Kind.CREEP, span, direction)
            if change.reading.is_proven_slower:
                self._creeps.append(change)
                return
            if change.reading.size < -1:
                doubt = replace(change, kind=Kind.UNPROVEN)
        if doubt:
            self._creeps.append(doubt)

    def _likely_creeps(self, stretch: Sequence[_Link], direction: Direction) -> list[_Link]:
        """Return the ranges to try, which are few, from the most to the least precise."""
        sign = 1 if direction is Direction.FASTER else -1

        def gain(links: Sequence[_Link]) -> float:
            return sign * sum(link.reading.size for link in links)

        bounds = itertools.combinations(range(len(stretch) + 1), 2)
        steepest = max((stretch[start:end] for start, end in bounds), key=gain)
        spans = []
        if gain(steepest) > _NOTABLE:
            moving = [place for place, link in enumerate(steepest) if gain([link]) > _NEGLIGIBLE]
            if moving and gain(core := steepest[moving[0] : moving[-1] + 1]) > 1:
                spans.append(_joined(core))
            spans.append(_joined(steepest))
        # The curve shows only the rate, and the time to the first batch can creep too.
        whole = _joined(stretch)
        suspects = [
            suspect
            for suspect in self._suspects
            if _holds(whole, suspect) and suspect.reading.direction is direction
        ]
        spans += sorted(suspects, key=lambda span: span.after - span.before)[:1]
        single = {(link.before, link.after) for link in stretch if link.state is _State.CLOSED}
        distinct = {(span.before, span.after): span for span in spans}
        return [span for ends, span in distinct.items() if ends not in single]


def _holds(outer: _Link, inner: _Link) -> bool:
    return outer.before <= inner.before and inner.after <= outer.after


def _joined(links: Sequence[_Link]) -> _Link:
    ratio = math.prod(link.reading.ratio or 1 for link in links)
    reading = Reading(ratio, tolerance=links[0].reading.tolerance)
    return _Link(links[0].before, links[-1].after, reading)
