"""Gathers results from test reports, and writes the summary and the files."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Generator
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from ..report import github, markdown, speedscope, terminal
from ..report.verdict import verdict_of
from ..results import runs
from ..results.errors import DataError
from ..results.labels import OPEN_VERDICTS, Verdict
from ..results.redaction import redact
from ..results.result import Result
from ..settings import SessionSettings
from .benchmarks import Benchmarks, Groups

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

RESULTS = "s3throughput_results"
"""The attribute of a test's report that holds its results, as plain data that xdist can carry."""
PUBLIC_ID = "s3throughput_id"
"""The attribute of a test's report that holds its ID without secrets."""


def reason_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Return why a test was skipped or has failed, without a traceback."""
    if isinstance(report.longrepr, tuple):
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longreprtext).removeprefix("Failed: ")


class Reporter:
    def __init__(
        self, config: pytest.Config, settings: SessionSettings, benchmarks: Benchmarks
    ) -> None:
        self._config = config
        self._settings = settings
        self._benchmarks = benchmarks
        self._results: list[Result] = []
        self._early: list[Result] = []
        """The running test's results so far, which are reported if it is interrupted."""
        self._explained: set[str] = set()
        """The results whose verdict pytest prints among its failures."""
        self._unmeasured: list[dict[str, str]] = []
        self._written: list[str] = []
        self._write_errors: list[str] = []
        self._has_summarised = False
        self._was_interrupted = False

    def _failed_to_write(self, path: Path, error: OSError) -> None:
        self._write_errors.append(f"ERROR: cannot write {path}: {error.strerror}")

    def save_early(self, results: list[Result]) -> None:
        """Save the verdicts of a test that has not ended, in the files that are quick to write."""
        self._early = [Result.from_dict(runs.cleaned(result.to_dict())) for result in results]
        settings = self._settings
        for path, render in [(settings.json, runs.dumps), (settings.markdown, markdown.render)]:
            # A stream such as /dev/stdout would get the report twice. Errors are told at the end.
            if path and not path.is_relative_to("/dev") and (path.is_file() or not path.exists()):
                with contextlib.suppress(OSError, DataError):
                    runs.write_text(path, render(self._run_of([*self._results, *self._early])))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._early = []
        results = getattr(report, RESULTS, None)
        if results:
            ended = [Result.from_dict(data | {"outcome": report.outcome}) for data in results]
            self._results += ended
            if report.failed and self._config.option.tbstyle not in ("no", "line"):
                failure = report.longreprtext
                told = [result for result in ended if verdict_of(result).headline in failure]
                self._explained.update(result.test for result in told)
        elif results is not None and not report.passed:
            test = getattr(report, PUBLIC_ID, report.nodeid)
            entry = {"test": test, "outcome": report.outcome, "reason": redact(reason_of(report))}
            self._unmeasured.append(entry)

    @functools.cached_property
    def _claims(self) -> list[dict[str, str]]:
        found = self._config.hook.pytest_s3throughput_claims(
            config=self._config, results=self._results
        )
        return [claim for claims in found for claim in claims]

    @property
    def _not_compared(self) -> str | None:
        """Why a run that was given a revision to compare with has no verdict on it."""
        if not self._settings.against or self._config.option.collectonly:
            return None
        if any(result.comparison and result.comparison.baseline for result in self._results):
            return None
        why = "no test that ran measured a loader with throughput_meter; check -m, -k and the skips"
        if self._was_interrupted:
            why = "the run was interrupted"
        return redact(f"nothing was compared with {self._settings.against}, since {why}")

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_around_saving(
        self, session: pytest.Session
    ) -> Generator[None, None, None]:
        """Guard the saving of baselines, which pytest-benchmark's wrapper does as it begins."""
        if self._config.pluginmanager.has_plugin("pytest-benchmark"):
            self._benchmarks.guard_saving(self._failed_to_write)
        yield
        if self._write_errors and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._was_interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
        self._results += self._early
        if reason := self._not_compared:
            # An ini key also reaches runs that were never meant to measure anything.
            has_flag = self._config.getoption("--throughput-against")
            is_demanded = has_flag or self._results or self._unmeasured
            is_allowed = Verdict.INCOMPARABLE in self._settings.allow
            if is_demanded and not is_allowed and not session.exitstatus:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            entry = {"test": "--throughput-against", "outcome": "not done", "reason": reason}
            self._unmeasured.append(entry)
        if not self._config.option.collectonly:
            self._write_files()

    def _write_files(self) -> None:
        settings = self._settings
        formats = [
            (settings.json, runs.dumps),
            (settings.markdown, markdown.render),
            (settings.html, _html),
            (settings.speedscope, speedscope.render),
        ]
        wanted = [(path, render) for path, render in formats if path]
        if not wanted:
            return
        run = replace(self._run_of(self._results), claims=self._claims)
        for path, render in wanted:
            try:
                runs.write_text(path, render(run))
            except DataError as error:
                self._written.append(f"NOT DONE: {path} was not written: {error}")
            except OSError as error:
                self._failed_to_write(path, error)
            else:
                self._written.append(f"wrote {path}")

    def _run_of(self, results: list[Result]) -> runs.Run:
        from ..staging.resources import describe_machine

        commit = {}
        if self._config.pluginmanager.has_plugin("pytest-benchmark"):
            commit = self._config.hook.pytest_benchmark_generate_commit_info(config=self._config)
        return runs.Run(
            results=results,
            machine=describe_machine(self._settings.environment),
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            commit=commit.get("id"),
            commit_times=runs.commit_times(commit),
            unmeasured=self._unmeasured,
        )

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_benchmark_group_stats(self) -> Generator[None, Groups, Groups]:
        return self._benchmarks.for_their_table((yield))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_terminal_summary(
        self, terminalreporter: TerminalReporter
    ) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:  # Ours follows pytest-benchmark's table, even if that ends in an exception.
            self._summarise(terminalreporter)

    def _summarise(self, out: TerminalReporter) -> None:
        self._has_summarised = True
        skipped = [test["reason"] for test in self._unmeasured if test["outcome"] == "skipped"]
        if self._results or skipped:
            out.section("throughput")
        width = self._config.get_terminal_writer().fullwidth
        verbose = self._config.option.verbose > 0
        for text, colour in terminal.summary(self._results, width, verbose, self._explained):
            out.line(text, **({colour: True} if colour else {}))
        for command in github.annotations_for(self._results, self._config.rootpath):
            out.line(command)
        for reason in dict.fromkeys(skipped):
            out.line(f"{skipped.count(reason)} skipped: {reason}", yellow=True)
        if self._results:
            history = self._benchmarks.history
            for problem in history.problems:
                out.line(f"DAMAGED BASELINE: {problem}", red=True, bold=True)
            for problem in filter(None, [history.missing, *self._benchmarks.ignored]):
                out.line(f"NOT DONE: {problem}", red=True, bold=True)
            if self._claims:
                out.section("published findings")
            for claim in self._claims:
                out.line(f"{claim['verdict'].upper()}: {claim['claim']}", bold=True)
                out.line(f"    {claim['figures']}")
        if why := self._not_compared:
            out.line(f"NOT DONE: {why}", red=True, bold=True)
        for line in self._written:
            out.line(line)
        for line in self._write_errors:
            out.line(line, red=True, bold=True)

    def pytest_unconfigure(self) -> None:
        """Print what must not go unseen under --no-summary, such as a gate that did not gate."""
        if not self._has_summarised:
            for line in self._write_errors:
                print(line, file=sys.stderr)
        if not self._settings.against or not self._config.getoption("no_summary", True):
            return
        for result in self._results:
            if result.comparison and result.comparison.verdict in OPEN_VERDICTS:
                print(redact(f"{result.test}: {verdict_of(result).headline}"), file=sys.stderr)
        if reason := self._not_compared:
            print(f"NOT DONE: {reason}", file=sys.stderr)


def _html(run: runs.Run) -> str:
    from ..report import html

    return html.render([run])
