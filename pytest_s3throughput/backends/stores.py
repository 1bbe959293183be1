"""Lists, reads and writes objects while a dataset is prepared. None of this is measured."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..results.errors import StoreError
from ..runtime.disk import Disk
from .location import folder_of

_random = random.Random()
"""Drawing from the global generator would change the user's random numbers."""
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class Stored(NamedTuple):
    name: str
    size: int
    version: str
    """It changes when the object does."""


class Store(ABC):
    """A folder or a prefix of a bucket. The names of its objects are relative to that."""

    uri: str
    threads: int
    """How many transfers are worth running at once."""

    keeps_versions = False
    """Whether a versioned bucket has kept an object that `delete` was asked to remove."""

    @abstractmethod
    def under(self, folder: str) -> Store: ...

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[Stored]: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return the object's content, or None if there is no such object."""

    @abstractmethod
    def read_range(self, name: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def local_copy(self, name: str) -> contextlib.AbstractContextManager[Path]: ...

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Write an object, so that readers see all of it or nothing."""

    @abstractmethod
    def write_file(self, name: str, path: Path) -> None: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    def take_file(self, name: str, path: Path) -> None:
        """Do as `write_file`, with a file that the caller no longer needs."""
        self.write_file(name, path)

    def require_room(self, size: int) -> None:
        """Raise if that many more bytes are known not to fit."""
        return None

    def open_uploads(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """Yield the name and ID of each multipart upload that was never finished."""
        return iter(())

    def abort_upload(self, name: str, upload_id: str) -> None:
        raise StoreError(f"{self.uri} has no multipart uploads")


class FolderStore(Store):
    """A folder on the local disk. It follows links, unlike the simulator's `Folder`."""

    threads = 2  # One can compute while the other waits for the disk.

    def __init__(self, root: Path, disk: Disk | None = None) -> None:
        self.root = root
        self.disk = disk or Disk(root)
        self.uri = os.path.join(root, "")

    def under(self, folder: str) -> FolderStore:
        return FolderStore(self.root / folder, self.disk)

    def require_room(self, size: int) -> None:
        self.disk.require(size, "a dataset")

    def list(self, prefix: str = "") -> Iterator[Stored]:
        return self._walk(folder_of(prefix), prefix, frozenset())

    def _walk(self, folder: str, prefix: str, ancestors: frozenset[str]) -> Iterator[Stored]:
        """Yield the files in S3's order. `ancestors` holds real paths, so that no link loops."""
        real = os.path.realpath(self.uri + folder)
        if real in ancestors or not os.path.isdir(real):
            return
        entries = {}
        try:
            with os.scandir(real) as found:
                for entry in found:
                    slash = "/" if entry.is_dir() else ""
                    entries[folder + entry.name + slash] = entry
            for name, entry in sorted(entries.items()):
                if not name.startswith(prefix):
                    continue
                if name.endswith("/"):
                    yield from self._walk(name, prefix, ancestors | {real})
                elif entry.is_file() or entry.is_symlink():  # A broken link is worth an error.
                    status = entry.stat()
                    yield Stored(name, status.st_size, str(status.st_mtime_ns))
        except OSError as error:
            raise StoreError(f"cannot list {error.filename}: {error.strerror}") from None

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StoreError(f"cannot read {self.uri}{name}: {error.strerror}") from None

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            with open(self.root / name, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except OSError as error:
            raise StoreError(f"cannot read {self.uri}{name}: {error.strerror}") from None

    def local_copy(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.root / name)

    def write(self, name: str, data: bytes) -> None:
        with self._replacing(name) as partial, open(partial, "wb") as file:
            file.write(data)

    def write_file(self, name: str, path: Path) -> None:
        with self._replacing(name) as partial:
            shutil.copyfile(path, partial)

    def take_file(self, name: str, path: Path) -> None:
        with self._replacing(name) as partial:
            shutil.move(path, partial)

    @contextlib.contextmanager
    def _replacing(self, name: str) -> Iterator[str]:
        """Yield the path of a temporary file, which then takes the object's place."""
        target = self.uri + name
        partial = f"{target}.{_random.getrandbits(32):08x}.partial"
        folder = os.path.dirname(target)
        try:
            if not os.path.isdir(folder):  # This is quicker than makedirs, for each small file.
                os.makedirs(folder, exist_ok=True)
            yield partial
            os.replace(partial, target)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            if isinstance(error, OSError):
                raise self._failure(target, error) from None
            raise

    def _failure(self, target: str, error: OSError) -> StoreError:
        path = error.filename2 or error.filename
        if error.errno in _DISK_ERRORS and self.disk.holds(path):
            return self.disk.error(str(error.strerror))
        return StoreError(f"cannot write {target}: {error}")

    def delete(self, names: Iterable[str]) -> None:
        folders: set[Path] = set()
        for name in names:
            try:
                (self.root / name).unlink(missing_ok=True)
            except OSError as error:
                raise StoreError(f"cannot delete {self.uri}{name}: {error.strerror}") from None
            folders.update(Path(name).parents[:-1])
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):  # It is not empty.
                (self.root / folder).rmdir()
