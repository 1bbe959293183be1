"""Measure the DataLoaders of an unchanged training script."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from ..options import parse_file
from ..report import formatting, terminal
from ..report.formatting import printable
from ..results import runs
from ..results.errors import SettingError
from ..results.labels import BackendKind
from ..results.redaction import redact
from ..results.result import Workload
from ..results.units import format_size, parse_duration
from . import shared

if TYPE_CHECKING:
    from ..backends.simulated import SimulatedBackend
    from ..script.records import ProcessRecord
    from ..script.results import Measured

_NOT_FOUND, _NOT_EXECUTABLE = 127, 126
_NO_LOADER = (
    "no batch of a torch DataLoader was seen. For another kind of loader, or a Python that ignores "
    "PYTHONPATH, use Meter().watch(loader) in the script"
)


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


def _say(text: str = "") -> None:
    """The standard output is the script's."""
    print(redact(text), file=sys.stderr)


def _check(arguments: argparse.Namespace, command: list[str]) -> None:
    """Now, and not after the training."""
    if not command:
        raise SettingError("name a command, as in: s3throughput run -- python train.py")
    if arguments.source and not os.path.isdir(arguments.source):
        raise SettingError(f"--source: {arguments.source} is not a folder")
    if arguments.html:
        from ..report.html import require_extra

        require_extra()
    for path in filter(None, (arguments.json, arguments.html)):
        nearest = next(one for one in (path, *path.parents) if one.exists())
        if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
            raise SettingError(f"cannot write {path}")


@contextlib.contextmanager
def _simulator(arguments: argparse.Namespace, scratch: Path) -> Iterator[SimulatedBackend | None]:
    if not arguments.source:
        yield None
        return
    from ..backends.simulated import SimulatedBackend

    profile = arguments.s3_latency.limited_to(arguments.s3_bandwidth)
    folder, processes = Path(arguments.source).resolve(), arguments.s3_simulator_processes
    backend = SimulatedBackend(folder, profile, is_source=True, processes=processes)
    try:
        backend.take_writes(scratch)
        backend.server.take_reads()  # This opens the account, before a dataset can download.
        yield backend
    finally:
        backend.stop()


def run(arguments: argparse.Namespace) -> int:
    from ..hooks.guard import Guard
    from ..runtime import scratch
    from ..script.records import Folder, Orders
    from ..script.supervisor import Supervisor

    command = arguments.command[arguments.command[:1] == ["--"] :]
    _check(arguments, command)
    if not shutil.which(command[0]):
        exists = os.path.exists(command[0])
        _say(f"s3throughput: {command[0]}: {'not executable' if exists else 'command not found'}")
        return _NOT_EXECUTABLE if exists else _NOT_FOUND
    with scratch.Scratch("run") as path, _simulator(arguments, path) as backend:
        scratch.sweep(path.parent)
        folder = Folder(path)
        server = backend.server if backend else None
        folder.give(Orders(Path.cwd(), server, arguments.tokens, arguments.seconds))
        variables = dict(os.environ)
        guard = None
        if backend:
            guard = Guard(backend.server.endpoint_url, str(path / "stopped"), redirects=True)
            changed = {**variables, **backend.variables()}
            changed.update(guard.variables_for_children(variables))
            variables = {name: value for name, value in changed.items() if value is not None}
        supervisor = Supervisor(folder, command, variables)
        code = supervisor.run(arguments.seconds, _say)
        try:
            _say(f"\n{' s3throughput ':=^{min(shutil.get_terminal_size().columns, 100)}}")
            if supervisor.why_stopped:
                _say(supervisor.why_stopped)
            for note in guard.take_notes() if guard else ():
                _say(note)
            found = _measured(arguments, _name_of(command), folder.records(), backend)
            for text in folder.absences() or [_NO_LOADER] * (not found):
                _say(f"NOT MEASURED: {text}")
            _show(arguments, found)
            _write(arguments, _name_of(command), found)
        except Exception as error:  # the exit code stays the script's
            _say(f"s3throughput: the report failed: {type(error).__name__}: {error}")
    return code


def _name_of(command: list[str]) -> str:
    """Not its arguments, which may hold a secret."""
    module = command[command.index("-m") + 1 :][:1] if "-m" in command[:2] else []
    scripts = [word for word in command if word.endswith(".py") and not word.startswith("-")]
    name = os.path.basename([*scripts, *module, command[0]][0])
    return printable(name).replace("[", "(").replace(" #", "#")


def _measured(
    arguments: argparse.Namespace,
    script: str,
    records: list[ProcessRecord],
    backend: SimulatedBackend | None,
) -> list[Measured]:
    from ..meter.recording import Sources
    from ..script.results import measured

    sources = Sources()
    if backend and (traffic := backend.traffic()):
        _say(f"the simulator {formatting.served(traffic)}")
        if (written := backend.written()).requests:
            size = format_size(written.bytes_written)
            _say(f"the script wrote {size} to S3; that went to a scratch area, and is not kept")
        unread = f"the script read nothing of {arguments.source} through the simulator"
        warnings = (unread,) * (not traffic.bytes_fetched)
        workload = Workload(source=Path(arguments.source).resolve().name, store=backend.detail)
        sources = Sources(workload, BackendKind.SIMULATED, backend.link_bandwidth, warnings)
    return measured(script, records, sources)


def _show(arguments: argparse.Namespace, found: list[Measured]) -> None:
    from ..script.results import guard_test

    width = shutil.get_terminal_size().columns
    for text, _ in terminal.summary([one.result for one in found if one.result], width):
        _say(text)
    for one in found:
        about, origin = one.loader.about, one.loader.origin
        place = f", made at {origin.place}" if origin else ""
        _say(printable(f"#{one.name}: {about.kind} over {about.dataset}{place}"))
        failure = [printable(f"NOT MEASURED: {one.loader.error}")]
        for text in formatting.diagnosis(one.result) if one.result else failure:
            _say(f"  {text}")
    if (first := next(iter(found), None)) and first.result:
        is_usual = arguments.s3_latency.name == "standard" and not arguments.s3_bandwidth
        link = ", given the same --s3-latency and --s3-bandwidth" * bool(
            arguments.source and not is_usual
        )
        _say(f"\nA test that would guard #{first.name}{link}:\n")
        _say(guard_test(first.loader, first.result, arguments.source, arguments.tokens) + "\n")


def _write(arguments: argparse.Namespace, script: str, found: list[Measured]) -> None:
    if not (arguments.json or arguments.html):
        return
    from ..report import html
    from ..staging.resources import describe_machine

    failed = {f"{script} #{one.name}": one.loader.error for one in found if not one.result}
    unmeasured = [
        {"test": test, "outcome": "not measured", "reason": reason}
        for test, reason in (failed if found else {script: _NO_LOADER}).items()
    ]
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    results = [one.result for one in found if one.result]
    whole = runs.Run(results, describe_machine(None), now, None, unmeasured)
    for path, render in (
        (arguments.json, runs.dumps),
        (arguments.html, lambda r: html.render([r])),
    ):
        if path:
            runs.write_text(path, render(whole))
            _say(f"wrote {path}")
