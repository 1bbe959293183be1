"""Listing, reading and writing objects while a dataset is prepared. Never measured."""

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

_names = random.Random()
_FAULTS_OF_THE_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR)


class Stored(NamedTuple):
    name: str
    size: int
    version: str


class Store(ABC):
    """Names are relative to the store's root."""

    uri: str
    threads: int
    """How many transfers are worth running at once."""

    keeps_versions = False
    """Whether something that was deleted through it has stayed as an old version."""

    @abstractmethod
    def under(self, folder: str) -> Store: ...

    @abstractmethod
    def list(self, prefix: str = "") -> Iterator[Stored]: ...

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """None if there is no such object."""

    @abstractmethod
    def read_range(self, name: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def local_copy(self, name: str) -> contextlib.AbstractContextManager[Path]: ...

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Readers see all of it, or nothing."""

    @abstractmethod
    def write_file(self, name: str, path: Path) -> None: ...

    @abstractmethod
    def delete(self, names: Iterable[str]) -> None: ...

    def take_file(self, name: str, path: Path) -> None:
        """Like `write_file`, for a file that the caller no longer needs."""
        self.write_file(name, path)

    def require_room(self, size: int) -> None:
        """Raises if that many more bytes are known not to fit."""
        return None

    def open_uploads(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        """The name and ID of each multipart upload that was never finished."""
        return iter(())

    def abort_upload(self, name: str, upload_id: str) -> None:
        raise StoreError(f"{self.uri} has no multipart uploads")


class FolderStore(Store):
    def __init__(self, root: Path, disk: Disk | None = None) -> None:
        self.root, self.disk = root, disk or Disk(root)
        self.uri = os.path.join(root, "")
        self.threads = 2

    def under(self, folder: str) -> FolderStore:
        return FolderStore(self.root / folder, self.disk)

    def require_room(self, size: int) -> None:
        self.disk.require(size, "a dataset")

    def list(self, prefix: str = "") -> Iterator[Stored]:
        folder = prefix[: prefix.rfind("/") + 1]
        return self._walk(folder, prefix, frozenset())

    def _walk(self, folder: str, prefix: str, above: frozenset[str]) -> Iterator[Stored]:
        real = os.path.realpath(self.uri + folder)
        if real in above or not os.path.isdir(real):
            return
        try:
            with os.scandir(real) as found:
                entries = sorted((folder + e.name + "/" * e.is_dir(), e) for e in found)
            for name, entry in entries:
                if not name.startswith(prefix):
                    continue
                if name.endswith("/"):
                    yield from self._walk(name, prefix, above | {real})
                elif entry.is_file() or entry.is_symlink():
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
        target = self.uri + name
        partial = f"{target}.{_names.getrandbits(32):08x}.partial"
        try:
            if not os.path.isdir(folder := os.path.dirname(target)):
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
        if error.errno in _FAULTS_OF_THE_DISK and self.disk.holds(
            error.filename2 or error.filename
        ):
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
            with contextlib.suppress(OSError):  # not empty
                (self.root / folder).rmdir()
