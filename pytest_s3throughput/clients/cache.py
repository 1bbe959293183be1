"""A bounded read-through disk cache for any client. The least recently used block goes first.

fsspec's caches have no bound on their size, and are not safe across processes.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..results.traffic import Traffic
from ..results.units import format_size
from ..runtime.disk import Disk
from ..runtime.scratch import Scratch
from .base import Client

DEFAULT_SIZE = 10 * 10**9
"""This holds 87,000 default samples, which is enough for most tests, and fits on a laptop."""
_SCHEMA = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS blocks (name TEXT PRIMARY KEY, size INTEGER, used INTEGER);
    CREATE INDEX IF NOT EXISTS by_use ON blocks (used);
    CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
"""


class DiskCache:
    """Blocks in files, with an index that a loader's processes and threads share."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._blocks = folder / "blocks"
        self._blocks.mkdir(exist_ok=True)
        self._limit = limit
        self._thread_lock = threading.Lock()
        self._process_lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        self._index = sqlite3.connect(folder / "index", check_same_thread=False)
        with self._locked():
            self._index.executescript(_SCHEMA)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        # SQLite's own lock is polled, with sleeps of milliseconds.
        with self._thread_lock:
            fcntl.flock(self._process_lock, fcntl.LOCK_EX)
            try:
                with self._index:
                    yield
            finally:
                fcntl.flock(self._process_lock, fcntl.LOCK_UN)

    def get(self, name: str) -> bytes | None:
        with contextlib.ExitStack() as stack:
            with self._locked():
                touch = "UPDATE blocks SET used = ? WHERE name = ?"
                if not self._index.execute(touch, (time.monotonic_ns(), name)).rowcount:
                    return None
                file = stack.enter_context(open(self._blocks / name, "rb"))
            return file.read()  # This needs no lock, since an open file outlives its eviction.

    def put(self, name: str, data: bytes) -> None:
        if len(data) > self._limit:
            return
        execute = self._index.execute
        with self._locked():
            if execute("SELECT 1 FROM blocks WHERE name = ?", (name,)).fetchone():
                return
            total = execute("SELECT size FROM total").fetchone()[0] + len(data)
            while total > self._limit:
                oldest, size = execute("SELECT name, size FROM blocks ORDER BY used").fetchone()
                (self._blocks / oldest).unlink()
                execute("DELETE FROM blocks WHERE name = ?", (oldest,))
                total -= size
            (self._blocks / name).write_bytes(data)
            execute("INSERT INTO blocks VALUES (?, ?, ?)", (name, len(data), time.monotonic_ns()))
            execute("UPDATE total SET size = ?", (total,))

    def close(self) -> None:
        self._index.close()
        os.close(self._process_lock)


class CachedClient(Client):
    """Wraps a client in a `DiskCache` that is new for each round."""

    cache = "fresh"
    _scratch: Scratch | None = None

    def __init__(self, inner: Client) -> None:
        super().__init__(inner.location)
        self._inner = inner
        self.paths = inner.paths
        self._limit = inner.paths.cache_size or DEFAULT_SIZE

    def start(self) -> None:
        self._inner.start()
        try:
            self._disk = Disk.for_caches(self.paths.cache_dir)
            self._scratch = self._disk.scratch("cache")
        except BaseException:
            self._inner.stop()
            raise

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        self._inner.announce(objects)

    def stop(self) -> None:
        if self._scratch:
            self._scratch.remove()
        self._inner.stop()

    def failure(self) -> str | None:
        return self._inner.failure()

    def settings(self) -> dict[str, Any]:
        return self._inner.settings() | {"cache_size": self._limit}

    def connect(self, concurrency: int) -> None:
        assert self._scratch
        self._inner.connect(concurrency)
        with self._on_disk():
            self._cache = DiskCache(self._scratch.path, self._limit)

    def read(self, key: str, start: int, stop: int) -> bytes:
        name = hashlib.sha256(f"{start} {stop} {key}".encode()).hexdigest()[:32]
        with self._on_disk():
            data = self._cache.get(name)
        if data is None:
            data = self._inner.read(key, start, stop)
            with self._on_disk():
                self._cache.put(name, data)
        return data

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[None]:
        """Fail when the disk does, since going on uncached would measure another pipeline."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", None) or error
            bound = f"the disk cache may take {format_size(self._limit)}, by --s3-cache-size"
            raise self._disk.error(f"{cause} ({bound})") from None

    def close(self) -> None:
        self._cache.close()
        self._inner.close()

    def take_traffic(self) -> Traffic | None:
        return self._inner.take_traffic()
