"""Measure the DataLoaders of an unchanged training script."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.errors import SettingError
from ..results.redaction import redact
from ..results.units import parse_duration
from ..runtime import scratch
from ..script import functions
from ..script.records import Folder, Orders
from ..script.supervisor import Supervisor
from . import shared

if TYPE_CHECKING:
    from ..script.report import Report

# These are the exit codes of a shell.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def declare(parser: argparse.ArgumentParser) -> None:
    shared.add_script_options(parser, reports=("--json", "--html"))
    shared.add_plan_options(parser)
    parser.add_argument(
        "--seconds",
        type=parse_duration,
        help="stop the script this long after its first loop began",
    )


def run(arguments: argparse.Namespace) -> int:
    command = shared.command_of(arguments, "run")
    function = functions.find(arguments.loader)
    if arguments.loader and not function:
        raise SettingError(
            "run measures every DataLoader, so --loader is only for a function, as in "
            "train.py:get_batch"
        )
    if not shutil.which(command[0]):
        exists = os.path.exists(command[0])
        _say(f"s3throughput: {command[0]}: {'not executable' if exists else 'command not found'}")
        return _NOT_EXECUTABLE if exists else _NOT_FOUND

    with scratch.Scratch("run") as path, contextlib.ExitStack() as stack:
        scratch.sweep(path.parent)
        backend = None
        guard = None
        variables = dict(os.environ)
        if source := shared.source_of(arguments):
            backend, guard = stack.enter_context(source.served(path))
            variables = source.pointed_at(backend, guard, variables)
        folder = Folder(path)
        server = backend.server if backend else None
        orders = Orders(Path.cwd(), server, arguments.tokens, arguments.seconds, arguments.loader)
        folder.give(orders, function)
        supervisor = Supervisor(folder, command, variables)
        ending = supervisor.run(arguments.seconds, _say, _import_report, _progress)
        try:
            from ..script.report import Report

            _say(f"\n{' s3throughput ':=^{min(shutil.get_terminal_size().columns, 100)}}")
            if ending.why_stopped:
                _say(ending.why_stopped)
            for note in guard.take_notes() if guard else ():
                _say(note)
            _show(arguments, Report(command, folder, arguments.source, backend, ending.code))
        except Exception as error:  # The exit code stays the script's.
            _say(f"s3throughput: the report failed: {type(error).__name__}: {error}")
    return ending.code


def _say(text: str = "") -> None:
    """Print to standard error, since standard output is the script's."""
    print(redact(text), file=sys.stderr)


def _import_report() -> None:
    """Import the report's modules while the script imports torch, so that nobody waits for them."""
    with contextlib.suppress(Exception):  # It will fail again, when that can be reported.
        importlib.import_module("..script.report", __package__)


def _progress(folder: Folder) -> None:
    with contextlib.suppress(Exception):  # It will fail again, when that can be reported.
        from ..script.report import progress_line

        _say(progress_line(folder))


def _show(arguments: argparse.Namespace, report: Report) -> None:
    has_usual_link = arguments.s3_latency.name == "standard" and not arguments.s3_bandwidth
    lines = [*report.lines(shutil.get_terminal_size().columns, has_usual_link)]
    results = list(report.results)
    if results:  # The first is of the loader that trains.
        results[0] = shared.with_plan(arguments, results[0])
        lines += shared.lines_of_plan(arguments, results[0])
    for line in lines:
        _say(line)
    for path in shared.write_reports(arguments, results, report.unmeasured()):
        _say(f"wrote {path}")
