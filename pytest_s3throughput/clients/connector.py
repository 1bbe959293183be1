"""The Amazon S3 Connector for PyTorch, through its public dataset and reader interfaces."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, fields
from typing import Any

from s3torchconnector import S3ClientConfig, S3IterableDataset, S3MapDataset

from ..backends.environment import proxy_variables, set_variables
from ..results.errors import SettingError
from .base import PIECE_SIZE, Client


class _NextUri(threading.local):
    """Stands in for a dataset's list of objects, and holds only the URI that this thread wants.

    The connector's datasets otherwise hold every URI in every worker.
    """

    uri = ""

    def __iter__(self) -> Iterator[str]:
        yield self.uri


def _bare_reader(get_stream: Callable[..., Iterator[bytes]], **_: Any) -> Any:
    """Return the stream itself. The stock readers copy each byte twice, and one adds a HEAD."""
    return get_stream


class ConnectorClient(Client):
    """Its options are those of `s3torchconnector.S3ClientConfig`."""

    def _config(self) -> Any:
        location = self.location
        options = {"force_path_style": location.path_style, "unsigned": location.unsigned}
        if location.requester_pays:
            if "requester_pays" not in {field.name for field in fields(S3ClientConfig)}:
                raise SettingError(
                    "this version of s3torchconnector cannot read a Requester Pays bucket; "
                    "choose another client with --s3-clients"
                )
            options["requester_pays"] = True
        return S3ClientConfig(**{"profile": location.profile, **options, **self.options})

    def access(self) -> dict[str, Any]:
        """Return the arguments with which the connector's classes reach the bucket."""
        return {
            "region": self.location.region,
            "endpoint": self.location.endpoint_url,
            "s3client_config": self._config(),
        }

    def _uri(self, key: str) -> str:
        return f"s3://{self.location.bucket}/{key}"

    def settings(self) -> dict[str, Any]:
        return asdict(self._config())

    def start(self) -> None:
        # The test itself may have set a proxy. The backend's environment undoes this.
        set_variables(proxy_variables(self.location.endpoint_url))

    def connect(self, concurrency: int) -> None:
        self._next = _NextUri()
        self._dataset = S3IterableDataset.from_objects(
            self._next,
            reader_constructor=_bare_reader,  # type: ignore[arg-type]
            **self.access(),
        )
        self._request("warm-up")  # This sends nothing, but makes the client that threads share.

    def _request(self, key: str) -> Callable[..., Iterator[bytes]]:
        self._next.uri = self._uri(key)
        request: Callable[..., Iterator[bytes]] = next(iter(self._dataset))
        return request

    def read(self, key: str, start: int, stop: int) -> bytes:
        return b"".join(self._request(key)(start, stop))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        return self._request(key)()


class StockConnectorClient(ConnectorClient):
    """The connector as its documentation shows it, with the default reader.

    It uses `S3MapDataset` for random access, and `S3IterableDataset` for shards.
    """

    reads_ahead = True

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        self._objects = {key: (number, size) for number, (key, size) in enumerate(objects)}

    def connect(self, concurrency: int) -> None:
        self._next = _NextUri()
        self._shards = S3IterableDataset.from_objects(self._next, **self.access())
        uris = [self._uri(key) for key in self._objects]
        self._samples = S3MapDataset.from_objects(uris, **self.access())
        len(self._samples)  # This sends nothing, but makes the client that threads share.

    def read(self, key: str, start: int, stop: int) -> bytes:
        if key not in self._objects:
            raise FileNotFoundError(f"no such object in the dataset: {key}")
        number, size = self._objects[key]
        reader: Any = self._samples[number]
        if start:
            reader.seek(start, io.SEEK_SET)
        return bytes(reader.read(None if stop == size else stop - start))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        self._next.uri = self._uri(key)
        reader = next(iter(self._shards))
        return iter(lambda: reader.read(PIECE_SIZE), b"")
