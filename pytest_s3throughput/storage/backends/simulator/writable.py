"""A bucket that takes writes: bodies in files, and their index in SQLite.

All of it is on disk, so that the simulators of several ranks can share one. An object is the list
of its parts' files, and appears in one transaction.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sqlite3
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

from .replies import Entry, Segment

_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = MEMORY;
CREATE TABLE IF NOT EXISTS objects (key TEXT PRIMARY KEY, entry TEXT);
CREATE TABLE IF NOT EXISTS uploads (id TEXT PRIMARY KEY, key TEXT, began REAL, headers TEXT);
CREATE TABLE IF NOT EXISTS parts (upload TEXT, number INT, entry TEXT, PRIMARY KEY(upload, number));
"""
_PAGE = 1000


class WritableBucket:
    def __init__(self, root: str) -> None:
        self._root = root
        self._index = sqlite3.connect(f"{root}/index", timeout=30, isolation_level=None)
        self._index.executescript(_SCHEMA)
        self._unused: list[Segment] = []

    def close(self) -> None:
        self._index.close()

    def new_path(self) -> str:
        return f"{self._root}/{uuid.uuid4().hex}"

    def shared(self, segments: Iterable[Segment]) -> list[Segment]:
        """The same bytes, under names that outlive these."""
        copies = []
        for one in segments:
            copies.append(one._replace(path=self.new_path()))
            try:
                os.link(one.path, copies[-1].path)
            except OSError:
                shutil.copyfile(one.path, copies[-1].path)
        return copies

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Every change needs one."""
        self._unused = []
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield
        if self._unused:  # freeing a gigabyte would hold every other request up
            threading.Thread(target=discard, args=(self._unused,), daemon=True).start()

    def _rows(self, statement: str, *values: object) -> list[tuple[str, ...]]:
        return self._index.execute(statement, values).fetchall()

    def entry(self, key: str) -> Entry | None:
        return self.written(key)

    def written(self, key: str) -> Entry | None:
        """Return the object only if its files are this bucket's own, and so may be deleted."""
        rows = self._rows("SELECT entry FROM objects WHERE key = ?", key)
        return _entry(rows[0][0]) if rows else None

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        page = "SELECT key FROM objects WHERE key >= ? AND key > ? ORDER BY key LIMIT ?"
        while rows := self._rows(page, prefix, after, _PAGE):
            for (after,) in rows:
                if not after.startswith(prefix):
                    return
                yield after

    def put(self, key: str, entry: Entry) -> None:
        self.delete(key)
        self._rows("INSERT INTO objects VALUES (?, ?)", key, json.dumps(entry))

    def delete(self, key: str) -> None:
        if old := self.written(key):
            self._unused += old.segments
            self._rows("DELETE FROM objects WHERE key = ?", key)

    def begin_upload(self, key: str, headers: Mapping[str, str]) -> str:
        row = uuid.uuid4().hex, key, time.time(), json.dumps(headers)
        self._rows("INSERT INTO uploads VALUES (?, ?, ?, ?)", *row)
        return row[0]

    def upload(self, key: str, upload: str) -> dict[str, str] | None:
        """The headers that it began with."""
        rows = self._rows("SELECT headers FROM uploads WHERE id = ? AND key = ?", upload, key)
        return json.loads(rows[0][0]) if rows else None

    def uploads(self) -> list[tuple[str, str, float]]:
        """The key, ID and start of each."""
        rows = self._rows("SELECT key, id, began FROM uploads ORDER BY key, began")
        return [(key, upload, float(began)) for key, upload, began in rows]

    def parts(self, upload: str) -> dict[int, Entry]:
        rows = self._rows("SELECT number, entry FROM parts WHERE upload = ? ORDER BY 1", upload)
        return {int(number): _entry(entry) for number, entry in rows}

    def put_part(self, upload: str, number: int, entry: Entry) -> None:
        place = "FROM parts WHERE upload = ? AND number = ?"
        for (old,) in self._rows(f"SELECT entry {place}", upload, number):
            self._unused += _entry(old).segments
        self._rows("REPLACE INTO parts VALUES (?, ?, ?)", upload, number, json.dumps(entry))

    def end_upload(self, upload: str, kept: Iterable[int] = ()) -> None:
        """`kept` are the parts that an object now has."""
        parts = self.parts(upload)
        for number in parts.keys() - kept:
            self._unused += parts[number].segments
        self._rows("DELETE FROM parts WHERE upload = ?", upload)
        self._rows("DELETE FROM uploads WHERE id = ?", upload)


def _entry(stored: str) -> Entry:
    entry = Entry(*json.loads(stored))
    return entry._replace(segments=[Segment(*one) for one in entry.segments])


def discard(segments: Iterable[Segment]) -> None:
    for one in segments:
        with contextlib.suppress(OSError):
            os.unlink(one.path)
