"""A summary for a CI job's page or a pull-request comment."""

from __future__ import annotations

import re
from collections import Counter

from ..history.runs import Run
from ..model.labels import Outcome
from ..model.metrics import COLUMNS
from ..model.result import Comparison
from ..model.units import redact
from ..verdict.outcome import failures
from . import formatting


def _text(text: str) -> str:
    """Names stay text: no markup, no table break, and no @mention."""
    escaped = re.sub(r"([\\`*_\[\]|~#$])", r"\\\1", " ".join(redact(str(text)).split()))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace("@", "@&#8203;")


def _verdict(seen: Comparison) -> str:
    return f"**{_text(seen.verdict)}**{_text(str(seen)).removeprefix(_text(seen.verdict))}"


def render(run: Run) -> str:
    outcomes = Counter(formatting.outcome(result).lower() for result in run.results)
    outcomes.update(test["outcome"] for test in run.unmeasured)
    counts = ", ".join(
        f"{count} {_text(outcome)}" for outcome, count in outcomes.items() if outcome
    )
    lines = [f"### Throughput: {counts or 'no results'}", ""]
    if stand_ins := formatting.stand_ins(run.results):
        lines += [f"Measured on stand-ins: {stand_ins}.", ""]
    shown = ("samples/s", "GPU", "wait", "req/sample")
    if run.results:
        lines.append(
            f"| Test | Outcome | {' | '.join(shown)} | Bottleneck | Against the baseline |"
        )
        lines.append(f"|---|---|{'--:|' * len(shown)}---|---|")
    notes = []
    for result in sorted(run.results, key=lambda result: result.outcome != Outcome.FAILED):
        name, seen = _text(formatting.short_name(result.test)), result.comparison
        cells = [
            name,
            _text(formatting.outcome(result)),
            *(COLUMNS[column].cell(result) for column in shown),
        ]
        verdict = _verdict(seen) if seen else "-"
        cells += [_text(result.bottleneck), verdict]
        lines.append(f"| {' | '.join(cells)} |")
        if problems := failures(result):
            notes.append(
                f"- **{name}**: {_text('; '.join(problems))}. Next: {_text(result.advice)}."
            )
        if figures := formatting.before_and_after(seen):
            notes.append(f"- {name}: {_text(figures)}")
        notes += [f"- {name}: {_text(warning)}" for warning in result.warnings]
    for test in run.unmeasured:
        name = _text(formatting.short_name(test["test"]))
        notes.append(f"- **{name}** {_text(test['outcome'])}: {_text(test['reason'])}")
    sources = dict.fromkeys(_text(formatting.sources(result)) for result in run.results)
    return redact("\n".join([*lines, "", *notes, "", *(f"{line}  " for line in sources)]) + "\n")
