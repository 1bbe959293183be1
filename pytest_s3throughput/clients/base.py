"""What a client must do: read a byte range. The rest is optional."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..backends.location import Location
from ..results.redaction import conceal_options
from ..results.traffic import Traffic

BLOCK_SIZE = 8 * 1024 * 1024


@dataclass(frozen=True)
class LocalPaths:
    """Where clients that use the local disk may do so."""

    mount: str | None = None
    cache_dir: str | None = None
    cache_size: int | None = None


class Client:
    """A way of reading S3 for the built-in loader. Subclass it, and define `read`.

    It is made in the test's process, then copied to each worker before `connect`.

    Args:
        location: Has `bucket`, `prefix`, `region`, `endpoint_url`, `profile`, `unsigned` and
            `requester_pays`.
        options: The loader's `client_options`.

    Example:
        class MyClient(Client):
            def read(self, key, start, stop):
                return my_library.get(self.location.bucket, key, start, stop)

        def pytest_s3throughput_clients():  # in conftest.py
            return {"mine": MyClient}
    """

    cache = "none"
    """'none', 'fresh' (emptied by `start`) or 'unknown'."""
    counts_traffic = False
    """Whether the client calls `count` for every request that it sends."""
    reads_ahead = False
    """Whether `stream` must serve shards even with `concurrency`, since ranges would defeat it."""
    paths = LocalPaths()

    def __init__(self, location: Location, **options: Any) -> None:
        self.location = location
        self.options = options
        conceal_options(options)

    @classmethod
    def missing(cls) -> str | None:
        """Why this client cannot run on this machine, and how to change that."""
        return None

    def start(self) -> None:
        """Called in the test's process before each round."""

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        """Called after `start`, and not timed, with the key and size of each object."""

    def stop(self) -> None:
        """Called in the test's process after each round. Undoes `start`."""

    def failure(self) -> str | None:
        """Why something that `start` began has died, if it has."""
        return None

    def settings(self) -> dict[str, Any]:
        """Recorded with the result. Text is hidden unless its name is known to be harmless."""
        return dict(self.options)

    def connect(self, concurrency: int) -> None:
        """Called in each process before it reads, from up to `concurrency` threads at once."""

    def read(self, key: str, start: int, stop: int) -> bytes:
        """The bytes from `start` up to `stop`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(key, start, stop)")

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        """The whole object in order, in pieces of any size, the way the client does it best."""
        for start in range(0, size, BLOCK_SIZE):
            yield self.read(key, start, min(size, start + BLOCK_SIZE))

    def close(self) -> None:
        """Undoes `connect`."""

    def count(self, operation: str | None = None, size: int = 0) -> None:
        with _counting:
            traffic = vars(self).setdefault("_traffic", Traffic())
            traffic.bytes_fetched += size
            if operation:
                traffic.requests[operation] += 1

    def take_traffic(self) -> Traffic | None:
        """What was counted since the last call."""
        with _counting:
            return vars(self).pop("_traffic", Traffic()) if self.counts_traffic else None


_counting = threading.Lock()
