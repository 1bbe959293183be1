"""A folder seen as a bucket: keys in S3's order, and no way out of it."""

from __future__ import annotations

import bisect
import os
import stat
import time
from collections.abc import Iterator

from .replies import Entry, Segment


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
