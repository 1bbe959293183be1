"""fsspec's S3 file system, s3fs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import s3fs
from aiobotocore.session import AioSession

from ..backends import aws
from .base import Client
from .boto import count_requests


class _Files(s3fs.S3FileSystem):  # type: ignore[misc]
    def split_path(self, path: str) -> tuple[str, str, None]:
        """s3fs takes `?versionId=` in a key for the name of a version."""
        bucket, key, _ = super().split_path(path.replace("?", "\0"))
        return bucket, key.replace("\0", "?"), None


class FsspecClient(Client):
    """Options are those of `s3fs.S3FileSystem`."""

    counts_traffic = True

    def connect(self, concurrency: int) -> None:
        self._files = _Files(**self.storage_options(concurrency))
        count_requests(self, self._files.connect().meta.events)

    def storage_options(self, concurrency: int = 1) -> dict[str, Any]:
        location, options = self.location, dict(self.options)
        session = AioSession(profile=location.profile)
        session.register_component("data_loader", aws.model_loader())
        config = {"max_pool_connections": max(10, concurrency), **aws.config_for(location)}
        config |= options.pop("config_kwargs", {})
        if location.requester_pays:
            options["requester_pays"] = True
        client = {"region_name": location.region, **options.pop("client_kwargs", {})}
        return {"anon": location.unsigned, "endpoint_url": location.endpoint_url, **options} | {
            "client_kwargs": client,
            "config_kwargs": config,
            "session": session,
            "skip_instance_cache": True,
        }

    def read(self, key: str, start: int, stop: int) -> bytes:
        return bytes(self._files.cat_file(f"{self.location.bucket}/{key}", start=start, end=stop))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        # Knowing the size spares a HEAD. The other clients are not made to send one either.
        with self._files.open(f"{self.location.bucket}/{key}", size=size) as file:
            file.details = {"name": file.path, "size": size, "type": "file"}
            while piece := file.read(1 << 20):
                yield piece


class StockFsspecClient(FsspecClient):
    """`open` and `read`, as fsspec's documentation shows them."""

    reads_ahead = True

    def connect(self, concurrency: int) -> None:
        super().connect(1)  # its pool keeps the default size

    def read(self, key: str, start: int, stop: int) -> bytes:
        with self._files.open(f"{self.location.bucket}/{key}", "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        with self._files.open(f"{self.location.bucket}/{key}", "rb") as file:
            while piece := file.read(1 << 20):
                yield piece
