"""What the commands have in common: the plugin's --s3-* options, and their resources."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..results.errors import SettingError
from ..runtime.progress import StreamProgress
from ..settings import OPTIONS, SessionSettings

if TYPE_CHECKING:
    from ..staging.resources import SessionResources

ACCESS = (
    "--s3-region",
    "--s3-endpoint-url",
    "--s3-profile",
    "--s3-requester-pays",
    "--s3-data-dir",
)
"""The options of every command that may reach a real store."""


def add_option(parser: argparse.ArgumentParser, flag: str, *aliases: str, **changes: Any) -> None:
    """Declare an option of the plugin's, which `resources` parses."""
    parser.add_argument(flag, *aliases, **OPTIONS[flag].argparse_keywords() | changes)


def add_options(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        add_option(parser, flag)


def add_link_options(parser: argparse.ArgumentParser) -> None:
    """Declare the simulator's options, for a command that starts one without `resources`."""

    def add(flag: str, *aliases: str, default: object = None) -> None:
        parse = checked(OPTIONS[flag].parse)
        add_option(parser, flag, *aliases, action="store", type=parse, default=default)

    add("--s3-latency", "--latency", default=SessionSettings().latency)
    add("--s3-bandwidth")
    add("--s3-simulator-processes")


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Wrap a parser for argparse, which shows the message of its own error type only."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except SettingError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@contextlib.contextmanager
def resources(arguments: argparse.Namespace) -> Iterator[SessionResources]:
    """Open a run's resources, with the options that the command declared."""
    from ..staging.resources import SessionResources

    given = {}
    for flag, option in OPTIONS.items():
        if option.ini_key not in arguments:
            continue
        if value := option.find(getattr(arguments, option.ini_key)):
            given[flag] = value
    settings = SessionSettings.parse(given)
    progress = StreamProgress(sys.stderr, shutil.get_terminal_size().columns, on_own_line=True)
    with contextlib.closing(SessionResources(settings, progress)) as opened:
        yield opened
