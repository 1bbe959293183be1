"""One self-contained page: the answer first, then the plots and the tables."""

from __future__ import annotations

import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..history.runs import Run, cleaned
from ..model.errors import MissingPartError
from ..model.labels import Outcome
from ..model.metrics import columns_for
from ..model.result import Result
from ..model.setup import LoaderSettings
from ..model.units import plural, redact
from ..verdict.outcome import failures
from . import closeups, flames, formatting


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


def _cleaned(result: Result) -> Result:
    return Result.from_dict(cleaned(closeups.without_drawings(result).to_dict()))


def _notes(result: Result) -> list[str]:
    """What neither a failure's explanation nor the list of verdicts has."""
    if result.outcome == Outcome.FAILED:
        return []
    remarks = formatting.Remarks.of(result)
    new = [] if result.comparison else remarks.new
    return [text for text in (*new, *remarks.warnings, formatting.what_ifs(result)) if text]


def render(runs: Sequence[Run]) -> str:
    """`runs` are in order of time. The page is about the last, and the others are its history."""
    require_extra()
    import jinja2

    from .plots import plots_for

    whole = runs[-1].results
    runs = [replace(run, results=[_cleaned(result) for result in run.results]) for run in runs]
    latest = runs[-1]
    matrices = formatting.grouped(whole).values()
    drawn = set(map(id, closeups.chosen([(results, best_of(results)) for results in matrices])))
    pairs = list(zip(latest.results, whole, strict=True))
    close_ups = {id(clean): closeups.CloseUp.of(one) for clean, one in pairs if id(one) in drawn}
    undrawn = {id(clean) for clean, one in pairs if closeups.has_close_up(one)} - set(close_ups)
    outcomes = Counter(
        formatting.outcome(result).lower() or "measured" for result in latest.results
    )
    outcomes.update(test["outcome"] for test in latest.unmeasured)
    sections = [
        {
            "name": formatting.short_name(family),
            "sources": sources,
            "results": results,
            "columns": columns_for(results),
            "best": best_of(results),
            "failed": [result for result in results if result.outcome == Outcome.FAILED],
            "noted": [(result, notes) for result in results if (notes := _notes(result))],
            "verdicts": Counter(r.comparison.verdict for r in results if r.comparison),
            "worst": min(
                (r.comparison for r in results if r.comparison and r.comparison.ratio),
                key=lambda comparison: comparison.ratio or 1,
                default=None,
            ),
            "plots": list(plots_for(results, runs)),
            "close_ups": [(r, close_ups[id(r)]) for r in results if id(r) in close_ups],
            "undrawn": sum(id(result) in undrawn for result in results),
        }
        for (family, sources), results in formatting.grouped(latest.results).items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: redact(value) if type(value) is str else value,
    )
    environment.globals.update(formatting=formatting, failures=failures)
    environment.globals.update(plural=plural, kinds=flames.COLOURS)
    environment.globals.update(is_drawn=lambda result: id(result) in close_ups)
    page = environment.get_template("page.html")
    return page.render(run=latest, outcomes=outcomes, sections=sections)
