"""A store's objects in a bucket, through boto3."""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from botocore import exceptions as failures

from ..results.errors import StoreError
from ..runtime.disk import Disk
from ..runtime.threads import parallel_map
from . import aws
from .location import Location
from .stores import Store, Stored

_ATTEMPTS = 4
_BROKEN_OFF = (
    failures.IncompleteReadError,
    failures.ResponseStreamingError,
    failures.ReadTimeoutError,
)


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
        # A directory bucket takes only prefixes that end in a slash.
        asked = prefix[: prefix.rfind("/") + 1] if self.location.is_express else prefix
        for item in self.pages("list_objects_v2", "Contents", asked):
            if item["Key"].startswith(prefix):
                yield Stored(item["Key"], item["Size"], item.get("ETag", ""))

    def _download(self, name: str, file: IO[bytes], disk: Disk | None = None, **span: str) -> None:
        """botocore retries a request, but not a body that breaks off."""
        for attempt in range(1, _ATTEMPTS + 1):
            reply = self._s3.get_object(**self._at(name), **span)
            file.seek(0)
            file.truncate()
            try:
                with contextlib.closing(reply["Body"]) as body:
                    if disk:
                        disk.require(reply.get("ContentLength", 0), f"a copy of {self.uri}{name}")
                    return shutil.copyfileobj(body, file, 1 << 20)
            except _BROKEN_OFF:
                if attempt == _ATTEMPTS:
                    raise

    def _bytes(self, name: str, **span: str) -> bytes:
        self._download(name, buffer := io.BytesIO(), None, **span)
        return buffer.getvalue()

    def read(self, name: str) -> bytes | None:
        with aws.explained(f"cannot read {self.uri}{name}"):
            try:
                return self._bytes(name)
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
            return self._bytes(name, Range=f"bytes={start}-{stop - 1}")

    @contextlib.contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        disk = Disk.temporary()
        with disk.scratch("shard") as folder:
            path = folder / f"copy{Path(name).suffix[:16]}"
            what = f"cannot read {self.uri}{name}"
            with disk.writing(), aws.explained(what), open(path, "wb") as file:
                self._download(name, file, disk)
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
                reply = self._delete(group)
            for failed in reply.get("Errors", ()):
                raise StoreError(f"cannot delete {failed['Key']}: {failed['Message']}")
            self.keeps_versions |= any(one.get("DeleteMarker") for one in reply.get("Deleted", ()))

    def _delete(self, keys: Sequence[dict[str, str]]) -> Any:
        bucket = self.location.bucket
        try:
            return self._s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})
        except failures.ClientError:  # GCS lacks this call, and older stores want an MD5 with it
            each = parallel_map(lambda key: self._s3.delete_object(Bucket=bucket, **key), keys, 16)
            return {"Deleted": [*each]}

    def open_uploads(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        # MinIO matches a prefix only against whole keys, so ask for all and filter here.
        whole_bucket = BucketStore(replace(self.location, prefix=""), self._s3)
        for item in whole_bucket.pages("list_multipart_uploads", "Uploads", ""):
            if item["Key"].startswith(self.location.prefix + prefix):
                yield item["Key"][len(self.location.prefix) :], item["UploadId"]

    def abort_upload(self, name: str, upload_id: str) -> None:
        with aws.explained(f"cannot abort the upload of {self.uri}{name}"):
            self._s3.abort_multipart_upload(**self._at(name), UploadId=upload_id)
