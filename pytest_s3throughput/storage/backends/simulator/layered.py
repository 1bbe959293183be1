"""Lets a script write to the buckets that show its source, while the source stays as it is."""

from __future__ import annotations

import hashlib
import heapq
import os
import shutil
from collections.abc import Iterable, Iterator

from .replies import Bucket, Entry, Segment
from .writable import WritableBucket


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
