"""List the datasets that the plugin made and, with --delete, delete them."""

from __future__ import annotations

import argparse
import time

from ..model.units import format_size, parse_seconds, plural
from . import shared


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete what is listed")
    parser.add_argument("--unfinished", action="store_true", help="only builds that never ended")
    parser.add_argument(
        "--older-than",
        type=shared.checked(parse_seconds),
        default=0.0,
        metavar="TIME",
        help="spare what was begun more recently, such as 24h; a running build looks unfinished",
    )
    shared.add_options(parser, "--s3-bucket", "--s3-prefix", *shared.ACCESS)


def run(arguments: argparse.Namespace) -> None:
    from ..model.errors import SettingError
    from ..storage.backends.stores import FolderStore, Store
    from ..workloads.datasets.cache import DatasetCache

    with shared.resources(arguments) as resources:
        settings = resources.settings
        store: Store = FolderStore(settings.data_dir / "datasets")
        if settings.bucket and "{" in settings.bucket:
            raise SettingError("clean takes one bucket at a time, by its full name")
        if settings.bucket:
            store = resources.backends.bucket(*settings.home_of("", "")).store
        cache, count, size = DatasetCache(store), 0, 0
        for build in list(cache.builds()):
            too_new = arguments.older_than and time.time() - build.created < arguments.older_than
            if too_new or (arguments.unfinished and build.whole):
                continue
            spec = build.spec
            parts = [
                "whole" if build.whole else "unfinished",
                time.strftime("%Y-%m-%d %H:%M", time.localtime(build.created)),
                f"{spec.get('source') or 'synthetic'} as {spec.get('format')}",
                plural(len(build.names), "object"),
                format_size(build.size),
            ]
            if build.uploads:
                parts.append(plural(len(build.uploads), "abandoned multipart upload"))
            if build.foreign:
                parts.append(
                    f"keeping {plural(build.foreign, 'object')} that the plugin did not write"
                )
            print(f"{store.uri}{build.folder}/  {', '.join(parts)}")
            if arguments.delete:
                cache.delete(build)
            count, size = count + 1, size + build.size
    total = f"{plural(count, 'dataset')}, {format_size(size)}, under {store.uri}"
    if arguments.delete:
        print(f"deleted {total}")
    else:
        print(total + ("; add --delete to delete" if count else ""))
