"""What a check says beneath its verdict: the loader that it took, its start and its findings."""

from __future__ import annotations

from collections.abc import Iterator

from ..findings.bottleneck import shares_of_time
from ..gate.facts import START
from ..gate.outcome import failures
from ..report import causes, formatting
from ..report.formatting import printable
from ..report.verdict import Remark, has_verdict
from ..results.result import Result
from ..results.units import format_seconds, plural


def about_script(result: Result) -> Iterator[Remark]:
    if not has_verdict(result):
        limit = causes.of_slowness(result)
        rows = [Remark("cause", printable(limit.text)), Remark("next", printable(limit.fix))]
        yield from (row for row in rows if row.text)
    if shares := shares_of_time(result):
        yield Remark("time", shares)
    if result.loader:
        yield Remark("loader", result.loader)
    if result.setup_seconds is not None:
        yield Remark("start", _start(result))
    remarks = formatting.Remarks.of(result, failures(result))
    yield from (Remark("found", finding) for finding in remarks.known)
    yield from (Remark("note", warning) for warning in remarks.others)


def _start(result: Result) -> str:
    text = f"{format_seconds(result.setup_seconds or 0)} to set up"
    if result.setup_requests:
        text += f" with {plural(result.setup_requests, 'S3 request')}"
    text += f", then {format_seconds(result.time_to_first_batch)} to the first batch"
    comparison = result.comparison
    if not comparison or comparison.decided_by == START:  # The headline has both sides' times.
        return text
    before, _ = comparison.figures.get(START, [None, None])
    return f"{text}; the base took {format_seconds(before)} for both" if before else text
