"""The base class of all clients, including those that users write."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..backends.location import Location
from ..results.redaction import conceal_options
from ..results.traffic import Traffic

BLOCK_SIZE = 8 * 1024 * 1024
"""The size of the ranges in which `stream` reads by default. The connector's parts have it too."""
PIECE_SIZE = 1 << 20
"""How much is taken from a library's stream at once, so that the cost of a call is negligible."""
_counting = threading.Lock()
"""It is global, since a client with a lock of its own could not be pickled for a worker."""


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
    _traffic: Traffic | None = None

    def __init__(self, location: Location, **options: Any) -> None:
        self.location = location
        self.options = options
        conceal_options(options)

    @classmethod
    def missing(cls) -> str | None:
        """Return why this client cannot run on this machine and how to change that, or None."""
        return None

    def start(self) -> None:
        """Prepare for a round. It runs in the test's process."""

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        """Take the key and size of each object. It runs after `start`, and is not timed."""

    def stop(self) -> None:
        """Undo `start`. It runs in the test's process, after each round."""

    def failure(self) -> str | None:
        """Return why something that `start` began has died, if it has."""
        return None

    def settings(self) -> dict[str, Any]:
        """Return what to record with the result. Text is hidden unless its name is harmless."""
        return dict(self.options)

    def connect(self, concurrency: int) -> None:
        """Prepare a process to read, from up to `concurrency` threads at once."""

    def read(self, key: str, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop`."""
        raise NotImplementedError(f"{type(self).__name__} must define read(key, start, stop)")

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        """Yield the whole object in pieces of any size, in the way that suits this client best."""
        for start in range(0, size, BLOCK_SIZE):
            yield self.read(key, start, min(size, start + BLOCK_SIZE))

    def close(self) -> None:
        """Undo `connect`."""

    def count(self, operation: str | None = None, size: int = 0) -> None:
        """Count a request such as "GET", or bytes that were fetched, or both."""
        with _counting:
            self._traffic = self._traffic or Traffic()
            self._traffic.bytes_fetched += size
            if operation:
                self._traffic.requests[operation] += 1

    def take_traffic(self) -> Traffic | None:
        """Return what was counted since the last call, or None if this client does not count."""
        if not self.counts_traffic:
            return None
        with _counting:
            traffic = self._traffic or Traffic()
            self._traffic = None
        return traffic
