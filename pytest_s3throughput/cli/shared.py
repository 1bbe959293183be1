"""What the commands have in common: the plugin's --s3-* options, and their resources."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ..options import MAX_SIMULATOR_PROCESSES, OPTIONS, SWITCHES, ini_name, variable_name
from ..results.errors import SettingError
from ..results.units import parse_byte_rate, parse_count
from ..runtime.progress import StreamProgress
from ..simulator.conditions import parse_profile

if TYPE_CHECKING:
    from ..staging.resources import SessionResources

ACCESS = (
    "--s3-region",
    "--s3-endpoint-url",
    "--s3-profile",
    "--s3-requester-pays",
    "--s3-data-dir",
)


def add_options(parser: argparse.ArgumentParser, *flags: str) -> None:
    for flag in flags:
        if flag in SWITCHES:
            parser.add_argument(flag, action="store_const", const=True, help=OPTIONS[flag])
        else:
            parser.add_argument(flag, metavar=flag.split("-")[-1].upper(), help=OPTIONS[flag])


def add_link_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--s3-latency",
        "--latency",
        type=checked(parse_profile),
        default="standard",
        metavar="LATENCY",
        help="standard (the default), express, none, a time such as 40ms, or a file from probe",
    )
    parser.add_argument(
        "--s3-bandwidth",
        type=checked(parse_byte_rate),
        metavar="BANDWIDTH",
        help="in total, such as 100MB/s",
    )
    parser.add_argument(
        "--s3-simulator-processes",
        type=checked(lambda value: parse_count(value, 1, MAX_SIMULATOR_PROCESSES)),
        metavar="N",
        help=OPTIONS["--s3-simulator-processes"],
    )


def checked(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse shows the message of its own error type only."""

    def convert(text: str) -> Any:
        try:
            return parse(text)
        except SettingError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@contextlib.contextmanager
def resources(arguments: argparse.Namespace) -> Iterator[SessionResources]:
    from ..parsing import parse_settings
    from ..staging.resources import SessionResources

    given = {}
    for flag in (flag for flag in OPTIONS if hasattr(arguments, ini_name(flag))):
        variable = variable_name(flag) or ""
        if (value := getattr(arguments, ini_name(flag))) is not None:
            given[flag] = value, flag
        elif value := os.environ.get(variable):
            given[flag] = value, variable
    progress = StreamProgress(sys.stderr, shutil.get_terminal_size().columns, on_own_line=True)
    with contextlib.closing(SessionResources(parse_settings(given), progress)) as opened:
        yield opened
