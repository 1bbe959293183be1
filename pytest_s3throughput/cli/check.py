"""Measure the training loader of an unchanged command alone, and gate it."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.errors import AuditError, SettingError, ThroughputError
from ..results.labels import Outcome, Verdict
from ..results.metrics import RATE
from ..results.redaction import remember_secret_variables
from ..results.units import parse_count, parse_rate
from ..runtime.progress import StreamProgress
from ..settings import OPTIONS, parse_codes
from . import shared

if TYPE_CHECKING:
    from ..against.checkout import Revision
    from ..report.verdict import Statement
    from ..results.result import Result

_PASSED = 0
_FAILED = 1
_NOT_MEASURED = 2
_WORDS = {_PASSED: "PASSED", _FAILED: "FAILED", _NOT_MEASURED: "NOT MEASURED"}


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The exit code is 0 if it passed, 1 if it failed, and 2 if it could not measure."
    )
    shared.add_script_options(parser, reports=("--json", "--html", "--markdown"))
    for name, metavar, help in (
        ("against", "REF", "also run the command at this git revision, and compare"),
        ("max-regression", "SHARE", "the loss that is tolerated (default: 10%%)"),
        ("base-python", "PATH", "the base's interpreter, if it needs another than yours"),
        ("budget", "TIME", "stop measuring after about this long"),
        ("allow", "VERDICTS", "let these pass: any of regressed, inconclusive and incomparable"),
    ):
        in_pytest = f"--throughput-{name}"  # Some messages name the option so.
        parse = shared.checked(OPTIONS[in_pytest].parse)
        parser.add_argument(f"--{name}", in_pytest, type=parse, metavar=metavar, help=help)
    shared.add_options(parser, "--s3-data-dir")
    shared.add_plan_options(parser)
    parser.add_argument(
        "--min-samples-per-second",
        type=shared.checked(parse_rate),
        metavar="RATE",
        help="fail below this rate",
    )
    parser.add_argument(
        "--forbid",
        type=shared.checked(parse_codes),
        action="extend",
        metavar="CODES",
        help="fail on these findings, or with 'all' on any",
    )
    parser.add_argument(
        "--count",
        type=shared.checked(parse_count),
        metavar="N",
        help="the samples in a batch, if the report says that nothing confirms their number",
    )
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also say how the verdict was reached"
    )


def run(arguments: argparse.Namespace) -> int:
    from ..against import checkout
    from ..script.results import name_of

    remember_secret_variables()
    words = shared.command_of(arguments, "check")
    shared.check_plan_options(arguments)
    if not arguments.against and arguments.max_regression is not None:
        raise SettingError("--max-regression needs --against, the revision to compare with")
    revision = checkout.resolve(arguments.against, Path.cwd()) if arguments.against else None
    name = name_of(words)
    report = _Report(arguments, revision)
    try:
        result = _measure(arguments, words, name, revision, report.show_verdict)
    except (ThroughputError, OSError) as error:
        return report.show_error(name, error)
    return report.show(shared.with_plan(arguments, result))


def _measure(
    arguments: argparse.Namespace,
    words: list[str],
    name: str,
    revision: Revision | None,
    before_profile: Callable[[Result], object],
) -> Result:
    from ..against.checkout import root_of
    from ..against.sides import Base, Leader
    from ..gate.policy import Budget
    from ..meter.gating import Gate, MeterConfig
    from ..meter.monitor import Monitor
    from ..meter.session import MeterSession
    from ..script.launch import Command
    from ..script.sides import measure_script, reading_options
    from ..staging.backends import sweep
    from ..staging.case import CaseSpec

    settings = replace(
        shared.settings_of(arguments, ["--s3-data-dir"]), base_python=arguments.base_python
    )
    sweep(settings)
    budget = Budget(arguments.budget) if arguments.budget else None
    progress = StreamProgress(sys.stderr, shutil.get_terminal_size().columns, on_own_line=True)
    monitor = Monitor(progress=progress)
    gate = Leader(monitor, budget, Base(revision, settings)) if revision else Gate(monitor, budget)
    floor = arguments.min_samples_per_second
    config = MeterConfig(
        test=name,
        thresholds={str(RATE.threshold): floor} if floor else {},
        tolerances={} if arguments.max_regression is None else {RATE: arguments.max_regression},
        profile=None if revision else True,
        forbid=tuple(arguments.forbid or ()),
    )
    source = shared.source_of(arguments)
    with contextlib.closing(MeterSession(config, monitor, gate)) as session:
        options = reading_options(session, {"count": arguments.count, "tokens": arguments.tokens})
        root = revision.root if revision else root_of(Path.cwd())
        timeout = min(CaseSpec.timeout, arguments.budget or CaseSpec.timeout)
        command = Command(words, root, arguments.loader, options, source, settings, timeout)
        if revision:  # A job that is killed during the profile still has its verdict.

            def show_verdict() -> None:
                progress.clear()
                before_profile(session.result())

            gate.before_profile = show_verdict
        return measure_script(session, command, shared.sources_of(source))


class _Report:
    def __init__(self, arguments: argparse.Namespace, revision: Revision | None) -> None:
        self._arguments = arguments
        self._revision = revision
        self._has_headline = False

    def show_error(self, name: str, error: Exception) -> int:
        # A loader that makes samples up was measured, and is at fault.
        code = _FAILED if isinstance(error, AuditError) else _NOT_MEASURED
        shared.show(f"{_WORDS[code]}  {error}")
        entry = {"test": name, "outcome": _WORDS[code].lower(), "reason": str(error)}
        shared.write_reports(self._arguments, [], [entry])
        return code

    def show_verdict(self, result: Result) -> None:
        result, _ = self._judged(result)
        self._show_headline(self._statement(result))
        shared.write_reports(self._arguments, [result], [])

    def show(self, result: Result) -> int:
        from ..against.checkout import root_of
        from ..report import formatting, github, terminal
        from ..script.verdict import about_script

        result, code = self._judged(result)
        statement = self._statement(result)
        self._show_headline(statement)
        rows = [*statement.rows(), *about_script(result)]
        lines = [*(f"  {row}" for row in rows), ""]
        width = shutil.get_terminal_size().columns
        lines += [text for text, _ in terminal.table_of([replace(result, outcome=None)], width)]
        if times := formatting.breakdown(result):
            lines += times.lines()
        if self._arguments.verbose:
            figures = formatting.before_and_after(result.comparison)
            lines += filter(None, [figures, *formatting.diagnosis(result)])
        lines += shared.lines_of_plan(self._arguments, result)
        lines += github.annotations_for([result], root_of(Path.cwd()))
        shared.show("\n".join(lines))
        for path in shared.write_reports(self._arguments, [result], []):
            shared.show(f"wrote {path}")
        return code

    def _judged(self, result: Result) -> tuple[Result, int]:
        """Return the result with its outcome, and the exit code."""
        from ..gate.outcome import outcome

        if self._revision and self._revision.is_working_tree():
            same = f"the working tree does not differ from {self._revision.label}"
            result = replace(result, warnings=[*result.warnings, same])
        decision = outcome([result], [], allow=self._arguments.allow or (), allow_flag="--allow")
        (result,) = decision.results
        if decision.outcome == Outcome.PASSED:
            return result, _PASSED
        is_uncompared = result.comparison and result.comparison.verdict == Verdict.INCOMPARABLE
        has_failed_check = any(check.outcome == Outcome.FAILED for check in result.checks)
        return result, _NOT_MEASURED if is_uncompared and not has_failed_check else _FAILED

    def _statement(self, result: Result) -> Statement:
        from ..report.verdict import verdict_of

        return verdict_of(result, self._arguments.verbose, prefix="--")

    def _show_headline(self, statement: Statement) -> None:
        if not self._has_headline:
            self._has_headline = True
            shared.show(statement.lines()[0])
