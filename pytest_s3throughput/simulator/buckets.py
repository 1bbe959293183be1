"""The simulator's buckets: a read-only folder, and a writable bucket that may lie over one."""

from __future__ import annotations

import bisect
import contextlib
import heapq
import json
import os
import shutil
import sqlite3
import stat
import threading
import time
import uuid
from collections.abc import Iterable, Iterator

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
CREATE TABLE IF NOT EXISTS entries (space TEXT, key TEXT, entry TEXT, PRIMARY KEY (space, key));
"""
_LOCK_TIMEOUT_SECONDS = 30
"""Another process holds the index while it checks the checksum of a whole large object."""


OBJECTS = "objects"
UPLOADS = "uploads"


class WritableBucket:
    """A bucket that keeps bodies in files, and their index in SQLite.

    All of it is on disk, so that the simulators of several ranks can share it. An object is the
    list of its parts' files, and appears in one transaction.

    The index has several spaces of keys: `OBJECTS`, `UPLOADS` for the unfinished uploads, and one
    for the parts of each upload, which is named by the upload's ID.

    The objects of `source` show through until their keys are written or deleted. So a script can
    write to the bucket that holds its data, while the data stay as they are.
    """

    def __init__(self, root: str, source: Bucket | None = None) -> None:
        self._root = root
        self._source = source
        self._index = sqlite3.connect(
            f"{root}/index", timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None
        )
        self._index.executescript(_SCHEMA)
        self._unused: set[str] = set()

    def close(self) -> None:
        self._index.close()

    def new_path(self) -> str:
        return f"{self._root}/{uuid.uuid4().hex}"

    def copy(self, segment: Segment) -> Segment:
        """Return the same bytes in a new file, which outlives this one."""
        path = self.new_path()
        if os.path.dirname(segment.path) == self._root:  # A link would change the source's file.
            with contextlib.suppress(OSError):
                os.link(segment.path, path)
        if not os.path.exists(path):
            shutil.copyfile(segment.path, path)
        return segment._replace(path=path)

    def entry(self, key: str) -> Entry | None:
        if self._source and not self._hides(key):
            return self._source.entry(key)
        return self.get(OBJECTS, key)

    def walk(self, prefix: str, after: str, by_folder: bool) -> Iterator[str]:
        source_keys = self._source.walk(prefix, after, by_folder) if self._source else ()
        visible = (key for key in source_keys if not self._hides(key))
        return heapq.merge(visible, self.keys(OBJECTS, prefix, after))

    def _hides(self, key: str) -> bool:
        """Return whether the key has been written or deleted. Deleting leaves an empty row."""
        statement = "SELECT 1 FROM entries WHERE space = ? AND key = ?"
        return bool(self._execute(statement, OBJECTS, key))

    def get(self, space: str, key: str) -> Entry | None:
        """Return an entry whose files are this bucket's own, and never one of the source's."""
        statement = "SELECT entry FROM entries WHERE space = ? AND key = ? AND entry NOT NULL"
        rows = self._execute(statement, space, key)
        if not rows:
            return None
        entry = Entry(*json.loads(rows[0]))
        return entry._replace(segments=[Segment(*fields) for fields in entry.segments])

    def keys(self, space: str, prefix: str = "", after: str = "") -> Iterator[str]:
        """Yield the keys of this bucket's own entries, in order."""
        statement = """SELECT key FROM entries WHERE space = ? AND key >= ? AND key > ?
            AND entry NOT NULL ORDER BY key LIMIT ?"""
        while page := self._execute(statement, space, prefix, after, PAGE_SIZE):
            for key in page:
                if not key.startswith(prefix):
                    return
                yield key
            after = page[-1]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """Enclose every change in this. It then deletes the files that the change left unused."""
        self._unused = set()
        self._index.execute("BEGIN IMMEDIATE")
        with self._index:
            yield
        if self._unused:  # Freeing a gigabyte here would hold up every other request.
            threading.Thread(target=delete_files, args=(self._unused,), daemon=True).start()

    def put(self, space: str, key: str, entry: Entry) -> None:
        """Store an entry. It may take over the files of entries that this transaction deleted."""
        self.delete(space, key)
        self._unused.difference_update(segment.path for segment in entry.segments)
        self._execute("REPLACE INTO entries VALUES (?, ?, ?)", space, key, json.dumps(entry))

    def delete(self, space: str, key: str) -> None:
        if old := self.get(space, key):
            self._unused.update(segment.path for segment in old.segments)
        if self._source and space == OBJECTS:
            self._execute("REPLACE INTO entries VALUES (?, ?, NULL)", space, key)
        else:
            self._execute("DELETE FROM entries WHERE space = ? AND key = ?", space, key)

    def _execute(self, statement: str, *values: object) -> list[str]:
        return [value for (value,) in self._index.execute(statement, values)]


def delete_files(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)
