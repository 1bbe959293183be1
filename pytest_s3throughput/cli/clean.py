"""List the plugin's datasets, indexes, packages and leftovers; with --delete, delete them."""

from __future__ import annotations

import argparse
import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from ..against.package_cache import PackageCache
from ..backends.location import Location
from ..backends.scratch_area import areas_in
from ..backends.stores import FolderStore, Store
from ..datasets.cache import Build, DatasetCache, InUse
from ..datasets.index import IndexCache, check_version
from ..results.errors import DataError, SettingError, StoreError
from ..results.units import format_size, parse_seconds, plural
from ..runtime import scratch
from ..settings import SessionSettings
from ..staging import backends as folders
from . import shared


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--delete", action="store_true", help="delete what is listed")
    parser.add_argument(
        "--unfinished",
        action="store_true",
        help="only datasets that were never finished, and what killed runs left",
    )
    parser.add_argument(
        "--older-than",
        type=parse_seconds,
        default=0.0,
        metavar="TIME",
        help="spare what was begun more recently, such as 24h; in a bucket, a running test's "
        "checkpoints look unfinished",
    )
    shared.add_options(parser, "--s3-bucket", help="clean this real bucket, and not the local disk")
    shared.add_options(parser, "--s3-prefix", "--s3-cache-dir", *shared.ACCESS)


def run(arguments: argparse.Namespace) -> int:
    cleaner = _Cleaner(arguments.delete, arguments.unfinished, arguments.older_than)
    with shared.resources(arguments) as resources:
        settings = resources.settings
        if settings.bucket and "{" in settings.bucket:
            raise SettingError("clean takes one bucket at a time, by its full name")
        cleaner.leftovers(settings)
        if settings.bucket:
            home = resources.backends.bucket(*settings.home_of("", ""))
            cleaner.checkpoints(home.location)
            cleaner.datasets(home.store)
        else:
            cleaner.indexes(settings.data_dir / "indexes")
            cleaner.packages(settings.data_dir / "packages")
            cleaner.datasets(FolderStore(settings.data_dir / "datasets"))
    return 1 if cleaner.delete and cleaner.has_refused else 0


@dataclass
class _Cleaner:
    """Lists each kind of thing that the plugin leaves, and deletes it if asked to."""

    delete: bool
    only_unfinished: bool
    older_than: float
    has_refused: bool = False

    def _spares(self, created: float, is_whole: bool = False) -> bool:
        is_new = bool(self.older_than) and time.time() - created < self.older_than
        return is_new or (self.only_unfinished and is_whole)

    def _refuse(self, reason: object) -> None:
        self.has_refused = True
        print(f"kept: {reason}")

    def _total(self, sizes: list[int], what: str, where: str = "") -> None:
        total = f"{what}, {format_size(sum(sizes))}"
        if where:
            total += f", under {where}"
        if self.delete:
            print(f"deleted {total}")
        elif sizes:
            print(f"{total}; add --delete to delete")
        else:
            print(total)

    def leftovers(self, settings: SessionSettings) -> None:
        sizes = []
        for folder in folders.leftovers(settings):
            with contextlib.suppress(FileNotFoundError):  # A run has just swept it up.
                if self._spares((folder / scratch.MARK).stat().st_mtime):
                    continue
                size = scratch.size_of(folder)
                print(f"{folder}/  left by a run that was killed, {format_size(size)}")
                if not self.delete or scratch.remove_folder(folder):
                    sizes.append(size)
                elif mounts := scratch.mounts_in(folder):
                    self._refuse(f"{mounts[0]} is a mount; unmount it (fusermount3 -u) first")
                else:
                    self._refuse(f"{folder} cannot be deleted; check its permissions and its disk")
        if self.delete:
            folders.forget_swept(settings)
        if sizes:
            self._total(sizes, plural(len(sizes), "temporary folder"))

    def indexes(self, folder: Path) -> None:
        cache = IndexCache(FolderStore(folder))
        sizes = []
        for path in cache.files():
            status = path.stat()
            if self._spares(status.st_mtime, is_whole=path.suffix == ".npz"):
                continue
            try:
                check_version(path, str(path))
            except DataError as error:
                self._refuse(error)
                continue
            if self.delete:
                cache.store.delete([path.name])
            sizes.append(status.st_size)
        if self.delete:
            with contextlib.suppress(OSError):  # It is not empty.
                folder.rmdir()
        if sizes:
            self._total(sizes, plural(len(sizes), "index file"), cache.store.uri)

    def packages(self, folder: Path) -> None:
        cache = PackageCache(folder)
        unfinished = scratch.abandoned(folder)
        sizes = []
        for entry in [*unfinished, *cache.entries()]:
            try:
                with cache.hold(entry):
                    if self._spares(entry.stat().st_mtime, is_whole=entry not in unfinished):
                        continue
                    size = scratch.size_of(entry)
                    names = [
                        f"{distribution.name} {distribution.version}"
                        for distribution in cache.distributions(entry)
                    ]
                    what = ", ".join(sorted(names)) or "an install that never ended"
                    print(f"{entry}/  for a base revision: {what}, {format_size(size)}")
                    if self.delete:
                        cache.delete(entry)
                    sizes.append(size)
            except BlockingIOError:
                print(f"kept: {entry}/ is in use by a running comparison")
            except FileNotFoundError:
                continue  # Another run has just removed it.
            except OSError as error:
                self._refuse(f"{entry} cannot be deleted: {error}")
        if sizes:
            self._total(sizes, f"{plural(len(sizes), 'folder')} of packages", str(folder))

    def checkpoints(self, home: Location) -> None:
        sizes = []
        for found in areas_in(home):
            if isinstance(found, DataError):
                self._refuse(found)
                continue
            area, created = found
            if self._spares(created):
                continue
            objects = area.objects()
            size = sum(stored.size for stored in objects.values())
            parts = [plural(len(objects), "object"), format_size(size)]
            if uploads := area.uploads():
                parts.append(plural(len(uploads), "abandoned multipart upload"))
            print(f"{area.location.uri}  of a test that was killed or runs, {', '.join(parts)}")
            if self.delete:
                area.remove()
            sizes.append(size)
        if sizes:
            self._total(sizes, f"the checkpoints of {plural(len(sizes), 'test')}")

    def datasets(self, store: Store) -> None:
        cache = DatasetCache(store)
        sizes = []
        running = cache.running_builds()  # A build may begin or end meanwhile, so ask twice.
        try:
            builds = list(cache.builds())
        except StoreError as error:  # Listing uploads takes a right on the whole bucket.
            builds = list(cache.builds(uploads=False))
            print(f"warning: abandoned multipart uploads were not looked for: {error}")
        running |= cache.running_builds()
        for build in builds:
            if build.refusal:
                self._refuse(build.refusal)
            elif build.address in running:
                print(f"kept: {store.uri}{build.folder}/ is in use by a running build")
            elif not self._spares(build.created, build.whole):
                try:
                    if self.delete:
                        cache.delete(build)
                    else:
                        cache.refuse_if_in_use(build)
                except InUse as reason:
                    print(f"kept: {store.uri}{build.folder}/ {reason}")
                else:
                    print(f"{store.uri}{build.folder}/  {_describe(build)}")
                    sizes.append(build.size)
        if self.delete:
            cache.delete_stale_locks()
        self._total(sizes, plural(len(sizes), "dataset"), store.uri)
        if store.keeps_versions:
            print(
                "No space was freed: the bucket keeps old versions, which are billed until a "
                "lifecycle rule expires them."
            )


def _describe(build: Build) -> str:
    parts = [
        "whole" if build.whole else "unfinished",
        time.strftime("%Y-%m-%d %H:%M", time.localtime(build.created)),
        f"{build.spec.get('source') or 'synthetic'} as {build.spec.get('format')}",
        plural(len(build.names), "object"),
        format_size(build.size),
    ]
    if build.uploads:
        parts.append(plural(len(build.uploads), "abandoned multipart upload"))
    if build.foreign:
        parts.append(f"keeping {plural(build.foreign, 'object')} that the plugin did not write")
    return ", ".join(parts)
