"""The connector as its own documentation shows it, with default settings."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import Any

from s3torchconnector import S3IterableDataset, S3MapDataset

from .connector import ConnectorClient, Wanted

_PIECE = 1 << 20


class StockConnectorClient(ConnectorClient):
    """`S3MapDataset` for random access and `S3IterableDataset` for shards, with their reader."""

    reads_ahead = True

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        self._objects = {key: (number, size) for number, (key, size) in enumerate(objects)}

    def connect(self, concurrency: int) -> None:
        self._wanted = Wanted()
        self._shards = S3IterableDataset.from_objects(self._wanted, **self.access())
        self._samples = S3MapDataset.from_objects([*map(self._uri, self._objects)], **self.access())
        len(self._samples)  # sends nothing; makes the one client that all threads share

    def read(self, key: str, start: int, stop: int) -> bytes:
        if key not in self._objects:
            raise FileNotFoundError(f"no such object in the dataset: {key}")
        number, size = self._objects[key]
        reader: Any = self._samples[number]
        if start:
            reader.seek(start, io.SEEK_SET)
        return bytes(reader.read(None if stop == size else stop - start))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        self._wanted.uri = self._uri(key)
        reader = next(iter(self._shards))
        return iter(lambda: reader.read(_PIECE), b"")
