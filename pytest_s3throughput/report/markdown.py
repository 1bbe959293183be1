"""A summary for a CI job's page or a pull-request comment."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ..results.labels import Outcome, Verdict
from ..results.metrics import columns_for
from ..results.redaction import redact
from ..results.result import Comparison, Result
from ..results.runs import Run
from . import formatting
from .formatting import Breakdown, printable
from .verdict import has_verdict, verdict_of

_COLUMNS = {"samples/s", "padding", "GPU", "wait", "req/sample", "start bytes"}
_COLUMNS |= {"blocked", "save", "load", "extra memory", "requests"}
"""These columns fit the width of a pull request's comment."""
_FEW_RESULTS = 4
"""The verdicts of this many results fit above the table on one screen."""
_MOST_TABLES = 10
"""A pull request's comment has a limit on its size."""


def render(run: Run) -> str:
    outcomes = formatting.outcome_counts(run).items()
    counts = ", ".join(f"{count} {_text(outcome)}" for outcome, count in outcomes)
    lines = [f"### Throughput: {counts or 'no results'}", ""]
    failed_first = sorted(run.results, key=lambda result: result.outcome != Outcome.FAILED)
    for result in failed_first:
        lines += _statement(result, is_among_few=len(run.results) <= _FEW_RESULTS)
    for test in run.unmeasured:
        name = _text(formatting.short_name(test["test"]))
        lines += [f"**{_text(test['outcome'].upper())}** {name}: {_text(test['reason'])}", ""]
    stand_ins = formatting.stand_ins(run.results)
    if stand_ins:
        lines += [f"Measured on stand-ins: {stand_ins}.", ""]
    for members in formatting.by_table(failed_first):
        lines += [*_figures(members), ""]

    groups = formatting.grouped(run.results)
    tables = 0
    for result in failed_first:
        matrix = groups[formatting.family(result), formatting.sources(result)]
        is_shown = tables < _MOST_TABLES and formatting.deserves_breakdown(result, matrix)
        times = formatting.breakdown(result) if is_shown else None
        if times:
            tables += 1
        lines += _notes(result, times)
    sources = dict.fromkeys(_text(formatting.sources(result)) for result in run.results)
    lines += ["", *(f"{line}  " for line in sources)]
    return redact("\n".join(lines) + "\n")


def _text(text: str) -> str:
    """Escape a name, so that it makes no markup, no table break and no @mention."""
    escaped = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _figures(results: list[Result]) -> Iterator[str]:
    shown = {
        name: metric
        for name, metric in columns_for(results).items()
        if name in _COLUMNS or metric.only_unit
    }
    headings = " | ".join(map(_text, shown))
    yield f"| Test | Outcome | {headings} | Bottleneck | Against the baseline |"
    yield f"|---|---|{'--:|' * len(shown)}---|---|"
    for result in results:
        cells = [
            _text(formatting.short_name(result.test)),
            _text(formatting.outcome(result)),
            *(metric.cell(result) for metric in shown.values()),
            _text(result.bottleneck),
            _verdict(result.comparison) if result.comparison else "-",
        ]
        yield f"| {' | '.join(cells)} |"


def _statement(result: Result, is_among_few: bool) -> list[str]:
    """Return a result's verdict. Among many results, an unremarkable pass gets only its row."""
    statement = verdict_of(result)
    is_unchanged = result.comparison and result.comparison.verdict == Verdict.UNCHANGED
    is_notable = has_verdict(result) and (statement.rows() or not is_unchanged)
    if not (is_notable or (is_among_few and (has_verdict(result) or result.loader))):
        return []
    name = _text(formatting.short_name(result.test))
    rows = [f"- **{label.capitalize()}:** {_text(text)}" for label, text in statement.rows()]
    lines = [f"**{statement.outcome}** {name}: {_text(statement.headline)}", ""]
    return [*lines, *rows, ""] if rows else lines


def _verdict(comparison: Comparison) -> str:
    text = f"**{_text(comparison.verdict)}**"
    if comparison.baseline:
        text += f" against {_text(comparison.baseline)}"
    if comparison.rate_unit and comparison.values[0]:
        old, new = comparison.values
        text += f", {round((new / old - 1) * 100):+d}%"
    return text


def _notes(result: Result, times: Breakdown | None) -> list[str]:
    name = _text(formatting.short_name(result.test))

    def items(*texts: str) -> list[str]:
        return [f"- {name}: {_text(text)}" for text in texts if text]

    remarks = formatting.Remarks.of(result, result.failed_checks)
    lines = [] if has_verdict(result) else items(*remarks.new)
    lines += items(f"the loader is {result.loader}" if result.loader else "")
    lines += items(formatting.before_and_after(result.comparison))
    if times:
        lines += [*items(times.title), "", *_table(times), "", *items(*times.notes)]
    return lines + items(*remarks.warnings, *formatting.other_measurements(result))


def _table(times: Breakdown) -> list[str]:
    rows = [
        ["Function", "Place", *times.columns, "Doing"],
        ["---", "---", *("--:" for _ in times.columns), "---"],
        *(map(_text, [row.function, row.place, *row.times, row.doing]) for row in times.rows),
    ]
    return [f"  | {' | '.join(row)} |" for row in rows]
