"""A summary for a CI job's page or a pull-request comment."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ..gate.outcome import failures
from ..results.labels import Outcome
from ..results.metrics import columns_for
from ..results.redaction import redact
from ..results.result import Comparison, Result
from ..results.runs import Run
from . import formatting
from .formatting import Breakdown, printable

_COLUMNS = {"samples/s", "tokens/s", "padding", "GPU", "wait", "req/sample", "start bytes"}
_COLUMNS |= {"blocked", "save", "load", "extra memory", "requests"}
"""These fit the width of a comment."""
_MOST_TABLES = 10
"""A pull request's comment has a limit on its size."""


def render(run: Run, verdict: Sequence[str] = ()) -> str:
    """`verdict` is a headline and the remarks beneath it, which take the place of the notes."""
    outcomes = formatting.outcome_counts(run).items()
    counts = ", ".join(f"{count} {_text(outcome)}" for outcome, count in outcomes)
    lines = [f"### Throughput: {counts or 'no results'}", ""]
    if verdict:
        headline, *remarks = verdict
        lines += [f"**{_text(headline)}**", "", *(f"- {_text(text)}" for text in remarks), ""]
    stand_ins = formatting.stand_ins(run.results)
    if stand_ins:
        lines += [f"Measured on stand-ins: {stand_ins}.", ""]
    failed_first = sorted(run.results, key=lambda result: result.outcome != Outcome.FAILED)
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
        if not verdict:
            lines += _notes(result, times)
        elif times:
            lines += [f"{_text(times.title).capitalize()}:", "", *_table(times)]
    for test in run.unmeasured:
        name = _text(formatting.short_name(test["test"]))
        lines.append(f"- **{name}** {_text(test['outcome'])}: {_text(test['reason'])}")
    sources = dict.fromkeys(_text(formatting.sources(result)) for result in run.results)
    lines += ["", *(f"{line}  " for line in sources)]
    return redact("\n".join(lines) + "\n")


def _text(text: str) -> str:
    """Escape a name, so that it makes no markup, no table break and no @mention."""
    escaped = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _figures(results: list[Result]) -> Iterator[str]:
    shown = {name: metric for name, metric in columns_for(results).items() if name in _COLUMNS}
    yield f"| Test | Outcome | {' | '.join(shown)} | Bottleneck | Against the baseline |"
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


def _verdict(comparison: Comparison) -> str:
    verdict = _text(comparison.verdict)
    return f"**{verdict}**{_text(str(comparison)).removeprefix(verdict)}"


def _notes(result: Result, times: Breakdown | None) -> list[str]:
    name = _text(formatting.short_name(result.test))

    def items(*texts: str) -> list[str]:
        return [f"- {name}: {_text(text)}" for text in texts if text]

    remarks = formatting.Remarks.of(result, failures(result))
    lines = []
    if remarks.problems:
        problems = _text("; ".join(remarks.problems))
        lines.append(f"- **{name}**: {problems}. Next: {_text(result.advice)}.")
    lines += items(*remarks.new, formatting.before_and_after(result.comparison))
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
