"""Serve a folder on loopback through S3's read API, at S3's speed."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os

from ..backends.location import split_uri
from ..report import formatting
from ..results.errors import SettingError
from ..results.units import parse_count
from ..simulator.control import Server
from ..simulator.server import Simulator
from . import shared


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder")
    parser.add_argument(
        "--bucket", type=lambda name: split_uri(name)[0], default="data", help="default: data"
    )
    port = functools.partial(parse_count, minimum=0, maximum=65535)
    parser.add_argument("--port", type=port, default=0, help="default: any free one")
    shared.add_link_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if not os.path.isdir(arguments.folder):
        raise SettingError(f"{arguments.folder} is not a folder")
    profile = arguments.s3_latency.limited_to(arguments.s3_bandwidth)

    def announce(server: Server) -> None:
        print(
            f"serving {arguments.folder} as s3://{arguments.bucket}/ at {server.endpoint_url} "
            f"(latency: {profile.name}; any credentials; Ctrl-C stops)",
            flush=True,
        )

    buckets = {arguments.bucket: arguments.folder}
    simulator = Simulator(buckets, profile, arguments.s3_simulator_processes)
    with contextlib.suppress(KeyboardInterrupt):
        simulator.serve(arguments.port, announce)
    print(formatting.served(simulator.traffic()))
