"""The Amazon S3 Connector for PyTorch, through its public dataset and reader interfaces."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from dataclasses import asdict, fields
from typing import Any

from s3torchconnector import S3ClientConfig, S3IterableDataset

from ...model.errors import SettingError
from ..backends.environment import set_variables
from ..backends.variables import proxy_variables
from .base import Client


class Wanted(threading.local):
    """The object list of the connector's dataset: the one URI that this thread asks for.

    The connector's datasets otherwise hold every URI in every worker.
    """

    uri = ""

    def __iter__(self) -> Iterator[str]:
        yield self.uri


def _bare_reader(get_stream: Callable[..., Iterator[bytes]], **_: Any) -> Any:
    """The stock readers copy every byte twice, and the ranged one adds a HEAD per object."""
    return get_stream


class ConnectorClient(Client):
    """Options are those of `s3torchconnector.S3ClientConfig`."""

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
        region, endpoint = self.location.region, self.location.endpoint_url
        return {"region": region, "endpoint": endpoint, "s3client_config": self._config()}

    def _uri(self, key: str) -> str:
        return f"s3://{self.location.bucket}/{key}"

    def settings(self) -> dict[str, Any]:
        return asdict(self._config())

    def start(self) -> None:
        # For a proxy that the test itself has set. The backend's environment undoes this.
        set_variables(proxy_variables(self.location.endpoint_url))

    def connect(self, concurrency: int) -> None:
        self._wanted = Wanted()
        self._dataset = S3IterableDataset.from_objects(
            self._wanted,
            reader_constructor=_bare_reader,  # type: ignore[arg-type]
            **self.access(),
        )
        self._request("warm-up")  # sends nothing; makes the one client that all threads share

    def _request(self, key: str) -> Callable[..., Iterator[bytes]]:
        self._wanted.uri = self._uri(key)
        request: Callable[..., Iterator[bytes]] = next(iter(self._dataset))
        return request

    def read(self, key: str, start: int, stop: int) -> bytes:
        return b"".join(self._request(key)(start, stop))

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        return self._request(key)()
