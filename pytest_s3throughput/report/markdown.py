"""A summary for a CI job's page or a pull-request comment."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from ..gate.outcome import failures
from ..results.labels import Outcome
from ..results.metrics import columns_for
from ..results.redaction import redact
from ..results.result import Comparison, Result
from ..results.runs import Run
from . import formatting
from . import formatting as hotspots
from .formatting import printable

_COLUMNS = {"samples/s", "tokens/s", "padding", "GPU", "wait", "req/sample", "start bytes"}
_COLUMNS |= {"blocked", "save", "load", "extra memory", "requests"}
_MOST_TABLES = 10
"""A pull request's comment has a limit on its size."""


def _text(text: str) -> str:
    """Names stay text: no markup, no table break, and no @mention."""
    escaped = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _verdict(seen: Comparison) -> str:
    return f"**{_text(seen.verdict)}**{_text(str(seen)).removeprefix(_text(seen.verdict))}"


def _table(name: str, times: hotspots.Breakdown) -> list[str]:
    rows = [
        ["Function", "Place", *times.columns, "Doing"],
        ["---", "---", *["--:"] * len(times.columns), "---"],
        *(map(_text, [row.function, row.place, *row.times, row.doing]) for row in times.rows),
    ]
    lines = [f"  | {' | '.join(row)} |" for row in rows]
    notes = [f"- {name}: {_text(note)}" for note in times.notes]
    return [f"- {name}: {times.title}", "", *lines, "", *notes]


def _notes(name: str, result: Result, times: hotspots.Breakdown | None) -> list[str]:
    remarks, notes = formatting.Remarks.of(result, failures(result)), []
    if problems := "; ".join(remarks.problems):
        notes.append(f"- **{name}**: {_text(problems)}. Next: {_text(result.advice)}.")
    above = [*remarks.new, formatting.before_and_after(result.comparison)]
    below = [*remarks.warnings, formatting.what_ifs(result)]
    notes += [f"- {name}: {_text(text)}" for text in above if text]
    notes += _table(name, times) if times else []
    return notes + [f"- {name}: {_text(text)}" for text in below if text]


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


def render(run: Run) -> str:
    outcomes = Counter(formatting.outcome(result).lower() for result in run.results)
    outcomes.update(test["outcome"] for test in run.unmeasured)
    counts = ", ".join(
        f"{count} {_text(outcome)}" for outcome, count in outcomes.items() if outcome
    )
    lines = [f"### Throughput: {counts or 'no results'}", ""]
    if stand_ins := formatting.stand_ins(run.results):
        lines += [f"Measured on stand-ins: {stand_ins}.", ""]
    ordered = sorted(run.results, key=lambda result: result.outcome != Outcome.FAILED)
    for is_checkpoint in (False, True):
        if alike := [result for result in ordered if result.is_checkpoint == is_checkpoint]:
            lines += [*_figures(alike), ""]
    notes, tables = [], 0
    matrices = {id(r): group for group in formatting.grouped(run.results).values() for r in group}
    for result in ordered:
        name = _text(formatting.short_name(result.test))
        is_wanted = tables < _MOST_TABLES and hotspots.is_wanted(result, matrices[id(result)])
        times = hotspots.breakdown(result) if is_wanted else None
        tables += bool(times)
        notes += _notes(name, result, times)
    for test in run.unmeasured:
        name = _text(formatting.short_name(test["test"]))
        notes.append(f"- **{name}** {_text(test['outcome'])}: {_text(test['reason'])}")
    sources = dict.fromkeys(_text(formatting.sources(result)) for result in run.results)
    return redact("\n".join([*lines, *notes, "", *(f"{line}  " for line in sources)]) + "\n")
