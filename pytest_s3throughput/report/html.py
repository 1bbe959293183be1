"""One self-contained page: the answer first, then the plots and the tables."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib import resources

from ..history.runs import Run, cleaned
from ..model.errors import MissingPartError
from ..model.labels import Outcome
from ..model.metrics import COLUMNS, RATE
from ..model.result import Result
from ..model.setup import LoaderSettings
from ..model.units import redact
from ..verdict.outcome import failures
from . import formatting


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        raise MissingPartError(
            "the HTML report needs the 'html' extra (pip install matplotlib jinja2)"
        )


def best_of(results: Sequence[Result]) -> Result:
    """Of those within 2% of the fastest, the one with the fewest workers."""
    candidates = [result for result in results if result.outcome != Outcome.FAILED] or results
    fastest = max(result.samples_per_second for result in candidates)
    close = [result for result in candidates if result.samples_per_second >= 0.98 * fastest]
    return min(close, key=lambda r: (LoaderSettings.of(r).workers, -r.samples_per_second))


def render(runs: Sequence[Run]) -> str:
    """`runs` are in order of time. The page is about the last, and the others are its history."""
    require_extra()
    import jinja2

    from .plots import plots_for

    runs = [
        replace(run, results=[Result.from_dict(cleaned(r.to_dict())) for r in run.results])
        for run in runs
    ]
    latest = runs[-1]
    outcomes = Counter(
        formatting.outcome(result).lower() or "measured" for result in latest.results
    )
    outcomes.update(test["outcome"] for test in latest.unmeasured)
    sections = [
        {
            "name": formatting.short_name(family),
            "sources": sources,
            "results": results,
            "best": best_of(results),
            "failed": [result for result in results if result.outcome == Outcome.FAILED],
            "verdicts": Counter(r.comparison.verdict for r in results if r.comparison),
            "worst": min(
                (r.comparison for r in results if r.comparison and r.comparison.ratio),
                key=lambda comparison: comparison.ratio or 1,
                default=None,
            ),
            "plots": list(plots_for(results, runs)),
        }
        for (family, sources), results in formatting.grouped(latest.results).items()
    ]
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    environment.globals.update(formatting=formatting, columns=COLUMNS, rate=RATE, failures=failures)
    return environment.from_string(source).render(run=latest, outcomes=outcomes, sections=sections)
