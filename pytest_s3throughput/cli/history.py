"""Find the commits at which a training command's loader, or a test's, changed its speed."""

from __future__ import annotations

import argparse
import json
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.errors import SettingError, ThroughputError
from ..results.redaction import remember_secret_variables
from ..results.units import format_seconds, parse_count, plural
from ..runtime.progress import StreamProgress
from ..settings import OPTIONS, SessionSettings
from . import shared

if TYPE_CHECKING:
    from ..history.commits import Commit
    from ..history.comparisons import Runner
    from ..history.search import History
    from ..report.timeline import Timeline

_NOT_MEASURED = 2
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
        parse = shared.checked(OPTIONS[f"--throughput-{name}"].parse)
        parser.add_argument(f"--{name}", type=parse, metavar=metavar, help=help)
    shared.add_options(parser, "--s3-data-dir")
    parser.add_argument(
        "--count",
        type=shared.checked(parse_count),
        metavar="N",
        help="the samples in a batch, if nothing confirms their number",
    )


def run(arguments: argparse.Namespace) -> int:
    from ..history.commits import commits_in
    from ..history.comparisons import Comparisons
    from ..staging.backends import sweep

    remember_secret_variables()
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
    """argparse takes all that follows the range for the command, in `A..B --budget 5min -- ...`."""
    words = arguments.command
    if words and words[0].startswith("-") and "--" in words:
        end = words.index("--")
        arguments.parser.parse_args([*words[:end], arguments.range], arguments)
        arguments.command = words[end:]


def _runner(arguments: argparse.Namespace, words: list[str], root: Path) -> Runner:
    from ..gate.policy import Budget
    from ..history.comparisons import PytestRunner, ScriptRunner, place_of_pytest
    from ..meter.options import ReadingOptions
    from ..script.launch import Command
    from ..staging.case import CaseSpec

    settings = shared.settings_of(arguments, ["--s3-data-dir"])
    budget = Budget(arguments.budget) if arguments.budget else None
    progress = StreamProgress(sys.stderr, shutil.get_terminal_size().columns, on_own_line=True)
    common = (words, arguments.max_regression, budget, progress, settings)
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
    from ..history import wording
    from ..script.launch import python_of

    cache = runner.settings.data_dir / "packages"
    describer = wording.Describer(commits, python_of(runner.words), cache)
    timelines = {name: describer.timeline(name, history) for name, history in histories.items()}
    _write_files(arguments, [*timelines.values()])
    for name, history in histories.items():
        if history.curve:
            continue
        why = "the budget ran out before any two commits were compared"
        if history.skipped:
            place, reason = next(iter(history.skipped.items()))
            tried = ", ".join(commits[place].short for place in sorted(history.skipped))
            why = (
                f"no two commits ran; {tried} cannot. "
                f"At {commits[place].short}, {wording.about_commit(reason)}"
            )
        shared.show(f"NOT MEASURED  {timelines[name].name}: {why}")
    measured = [timelines[name] for name, history in histories.items() if history.curve]
    if measured:
        shared.show("\n".join(wording.lines(measured)))
    is_whole = all(history.curve and history.is_finished for history in histories.values())
    return 0 if is_whole else _NOT_MEASURED


def _write_files(arguments: argparse.Namespace, timelines: Sequence[Timeline]) -> None:
    from ..report import html
    from ..results import runs

    texts = {}
    if arguments.json:
        measurements = [*map(asdict, timelines)]
        content = {"format": _FORMAT, "version": 1, "measurements": measurements}
        texts[arguments.json] = json.dumps(runs.cleaned(content), indent=1) + "\n"
    if arguments.html:
        texts[arguments.html] = html.render_history(arguments.range, timelines)
    for path, text in texts.items():
        runs.write_text(path, text)
        shared.show(f"wrote {path}")
