"""fsspec's S3 file system, s3fs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import s3fs
from aiobotocore.session import AioSession

from ..backends import aws
from .base import PIECE_SIZE, Client
from .boto import count_requests, pool_size


class _Files(s3fs.S3FileSystem):  # type: ignore[misc]
    def split_path(self, path: str) -> tuple[str, str, None]:
        """Keep a key whole. s3fs would take `?versionId=` in it for the name of a version."""
        bucket, key, _ = super().split_path(path.replace("?", "\0"))
        return bucket, key.replace("\0", "?"), None


class FsspecClient(Client):
    """Its options are those of `s3fs.S3FileSystem`."""

    counts_traffic = True

    def connect(self, concurrency: int) -> None:
        self._files = _Files(**self.storage_options(concurrency))
        count_requests(self, self._files.connect().meta.events)

    def storage_options(self, concurrency: int = 1) -> dict[str, Any]:
        """Return the arguments of `S3FileSystem`: the user's options over our defaults."""
        location = self.location
        session = AioSession(profile=location.profile)
        session.register_component("data_loader", aws.model_loader())
        options = {"anon": location.unsigned, "endpoint_url": location.endpoint_url, **self.options}
        options["client_kwargs"] = {
            "region_name": location.region,
            **self.options.get("client_kwargs", {}),
        }
        options["config_kwargs"] = {
            "max_pool_connections": pool_size(concurrency),
            **aws.config_for(location),
            **self.options.get("config_kwargs", {}),
        }
        if location.requester_pays:
            options["requester_pays"] = True
        return options | {"session": session, "skip_instance_cache": True}

    def read(self, key: str, start: int, stop: int) -> bytes:
        return bytes(self._files.cat_file(f"{self.location.bucket}/{key}", start=start, end=stop))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        # Knowing the size spares a HEAD. The other clients are not made to send one either.
        with self._files.open(f"{self.location.bucket}/{key}", size=size) as file:
            file.details = {"name": file.path, "size": size, "type": "file"}
            while piece := file.read(PIECE_SIZE):
                yield piece


class StockFsspecClient(FsspecClient):
    """Uses `open` and `read`, as fsspec's documentation shows them."""

    reads_ahead = True

    def connect(self, concurrency: int) -> None:
        super().connect(1)  # Its pool keeps the default size.

    def read(self, key: str, start: int, stop: int) -> bytes:
        with self._files.open(f"{self.location.bucket}/{key}", "rb") as file:
            file.seek(start)
            return bytes(file.read(stop - start))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        with self._files.open(f"{self.location.bucket}/{key}", "rb") as file:
            while piece := file.read(PIECE_SIZE):
                yield piece
