"""The simulator's buckets: a read-only folder, a writable bucket, and one laid over the other."""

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

from .api import PAGE_SIZE, Bucket, Entry, Segment

_MIN_CACHED_NAMES = 500
"""A smaller folder is quick enough to read again for each page of a listing."""
_MIN_CACHED_AGE_NS = 10**8
"""A folder can change twice within one tick of its timestamp, so a newer one is not cached."""


class Folder:
    """A folder as a read-only bucket. Its keys come in S3's order, and none leads out of it."""

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)
        self._root_with_slash = os.path.join(self._root, "")
        self._listings: dict[str, tuple[int, list[str]]] = {}

    def find(self, key: str) -> tuple[str, os.stat_result] | None:
        """Return the regular file that holds `key`, unless it lies outside the folder."""
        parts = key.split("/")
        if "\0" in key or not _are_plain_names(parts):
            return None
        path = self._root
        try:
            for part in parts:
                path = f"{path}/{part}"
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    path = os.path.realpath(path)
                    if not path.startswith(self._root_with_slash):
                        return None
                    status = os.stat(path)
        except OSError:
            return None
        return (path, status) if stat.S_ISREG(status.st_mode) else None

    def entry(self, key: str) -> Entry | None:
        found = self.find(key)
        if not found:
            return None
        path, status = found
        # It is shaped like a multipart upload's, so that no client takes it for the content's MD5.
        etag = f'"{status.st_mtime_ns & (2**64 - 1):016x}{status.st_size:016x}-1"'
        return Entry(status.st_size, etag, status.st_mtime, [Segment(path, 0, status.st_size)])

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        *folders, stem = prefix.split("/")
        if "\0" in prefix or not _are_plain_names(folders):
            return iter(())
        return self._walk(prefix.removesuffix(stem), stem, after, by_folder)

    def _walk(self, folder: str, stem: str, after: str, by_folder: bool) -> Iterator[str]:
        """Yield the keys after `after`, under those names in `folder` that start with `stem`."""
        names = self._names_in(folder)
        resume_at = after[len(folder) :].partition("/")[0] if after.startswith(folder) else ""
        for position in range(bisect.bisect_left(names, max(stem, resume_at)), len(names)):
            if not names[position].startswith(stem):
                return
            key = folder + names[position]
            if not key.endswith("/"):
                if key > after and self.find(key):
                    yield key
            elif key > after or (after.startswith(key) and not by_folder):
                keys_below = self._walk(key, "", after, by_folder=False)
                if not by_folder:
                    yield from keys_below
                elif next(keys_below, None):  # S3 has no empty folders.
                    yield key

    def _names_in(self, folder: str) -> list[str]:
        """Return a folder's entries in order, with a slash after each that is a folder."""
        path = os.path.join(self._root_with_slash, folder)
        if os.path.join(os.path.realpath(path), "") != path:
            return []  # A link to a folder is not followed, since it could loop or lead outside.
        try:
            changed = os.stat(path).st_mtime_ns
            cached_at, names = self._listings.get(path, (None, []))
            if cached_at == changed:
                return names
            with os.scandir(path) as entries:
                names = sorted(
                    f"{entry.name}/" if entry.is_dir(follow_symlinks=False) else entry.name
                    for entry in entries
                )
        except OSError:
            return []
        if len(names) > _MIN_CACHED_NAMES and time.time_ns() - changed > _MIN_CACHED_AGE_NS:
            self._listings[path] = (changed, names)
        return names


def _are_plain_names(parts: list[str]) -> bool:
    return {"", ".", ".."}.isdisjoint(parts)


_SCHEMA = """
PRAGMA synchronous = OFF;
PRAGMA journal_mode = MEMORY;
CREATE TABLE IF NOT EXISTS objects (key TEXT PRIMARY KEY, entry TEXT);
CREATE TABLE IF NOT EXISTS uploads (id TEXT PRIMARY KEY, key TEXT, began REAL, headers TEXT);
CREATE TABLE IF NOT EXISTS parts (upload TEXT, number INT, entry TEXT, PRIMARY KEY(upload, number));
"""
_LOCK_TIMEOUT_SECONDS = 30
"""Another process holds the index while it checks the checksum of a whole large object."""


class WritableBucket:
    """A bucket that keeps bodies in files, and their index in SQLite.

    All of it is on disk, so that the simulators of several ranks can share it. An object is the
    list of its parts' files, and appears in one transaction.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._index = sqlite3.connect(
            f"{root}/index", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None
        )
        self._index.executescript(_SCHEMA)
        self._unused: list[Segment] = []

    def close(self) -> None:
        self._index.close()

    def new_path(self) -> str:
        return f"{self._root}/{uuid.uuid4().hex}"

    def copy(self, segments: Iterable[Segment]) -> list[Segment]:
        """Return the same bytes in new files, which outlive these."""
        copies = []
        for segment in segments:
            path = self.new_path()
            self._copy_file(segment.path, path)
            copies.append(segment._replace(path=path))
        return copies

    def _copy_file(self, source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:
            shutil.copyfile(source, destination)

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Enclose every change in this. It then deletes the files that the change left unused."""
        self._unused = []
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield
        if self._unused:  # Freeing a gigabyte here would hold up every other request.
            threading.Thread(target=delete_files, args=(self._unused,), daemon=True).start()

    def _execute(self, statement: str, *values: object) -> list[tuple[str, ...]]:
        return self._index.execute(statement, values).fetchall()

    def entry(self, key: str) -> Entry | None:
        return self.written(key)

    def written(self, key: str) -> Entry | None:
        """Return the object only if its files are this bucket's own, and so may be deleted."""
        rows = self._execute("SELECT entry FROM objects WHERE key = ?", key)
        return _parse_entry(rows[0][0]) if rows else None

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        statement = "SELECT key FROM objects WHERE key >= ? AND key > ? ORDER BY key LIMIT ?"
        while rows := self._execute(statement, prefix, after, PAGE_SIZE):
            for (key,) in rows:
                if not key.startswith(prefix):
                    return
                yield key
            (after,) = rows[-1]

    def put(self, key: str, entry: Entry) -> None:
        self.delete(key)
        self._execute("INSERT INTO objects VALUES (?, ?)", key, json.dumps(entry))

    def delete(self, key: str) -> None:
        if old := self.written(key):
            self._unused += old.segments
            self._execute("DELETE FROM objects WHERE key = ?", key)

    def begin_upload(self, key: str, metadata: Mapping[str, str]) -> str:
        upload_id = uuid.uuid4().hex
        row = (upload_id, key, time.time(), json.dumps(metadata))
        self._execute("INSERT INTO uploads VALUES (?, ?, ?, ?)", *row)
        return upload_id

    def upload_metadata(self, key: str, upload_id: str) -> dict[str, str] | None:
        rows = self._execute("SELECT headers FROM uploads WHERE id = ? AND key = ?", upload_id, key)
        return json.loads(rows[0][0]) if rows else None

    def uploads(self) -> list[tuple[str, str, float]]:
        """Return the key, ID and starting time of each unfinished upload."""
        rows = self._execute("SELECT key, id, began FROM uploads ORDER BY key, began")
        return [(key, upload_id, float(began)) for key, upload_id, began in rows]

    def parts(self, upload_id: str) -> dict[int, Entry]:
        statement = "SELECT number, entry FROM parts WHERE upload = ? ORDER BY number"
        rows = self._execute(statement, upload_id)
        return {int(number): _parse_entry(entry) for number, entry in rows}

    def put_part(self, upload_id: str, number: int, entry: Entry) -> None:
        statement = "SELECT entry FROM parts WHERE upload = ? AND number = ?"
        for (replaced,) in self._execute(statement, upload_id, number):
            self._unused += _parse_entry(replaced).segments
        self._execute("REPLACE INTO parts VALUES (?, ?, ?)", upload_id, number, json.dumps(entry))

    def end_upload(self, upload_id: str, kept: Iterable[int] = ()) -> None:
        """Forget an upload. The parts whose numbers are in `kept` now belong to an object."""
        parts = self.parts(upload_id)
        for number in parts.keys() - kept:
            self._unused += parts[number].segments
        self._execute("DELETE FROM parts WHERE upload = ?", upload_id)
        self._execute("DELETE FROM uploads WHERE id = ?", upload_id)


def _parse_entry(text: str) -> Entry:
    entry = Entry(*json.loads(text))
    return entry._replace(segments=[Segment(*fields) for fields in entry.segments])


def delete_files(segments: Iterable[Segment]) -> None:
    for segment in segments:
        with contextlib.suppress(OSError):
            os.unlink(segment.path)


class LayeredBucket(WritableBucket):
    """Lets a script write to a bucket that shows its source, while the source stays as it is.

    Writing or deleting a key hides the source's object of that name.
    """

    def __init__(self, root: str, source: Bucket) -> None:
        super().__init__(root)
        self._source = source
        self._execute("CREATE TABLE IF NOT EXISTS hidden (key TEXT PRIMARY KEY)")

    def _is_hidden(self, key: str) -> bool:
        return bool(self._execute("SELECT 1 FROM hidden WHERE key = ?", key))

    def entry(self, key: str) -> Entry | None:
        return self.written(key) if self._is_hidden(key) else self._source.entry(key)

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        source_keys = self._source.walk(prefix, after, by_folder)
        visible = (key for key in source_keys if not self._is_hidden(key))
        return heapq.merge(visible, super().walk(prefix, after, by_folder))

    def delete(self, key: str) -> None:
        """Hide the key. `put` begins with this too, so a written key is always a hidden one."""
        super().delete(key)
        self._execute("REPLACE INTO hidden VALUES (?)", key)

    def _copy_file(self, source: str, destination: str) -> None:
        shutil.copyfile(source, destination)  # A hard link would change the source's link count.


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
