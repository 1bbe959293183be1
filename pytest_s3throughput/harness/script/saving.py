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


class SaveWatcher:
    def __init__(self) -> None:
        self._opened_at: dict[str, float] = {}
        self._totals: dict[str | int, int] = {}
        """The size of each file by its path, and the bytes written by each process by its PID."""
        self._looked_at = time.monotonic()

    def look(self, processes: Iterable[psutil.Process]) -> Activity:
        """Call this regularly, since it learns each file's age and growth from earlier calls."""
        now = time.monotonic()
        opened_at = {}
        totals: dict[str | int, int] = {}
        for process in processes:
            with contextlib.suppress(psutil.Error):
                for path, size in _files_being_written(process):
                    opened_at[path] = self._opened_at.get(path, now)
                    totals[path] = size
                if hasattr(process, "io_counters"):  # macOS has none.
                    totals[process.pid] = process.io_counters().write_chars
        much = _SAVING_BYTES_PER_SECOND * (now - self._looked_at)
        growing = {key for key in totals if totals[key] - self._totals.get(key, math.inf) > much}
        self._opened_at = opened_at
        self._totals = totals
        self._looked_at = now
        young = {path for path, since in opened_at.items() if now - since < _LOG_SECONDS}
        return Activity(min(young | (opened_at.keys() & growing), default=None), bool(growing))

    def take_open_files_for_logs(self) -> None:
        self._opened_at = dict.fromkeys(self._opened_at, -math.inf)


def _files_being_written(process: psutil.Process) -> Iterator[tuple[str, int]]:
    """Yield the path and the size of each."""
    for file in process.open_files():
        is_stream = 0 <= file.fd <= _LAST_STANDARD_STREAM
        # Cutting an appended file short loses nothing old. Only Linux tells a file's mode.
        is_replaced = getattr(file, "mode", "w") in ("w", "r+")
        if is_replaced and not is_stream and not file.path.startswith("/dev/"):
            with contextlib.suppress(OSError):
                yield file.path, os.path.getsize(file.path)
