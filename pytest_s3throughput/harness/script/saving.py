"""Tells from the kernel's accounts whether any of a script's processes is saving something."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import psutil

_LOG_SECONDS = 30.0
"""A file that has been open for longer is a log, unless it is growing quickly."""
_SAVING_BYTES_PER_SECOND = 1e6
"""Far more than any log takes, and far less than a disk or an upload does."""
_LAST_STANDARD_STREAM = 2


class Activity(NamedTuple):
    file: str | None
    """One that is being saved."""
    is_sending: bool
    """Whether much is written to anything at all. That may be an upload, or only a pipe."""


class _OpenFile(NamedTuple):
    size: int
    modified: int
    is_write_only: bool
    opened_at: float

    def is_rewrite_of(self, earlier: _OpenFile) -> bool:
        """Return whether it was opened anew. A log only grows, and a database is also read."""
        is_touched = self.is_write_only and self.modified != earlier.modified
        return self.size < earlier.size or (self.size == earlier.size and is_touched)


class SaveWatcher:
    def __init__(self) -> None:
        self._files: dict[str, _OpenFile] = {}
        self._bytes_written: dict[int, int] = {}
        self._looked_at = time.monotonic()

    def look(self, processes: Iterable[psutil.Process]) -> Activity:
        """Call this regularly, since it learns each file's age and growth from earlier calls."""
        now = time.monotonic()
        much = _SAVING_BYTES_PER_SECOND * (now - self._looked_at)
        files: dict[str, _OpenFile] = {}
        bytes_written = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                files.update(_files_being_written(process, now))
                if hasattr(process, "io_counters"):  # macOS has none.
                    bytes_written[process.pid] = process.io_counters().write_chars
        saved = None
        for path, file in files.items():
            earlier = self._files.get(path, file)
            if not file.is_rewrite_of(earlier):
                files[path] = file._replace(opened_at=earlier.opened_at)
            if now - files[path].opened_at < _LOG_SECONDS or file.size - earlier.size > much:
                saved = path
        is_sending = any(
            total - self._bytes_written.get(pid, total) > much
            for pid, total in bytes_written.items()
        )
        self._files = files
        self._bytes_written = bytes_written
        self._looked_at = now
        return Activity(saved, is_sending)

    def take_open_files_for_logs(self) -> None:
        for path, file in self._files.items():
            self._files[path] = file._replace(opened_at=-math.inf)


def _files_being_written(process: psutil.Process, now: float) -> Iterator[tuple[str, _OpenFile]]:
    for file in process.open_files():
        is_stream = 0 <= file.fd <= _LAST_STANDARD_STREAM
        mode = getattr(file, "mode", "r+")  # Only Linux tells it.
        # Cutting an appended file short loses nothing old.
        if mode in ("w", "r+") and not is_stream and not file.path.startswith("/dev/"):
            with contextlib.suppress(OSError):
                status = os.stat(file.path)
                yield file.path, _OpenFile(status.st_size, status.st_mtime_ns, mode == "w", now)
