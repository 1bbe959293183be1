"""What a search has found, in words, for the terminal and the files."""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..against import diff
from ..against.packages import base_packages
from ..gate.facts import COLD_RATE, START
from ..report import causes, formatting
from ..report.timeline import Entry, Point, Timeline
from ..report.verdict import verdict_of
from ..results.errors import ThroughputError
from ..results.result import Comparison, Difference, Result, differences
from ..results.units import format_number, format_seconds, plural
from .commits import Commit
from .search import Change, Direction, History, Kind

_LONGEST_SUBJECT = 72
"""git's own convention allows this much."""
_LONGEST_REASON = 240
"""Characters. A commit that cannot run gets a few lines of the output at most."""


@dataclass(frozen=True)
class Describer:
    """Turns the result of a search into a timeline, for the terminal and the page."""

    commits: Sequence[Commit]
    python: str
    """The command's interpreter, whose packages the commits are given their own versions of."""
    package_cache: Path

    def timeline(self, name: str, history: History) -> Timeline:
        readings = [history.overall, *(change.reading for change in history.changes)]
        results = [reading.result for reading in readings if reading and reading.result]
        points = [
            Point(
                commit.hash,
                formatting.printable(commit.subject),
                history.curve.get(place),
                _brief(history.skipped[place]) if place in history.skipped else None,
            )
            for place, commit in enumerate(self.commits)
        ]
        notes = [*self._overall(history), *self._left_out(history)]
        if results:
            notes += formatting.Remarks.of(results[0]).others
        return Timeline(
            name=formatting.printable(name),
            commits=points,
            changes=[self._entry(change) for change in history.changes],
            doubts=[self._entry(change) for change in history.doubts],
            notes=[*map(formatting.printable, notes)],
            stand_ins=formatting.stand_ins(results),
            is_finished=history.is_finished,
        )

    def _span(self, before: int, after: int) -> str:
        return f"{self.commits[before].short}..{self.commits[after].short}"

    def _overall(self, history: History) -> Iterator[str]:
        reading = history.overall
        if reading and reading.ratio:
            span = self._span(min(history.curve), max(history.curve))
            yield f"over all of {span}, the rate changed by about {reading.ratio - 1:+.0%}"

    def _left_out(self, history: History) -> Iterator[str]:
        if not history.curve:
            return
        first = min(history.curve)
        last = max(history.curve)
        newest = len(self.commits) - 1
        if first > 0:
            yield f"the search starts at {self.commits[first].short}, the oldest commit that ran"
        if last < newest:
            yield f"the search ends at {self.commits[last].short}, the newest commit that ran"

    def _entry(self, change: Change) -> Entry:
        commit = self.commits[change.after]
        count = change.after - change.before
        subject = formatting.shortened(commit.subject, _LONGEST_SUBJECT)
        place = f'{commit.short} "{subject}"'
        if count > 1:
            place = f'{self._span(change.before, change.after)}, up to "{subject}"'
        size = _size(change)
        cause = self._cause(change)
        if change.kind is Kind.CREEP:
            size = f"a creep over {count} commits, {size}"
        elif change.kind is Kind.STEP and count > 1:
            size = f"in one of {count} commits, of which only the last runs, {size}"
        elif change.kind is Kind.STEP and len(commit.parents) > 1:
            cause += f"; it is a merge, so search {commit.short}^1..{commit.short}^2 next"
        return Entry(
            kind=change.kind,
            before=self.commits[change.before].hash,
            commit=commit.hash,
            direction=change.direction,
            ratio=change.ratio,
            place=place,
            size=size,
            cause=formatting.printable(cause),
        )

    def _cause(self, change: Change) -> str:
        match change.kind:
            case Kind.UNFINISHED:
                return "the budget ran out before this was narrowed down and confirmed"
            case Kind.UNPROVEN:
                return "a direct comparison could not prove it"
            case Kind.INCOMPARABLE:
                return _brief(change.reading.message)
        result = change.reading.result
        assert result
        before = self.commits[change.before]
        after = self.commits[change.after]
        assert result.comparison
        packages = self._changed_packages(before, after)
        if change.direction is Direction.FASTER:
            return _cause_of_gain(result, result.comparison, packages)
        # The comparison knew only how the older commit's packages differ from today's.
        comparison = replace(result.comparison, packages={}).with_packages(packages)
        edited = diff.edited_lines(before.revision, after.revision)
        comparison = diff.with_edits(result, comparison, edited)
        statement = verdict_of(replace(result, comparison=comparison))
        changed = [text for label, text in statement.remarks if label == "changed"]
        return "; ".join(filter(None, [statement.cause, *changed]))

    def _changed_packages(self, before: Commit, after: Commit) -> list[Difference]:
        """Return the packages that differ between two commits.

        Each commit is compared with the environment. Its packages are in the cache by now.
        """
        installed: dict[str, object] = {}
        versions: list[dict[str, object]] = []
        with contextlib.suppress(ThroughputError):
            for commit in (before, after):
                packages = base_packages(commit.revision, self.python, self.package_cache)
                packages.release()
                installed |= {name: today for name, _, today in packages.changes}
                versions.append({name: own for name, own, _ in packages.changes})
            return sorted(differences(*(installed | own for own in versions)))
        return []


def _cause_of_gain(result: Result, comparison: Comparison, packages: list[Difference]) -> str:
    """Explain a gain. The older commit was the candidate, so the comparison is reversed."""
    settings = {name: sides[::-1] for name, sides in comparison.settings.items()}
    bare = replace(comparison, settings={}, packages={}, edits=[], other_edits=0)
    forwards = replace(bare, settings=settings).with_packages(packages)
    texts = [causes.other_differences(forwards, causes.Cause())]
    if comparison.grown_functions or not texts[0]:
        loss = verdict_of(replace(result, comparison=bare)).cause
        texts.append(loss and f"before it, {loss}")
    return "; ".join(filter(None, texts))


def _size(change: Change) -> str:
    if change.kind is Kind.INCOMPARABLE or not change.direction:
        return "could not be compared"
    result = change.reading.result
    if change.kind is Kind.UNFINISHED or not result:
        is_of_rate = change.ratio and not change.reading.hint
        return f"may be {_share(change)}" if is_of_rate else f"may be {change.direction}"
    text = _measured_size(change, result)
    return f"may be {text}" if change.kind is Kind.UNPROVEN else text


def _share(change: Change) -> str:
    return f"{abs((change.ratio or 1) - 1):.0%} {change.direction}"


def _measured_size(change: Change, result: Result) -> str:
    comparison = result.comparison
    assert comparison
    order = 1 if change.direction is Direction.SLOWER else -1
    if comparison.decided_by == START:
        times = [format_seconds(seconds or 0) for seconds in comparison.figures[START]]
        return f"{change.direction} to reach the first batch, {' -> '.join(times[::order])}"
    if comparison.decided_by == COLD_RATE:
        rates = [format_number(rate or 0) for rate in comparison.figures[COLD_RATE]]
        return f"{change.direction} with cold caches, {' -> '.join(rates[::order])} samples/s"
    if comparison.decided_by == "requests_per_sample":
        counts = [f"{count or 0:.3g}" for count in comparison.figures["requests_per_sample"]]
        return f"{' -> '.join(counts[::order])} S3 requests a sample, {_signed(change)}"
    if comparison.decided_by == "padding":
        shares = [f"{share or 0:.0%}" for share in comparison.figures["padding"]]
        return f"padding {' -> '.join(shares[::order])} of each batch, {_signed(change)}"
    if change.reading.hint is Direction.SLOWER or not comparison.ratio:
        return f"{change.direction} by another figure than the rate: {comparison.message}"
    _, rate = comparison.figures.get(comparison.rate.name, [None, None])
    if not rate or comparison.decided_by == "seconds":
        return _share(change) if result.is_checkpoint else f"{_share(change)} over a whole epoch"
    # The other rate is given as the statistics have it, so that the figures agree.
    rates = [format_number(rate / comparison.ratio), format_number(rate)]
    return f"{_share(change)}, {' -> '.join(rates[::order])} {comparison.rate.column}"


def _signed(change: Change) -> str:
    return f"the rate {(change.ratio or 1) - 1:+.0%}"


def about_commit(reason: str) -> str:
    """Return a side's error without the gate's word for that side."""
    plain = re.sub(r"^in the base, | in the base(?=:)", "", reason)
    return re.sub(r"\bthe base\b", "the commit", plain)


def _brief(reason: str) -> str:
    """Return the first line of an error, and the last one that it quotes from a program."""
    first, *others = about_commit(reason).split("\n")
    quoted = [line for line in others if line.startswith(" ")]
    return formatting.shortened(" ".join([first, *quoted[-1:]]), _LONGEST_REASON)


def lines(timelines: Sequence[Timeline]) -> Iterator[str]:
    """Yield the report, which ends with one line for each change."""

    def suffix(timeline: Timeline) -> str:
        return f"  [{timeline.name}]" if len(timelines) > 1 else ""

    for timeline in timelines:
        for note in timeline.notes:
            yield f"note     {note}{suffix(timeline)}"
        by_reason = defaultdict(list)
        for point in timeline.commits:
            if point.skipped:
                by_reason[point.skipped].append(point.commit[:7])
        for reason, commits in by_reason.items():
            yield f"skipped  {', '.join(commits)}: {reason}{suffix(timeline)}"
        for entry in timeline.doubts:
            yield f"unclear  {entry}{suffix(timeline)}"
    count = sum(len(timeline.changes) for timeline in timelines)
    if not all(timeline.is_finished for timeline in timelines):
        yield "NOT FINISHED  the budget ran out, so there may be further changes"
    if count:
        yield f"{plural(count, 'change')} found:"
    elif any(timeline.doubts for timeline in timelines):
        yield "no change was proven"
    elif all(timeline.is_finished for timeline in timelines):
        yield "no change beyond the tolerance was found"
    for timeline in timelines:
        for entry in timeline.changes:
            yield f"{entry}{suffix(timeline)}"
