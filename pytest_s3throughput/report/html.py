"""One self-contained page: the verdicts first, then the tables, the plots and a few close-ups.

Everything is laid out here, so the page can be read where scripts are blocked, as in some viewers
of CI's artifacts. page.js adds sorting, filtering, zooming and searching.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.resources
import importlib.util
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..results.errors import MissingPartError
from ..results.labels import START_UP_ENTRIES, Bottleneck, Outcome
from ..results.metrics import Metric, columns_for
from ..results.redaction import redact
from ..results.result import LoaderSettings, Result
from ..results.runs import Run
from ..results.units import format_seconds, plural
from . import formatting
from .drawings import Account, Flame, Waterfall, flames_of, waterfall_for
from .formatting import Breakdown, breakdown
from .timeline import Timeline
from .verdict import FAILED, NOT_MEASURED, Remark, Statement, has_verdict, verdict_of

_CLOSE_UPS_A_SECTION = 4
_CLOSE_UPS_A_PAGE = 12
"""A close-up has hundreds of boxes, so one for each cell of a matrix would bloat the page."""
_ROWS = 10
"""A page has more room for a profile's table than a terminal has."""
_AS_FAST = 0.98
"""A rate this close to the best one is within the noise."""


def require_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "jinja2"))):
        raise MissingPartError(
            "the HTML report needs the 'html' extra (pip install matplotlib jinja2)"
        )


def render(runs: Sequence[Run]) -> str:
    """Return the page of the last run. The others are its history, from the oldest."""
    require_extra()
    from .plots import plots_for

    # The template redacts each text that it shows, but test names are split into parts before.
    results = [replace(result, test=redact(result.test)) for result in runs[-1].results]
    latest = replace(runs[-1], results=results)
    history = [*runs[:-1], latest]
    sections = sections_of(results)
    return _filled(
        "page.html",
        run=latest,
        sections=sections,
        worst_first=sorted(sections, key=lambda section: section.lead.severity),
        plots={section: plots_for(section.results, history) for section in sections},
        drawn=chosen_for_close_ups(sections),
    )


def render_history(range: str, timelines: Sequence[Timeline]) -> str:
    """Return the page of `s3throughput history`, with a curve for each measurement."""
    require_extra()
    from .plots import curve_of

    sections = [(timeline, curve_of(timeline)) for timeline in timelines]
    return _filled("history.html", range=formatting.printable(range), sections=sections)


def _filled(template: str, **values: object) -> str:
    import jinja2
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: _legible(value) if type(value) is str else value,
    )
    folder = importlib.resources.files(__package__)
    script = (folder / "page.js").read_text(encoding="utf-8")
    environment.globals.update(
        formatting=formatting,
        format_seconds=format_seconds,
        plural=plural,
        percent=lambda share: Markup(f"{100 * share:.4g}%"),
        style=Markup((folder / "page.css").read_text(encoding="utf-8")),
        script=Markup(script),
        # The page's policy lets the browser run this script and no other.
        script_hash=Markup(base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()),
    )
    return environment.get_template(template).render(values)


def _legible(text: str) -> str:
    """Return the text without secrets, invalid characters or marks that reverse its direction."""
    redacted = redact(text)
    if redacted.isprintable():
        return redacted
    return "".join(
        letter if letter.isprintable() or letter in "\n\t" else "?" for letter in redacted
    )


@dataclass(frozen=True, eq=False)
class Case:
    """One result, with what the page says about it."""

    id: str
    result: Result

    @functools.cached_property
    def statement(self) -> Statement:
        return verdict_of(self.result)

    @property
    def name(self) -> str:
        variant = formatting.variant(self.result)
        return formatting.short_name(self.result.test) if variant == "-" else variant

    @property
    def is_troubled(self) -> bool:
        return self.result.outcome == Outcome.FAILED or formatting.has_regressed(self.result)

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """A key that sorts the case that most needs attention first."""
        if not self.is_troubled:
            return True, True, 1.0
        is_at_fault = self.statement.outcome in (FAILED, NOT_MEASURED)
        ratio = self.result.comparison.ratio if self.result.comparison else None
        return False, not is_at_fault, ratio or 1.0

    @property
    def has_verdict(self) -> bool:
        return has_verdict(self.result)

    @property
    def account(self) -> Account | None:
        return Account.of(self.result)

    @property
    def warnings(self) -> list[str]:
        """Its findings and its other warnings, which the table marks."""
        findings = [finding.message for finding in self.result.findings]
        return [*dict.fromkeys([*findings, *self.result.warnings])]

    @property
    def first_remarks(self) -> list[Remark]:
        """What stands beneath the headline on the first screen."""
        result = self.result
        remarks = self.statement.rows()
        if not self.is_troubled:
            advice = ": ".join(filter(None, [result.bottleneck, result.advice]))
            remarks.append(Remark("bottleneck", advice))
        return [*remarks, Remark("set-up", formatting.configuration(result))]

    @property
    def further_warnings(self) -> list[str]:
        """The warnings that the statement leaves out."""
        return formatting.Remarks.of(self.result, self.result.failed_checks).warnings

    @property
    def further_remarks(self) -> list[Remark]:
        result = self.result
        remarks = [Remark("warning", text) for text in self.further_warnings]
        remarks += [Remark("also", text) for text in formatting.other_measurements(result)]
        if figures := formatting.before_and_after(result.comparison):
            remarks.append(Remark("figures", figures))
        if result.comparison and result.comparison.message not in self.statement.headline:
            remarks.append(Remark("method", str(result.comparison)))
        if result.outcome == Outcome.FAILED:
            remarks += [Remark(*text.split(": ", 1)) for text in formatting.diagnosis(result)]
        return [remark for remark in remarks if remark.text]

    # A close-up has the drawings of one result's profiles and requests.

    @property
    def has_close_up(self) -> bool:
        return bool(self.result.hotspots or self.result.stacks or self.result.request_log)

    @property
    def times(self) -> Breakdown | None:
        return breakdown(self.result, _ROWS)

    @functools.cached_property
    def flames(self) -> list[Flame]:
        result = self.result
        blamed = (self.statement.file, self.statement.line)
        baseline = result.comparison.stacks if result.comparison else []
        return flames_of("In all", result.each, result.stacks, result.hotspots, blamed, baseline)

    @functools.cached_property
    def start_up_flames(self) -> list[Flame]:
        result = self.result
        grown = result.comparison.grown_entry if result.comparison else None
        if result.bottleneck != Bottleneck.START_UP and grown not in START_UP_ENTRIES:
            return []
        return flames_of("Start-up", "an epoch", result.startup_stacks, result.startup_hotspots)

    @functools.cached_property
    def waterfall(self) -> Waterfall | None:
        return waterfall_for(self.result.request_log)


@dataclass(frozen=True, eq=False)
class Section:
    """The results of one test function that have the same sources."""

    id: str
    cases: list[Case]

    @property
    def results(self) -> list[Result]:
        return [case.result for case in self.cases]

    @functools.cached_property
    def best(self) -> Case:
        """The case with the fewest workers among the fastest that did not fail."""
        passed = [case for case in self.cases if case.result.outcome != Outcome.FAILED]
        candidates = sorted(passed or self.cases, key=lambda case: -case.result.samples_per_second)
        least = _AS_FAST * candidates[0].result.samples_per_second
        fastest = [case for case in candidates if case.result.samples_per_second >= least]
        return min(fastest, key=lambda case: LoaderSettings.of(case.result).workers)

    @functools.cached_property
    def lead(self) -> Case:
        """The case that speaks for the test: the worst if any is troubled, or else the best."""
        worst = min(self.cases, key=lambda case: case.severity)
        return worst if worst.is_troubled else self.best

    @property
    def name(self) -> str:
        return formatting.short_name(formatting.family(self.lead.result))

    @functools.cached_property
    def sources(self) -> str:
        return formatting.sources(self.lead.result)

    @functools.cached_property
    def columns(self) -> dict[str, Metric]:
        return columns_for(self.results)

    @property
    def tally(self) -> str:
        results = self.results
        counts = formatting.outcome_counts(Run(results))
        verdicts = Counter(result.comparison.verdict for result in results if result.comparison)
        parts = [
            ", ".join(f"{count} {word}" for word, count in counter.items())
            for counter in (counts, verdicts)
        ]
        return "; ".join(filter(None, parts))

    @property
    def remarked(self) -> list[Case]:
        """The cases that have warnings or details beyond their row, the troubled ones first."""
        cases = [case for case in self.cases if case.warnings or case.further_remarks]
        return sorted(cases, key=lambda case: not case.is_troubled)


def sections_of(results: Sequence[Result]) -> list[Section]:
    numbers = itertools.count(1)
    return [
        Section(f"test-{number}", [Case(f"result-{next(numbers)}", result) for result in members])
        for number, members in enumerate(formatting.grouped(results).values(), start=1)
    ]


def chosen_for_close_ups(sections: Sequence[Section]) -> list[Case]:
    """Choose the troubled cases, then each section's best, then the rest of small sections."""
    ranked: list[tuple[tuple[int, int], Case]] = []
    for section in sections:
        drawable = [case for case in section.cases if case.has_close_up]
        troubled = [case for case in drawable if case.is_troubled]
        troubled.sort(key=lambda case: case.severity)
        sound = [case for case in drawable if not case.is_troubled]
        if len(drawable) > _CLOSE_UPS_A_SECTION:
            sound = [case for case in sound if case is section.best]
        troubled = troubled[: _CLOSE_UPS_A_SECTION - len(sound)]
        ranked += [((0, place), case) for place, case in enumerate(troubled)]
        ranked += [((1, case is not section.best), case) for case in sound]
    ranked.sort(key=lambda entry: entry[0])
    return [case for _, case in ranked[:_CLOSE_UPS_A_PAGE]]
