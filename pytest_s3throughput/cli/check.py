"""Measure the training loader of an unchanged command alone, and gate it."""

from __future__ import annotations

import argparse
import contextlib
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from ..against import checkout
from ..against.sides import Base, Leader
from ..gate.outcome import outcome
from ..gate.policy import Budget
from ..meter.gating import Gate, MeterConfig
from ..meter.monitor import Monitor
from ..meter.session import MeterSession
from ..report import formatting, github, terminal
from ..report.verdict import FAILED, NOT_MEASURED, PASSED, Statement, verdict_of
from ..results.errors import AuditError, SettingError, ThroughputError
from ..results.metrics import RATE
from ..results.result import Result
from ..results.units import parse_rate
from ..script.launch import Command
from ..script.report import name_of
from ..script.sides import measure_script, reading_options
from ..script.verdict import about_script
from ..settings import OPTIONS, parse_codes
from ..staging.backends import sweep
from ..staging.case import CaseSpec
from . import shared

_EXIT_CODES = {PASSED: 0, FAILED: 1, NOT_MEASURED: 2}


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
        in_pytest = f"--throughput-{name}"  # Some messages use this name, so accept it too.
        parse = OPTIONS[in_pytest].parse
        parser.add_argument(f"--{name}", in_pytest, type=parse, metavar=metavar, help=help)
    shared.add_options(parser, "--s3-data-dir")
    shared.add_plan_options(parser)
    parser.add_argument(
        "--min-samples-per-second", type=parse_rate, metavar="RATE", help="fail below this rate"
    )
    parser.add_argument(
        "--forbid",
        type=parse_codes,
        action="extend",
        metavar="CODES",
        help="fail on these findings, or with 'all' on any",
    )
    shared.add_count_option(parser)
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also say how the verdict was reached"
    )


def run(arguments: argparse.Namespace) -> int:
    words = shared.command_of(arguments, "check")
    if not arguments.against and arguments.max_regression is not None:
        raise SettingError("--max-regression needs --against, the revision to compare with")
    revision = checkout.resolve(arguments.against, Path.cwd()) if arguments.against else None
    check = _Check(arguments, words, revision)
    try:
        result = check.measure()
    except (ThroughputError, OSError) as error:
        return check.show_error(error)
    return check.show(shared.with_plan(arguments, result))


@dataclass
class _Check:
    arguments: argparse.Namespace
    words: list[str]
    revision: checkout.Revision | None
    has_headline: bool = False

    def measure(self) -> Result:
        arguments = self.arguments
        revision = self.revision
        settings = shared.settings_of(arguments, ["--s3-data-dir"])
        settings = replace(settings, against=arguments.against, base_python=arguments.base_python)
        sweep(settings)
        budget = Budget(arguments.budget) if arguments.budget else None
        progress = shared.progress()
        monitor = Monitor(progress=progress)
        floor = arguments.min_samples_per_second
        config = MeterConfig(
            test=name_of(self.words),
            thresholds={str(RATE.threshold): floor} if floor else {},
            tolerances={} if arguments.max_regression is None else {RATE: arguments.max_regression},
            profile=None if revision else True,
            forbid=tuple(arguments.forbid or ()),
        )

        def show_early_verdict() -> None:
            """Give the verdict before the profile, in case the job is killed during that."""
            progress.clear()
            result, _ = self._announce(session.result())
            shared.write_reports(arguments, [result], [])

        if revision:
            gate: Gate = Leader(monitor, budget, Base(revision, settings))
            gate.before_profile = show_early_verdict
        else:
            gate = Gate(monitor, budget)
        source = shared.source_of(arguments)
        root = revision.root if revision else checkout.root_of(Path.cwd())
        timeout = min(CaseSpec.timeout, arguments.budget or CaseSpec.timeout)
        counting = {"count": arguments.count, "tokens": arguments.tokens}
        with contextlib.closing(MeterSession(config, monitor, gate)) as session:
            options = reading_options(session, counting)
            command = Command(
                self.words, root, arguments.loader, options, source, settings, timeout
            )
            return measure_script(session, command, shared.sources_of(source))

    def show_error(self, error: Exception) -> int:
        # A loader that makes samples up was measured, and is at fault.
        word = FAILED if isinstance(error, AuditError) else NOT_MEASURED
        shared.show(f"{word}  {error}")
        entry = {"test": name_of(self.words), "outcome": word.lower(), "reason": str(error)}
        shared.write_reports(self.arguments, [], [entry])
        return _EXIT_CODES[word]

    def show(self, result: Result) -> int:
        result, statement = self._announce(result)
        rows = [*statement.rows(), *about_script(result)]
        lines = [*(f"  {row}" for row in rows), ""]
        width = shutil.get_terminal_size().columns
        lines += [text for text, _ in terminal.table_of([replace(result, outcome=None)], width)]
        if times := formatting.breakdown(result):
            lines += times.lines()
        if self.arguments.verbose:
            figures = formatting.before_and_after(result.comparison)
            lines += filter(None, [figures, *formatting.diagnosis(result)])
        lines += shared.lines_of_plan(self.arguments, result)
        lines += github.annotations_for([result], checkout.root_of(Path.cwd()))
        shared.show("\n".join(lines))
        for path in shared.write_reports(self.arguments, [result], []):
            shared.show(f"wrote {path}")
        return _EXIT_CODES[statement.outcome]

    def _announce(self, result: Result) -> tuple[Result, Statement]:
        """Decide the result's outcome, and print its headline unless that is already done."""
        if self.revision and self.revision.is_working_tree():
            same = f"the working tree does not differ from {self.revision.label}"
            result = replace(result, warnings=[*result.warnings, same])
        decision = outcome([result], [], allow=self.arguments.allow or (), allow_flag="--allow")
        (result,) = decision.results
        statement = verdict_of(result, self.arguments.verbose, prefix="--")
        if not self.has_headline:
            self.has_headline = True
            shared.show(statement.lines()[0])
        return result, statement
