"""The `s3throughput` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..results.errors import SettingError, ThroughputError
from ..results.redaction import conceal, redact

_COMMANDS = ("check", "history", "run", "pack", "clean", "serve", "report", "tune", "probe")
"""Each is a module with `declare(parser)` and `run(arguments)`, and its docstring is its help."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(redact(message))  # argparse echoes the arguments that it rejects.


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    for argument in argv:
        conceal(argument.partition("=")[2] if argument.startswith("--") else argument)
    parser = _Parser(
        prog="s3throughput", description="Tools for ML data pipelines that read from Amazon S3."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    # Only the named command is imported, so that `run` starts its script sooner.
    names = [argv[0]] if argv and argv[0] in _COMMANDS else _COMMANDS
    for name in names:
        module = importlib.import_module(f".{name}", __name__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.declare(command)
    arguments = parser.parse_args(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return int(arguments.run(arguments) or 0)  # A command that returns None has succeeded.
    except (ThroughputError, OSError) as error:
        print(f"s3throughput: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        print("s3throughput: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
