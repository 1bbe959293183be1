"""Listing, reading and writing objects while a dataset is prepared. Never measured."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ...model.errors import StoreError
from ..disk import Disk
from ..location import Location
from . import aws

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


class BucketStore(Store):
    def __init__(self, location: Location, client: Any = None) -> None:
        self.location = location
        self.uri = location.uri
        self.threads = 16
        with aws.explained(self.uri):
            self._s3 = client or aws.connect(
                location, max_pool_connections=64, retries={"mode": "standard", "max_attempts": 5}
            )

    def _at(self, name: str) -> dict[str, str]:
        return {"Bucket": self.location.bucket, "Key": self.location.prefix + name}

    def pages(self, operation: str, field: str, prefix: str) -> Iterator[dict[str, Any]]:
        with aws.explained(f"cannot list {self.uri}{prefix}"):
            paginator = self._s3.get_paginator(operation)
            for page in paginator.paginate(
                Bucket=self.location.bucket, Prefix=self.location.prefix + prefix
            ):
                for item in page.get(field, ()):
                    yield item | {"Key": item["Key"][len(self.location.prefix) :]}

    def under(self, folder: str) -> BucketStore:
        return BucketStore(self.location.under(folder), self._s3)

    def list(self, prefix: str = "") -> Iterator[Stored]:
        for item in self.pages("list_objects_v2", "Contents", prefix):
            yield Stored(item["Key"], item["Size"], item.get("ETag", ""))

    def read(self, name: str) -> bytes | None:
        with aws.explained(f"cannot read {self.uri}{name}"):
            try:
                return bytes(self._s3.get_object(**self._at(name))["Body"].read())
            except self._s3.exceptions.NoSuchKey:
                return None
            except self._s3.exceptions.ClientError as error:
                # S3 calls a missing key denied when the right to list is limited to a prefix.
                denied = aws.error_code(error) == "AccessDenied"
                if denied and all(item.name != name for item in self.list(name)):
                    return None
                raise

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with aws.explained(f"cannot read {self.uri}{name}"):
            reply = self._s3.get_object(**self._at(name), Range=f"bytes={start}-{stop - 1}")
            return bytes(reply["Body"].read())

    @contextlib.contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        disk = Disk.temporary()
        with disk.scratch("shard") as folder:
            path = folder / f"copy{Path(name).suffix[:16]}"
            with disk.writing(), aws.explained(f"cannot read {self.uri}{name}"):
                reply = self._s3.get_object(**self._at(name))
                with contextlib.closing(reply["Body"]) as body, open(path, "wb") as file:
                    disk.require(reply.get("ContentLength", 0), f"a copy of {self.uri}{name}")
                    shutil.copyfileobj(body, file, 1 << 20)
            yield path

    def write(self, name: str, data: bytes) -> None:
        with aws.explained(f"cannot write {self.uri}{name}"):
            self._s3.put_object(**self._at(name), Body=data)

    def write_file(self, name: str, path: Path) -> None:
        with aws.explained(f"cannot write {self.uri}{name}"):
            self._s3.upload_file(str(path), **self._at(name))

    def delete(self, names: Iterable[str]) -> None:
        keys = ({"Key": self.location.prefix + name} for name in names)
        while group := list(islice(keys, 1000)):
            with aws.explained(f"cannot delete under {self.uri}"):
                reply = self._s3.delete_objects(
                    Bucket=self.location.bucket, Delete={"Objects": group, "Quiet": True}
                )
            for failed in reply.get("Errors", ()):
                raise StoreError(f"cannot delete {failed['Key']}: {failed['Message']}")

    def open_uploads(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        # MinIO matches a prefix only against whole keys, so ask for all and filter here.
        whole_bucket = BucketStore(replace(self.location, prefix=""), self._s3)
        for item in whole_bucket.pages("list_multipart_uploads", "Uploads", ""):
            if item["Key"].startswith(self.location.prefix + prefix):
                yield item["Key"][len(self.location.prefix) :], item["UploadId"]

    def abort_upload(self, name: str, upload_id: str) -> None:
        with aws.explained(f"cannot abort the upload of {self.uri}{name}"):
            self._s3.abort_multipart_upload(**self._at(name), UploadId=upload_id)
