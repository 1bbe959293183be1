"""The boto3 client, and what it shares with s3fs, which is built on botocore too."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from botocore.config import Config

from ..backends import aws
from .base import PIECE_SIZE, Client

_OPERATIONS = {"GetObject": "GET", "HeadObject": "HEAD", "HeadBucket": "HEAD"}


def pool_size(concurrency: int) -> int:
    """Return a number of connections that no thread waits for, and at least botocore's default."""
    return max(10, concurrency)


def count_requests(client: Client, events: Any) -> None:
    """Count each attempt that a botocore or aiobotocore client sends, retries too."""

    def on_send(event_name: str, **_: Any) -> None:
        name = event_name.rpartition(".")[2]
        if name != "CreateSession":  # Express's sessions depend on the time, and not on the data.
            client.count(_OPERATIONS.get(name, "LIST"))

    def on_reply(parsed: dict[str, Any], **_: Any) -> None:
        client.count(size=parsed.get("ContentLength", 0))

    events.register("before-send.s3", on_send)
    events.register("after-call.s3.GetObject", on_reply)


class BotoClient(Client):
    """Its options are those of `botocore.config.Config`."""

    counts_traffic = True

    def settings(self) -> dict[str, Any]:
        Config(**self.options)  # This rejects a misspelt option before any worker starts.
        return dict(self.options)

    def connect(self, concurrency: int) -> None:
        options = {"max_pool_connections": pool_size(concurrency), **self.options}
        self._s3 = aws.connect(self.location, **options)
        count_requests(self, self._s3.meta.events)

    def read(self, key: str, start: int, stop: int) -> bytes:
        byte_range = f"bytes={start}-{stop - 1}"
        reply = self._s3.get_object(Bucket=self.location.bucket, Key=key, Range=byte_range)
        return bytes(reply["Body"].read())

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        body = self._s3.get_object(Bucket=self.location.bucket, Key=key)["Body"]
        with contextlib.closing(body):
            yield from body.iter_chunks(PIECE_SIZE)

    def close(self) -> None:
        self._s3.close()
