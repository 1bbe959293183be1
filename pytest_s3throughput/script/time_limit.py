"""Ends a script when its --seconds are up, but never in the middle of a save.

A `Stopper` in each of the script's processes does that between two batches. The command's
`TimeLimit` ends a script that reaches no batch, and lets none exit while another is saving.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import util
from typing import NamedTuple

import psutil

from ..results.units import format_seconds
from .records import Event, Folder, State

# The script's part.

_SECONDS_TO_REACT = 10.0
"""A script that catches Ctrl-C may want a few more batches before it saves and leaves."""


class Stopper:
    """Each process that runs a loop makes a stopper when its first loop begins."""

    def __init__(self, folder: Folder, seconds: float, has_other_ranks: bool) -> None:
        self._folder = folder
        self._has_other_ranks = has_other_ranks
        self._deadline = folder.agree("deadline", time.monotonic() + seconds)
        self._batches: Counter[str] = Counter()
        self._is_stopping = False
        self._interrupted_at: float | None = None

    def is_due(self, loader: str) -> bool:
        """Count a request for a batch of that loader, and return whether to stop instead."""
        self._batches[loader] += 1
        if time.monotonic() < self._deadline:
            return False
        if not self._has_other_ranks:
            return True
        # Another rank may have begun this step, and would wait for us in it for ever.
        last = self._folder.agree(f"last-batch-{loader}", self._batches[loader] + 1)
        return self._batches[loader] >= last

    def stop(self) -> None:
        """Do what Ctrl-C would. If the script goes on asking for batches, make it exit."""
        if not self._is_stopping:
            self._is_stopping = True
            self._folder.mark(State.STOPPED)
            util.Finalize(None, self._wait_for_leave, exitpriority=50)
        if threading.current_thread() is not threading.main_thread():
            self._stop_main_thread()
        elif self._interrupted_at is None:
            self._interrupted_at = time.monotonic()
            self._folder.mark(State.INTERRUPTED)
            if not callable(signal.getsignal(signal.SIGINT)):
                raise KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)  # The script's own handler runs before this returns.
        elif time.monotonic() - self._interrupted_at > _SECONDS_TO_REACT:
            raise SystemExit(0)

    def _stop_main_thread(self) -> None:
        """Hold this thread's batches back until the command has given the main thread its Ctrl-C.

        An exception in a thread that prefetches would look like the end of an epoch to the main
        one, which would go on to save a model that it has not trained.
        """
        self._folder.mark(State.HELD)
        self._folder.wait_for(Event.SIGNALLED)
        if not threading.main_thread().is_alive():
            raise SystemExit(0)

    def _wait_for_leave(self) -> None:
        """Delay the exit, which would end a background save and make torchrun kill other ranks."""
        self._folder.mark(State.LEAVING)
        self._folder.wait_for(Event.LEAVE)


# Whether any of a script's processes is saving something, by the kernel's accounts.

_LOG_SECONDS = 30.0
"""A file that has been open for longer is a log, unless it is growing quickly."""
_SAVING_BYTES_PER_SECOND = 1e6
"""This is far more than any log takes, and far less than a disk or an upload does."""
_LAST_STANDARD_STREAM = 2
"""This is the descriptor of standard error."""


class Activity(NamedTuple):
    file: str | None
    """A file that is being saved, if there is any."""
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
        """Return what the processes are writing.

        Call this regularly, since it learns each file's age and growth from earlier calls.
        """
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


# The command's part.

# Importing a framework can take half a minute, and a script that hangs must still end soon.
_SHORTEST_WAIT = 30.0
_LONGEST_WAIT = 300.0
_WAIT_PER_SECOND = 5
"""A script that is worth measuring for longer is likely to take longer to reach a batch."""
_SECONDS_TO_EXIT = 60.0
"""How long an interrupted script may show no sign of saving before it is taken to hang."""
_SECONDS_TO_DRAIN = 2.0
"""In this time, a script uses up the few batches that its thread had prefetched."""
_SECONDS_TO_PAUSE = 10.0
"""A process that we may not signal, or that hangs on a mount, never pauses."""
_SECONDS_BETWEEN_LOOKS = 1.0
"""Listing the open files of every process takes some milliseconds."""


class TimeLimit:
    def __init__(
        self, folder: Folder, seconds: float, pid: int, say: Callable[[str], None]
    ) -> None:
        self._folder = folder
        self._pid = pid
        self._say = say
        self._patience = min(max(_WAIT_PER_SECOND * seconds, _SHORTEST_WAIT), _LONGEST_WAIT)
        self._started = time.monotonic()
        self._next_look_at = self._started
        self._next_signal_at = self._started + seconds + self._patience
        self._signals = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # The script inherits that.
            self._signals.remove(signal.SIGINT)
        self._saves = SaveWatcher()
        self._has_seen_loop = False
        self._is_interrupted = False
        self._has_announced_wait = False
        self._reason_for_signal: str | None = None

    @property
    def outcome(self) -> str | None:
        """Say why the script was stopped, or return None if it ended by itself."""
        if self._folder.pids(State.STOPPED):
            return "the script was stopped between two batches, since its --seconds were up"
        return self._reason_for_signal

    def poll(self) -> None:
        self._follow_loops()
        now = time.monotonic()
        is_signal_due = now >= self._next_signal_at
        if now < self._next_look_at and not is_signal_due:
            return
        self._next_look_at = now + _SECONDS_BETWEEN_LOOKS
        family = self._family()
        # While it is paused, it cannot begin a save between our look and our signal.
        with _paused(family if is_signal_due else []):
            activity = self._saves.look(family)
            # Only a file is harmed by Ctrl-C. An upload that follows it must be let finish too.
            is_saving = bool(activity.file) or (self._is_interrupted and activity.is_sending)
            if is_signal_due and not is_saving:
                self._send_signal(family)
        if is_saving and self._is_interrupted:
            self._next_signal_at = now + _SECONDS_TO_EXIT
        leaving = self._folder.pids(State.LEAVING)
        looping = self._folder.pids(State.MEASURING) & {process.pid for process in family}
        # A process that waits for us may itself be what another one waits for.
        if leaving and (looping <= leaving or self._reason_for_signal) and not is_saving:
            self._folder.mark(Event.LEAVE)
        if activity.file and (is_signal_due or leaving) and not self._has_announced_wait:
            self._has_announced_wait = True
            self._say(f"s3throughput: the time is up, but {activity.file} is still being written")

    def _follow_loops(self) -> None:
        if not self._has_seen_loop and (deadline := self._folder.agreed("deadline")):
            self._has_seen_loop = True
            self._next_signal_at = deadline + self._patience
            self._saves.look(self._family())
            self._saves.take_open_files_for_logs()
        if not self._is_interrupted and self._folder.pids(State.INTERRUPTED):
            self._is_interrupted = True
            self._signals = [signal.SIGTERM]  # A second Ctrl-C would cut its handler short.
            self._folder.mark(Event.SIGNALLED)
            self._next_signal_at = time.monotonic() + _SECONDS_TO_EXIT
        if not self._is_interrupted and self._folder.pids(State.HELD):
            self._next_signal_at = min(self._next_signal_at, time.monotonic() + _SECONDS_TO_DRAIN)

    def _send_signal(self, family: list[psutil.Process]) -> None:
        number = self._signals.pop(0) if self._signals else signal.SIGKILL
        if self._is_interrupted:
            self._say(f"s3throughput: the script neither ends nor saves, so it gets {number.name}")
        else:
            self._reason_for_signal = f"the script was stopped, since {self._what_is_missing()}"
        self._is_interrupted = True
        self._next_signal_at = time.monotonic() + _SECONDS_TO_EXIT
        if number == signal.SIGINT:  # A launcher passes it on to the groups that it has made.
            for process in filter(_is_in_our_group, family):
                _interrupt_main_thread(process.pid)
        else:
            _signal_all(family, number)
        self._folder.mark(Event.SIGNALLED)

    def _what_is_missing(self) -> str:
        if self._has_seen_loop:
            waited = format_seconds(self._patience)
            return f"its --seconds were up, and it then asked for no batch in {waited}"
        waited = format_seconds(time.monotonic() - self._started)
        return (
            f"no loop over a DataLoader began in {waited}. If it needs longer to set up, raise "
            "--seconds"
        )

    def _family(self) -> list[psutil.Process]:
        """Return the command's processes that still run, each before its children."""
        family = []
        with contextlib.suppress(psutil.Error):
            command = psutil.Process(self._pid)
            family = [command, *command.children(recursive=True)]
        return list(filter(is_running, family))


def _status(process: psutil.Process) -> str:
    try:
        return process.status()
    except psutil.Error:
        return psutil.STATUS_ZOMBIE


def is_running(process: psutil.Process) -> bool:
    return _status(process) != psutil.STATUS_ZOMBIE


def _is_in_our_group(process: psutil.Process) -> bool:
    try:
        return os.getpgid(process.pid) == os.getpgrp()
    except OSError:
        return False


def _interrupt_main_thread(pid: int) -> None:
    """Send SIGINT to a process's main thread, which would sleep on if another thread took it."""
    with contextlib.suppress(ProcessLookupError):
        if send_to_thread := getattr(ctypes.CDLL(None), "tgkill", None):
            send_to_thread(pid, pid, int(signal.SIGINT))
        else:
            os.kill(pid, signal.SIGINT)


@contextlib.contextmanager
def _paused(processes: list[psutil.Process]) -> Iterator[None]:
    _signal_all(processes, signal.SIGSTOP)
    try:
        # A process first ends its system call, which may be the one that opens a file.
        deadline = time.monotonic() + _SECONDS_TO_PAUSE
        still = {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}
        while set(map(_status, processes)) - still and time.monotonic() < deadline:
            time.sleep(0.001)
        yield
    finally:
        _signal_all(processes[::-1], signal.SIGCONT)


def _signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
