"""Measure a real store, read-only, for the simulator to behave like it."""

from __future__ import annotations

import argparse
import os

from ..backends.location import is_s3_uri, split_uri
from ..backends.probe import CONNECTIONS, MOST_BYTES, MOST_REQUESTS, Probe
from ..results import runs
from ..results.errors import SettingError
from ..results.units import format_seconds, format_size, plural
from ..settings import parse_file, parse_source
from ..simulator import conditions
from . import shared

_LEAST_BYTES = 10**6
"""Fewer bytes than this say nothing about a store's bandwidth."""


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prefix", type=parse_source, help="s3://BUCKET/PREFIX")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        type=parse_file,
        metavar="FILE",
        help="the profile to write, for --s3-latency=FILE",
    )
    shared.add_options(parser, *shared.ACCESS, "--s3-unsigned", "--s3-max-transfer", "--s3-prices")


def run(arguments: argparse.Namespace) -> None:
    if not is_s3_uri(arguments.prefix):
        raise SettingError(f"probe measures an s3:// prefix, not {arguments.prefix}")
    output = arguments.output
    if os.path.isfile(output) and os.path.getsize(output):
        try:
            conditions.parse_profile(output.absolute())
        except SettingError as error:
            raise SettingError(f"--output would replace another file: {error}") from None
    with shared.resources(arguments) as resources:
        most = min(MOST_BYTES, resources.settings.max_transfer)
        if most < _LEAST_BYTES:
            raise SettingError(f"probing needs --s3-max-transfer of {format_size(_LEAST_BYTES)}")
        backend = resources.backends.bucket(*split_uri(arguments.prefix), read_only=True)
        price = resources.transfers.price_of_reading(backend, most, MOST_REQUESTS)
        resources.progress.say(f"probing {backend.location.uri} reads at most {price}")
        probe = Probe(backend.location, most)
        found = probe.run(resources.progress.update)
        resources.progress.clear()
    text = conditions.dumps(
        output.stem, found.quantiles, found.connection, found.total, found.burst
    )
    runs.write_text(output, text)
    profile = conditions.parse_profile(output.absolute())
    median = format_seconds(profile.median)
    p99 = format_seconds(profile.p99)
    limit = "the link's limit" if found.total else "with no limit in sight"
    print(f"first byte: {median} at the median, {p99} at p99")
    print(f"one connection: {format_size(found.connection or 0)}/s")
    print(f"{CONNECTIONS} connections: {format_size(found.together)}/s, {limit}")
    print(f"read {format_size(probe.bytes)} in {plural(probe.requests, 'GET')}")
    for warning in (*backend.warnings, *found.warnings):
        print(f"warning: {warning}")
    print(f"wrote {output}, as '{profile.name}'; use it with --s3-latency={output}")
