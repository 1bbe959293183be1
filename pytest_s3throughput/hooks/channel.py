"""What the meter shares with a loader's workers: counters, and notes that only the meter takes.

It is a file with no name, so nothing is left behind, and no worker ever waits for a reader.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable
from enum import IntEnum, auto

from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES

_HEADER = 4096
"""The slots fill the first page, and the notes follow."""
_MOST_BYTES = 64 * 2**20
"""The file is in memory, which must not grow without bound while nobody takes the notes."""


class Slot(IntEnum):
    """A number that all processes share."""

    END = auto()
    """Where the notes end."""
    EPOCH = auto()
    """The number of the epoch that began last; 0 while none is open."""
    ACTIVE = auto()
    """The number of the epoch that last asked for a batch."""
    PROFILING = auto()
    """The number of the last epoch to want stacks; 0 while none does."""
    STARVED = auto()
    """While profiling: whether the loop is waiting for a batch."""
    LOGGED = auto()
    """The requests since the notes were last taken. The next slots total the requests too."""
    BYTES = auto()
    NANOSECONDS = auto()
    GET = auto()
    HEAD = auto()
    LIST = auto()
    PUT = auto()
    POST = auto()
    DELETE = auto()
    SPARSENESS = auto()
    """How many times as long as usual the sampler of stacks pauses; 0 for once."""
    RECEIPTS = auto()
    """How many more successful GETs the audit wants a note of."""
    LISTENERS = auto()
    """How many audits want to hear of reads between epochs too."""
    CONNECTOR = auto()
    """1 once the connector has opened an object, whose requests the tap cannot see."""
    EXHAUSTED = auto()
    """How many times a worker has come to the end of an iterable dataset."""
    PROFILED_BEFORE = auto()
    """The seconds of earlier epochs that belong to the same profile."""


class Channel:
    """A new channel, or with a `descriptor` a worker's end of another process's channel."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.owner = os.getpid() if descriptor is None else None
        self.descriptor = _new_file() if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.slots = memoryview(mmap.mmap(self.descriptor, _HEADER)).cast("q")
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    def send(self, note: object | None, *amounts: tuple[Slot, int]) -> None:
        """Add the amounts to their slots, and append the note if it fits. This never raises."""
        self.send_all([] if note is None else [note], *amounts)

    def send_all(self, notes: Iterable[object], *amounts: tuple[Slot, int]) -> None:
        """Like `send`, with any number of notes in one write."""
        data = b"".join(map(pickle.dumps, notes))
        with contextlib.suppress(OSError), self._lock:
            # The kernel drops this lock if its worker is killed.
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                for slot, amount in amounts:
                    self.slots[slot] += amount
                if data:
                    self._append(data)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def _append(self, record: bytes) -> None:
        end = self.slots[Slot.END]
        if end + len(record) <= _MOST_BYTES:
            written = os.pwrite(self.descriptor, record, _HEADER + end)
            if written == len(record):
                self.slots[Slot.END] += written

    def take(self) -> list[object]:
        """Return the notes that have come, and forget them."""
        with self._lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                data = os.pread(self.descriptor, self.slots[Slot.END], _HEADER)
                self.slots[Slot.END] = 0
                self.slots[Slot.LOGGED] = 0
                os.ftruncate(self.descriptor, _HEADER)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)
        pickles = io.BytesIO(data)
        notes = []
        while pickles.tell() < len(data):
            notes.append(pickle.load(pickles))
        return notes


def _new_file() -> int:
    try:
        descriptor = os.memfd_create("s3throughput")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.write(descriptor, bytes(_HEADER))
    return descriptor
