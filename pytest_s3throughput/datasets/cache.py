"""The datasets that the plugin made in one store, found again by the hash of their spec.

    <hash>/manifest.json        written last; names the build that is whole
    <hash>/<build>/owner.json   written first; proves that the build is ours to delete
    <hash>/<build>/index.npz
    <hash>/<build>/data/...
    <hash>/<build>/in-use/...   in a bucket, the leases of the runs that use the build

Each build has a folder of its own, so two runs that build at once cannot damage each other.

A run claims the builds that it uses, so that `clean` leaves them alone. In a folder, it holds a
shared lock on the build's owner.json, and the kernel drops that lock however the run ends. A bucket
has no locks and is used from many machines, so there the run writes a lease into the build. Each
test renews the lease, and the run deletes it when it ends.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import itertools
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..backends.stores import FolderStore, Store
from ..results.errors import DataError, StoreError
from ..results.versions import DATASET_LEASES, DATASETS
from .index import Index

_OWNER_FILE = "owner.json"
_LEASES = "in-use/"
_LEASE_SECONDS = 24 * 3600
"""A lease must outlast one test, since nothing renews it while the test is being measured."""
_OWNER = "pytest-s3throughput"
_BUILD_OBJECT = re.compile(r"([0-9a-f]{20}/[0-9a-f]{8})/(.+)", re.S)
_SYNTHETIC_NAME = re.compile(
    r"data/((\d{3}/)?\d{8}\.(jpg|bin)|shard-\d{6}\.\w+)(\.\w{8}\.partial)?"
)
_BOOKKEEPING = re.compile(
    rf"(owner\.json|index\.npz)(\.\w{{8}}\.partial)?|{_LEASES}[0-9a-f]{{16}}\.json"
)
_LOCK = re.compile(r"\.([0-9a-f]{20})\.lock")
_OBJECTS_CHECKED_IN_BUCKET = 1000
"""This is one page of a listing. An object that is lost beyond it is named when it is read."""


class InUse(Exception):
    """A build may not be deleted now. The message says why."""


class Claims:
    """The builds that one run is using."""

    def __init__(self) -> None:
        self._lease_name = f"{_LEASES}{uuid.uuid4().hex[:16]}.json"
        self._locks: dict[Path, int] = {}
        self._leased: dict[str, Store] = {}

    def take(self, build: Store) -> None:
        """Claim a build, or renew the claim. `clean` may have begun first, so check it afterwards.

        A run that cannot lock or write goes on without a claim, since it needs only to read.
        """
        with contextlib.suppress(OSError, StoreError):
            if isinstance(build, FolderStore):
                self._lock(build.root / _OWNER_FILE)
            else:
                lease = {"version": DATASET_LEASES.version, "expires": time.time() + _LEASE_SECONDS}
                build.write(self._lease_name, json.dumps(lease).encode())
                self._leased[build.uri] = build

    def _lock(self, path: Path) -> None:
        if path not in self._locks:
            self._locks[path] = os.open(path, os.O_RDONLY)
            fcntl.flock(self._locks[path], fcntl.LOCK_SH)

    def close(self) -> None:
        while self._locks:
            _, descriptor = self._locks.popitem()
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # Forked workers share the descriptor.
            os.close(descriptor)
        while self._leased:
            _, build = self._leased.popitem()
            with contextlib.suppress(StoreError):  # The lease then expires by itself.
                build.delete([self._lease_name])


@contextlib.contextmanager
def unclaimed(build: Store) -> Iterator[None]:
    """Raise `InUse` if a run has claimed the build. In a folder, new claims wait until the exit."""
    if not isinstance(build, FolderStore):
        refuse_if_leased(build)
        yield
        return
    path = build.root / _OWNER_FILE
    with contextlib.ExitStack() as stack:
        try:
            # NFS grants an exclusive lock only on a file that is open for writing.
            file = stack.enter_context(open(path, "r+b" if os.access(path, os.W_OK) else "rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            pass  # Another `clean` has just deleted the build.
        except BlockingIOError:
            raise InUse("is in use by a live run") from None
        except OSError as error:
            raise InUse(
                f"may be in use, since it cannot be locked ({error.strerror}); "
                "remove it yourself when no run is live"
            ) from None
        yield


def refuse_if_leased(build: Store) -> None:
    """Raise `InUse` if the build has a lease that has not expired."""
    for item in build.list(_LEASES):
        try:
            lease = DATASET_LEASES.read(json.loads(build.read(item.name) or b""), item.name)
            seconds_left = float(lease["expires"]) - time.time()
        except DataError as error:
            raise InUse(f"may be in use: {error}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # Its run has just ended, or the object is not a lease.
        if seconds_left > 0:
            raise InUse(
                f"is in use by a run; if that run was killed, wait {seconds_left / 3600:.1f} hours "
                f"or delete {build.uri}{item.name}"
            )


@dataclass(frozen=True)
class CachedDataset:
    folder: str
    """The folder of the data objects, relative to the store."""
    index: Index


@dataclass
class Build:
    """One attempt to write a dataset, finished or not, which `clean` may delete."""

    folder: str
    spec: dict[str, Any]
    created: float
    whole: bool
    names: list[str] = field(default_factory=list)
    size: int = 0
    uploads: list[tuple[str, str]] = field(default_factory=list)
    foreign: int = 0
    """The number of objects in the build's folder that someone else put there."""
    refusal: str | None = None
    """Why the build must be kept, if this release cannot read its owner.json or its manifest."""

    @property
    def address(self) -> str:
        return self.folder.partition("/")[0]


class DatasetCache:
    """Finds, builds and deletes the plugin's datasets in one store."""

    def __init__(self, store: Store, claims: Claims | None = None) -> None:
        """Each build that is made or found is added to `claims`, so that `clean` spares it."""
        self.store = store
        self._claims = claims

    def _claim(self, folder: str) -> None:
        if self._claims:
            self._claims.take(self.store.under(folder))

    def get(self, spec: dict[str, Any], build: Callable[[Store], Index]) -> CachedDataset:
        """Reuse the dataset for `spec`, or call `build` to write it."""
        address = hashlib.sha256(json.dumps(spec, sort_keys=True).encode()).hexdigest()[:20]
        with self._one_at_a_time(address):
            return self.find(address) or self._build(address, spec, build)

    @contextlib.contextmanager
    def _one_at_a_time(self, address: str) -> Iterator[None]:
        """Wait for another run's build on this machine, which is quicker than repeating it."""
        with contextlib.ExitStack() as stack:
            if isinstance(self.store, FolderStore):
                with contextlib.suppress(OSError):  # A read-only folder may hold it already.
                    self.store.root.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(self.store.root / f".{address}.lock"))
            yield

    def _locks(self) -> Iterator[tuple[Path, bool]]:
        """Yield each lock file, and whether a run holds it.

        A free lock is held until the next item is asked for, so that the caller can delete it.
        """
        if not isinstance(self.store, FolderStore):
            return
        for path in sorted(self.store.root.glob(".*.lock")):
            if _LOCK.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    except BlockingIOError:
                        yield path, True
                    else:
                        yield path, False

    def running_builds(self) -> set[str]:
        """Return the addresses that are being built now. Only a folder can tell."""
        return {path.name.split(".")[1] for path, is_held in self._locks() if is_held}

    def delete_stale_locks(self) -> None:
        for path, is_held in self._locks():
            if not is_held:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def find(self, address: str) -> CachedDataset | None:
        """Claim and return the finished dataset at `address`, if it is there and intact."""
        manifest = self._json(f"{address}/manifest.json")
        if "build" not in manifest:
            return None
        folder = f"{address}/{manifest['build']}"
        self._json(f"{folder}/owner.json")  # This raises for a later version.
        self._claim(folder)
        if not self._json(f"{address}/manifest.json"):
            return None  # `clean` began to delete the build before it could see our claim.
        index = self._index_of(folder)
        if index is None:
            return None
        found = CachedDataset(f"{folder}/data/", index)
        return found if self.is_intact(found) else None

    def _index_of(self, folder: str) -> Index | None:
        try:
            return Index.from_bytes(self.store.read(f"{folder}/index.npz") or b"", folder)
        except DataError:
            return None

    def reuse(self, cached: CachedDataset) -> bool:
        """Renew the claim for another test, and return whether the dataset is still intact."""
        self._claim(cached.folder.removesuffix("/data/"))
        return self.is_intact(cached)

    def is_intact(self, cached: CachedDataset) -> bool:
        """Return whether the store has the index's objects, at their sizes."""
        expected = dict(cached.index.files())
        limit = None if isinstance(self.store, FolderStore) else _OBJECTS_CHECKED_IN_BUCKET
        listed = list(itertools.islice(self.store.under(cached.folder).list(), limit))
        if len(listed) != min(len(expected), limit or len(expected)):
            return False
        return all(expected.get(item.name) == item.size for item in listed)

    def _build(
        self, address: str, spec: dict[str, Any], build: Callable[[Store], Index]
    ) -> CachedDataset:
        name = uuid.uuid4().hex[:8]
        folder = f"{address}/{name}"
        about = {"version": DATASETS.version, "owner": _OWNER, "spec": spec, "created": time.time()}
        self.store.write(f"{folder}/owner.json", json.dumps(about).encode())
        try:
            self._claim(folder)
            index = build(self.store.under(f"{folder}/data"))
            self.store.write(f"{folder}/index.npz", index.to_bytes())
            rival = self.find(address)  # Another run may have finished the same dataset first.
            if rival is None:
                about |= {"build": name, "samples": len(index), "objects": index.objects}
                self.store.write(f"{address}/manifest.json", json.dumps(about, indent=1).encode())
        except BaseException:
            self._discard(folder)
            raise
        if rival:
            self._discard(folder)
            return rival
        return CachedDataset(f"{folder}/data/", index)

    def _discard(self, folder: str) -> None:
        # Without the right to delete, the build stays for `clean`, and the first error is shown.
        with contextlib.suppress(StoreError):
            for build in self.builds(f"{folder}/", uploads=False):
                self._delete(build)

    def _json(self, name: str) -> dict[str, Any]:
        """Read a manifest or an owner.json. A missing or foreign file reads as empty."""
        try:
            content = json.loads(self.store.read(name) or b"{}")
        except ValueError:
            return {}
        if not isinstance(content, dict) or content.get("owner") != _OWNER:
            return {}
        return DATASETS.read(content, self.store.uri + name)

    def builds(self, prefix: str = "", uploads: bool = True) -> Iterator[Build]:
        """Yield each of our builds, with its objects and, if asked, its unfinished uploads."""
        unfinished = list(self.store.open_uploads(prefix)) if uploads else []
        listed = sorted(self.store.list(prefix))  # Directory buckets list in no order.
        matches = ((_BUILD_OBJECT.fullmatch(item.name), item) for item in listed)
        found = ((match[1], match[2], item) for match, item in matches if match)
        for folder, items in itertools.groupby(found, key=lambda row: row[0]):
            build = self._describe(folder)
            if build is None:
                continue
            is_our_data = self._data_matcher(build)
            for _, relative, item in items:
                if _BOOKKEEPING.fullmatch(relative) or is_our_data(relative):
                    build.names.append(item.name)
                    build.size += item.size
                else:
                    build.foreign += 1
            build.uploads = [row for row in unfinished if row[0].startswith(f"{folder}/data/")]
            yield build

    def _describe(self, folder: str) -> Build | None:
        """Return the build in `folder`, or None if nothing proves that it is ours."""
        build = Build(folder, {}, 0, whole=False)
        try:
            owner = self._json(f"{folder}/owner.json")
            if not owner:
                return None
            build.spec = dict(owner["spec"])
            build.created = float(owner["created"])
            manifest = self._json(f"{build.address}/manifest.json")
            build.whole = f"{build.address}/{manifest.get('build')}" == folder
        except DataError as error:
            build.refusal = str(error)
        except (KeyError, TypeError, ValueError):
            build.refusal = f"{self.store.uri}{folder}/owner.json is damaged"
        return build

    def _data_matcher(self, build: Build) -> Callable[[str], object]:
        """Return a function that tells from a name inside the build whether we wrote the object."""
        index = self._index_of(build.folder)
        if index is not None:
            return {f"data/{name}" for name, _ in index.files()}.__contains__
        if build.spec.get("source"):  # Nobody else knows an unfinished build's folder.
            return lambda relative: relative.startswith("data/")
        return _SYNTHETIC_NAME.fullmatch

    def refuse_if_in_use(self, build: Build) -> None:
        with unclaimed(self.store.under(build.folder)):
            pass

    def delete(self, build: Build) -> None:
        """Delete a build, or raise `InUse` if a run has claimed it."""
        with unclaimed(self.store.under(build.folder)):
            if build.whole and not isinstance(self.store, FolderStore):
                self._withdraw(build)
            self._delete(build)

    def _withdraw(self, build: Build) -> None:
        """Hide a build in a bucket from new runs, unless one has leased it since we looked.

        A run writes its lease and then reads the manifest, and we delete the manifest and then read
        the leases. So at least one of the two sees what the other did.
        """
        name = f"{build.address}/manifest.json"
        manifest = self.store.read(name)
        self.store.delete([name])
        try:
            refuse_if_leased(self.store.under(build.folder))
        except InUse:
            if manifest:
                self.store.write(name, manifest)
            raise

    def _delete(self, build: Build) -> None:
        """Delete the manifest first and the proof of ownership last, in case we are stopped."""
        if build.whole:
            self.store.delete([f"{build.address}/manifest.json"])
        for name, upload_id in build.uploads:
            self.store.abort_upload(name, upload_id)
        proofs = [f"{build.folder}/index.npz", f"{build.folder}/owner.json"]
        self.store.delete(name for name in build.names if name not in proofs)
        self.store.delete(proofs)
