"""What the meter shares with a loader's workers: counters, and notes that only the meter takes.

It is a file with no name, so nothing is left behind, and no worker ever waits for a reader.
"""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterator
from enum import IntEnum

from ..runtime.roles import Role

FRAME_ROLE = Role.MEASURES

_HEADER = 4096
_MOST_BYTES = 64 * 2**20


class Slot(IntEnum):
    END = 0
    EPOCH = 1
    """The number of the epoch that began last; 0 while none is open."""
    ACTIVE = 2
    """That of the epoch that last asked for a batch."""
    PROFILING = 3
    """That of the last epoch to want stacks; 0 while none does."""
    STARVED = 4
    """While profiling: whether the loop is waiting for a batch."""
    LOGGED = 5
    BYTES = 6
    NANOSECONDS = 7
    GET = 8
    HEAD = 9
    LIST = 10
    PUT = 11
    POST = 12
    DELETE = 13
    SPARSENESS = 14
    """How many times as long as usual the sampler of stacks pauses; 0 for once."""
    RECEIPTS = 15
    """How many more successful GETs the audit wants a note of."""
    LISTENERS = 16
    """How many audits want to hear of reads between epochs too."""
    CONNECTOR = 17
    """1 once the connector has opened an object, whose requests the tap cannot see."""


class Channel:
    """With a `descriptor`, the far end of another process's."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.owner = os.getpid() if descriptor is None else None
        self.descriptor = _new_file() if descriptor is None else descriptor
        os.set_inheritable(self.descriptor, False)
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.slots = memoryview(mmap.mmap(self.descriptor, _HEADER)).cast("q")
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """The kernel drops the lock of a worker that is killed."""
        with self._lock:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

    def send(self, note: object | None, *amounts: tuple[Slot, int]) -> None:
        """Never raises into the user's code. A note that does not fit is dropped."""
        data = b"" if note is None else pickle.dumps(note)
        with contextlib.suppress(OSError), self._locked():
            for slot, amount in amounts:
                self.slots[slot] += amount
            end, data = self.slots[Slot.END], data and len(data).to_bytes(4, "little") + data
            fits = data and end + len(data) <= _MOST_BYTES
            if fits and os.pwrite(self.descriptor, data, _HEADER + end) == len(data):
                self.slots[Slot.END] += len(data)

    def take(self) -> list[object]:
        with self._locked():
            data = os.pread(self.descriptor, self.slots[Slot.END], _HEADER)
            self.slots[Slot.END] = self.slots[Slot.LOGGED] = 0
            os.ftruncate(self.descriptor, _HEADER)
        notes, at = [], 0
        while at < len(data):
            start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4], "little")
            notes.append(pickle.loads(data[start:at]))
        return notes


def _new_file() -> int:
    try:
        descriptor = os.memfd_create("s3throughput")
    except (AttributeError, OSError):
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.write(descriptor, bytes(_HEADER))
    return descriptor
