"""Turn a folder or prefix of small files into shards. Run it again to resume."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..backends.location import is_s3_uri, split_uri
from ..backends.stores import FolderStore, Store
from ..datasets.formats import WRITTEN
from ..datasets.layout import plan_repack
from ..datasets.pack import pack
from ..results.errors import SettingError
from ..results.units import format_size, plural
from ..settings import parse_shard_size, parse_source
from . import shared


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", type=parse_source, help="a folder or an s3:// prefix, which is only read"
    )
    parser.add_argument("destination", type=parse_source, help="a new folder or s3:// prefix")
    parser.add_argument(
        "--shard-size", type=parse_shard_size, default="256MB", help="default: 256MB"
    )
    parser.add_argument("--format", choices=WRITTEN, default="tar")
    parser.add_argument(
        "--keep-order",
        action="store_true",
        help="do not shuffle the files; with class folders, a shard then holds few classes",
    )
    shared.add_options(parser, *shared.ACCESS, "--s3-unsigned", "--s3-max-transfer", "--s3-prices")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.shard_size:
        raise SettingError("--shard-size must be a size, such as 256MB")
    with shared.resources(arguments) as resources:
        source, _ = resources.stager.open_source(arguments.source, None, None, to_pack=True)
        backend = None
        destination: Store = FolderStore(Path(arguments.destination).resolve())
        if is_s3_uri(arguments.destination):
            backend = resources.backends.bucket(*split_uri(arguments.destination))
            destination = backend.store
        if destination.uri.startswith(source.store.uri):
            raise SettingError(
                f"{destination.uri} lies inside the source, which is never written to"
            )
        if not arguments.keep_order:
            source.shuffle()
        index = resources.stager.index_of(source, to_repack=True)
        for warning in (*source.warnings, *index.remarks.warnings()):
            resources.progress.say(f"warning: {warning}")
        if clutter := source.clutter:
            resources.progress.say(
                f"{plural(len(clutter), 'object')} left out, as hidden or not data: "
                + ", ".join(clutter[:3])
            )
        plan = plan_repack(source, index, arguments.format, arguments.shard_size)
        if backend:
            resources.transfers.announce_upload(backend, plan.size, plan.objects)
        packed = pack(plan, source, index, destination, resources.progress)
    resumed = f" ({packed.kept:,} were already there)" if packed.kept else ""
    print(
        f"packed {plural(plan.samples, 'sample')}, {format_size(plan.size)}, into "
        f"{plural(plan.objects, 'shard')} under {destination.uri}{resumed}"
    )
