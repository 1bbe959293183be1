"""A folder seen as a bucket: keys in S3's order, and no way out of it."""

from __future__ import annotations

import bisect
import contextlib
import hashlib
import heapq
import json
import os
import shutil
import sqlite3
import stat
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping

from .api import Bucket, Entry, Segment


class Folder:
    def __init__(self, root: str) -> None:
        self.root = os.path.realpath(root)
        self._inside = os.path.join(self.root, "")
        self._listings: dict[str, tuple[int, list[str]]] = {}

    def find(self, key: str) -> tuple[str, os.stat_result] | None:
        """The regular file that holds `key`, unless it lies outside the folder."""
        parts = key.split("/")
        if "\0" in key or any(part in ("", ".", "..") for part in parts):
            return None
        path = self.root
        try:
            for part in parts:
                path = f"{path}/{part}"
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    path = os.path.realpath(path)
                    if not path.startswith(self._inside):
                        return None
                    status = os.stat(path)
        except OSError:
            return None
        return (path, status) if stat.S_ISREG(status.st_mode) else None

    def entry(self, key: str) -> Entry | None:
        if not (found := self.find(key)):
            return None
        path, status = found
        # Shaped like a multipart upload's, so that no client takes it for the MD5 of the content.
        etag = f'"{status.st_mtime_ns & (2**64 - 1):016x}{status.st_size:016x}-1"'
        return Entry(status.st_size, etag, status.st_mtime, [Segment(path, 0, status.st_size)])

    def walk(self, prefix: str = "", after: str = "", by_folder: bool = False) -> Iterator[str]:
        """Keys in order. With `by_folder`, a folder that holds keys stands for all of them."""
        folder = prefix[: prefix.rfind("/") + 1]
        if "\0" in prefix or any(part in ("", ".", "..") for part in folder.split("/")[:-1]):
            return iter(())
        return self._walk(folder, prefix[len(folder) :], after, by_folder)

    def _walk(self, folder: str, stem: str, after: str, by_folder: bool) -> Iterator[str]:
        names = self._names(folder)
        resume = after[len(folder) :].partition("/")[0] if after.startswith(folder) else ""
        for position in range(bisect.bisect_left(names, max(stem, resume)), len(names)):
            if not names[position].startswith(stem):
                return
            key = folder + names[position]
            if not key.endswith("/"):
                if key > after and self.find(key):
                    yield key
            elif key > after or (after.startswith(key) and not by_folder):
                below = self._walk(key, "", after, False)
                if not by_folder:
                    yield from below
                elif next(below, None):
                    yield key

    def _names(self, folder: str) -> list[str]:
        """Sorted entries, with a slash after each folder. Large ones are kept for the next page."""
        path = os.path.join(self._inside, folder)
        if os.path.join(os.path.realpath(path), "") != path:
            return []  # links to folders are not followed: they could loop, or lead outside
        try:
            changed = os.stat(path).st_mtime_ns
            if path in self._listings and self._listings[path][0] == changed:
                return self._listings[path][1]
            with os.scandir(path) as entries:
                names = sorted(e.name + "/" * e.is_dir(follow_symlinks=False) for e in entries)
        except OSError:
            return []
        # A folder can change twice within one tick of its timestamp.
        if len(names) > 500 and time.time_ns() - changed > 10**8:
            self._listings[path] = (changed, names)
        return names


# A bucket that takes writes: bodies in files, and their index in SQLite.
#
# All of it is on disk, so that the simulators of several ranks can share one. An object is the list
# of its parts' files, and appears in one transaction.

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


# Lets a script write to the buckets that show its source, while the source stays as it is.


class LayeredBucket(WritableBucket):
    """What was written, over a read-only bucket. Deleting an object of that one only hides it."""

    def __init__(self, root: str, source: Bucket) -> None:
        super().__init__(root)
        self._source = source
        self._rows("CREATE TABLE IF NOT EXISTS hidden (key TEXT PRIMARY KEY)")

    def _is_hidden(self, key: str) -> bool:
        return bool(self._rows("SELECT 1 FROM hidden WHERE key = ?", key))

    def entry(self, key: str) -> Entry | None:
        return self.written(key) if self._is_hidden(key) else self._source.entry(key)

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        below = self._source.walk(prefix, after, by_folder)
        visible = (key for key in below if not self._is_hidden(key))
        return heapq.merge(visible, super().walk(prefix, after, by_folder))

    def delete(self, key: str) -> None:
        """Each write begins with this too, so a written key is always a hidden one."""
        super().delete(key)
        self._rows("REPLACE INTO hidden VALUES (?)", key)

    def shared(self, segments: Iterable[Segment]) -> list[Segment]:
        """Copy the files, since even a hard link would change the source's own."""
        return [
            segment._replace(path=shutil.copyfile(segment.path, self.new_path()))
            for segment in segments
        ]


class Layers:
    """A layer for each bucket that has been written to. All of a simulator's processes see them."""

    def __init__(self, folder: str, source: Bucket) -> None:
        self._folder = folder
        self._source = source
        self._opened: dict[str, LayeredBucket] = {}

    def find(self, bucket: str, create: bool) -> LayeredBucket | None:
        if bucket not in self._opened:
            root = os.path.join(self._folder, hashlib.sha256(bucket.encode()).hexdigest())
            if create:
                os.makedirs(root, exist_ok=True)
            if os.path.isdir(root):
                self._opened[bucket] = LayeredBucket(root, self._source)
        return self._opened.get(bucket)
