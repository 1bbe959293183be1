"""The `s3throughput` command."""

from __future__ import annotations

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from ..results.errors import SettingError, ThroughputError
from ..results.redaction import conceal, redact, remember_secret_variables

_COMMANDS = {
    "check": "measure the training loader of an unchanged command alone, and gate it",
    "history": "find the commits at which a loader changed its speed",
    "run": "measure the DataLoaders of an unchanged training script",
    "pack": "turn a folder or prefix of small files into shards",
    "clean": "list or delete the plugin's datasets, indexes, packages and leftovers",
    "serve": "serve a folder on loopback through S3's read API, at S3's speed",
    "report": "make a report from saved results, or from a history of saved benchmarks",
    "tune": "find the cheapest settings that keep an accelerator fed",
    "probe": "measure a real store, read-only, for the simulator to behave like it",
}
"""Each command is a module with `declare(parser)` and `run(arguments)`."""


class _Parser(argparse.ArgumentParser):
    def add_argument(self, *flags: str, **keywords: Any) -> argparse.Action:
        """Declare an argument whose `type` may raise `SettingError`, and show that message."""
        parse = keywords.get("type", str)

        def convert(text: str) -> object:
            try:
                return parse(text)
            except SettingError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        if "type" in keywords:
            keywords["type"] = convert
        return super().add_argument(*flags, **keywords)

    def error(self, message: str) -> NoReturn:
        super().error(redact(message))  # argparse echoes the arguments that it rejects.


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="s3throughput", description="Tools for ML data pipelines that read from Amazon S3."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    named = next((word for word in argv if word in _COMMANDS), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary)
        if name == named:  # Most commands import boto3, for which `run` and --help should not wait.
            module = importlib.import_module(f".{name}", __name__)
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.declare(command)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    remember_secret_variables()
    for argument in argv:
        conceal(argument.partition("=")[2] if argument.startswith("--") else argument)
    try:
        arguments = _parse(argv)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        return int(arguments.run(arguments) or 0)  # A command that returns None has succeeded.
    except (ThroughputError, OSError) as error:
        print(f"s3throughput: {redact(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        print("s3throughput: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
