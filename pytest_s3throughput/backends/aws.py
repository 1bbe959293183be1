"""The plugin's own use of boto3: its clients, their errors, and a bucket as a store."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

import boto3
import botocore.loaders
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    NoCredentialsError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from ..hooks import boto
from ..results.errors import StoreError
from ..results.redaction import conceal, redact
from ..runtime.disk import Disk
from ..runtime.threads import parallel_map
from .location import Location, folder_of
from .stores import Store, Stored

_EXPIRED = "the credentials have expired; refresh them (aws sso login, or a new session token)"
_DENIED = (
    "access denied; check the credentials' policy, choose others with --s3-profile, or for a "
    "Requester Pays bucket add --s3-requester-pays"
)
_CAUSES = {
    "NoSuchBucket": "the bucket does not exist",
    "NoSuchKey": "the object does not exist",
    "AccessDenied": _DENIED,
    "403": _DENIED,
    "InvalidAccessKeyId": "the store does not know this access key; check the credentials",
    "SignatureDoesNotMatch": "the secret key is wrong, or the store rejects a header",
    "ExpiredToken": _EXPIRED,
    "TokenRefreshRequired": _EXPIRED,
    "InvalidToken": "the session token is not valid; refresh the credentials",
    "InvalidTokenId": "the session token is not valid; refresh the credentials",
    "PermanentRedirect": "the bucket is in another region; correct or drop --s3-region",
    "AuthorizationHeaderMalformed": "the region is wrong; correct or drop --s3-region",
}


@functools.cache
def model_loader() -> Any:
    """Return the loader that all sessions share, since parsing S3's model takes 0.1 s."""
    return botocore.loaders.create_loader()


def session(profile: str | None) -> Any:
    core = botocore.session.get_session()
    core.register_component("data_loader", model_loader())
    return boto3.Session(botocore_session=core, profile_name=profile)


def is_amazons(endpoint_url: str | None) -> bool:
    host = urlsplit(endpoint_url or "").hostname
    return not host or host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def config_for(location: Location) -> dict[str, str]:
    """Return options that turn off botocore's default checksums, which GCS and others reject."""
    if is_amazons(location.endpoint_url):
        return {}
    names = ("request_checksum_calculation", "response_checksum_validation")
    return {name: "when_required" for name in names if f"AWS_{name.upper()}" not in os.environ}


def patient_retries() -> dict[str, Any]:
    """Return the retries of a client that prepares or cleans up, and can wait out throttling."""
    return {"mode": "standard", "max_attempts": 5}


def _agree_to_pay(params: dict[str, Any], **_: Any) -> None:
    params["headers"]["x-amz-request-payer"] = "requester"


def connect(location: Location, **config: Any) -> Any:
    """Return an S3 client with these `Config` options, which is neither guarded nor logged."""
    config = config_for(location) | config
    if location.unsigned:
        config["signature_version"] = UNSIGNED
    if location.path_style:
        config["s3"] = {"addressing_style": "path", **config.get("s3", {})}
    try:
        client = session(location.profile).client(
            "s3",
            region_name=location.region,
            endpoint_url=location.endpoint_url,
            config=Config(**config),
        )
    except ValueError as error:
        if not str(error).startswith("Invalid endpoint"):
            raise
        raise StoreError(
            "the endpoint is not a valid URL; check --s3-endpoint-url, AWS_ENDPOINT_URL and the "
            "profile's endpoint_url"
        ) from None
    conceal(client.meta.endpoint_url)  # It may come from the environment or a profile.
    client.meta.events.register("before-call.s3", boto.exempt)
    if location.requester_pays:
        client.meta.events.register("before-call.s3", _agree_to_pay)
    return client


def connect_impatiently(location: Location, attempts: int = 2, **config: Any) -> Any:
    """Return a client that gives up on a wrong endpoint in seconds. botocore takes minutes."""
    retries = {"total_max_attempts": attempts}
    return connect(location, connect_timeout=3, read_timeout=5, retries=retries, **config)


def error_code(error: Exception) -> str:
    response = getattr(error, "response", None) or {}
    return str(response.get("Error", {}).get("Code", ""))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn boto's errors into a `StoreError` that starts with `what` and names the cause."""
    try:
        yield
    except ClientError as error:
        code = error_code(error)
        message = " ".join(str(error.response.get("Error", {}).get("Message") or "").split())
        quoted = f"{code}: {message}" if message else code
        cause = f"{_CAUSES[code]} (the store says {quoted})" if code in _CAUSES else quoted
        raise StoreError(redact(f"{what}: {cause}")) from None
    except NoCredentialsError:
        raise StoreError(
            redact(f"{what}: no AWS credentials found; set AWS_PROFILE or --s3-profile")
        ) from None
    except (BotoCoreError, boto3.exceptions.Boto3Error) as error:
        raise StoreError(redact(f"{what}: {error}")) from None


_DOWNLOAD_ATTEMPTS = 4
"""botocore retries a request, but not a body that breaks off."""
_KEYS_PER_DELETE = 1000
"""This is S3's limit."""
_COPY_SIZE = 1 << 20
"""A piece this large makes the cost of each call small, and many threads can each hold one."""


class BucketStore(Store):
    """The objects under a prefix of a bucket."""

    threads = 16  # They hide S3's latency. With more, Python itself would be the limit.

    def __init__(self, location: Location, client: Any = None) -> None:
        self.location = location
        self.uri = location.uri
        with explained(self.uri):
            # A thread that uploads a large file uses several connections.
            self._s3 = client or connect(
                location, max_pool_connections=4 * self.threads, retries=patient_retries()
            )

    def _address_of(self, name: str) -> dict[str, str]:
        return {"Bucket": self.location.bucket, "Key": self.location.prefix + name}

    def listing(self, operation: str, field: str, prefix: str) -> Iterator[dict[str, Any]]:
        """Yield the items under `field` in each page of a listing, with relative keys."""
        root = self.location.prefix
        with explained(f"cannot list {self.uri}{prefix}"):
            paginator = self._s3.get_paginator(operation)
            for page in paginator.paginate(Bucket=self.location.bucket, Prefix=root + prefix):
                for item in page.get(field, ()):
                    yield item | {"Key": item["Key"][len(root) :]}

    def under(self, folder: str) -> BucketStore:
        return BucketStore(self.location.under(folder), self._s3)

    def list(self, prefix: str = "") -> Iterator[Stored]:
        # A directory bucket takes only prefixes that end in a slash.
        asked = folder_of(prefix) if self.location.is_express else prefix
        for item in self.listing("list_objects_v2", "Contents", asked):
            if item["Key"].startswith(prefix):
                yield Stored(item["Key"], item["Size"], item.get("ETag", ""))

    def _download(
        self, name: str, file: IO[bytes], disk: Disk | None = None, **options: str
    ) -> None:
        """Copy an object into `file`. If that lies on a `disk`, first check that it has room."""
        for attempt in range(1, _DOWNLOAD_ATTEMPTS + 1):
            reply = self._s3.get_object(**self._address_of(name), **options)
            file.seek(0)
            file.truncate()
            try:
                with contextlib.closing(reply["Body"]) as body:
                    if disk:
                        disk.require(reply.get("ContentLength", 0), f"a copy of {self.uri}{name}")
                    shutil.copyfileobj(body, file, _COPY_SIZE)
                return
            except (IncompleteReadError, ResponseStreamingError, ReadTimeoutError):
                if attempt == _DOWNLOAD_ATTEMPTS:
                    raise

    def _download_bytes(self, name: str, **options: str) -> bytes:
        buffer = io.BytesIO()
        self._download(name, buffer, None, **options)
        return buffer.getvalue()

    def read(self, name: str) -> bytes | None:
        with explained(f"cannot read {self.uri}{name}"):
            try:
                return self._download_bytes(name)
            except ClientError as error:
                code = error_code(error)
                if code == "NoSuchKey":
                    return None
                # S3 calls a missing key denied when the right to list is limited to a prefix.
                if code == "AccessDenied" and all(item.name != name for item in self.list(name)):
                    return None
                raise

    def read_range(self, name: str, start: int, stop: int) -> bytes:
        with explained(f"cannot read {self.uri}{name}"):
            return self._download_bytes(name, Range=f"bytes={start}-{stop - 1}")

    @contextlib.contextmanager
    def local_copy(self, name: str) -> Iterator[Path]:
        disk = Disk.temporary()
        with disk.scratch("shard") as folder:
            # Readers go by the suffix. It is cut, since a key may be longer than a file's name.
            path = folder / f"copy{Path(name).suffix[:16]}"
            what = f"cannot read {self.uri}{name}"
            with disk.writing(), explained(what), open(path, "wb") as file:
                self._download(name, file, disk)
            yield path

    def write(self, name: str, data: bytes) -> None:
        with explained(f"cannot write {self.uri}{name}"):
            self._s3.put_object(**self._address_of(name), Body=data)

    def write_file(self, name: str, path: Path) -> None:
        with explained(f"cannot write {self.uri}{name}"):
            self._s3.upload_file(str(path), **self._address_of(name))

    def delete(self, names: Iterable[str]) -> None:
        keys = ({"Key": self.location.prefix + name} for name in names)
        while batch := list(islice(keys, _KEYS_PER_DELETE)):
            with explained(f"cannot delete under {self.uri}"):
                reply = self._delete_batch(batch)
            if errors := reply.get("Errors"):
                raise StoreError(f"cannot delete {errors[0]['Key']}: {errors[0]['Message']}")
            if any(deleted.get("DeleteMarker") for deleted in reply.get("Deleted", ())):
                self.keeps_versions = True

    def _delete_batch(self, keys: Sequence[dict[str, str]]) -> Any:
        def delete_single(key: dict[str, str]) -> Any:
            return self._s3.delete_object(Bucket=self.location.bucket, **key)

        try:
            return self._s3.delete_objects(Bucket=self.location.bucket, Delete={"Objects": keys})
        except ClientError:  # GCS lacks that call, and older stores want an MD5 with it.
            return {"Deleted": list(parallel_map(delete_single, keys, self.threads))}

    def open_uploads(self, prefix: str = "") -> Iterator[tuple[str, str]]:
        # MinIO matches a prefix only against whole keys, so ask for all and filter here.
        whole_bucket = BucketStore(replace(self.location, prefix=""), self._s3)
        for item in whole_bucket.listing("list_multipart_uploads", "Uploads", ""):
            if item["Key"].startswith(self.location.prefix + prefix):
                yield item["Key"].removeprefix(self.location.prefix), item["UploadId"]

    def abort_upload(self, name: str, upload_id: str) -> None:
        with explained(f"cannot abort the upload of {self.uri}{name}"):
            self._s3.abort_multipart_upload(**self._address_of(name), UploadId=upload_id)
