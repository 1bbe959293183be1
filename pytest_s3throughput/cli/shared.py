"""What the commands have in common: the plugin's --s3-* options, a script's options, and reports.

`run` imports this module before it starts its script, so slow imports are made on first use.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..results.errors import SettingError
from ..results.labels import BackendKind
from ..results.redaction import redact
from ..results.units import parse_count, parse_rate
from ..runtime.progress import StreamProgress
from ..settings import OPTIONS, SessionSettings, parse_file

if TYPE_CHECKING:
    from ..meter.recording import Sources
    from ..results.result import Result
    from ..script.source import Source
    from ..staging.resources import SessionResources

_REPORTS = {
    "--json": "the results",
    "--html": "a self-contained report",
    "--markdown": "a summary for a pull request",
}
ACCESS = (
    "--s3-region",
    "--s3-endpoint-url",
    "--s3-profile",
    "--s3-requester-pays",
    "--s3-data-dir",
)
"""The options of every command that may reach a real store."""


def add_options(parser: argparse.ArgumentParser, *flags: str, **changes: Any) -> None:
    """Declare options of the plugin's, which `settings_of` parses."""
    for flag in flags:
        parser.add_argument(flag, **OPTIONS[flag].argparse_keywords() | changes)


def add_link_options(parser: argparse.ArgumentParser) -> None:
    """Declare the simulator's options, for a command that starts one without `resources`."""
    for flags in (["--s3-latency", "--latency"], ["--s3-bandwidth"], ["--s3-simulator-processes"]):
        option = OPTIONS[flags[0]]
        keywords = option.argparse_keywords()
        keywords.update(action="store", type=option.parse)
        parser.add_argument(*flags, **keywords)
    parser.set_defaults(s3_latency=SessionSettings().latency)


def add_count_option(parser: argparse.ArgumentParser) -> None:
    help = "the samples in a batch, if nothing confirms their number"
    parser.add_argument("--count", type=parse_count, metavar="N", help=help)


def add_script_options(parser: argparse.ArgumentParser, reports: Sequence[str]) -> None:
    """Declare a script's command and options. `reports` are the flags that name files to write."""
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--source",
        metavar="FOLDER",
        help="serve this folder through the simulator, as the root of whichever bucket is read",
    )
    parser.add_argument(
        "--loader",
        metavar="NAME",
        help="the function that returns a batch or an iterable of them, as in train.py:get_batch; "
        "for check, also a DataLoader's variable",
    )
    parser.add_argument(
        "--tokens", metavar="FIELD", help="the field of token IDs (default: input_ids, if any)"
    )
    parser.set_defaults(markdown=None)
    for name in reports:
        help = f"write {_REPORTS[name]} to this file"
        parser.add_argument(name, type=parse_file, metavar="FILE", help=help)
    add_link_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as python train.py --lr 3")


def command_of(arguments: argparse.Namespace, name: str) -> list[str]:
    """Return a script's command. Refuse bad arguments now, and not after the measuring."""
    words: list[str] = arguments.command
    if words[:1] == ["--"]:
        words = words[1:]
    if not words:
        raise SettingError(f"name a command, as in: s3throughput {name} -- python train.py")
    if getattr(arguments, "gpus", None) and not arguments.rate:
        raise SettingError("--gpus needs --rate, the samples a second that one GPU takes")
    if arguments.source and not os.path.isdir(arguments.source):
        raise SettingError(f"--source: {arguments.source} is not a folder")
    if arguments.html:
        from ..report.html import require_extra

        require_extra()
    for path in _report_paths(arguments):
        nearest = next(place for place in (path, *path.parents) if place.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            raise SettingError(f"cannot write {path}")
    return words


def _report_paths(arguments: argparse.Namespace) -> list[Path]:
    return [path for path in (arguments.json, arguments.markdown, arguments.html) if path]


def source_of(arguments: argparse.Namespace) -> Source | None:
    if not arguments.source:
        return None
    from ..script.source import Source

    profile = arguments.s3_latency.limited_to(arguments.s3_bandwidth)
    return Source(Path(arguments.source).resolve(), profile, arguments.s3_simulator_processes)


def sources_of(source: Source | None) -> Sources:
    from ..meter.recording import Sources
    from ..results.result import Workload

    if not source:
        return Sources()
    workload = Workload(source=source.folder.name, store=source.profile.name)
    return Sources(workload, BackendKind.SIMULATED, source.profile.total_bandwidth)


def add_plan_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rate",
        type=parse_rate,
        help="the samples a second that one GPU takes; print what is needed to feed it",
    )
    parser.add_argument(
        "--gpus", type=parse_count, metavar="N", help="plan for this many (default: 1)"
    )


def with_plan(arguments: argparse.Namespace, result: Result) -> Result:
    """Return the result with the plan that --rate and --gpus ask for, if they do."""
    if not arguments.rate:
        return result
    from ..findings.plan import plan_for

    return replace(result, plan=plan_for(result, arguments.rate, arguments.gpus or 1))


def lines_of_plan(arguments: argparse.Namespace, result: Result) -> list[str]:
    if not arguments.rate:
        return []
    return ["", str(result.plan or "There is no plan, since what a sample costs was not seen.")]


def show(text: str) -> None:
    """Print text that may quote a script's output, without secrets or control characters."""
    shown = "".join(char if char.isprintable() or char == "\n" else "?" for char in redact(text))
    print(shown, flush=True)


def write_reports(
    arguments: argparse.Namespace, results: list[Result], unmeasured: list[dict[str, str]]
) -> list[Path]:
    """Write and return the files that the options ask for."""
    paths = _report_paths(arguments)
    if not paths:
        return []
    from ..report import html, markdown
    from ..results import runs
    from ..staging.resources import describe_machine

    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    run = runs.Run(results, describe_machine(None), now, None, unmeasured)
    if arguments.json:
        runs.write_text(arguments.json, runs.dumps(run))
    if arguments.markdown:
        runs.write_text(arguments.markdown, markdown.render(run))
    if arguments.html:
        runs.write_text(arguments.html, html.render([run]))
    return paths


def settings_of(arguments: argparse.Namespace, flags: Iterable[str]) -> SessionSettings:
    """Parse those of these options that the command has declared with `add_options`."""
    given = {}
    for flag in flags:
        option = OPTIONS[flag]
        value = option.ini_key in arguments and option.find(getattr(arguments, option.ini_key))
        if value:
            given[flag] = value
    return SessionSettings.parse(given)


def progress() -> StreamProgress:
    return StreamProgress(sys.stderr, shutil.get_terminal_size().columns, on_own_line=True)


def resources(arguments: argparse.Namespace) -> contextlib.closing[SessionResources]:
    """Open a run's resources, with the options that the command declared."""
    from ..staging.resources import SessionResources

    return contextlib.closing(SessionResources(settings_of(arguments, OPTIONS), progress()))
