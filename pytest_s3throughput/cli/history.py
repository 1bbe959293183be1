"""Find the commits at which a training command's loader, or a test's, changed its speed."""

from __future__ import annotations

import argparse
import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from ..gate.policy import Budget
from ..history import wording
from ..history.commits import Commit, commits_in
from ..history.comparisons import Comparisons, PytestRunner, Runner, ScriptRunner, place_of_pytest
from ..history.search import History
from ..meter.options import ReadingOptions
from ..report import html
from ..report.timeline import Timeline
from ..results import runs
from ..results.errors import SettingError, ThroughputError
from ..results.units import format_seconds, plural
from ..script.launch import Command, python_of
from ..settings import OPTIONS, SessionSettings
from ..staging.backends import sweep
from ..staging.case import CaseSpec
from . import shared

_NOT_MEASURED = 2
"""This is the exit code with which `check` also says that it could not measure."""
_FORMAT = "pytest-s3throughput history"
_ONLY_FOR_SCRIPTS = (
    "source",
    "loader",
    "tokens",
    "count",
    "s3_latency",
    "s3_bandwidth",
    "s3_simulator_processes",
)


def declare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "COMMAND is a training command, or pytest with its arguments. The exit code is 0 if the "
        "range was searched, whatever was found, and 2 if it could not be."
    )
    parser.add_argument("range", metavar="A..B", help="the commits to search; B defaults to HEAD")
    shared.add_script_options(parser, reports=("--json", "--html"))
    parser.set_defaults(parser=parser)
    parser.usage = "%(prog)s [options] A..B -- COMMAND [ARGUMENT ...]"
    for name, metavar, help in (
        ("max-regression", "SHARE", "smaller changes are not reported (default: 10%%)"),
        ("budget", "TIME", "stop after about this long, and report what is known"),
    ):
        parse = OPTIONS[f"--throughput-{name}"].parse
        parser.add_argument(f"--{name}", type=parse, metavar=metavar, help=help)
    shared.add_options(parser, "--s3-data-dir")
    shared.add_count_option(parser)


def run(arguments: argparse.Namespace) -> int:
    _parse_options_after_range(arguments)
    words = shared.command_of(arguments, "history A..B")
    if not shutil.which(words[0]):
        raise SettingError(f"{words[0]}: command not found, or not executable")
    commits = commits_in(arguments.range, Path.cwd())
    runner = _runner(arguments, words, commits[0].revision.root)
    sweep(runner.settings)
    began = time.monotonic()
    comparisons = Comparisons(commits, runner)
    try:
        histories = comparisons.histories()
        shared.show(
            f"searched {plural(len(commits) - 1, 'commit')} after {commits[0].short} with "
            f"{plural(comparisons.count, 'comparison')}, "
            f"in {format_seconds(round(time.monotonic() - began))}"
        )
        return _report(arguments, runner, commits, histories)
    except (ThroughputError, OSError) as error:
        shared.show(f"NOT MEASURED  {error}")
        return _NOT_MEASURED
    finally:
        sweep(runner.settings)  # An interrupted pytest may have had no time to clean up.


def _parse_options_after_range(arguments: argparse.Namespace) -> None:
    """Parse the options in `A..B --budget 5min -- ...`, which argparse took for the command."""
    words = arguments.command
    if words and words[0].startswith("-") and "--" in words:
        end = words.index("--")
        arguments.parser.parse_args([*words[:end], arguments.range], arguments)
        arguments.command = words[end:]


def _runner(arguments: argparse.Namespace, words: list[str], root: Path) -> Runner:
    settings = shared.settings_of(arguments, ["--s3-data-dir"])
    budget = Budget(arguments.budget) if arguments.budget else None
    common = (words, arguments.max_regression, budget, shared.progress(), settings)
    if place_of_pytest(words) is not None:
        _refuse_what_pytest_ignores(arguments, words)
        return PytestRunner(*common)
    source = shared.source_of(arguments)
    timeout = min(CaseSpec.timeout, arguments.budget or CaseSpec.timeout)
    command = Command(words, root, arguments.loader, ReadingOptions(), source, settings, timeout)
    options = {"count": arguments.count, "tokens": arguments.tokens}
    return ScriptRunner(*common, command, shared.sources_of(source), options)


def _refuse_what_pytest_ignores(arguments: argparse.Namespace, words: Sequence[str]) -> None:
    for name in _ONLY_FOR_SCRIPTS:
        if getattr(arguments, name) not in (None, SessionSettings().latency):
            raise SettingError(
                f"--{name.replace('_', '-')} is for a training command. A test takes this from "
                "its own code and markers, or from the --s3-* options after the word pytest"
            )
    for word in words:
        if (flag := word.partition("=")[0]) in ("--throughput-against", "--throughput-json"):
            raise SettingError(f"leave {flag} out of the command, since history sets it")


def _report(
    arguments: argparse.Namespace,
    runner: Runner,
    commits: Sequence[Commit],
    histories: Mapping[str, History],
) -> int:
    cache = runner.settings.data_dir / "packages"
    describer = wording.Describer(commits, python_of(runner.words), cache)
    timelines = {name: describer.timeline(name, history) for name, history in histories.items()}
    _write_files(arguments, [*timelines.values()])
    measured = []
    for name, history in histories.items():
        if history.curve:
            measured.append(timelines[name])
        else:
            shared.show(f"NOT MEASURED  {timelines[name].name}: {_why_no_curve(history, commits)}")
    if measured:
        shared.show("\n".join(wording.lines(measured)))
    is_whole = all(history.curve and history.is_finished for history in histories.values())
    return 0 if is_whole else _NOT_MEASURED


def _why_no_curve(history: History, commits: Sequence[Commit]) -> str:
    if not history.skipped:
        return "the budget ran out before any two commits were compared"
    place, reason = next(iter(history.skipped.items()))
    tried = ", ".join(commits[place].short for place in sorted(history.skipped))
    return (
        f"no two commits ran; {tried} cannot. "
        f"At {commits[place].short}, {wording.about_commit(reason)}"
    )


def _write_files(arguments: argparse.Namespace, timelines: Sequence[Timeline]) -> None:
    if arguments.json:
        measurements = [*map(asdict, timelines)]
        content = {"format": _FORMAT, "version": 1, "measurements": measurements}
        runs.write_text(arguments.json, json.dumps(runs.cleaned(content), indent=1) + "\n")
        shared.show(f"wrote {arguments.json}")
    if arguments.html:
        runs.write_text(arguments.html, html.render_history(arguments.range, timelines))
        shared.show(f"wrote {arguments.html}")
