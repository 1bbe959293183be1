"""The first lines of a check's report: what happened, by how much, the cause and the fix."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..against.diff import AddedLine
from ..gate.start import COLD_RATE, START, WARM_RATE
from ..report import formatting
from ..results.labels import Outcome, TimeKind, Verdict
from ..results.metrics import RATE
from ..results.result import Change, Comparison, Hotspot, Result
from ..results.units import format_number, format_seconds, format_size, plural

_NOTABLE_GROWTH = 0.1
"""Two profiles of the same code differ by up to this share of their time."""
_FEW_LINES = 3
"""A change of no more lines than this is quoted whole, where the profile points to none of them."""
_SHORTEST_NAME = 5
"""A shorter name, such as `get` or `open`, is on too many lines to single one out."""
_SPANS = {COLD_RATE: " with cold caches", WARM_RATE: " with warm caches"}
_FIXES = {
    TimeKind.COMPUTING: "make that line cheaper, or run it once when the data is prepared",
    TimeKind.S3: "send fewer requests there, or several at a time",
    TimeKind.WAITING: "remove that wait, or let it overlap with other work",
}


class Remark(NamedTuple):
    label: str
    text: str


def headline(result: Result) -> str:
    """Return the sentence that follows PASSED or FAILED."""
    failed = [check.message for check in result.checks if check.outcome == Outcome.FAILED]
    comparison = result.comparison
    if comparison and (comparison.verdict == Verdict.REGRESSED or not failed):
        return _against_base(result, comparison)
    rate = f"the training loader delivers {RATE.cell(result).replace('>=', 'at least ')} samples/s"
    if result.tokens_per_second:
        rate += f", which is {format_number(result.tokens_per_second)} tokens/s"
    return failed[0] if failed else rate


def _against_base(result: Result, comparison: Comparison) -> str:
    base = comparison.baseline or "the base"
    figures = comparison.figures
    if comparison.verdict == Verdict.INCOMPARABLE or comparison.ratio is None:
        return f"the training loader could not be compared with {base}: {comparison.message}"
    if comparison.verdict == Verdict.INCONCLUSIVE:
        verb = "may be" if comparison.suspect else "is not shown to be"
    else:
        verb = "is"
    if comparison.decided_by == START:
        old, new = (format_seconds(seconds or 0) for seconds in figures[START])
        return f"the script {verb} slower than {base} to reach its first batch: {old} -> {new}"
    if comparison.decided_by == "requests_per_sample":
        old, new = (f"{count or 0:.3g}" for count in figures["requests_per_sample"])
        return f"the training loader sends more S3 requests than {base}: {old} -> {new} a sample"
    if comparison.decided_by in ("bytes_fetched", "read_amplification"):
        each = format_size((result.bytes_fetched or 0) / result.samples)
        return f"the training loader fetches more than {base}, now {each} a sample"

    unit = "tokens" if None not in figures.get("tokens_per_second", [None]) else "samples"
    # Slices give the better ratio, and an unbroken round the better rate.
    unbroken = getattr(result, f"{unit}_per_second") if result.steady else None
    new_rate = unbroken or figures[f"{unit}_per_second"][1] or 0.0
    span = ""
    if name := next(filter(figures.get, _SPANS), None):
        span = _SPANS[name]
        unit = "samples"
        new_rate = figures[name][1] or 0.0
    elif comparison.decided_by == "seconds" and comparison.verdict != Verdict.UNCHANGED:
        span = " over a whole epoch"
        amount = result.tokens if unit == "tokens" else result.samples
        new_rate = (amount or 0) / (figures["seconds"][1] or result.seconds)
    # The rate of the base is given as the statistics have it, so that the figures agree.
    old_rate = new_rate / comparison.ratio
    rates = f"{format_number(old_rate)} -> {format_number(new_rate)} {unit}/s"
    if comparison.interval:
        low, high = comparison.interval
        rates += f" ({low - 1:+.0%} to {high - 1:+.0%})"
    change = f"{abs(comparison.ratio - 1):.0%} "
    if comparison.verdict == Verdict.UNCHANGED:
        how = "no slower than"
    elif comparison.verdict == Verdict.IMPROVED:
        how = f"{change}faster than"
    else:
        how = f"{change}slower than" if comparison.suspect else "slower than"
    return f"the training loader {verb} {how} {base}{span}: {rates}"


def remarks(result: Result, added: Sequence[AddedLine]) -> Iterator[Remark]:
    """Yield the lines beneath the headline. `added` are the lines that the change has added."""
    first = headline(result)
    for check in result.checks:
        if check.outcome == Outcome.FAILED and check.message != first:
            yield Remark("failed", check.message)
    comparison = result.comparison
    if comparison and comparison.verdict == Verdict.REGRESSED:
        yield from _cause_of_regression(result, comparison, added)
    elif not comparison or any(check.outcome == Outcome.FAILED for check in result.checks):
        if hotspot := next((each for each in result.hotspots if each.line), None):
            yield Remark("cause", f"{hotspot.place}: {_doing(hotspot)}")
        label = "fix" if result.outcome == Outcome.FAILED else "limit"
        yield Remark(label, f"the bottleneck is {result.bottleneck}: {result.advice}")
    if result.loader:
        yield Remark("loader", result.loader)
    if result.setup_seconds is not None:
        yield Remark("start", _start(result))
    told = {check.message for check in result.checks}
    for finding in result.findings:
        if not any(finding.message in message for message in told):
            yield Remark("new" if finding.is_new else "found", finding.message)
    for warning in formatting.Remarks.of(result).others:
        yield Remark("note", warning)


def _start(result: Result) -> str:
    text = f"{format_seconds(result.setup_seconds or 0)} to set up"
    if result.setup_requests:
        text += f" with {plural(result.setup_requests, 'S3 request')}"
    text += f", then {format_seconds(result.time_to_first_batch)} to the first batch"
    figures = result.comparison.figures if result.comparison else {}
    before, _ = figures.get(START, [None, None])
    return f"{text}; the base took {format_seconds(before)} for both" if before else text


def _doing(hotspot: Hotspot, seconds: float | None = None) -> str:
    text = f"{format_seconds(seconds or hotspot.seconds_per_sample)} a sample, {hotspot.kind}"
    return f"{text} in {hotspot.call or hotspot.function}"


def _cause_of_regression(
    result: Result, comparison: Comparison, added: Sequence[AddedLine]
) -> Iterator[Remark]:
    if comparison.decided_by == START:
        yield Remark("cause", f"the set-up or the first batch{_suspects(added, set())}")
        yield Remark("fix", "do that work once, when the data is prepared")
        return
    if COLD_RATE in comparison.figures:  # The profile comes later, and finds the caches warm.
        yield Remark("cause", f"the first read of the data{_suspects(added, set())}")
        return
    before = sum(change.before for change in comparison.changes)
    grown = [change for change in comparison.changes if change.growth > _NOTABLE_GROWTH * before]
    settings = [text for text in comparison.changed if not text.startswith("busy_workers")]
    if settings:
        names = {_plain(text.split()[0]) for text in settings}
        yield Remark("changed", ", ".join(settings) + _suspects(added, names))
    if grown:
        yield _blamed_line(result, comparison, grown[0], added)
        new_fixes = [finding.fix for finding in result.findings if finding.is_new and finding.fix]
        is_of_requests = comparison.decided_by == "requests_per_sample" and new_fixes
        yield Remark("fix", new_fixes[0] if is_of_requests else _FIXES[TimeKind(grown[0].kind)])
    elif not settings:
        yield Remark("cause", f"no function takes notably longer{_suspects(added, set())}")


def _blamed_line(
    result: Result, comparison: Comparison, change: Change, added: Sequence[AddedLine]
) -> Remark:
    """Name the line of this function that grew, and the line of the change that led to it."""
    places = {line.place for line in added}
    for line in change.lines:
        place = f"{change.file}:{line.line}"
        if place in places and line.seconds_per_sample >= change.growth / 2:
            hotspot = Hotspot(function=change.function, file=change.file, **vars(line))
            return Remark("cause", f"{place}, added by this change: {_doing(hotspot)}")
    text = f"{change.place}: {_doing(change, change.growth).replace(' a sample', ' more a sample')}"
    return Remark("cause", text + _suspects(added, _names_that_grew(result, comparison)))


def _names_that_grew(result: Result, comparison: Comparison) -> set[str]:
    """Return the functions on the candidate's stacks that hold much of the added time."""
    seconds = Counter[str]()
    for sign, stacks in ((1, result.stacks), (-1, comparison.stacks)):
        for stack in stacks:
            for name in {_plain(frame.split()[0].rpartition(".")[2]) for frame in stack.frames}:
                seconds[name] += sign * stack.seconds_per_sample  # type: ignore[assignment]
    most = max(seconds.values(), default=0)
    return {name for name in seconds if seconds[name] > most / 2 and len(name) >= _SHORTEST_NAME}


def _plain(text: str) -> str:
    """Return a name without its style, so that `GaussianBlur` matches `gaussian_blur`."""
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _suspects(added: Sequence[AddedLine], names: set[str]) -> str:
    """Return a clause with the change's lines that have one of these names, or with all if few."""
    lines = [line for line in added if not line.text.startswith(("import ", "from "))]
    matching = [line for line in lines if any(name in _plain(line.text) for name in names)]
    if 0 < len(matching) <= _FEW_LINES:
        return f"; see {', '.join(line.place for line in matching)}, added by this change"
    if 0 < len(lines) <= _FEW_LINES:
        return f"; this change adds only {', '.join(line.place for line in lines)}"
    return "; the evidence singles out no line of this change" if lines else ""
