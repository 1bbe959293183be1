"""Measure the DataLoaders of an unchanged training script."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.errors import SettingError
from ..results.redaction import redact
from ..results.units import parse_duration
from ..settings import parse_file
from . import shared

if TYPE_CHECKING:
    from ..backends.base import SimulatedBackend
    from ..hooks.guard import Guard
    from ..script.report import Report

# These are the exit codes of a shell.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def declare(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--source",
        metavar="FOLDER",
        help="serve this folder through the simulator, as the root of whichever bucket is read",
    )
    parser.add_argument(
        "--seconds",
        type=shared.checked(parse_duration),
        help="stop the script this long after its first loop began",
    )
    parser.add_argument(
        "--tokens", metavar="FIELD", help="of token IDs (default: input_ids, if any)"
    )
    for name, what in (("--json", "the results"), ("--html", "a self-contained report")):
        file = shared.checked(parse_file)
        parser.add_argument(name, type=file, metavar="FILE", help=f"write {what} to this file")
    shared.add_link_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as python train.py --lr 3")


def run(arguments: argparse.Namespace) -> int:
    from ..runtime import scratch
    from ..script.records import Folder, Orders
    from ..script.supervisor import Supervisor

    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    _check(arguments, command)
    if not shutil.which(command[0]):
        exists = os.path.exists(command[0])
        _say(f"s3throughput: {command[0]}: {'not executable' if exists else 'command not found'}")
        return _NOT_EXECUTABLE if exists else _NOT_FOUND

    with scratch.Scratch("run") as path, contextlib.ExitStack() as stack:
        scratch.sweep(path.parent)
        backend = guard = None
        variables = dict(os.environ)
        if arguments.source:
            backend, guard = stack.enter_context(_simulator(arguments, path))
            variables = _pointed_at(backend, guard, variables)
        folder = Folder(path)
        server = backend.server if backend else None
        folder.give(Orders(Path.cwd(), server, arguments.tokens, arguments.seconds))
        supervisor = Supervisor(folder, command, variables)
        ending = supervisor.run(arguments.seconds, _say, meanwhile=_import_report)
        try:
            from ..script.report import Report

            _say(f"\n{' s3throughput ':=^{min(shutil.get_terminal_size().columns, 100)}}")
            if ending.why_stopped:
                _say(ending.why_stopped)
            for note in guard.take_notes() if guard else ():
                _say(note)
            _show(arguments, Report(command, folder, arguments.source, backend))
        except Exception as error:  # The exit code stays the script's.
            _say(f"s3throughput: the report failed: {type(error).__name__}: {error}")
    return ending.code


def _say(text: str = "") -> None:
    """Print to standard error, since standard output is the script's."""
    print(redact(text), file=sys.stderr)


def _check(arguments: argparse.Namespace, command: list[str]) -> None:
    """Refuse bad arguments now, and not after the training."""
    if not command:
        raise SettingError("name a command, as in: s3throughput run -- python train.py")
    if arguments.source and not os.path.isdir(arguments.source):
        raise SettingError(f"--source: {arguments.source} is not a folder")
    if arguments.html:
        from ..report.html import require_extra

        require_extra()
    for path in filter(None, (arguments.json, arguments.html)):
        nearest = next(place for place in (path, *path.parents) if place.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            raise SettingError(f"cannot write {path}")


@contextlib.contextmanager
def _simulator(
    arguments: argparse.Namespace, scratch: Path
) -> Iterator[tuple[SimulatedBackend, Guard]]:
    from ..backends.base import SimulatedBackend
    from ..hooks.guard import Guard

    backend = SimulatedBackend(
        Path(arguments.source).resolve(),
        arguments.s3_latency.limited_to(arguments.s3_bandwidth),
        is_source=True,
        processes=arguments.s3_simulator_processes,
    )
    try:
        backend.take_writes(scratch)
        backend.server.take_reads()  # This opens the account, before a dataset can download.
        yield backend, Guard(backend.server.endpoint_url, str(scratch / "stopped"), redirects=True)
    finally:
        backend.stop()


def _pointed_at(
    backend: SimulatedBackend, guard: Guard, variables: dict[str, str]
) -> dict[str, str]:
    changed = {**variables, **backend.variables(), **guard.variables_for_children(variables)}
    return {name: value for name, value in changed.items() if value is not None}


def _import_report() -> None:
    """Spend this time while the script imports torch, and not before or after the script."""
    with contextlib.suppress(Exception):  # It will fail again, when that can be reported.
        importlib.import_module("..script.report", __package__)


def _show(arguments: argparse.Namespace, report: Report) -> None:
    from ..results import runs

    has_usual_link = arguments.s3_latency.name == "standard" and not arguments.s3_bandwidth
    for line in report.lines(shutil.get_terminal_size().columns, arguments.tokens, has_usual_link):
        _say(line)
    if not (arguments.json or arguments.html):
        return
    whole = report.as_run()
    if arguments.json:
        runs.write_text(arguments.json, runs.dumps(whole))
        _say(f"wrote {arguments.json}")
    if arguments.html:
        from ..report import html

        runs.write_text(arguments.html, html.render([whole]))
        _say(f"wrote {arguments.html}")
