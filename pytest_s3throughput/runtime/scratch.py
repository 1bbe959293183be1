"""Temporary folders, and the one way to clean up after a process that was killed.

Each folder holds a mark, which its owner keeps locked. The kernel drops the lock however the owner
ends, so `sweep` can tell an abandoned folder from one in use. Every run sweeps. What cannot wait
for the next run, which is a running program or a mount, gets a `Janitor` that sweeps at once.

This file is also the janitor's program, so it imports only the standard library.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import util
from pathlib import Path
from typing import Any

PREFIX = "s3throughput-"
MARK = ".s3throughput-scratch"


class Scratch:
    """A new folder in `parent` or the temporary folder. As a context manager, it gives its path."""

    def __init__(self, purpose: str, parent: str | Path | None = None) -> None:
        if parent:
            os.makedirs(parent, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{purpose}-", dir=parent))
        self.lock: int | None = None
        """A child process that inherits this descriptor keeps the folder alive too."""
        self._owner: int | None = os.getpid()
        try:
            self.lock = os.open(self.path / MARK, os.O_CREAT | os.O_RDWR, 0o600)
            with contextlib.suppress(OSError):  # Where nobody can lock, nobody sweeps either.
                fcntl.flock(self.lock, fcntl.LOCK_EX)
            # This comes last, so that a signed mark is never seen unlocked.
            os.write(self.lock, _signature(self.path))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        if self._owner == os.getpid():
            self._owner = None
            remove_folder(self.path)
            if self.lock is not None:
                os.close(self.lock)
                with contextlib.suppress(OSError):  # NFS keeps a deleted file while it is open.
                    self.path.rmdir()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, object]:
        """Return the state of a copy, which may use the folder but does not own it."""
        return vars(self) | {"lock": None, "_owner": None}


def _signature(folder: Path) -> bytes:
    """Return the mark's content. It has the name, so that a copy that a user made is not ours."""
    return b"temporary folder of pytest-s3throughput: %s\n" % os.fsencode(folder.name)


def abandoned(parent: str | Path) -> list[Path]:
    """Return this user's scratch folders in `parent` whose owners have died."""
    try:
        names = sorted(name for name in os.listdir(parent) if name.startswith(PREFIX))
    except OSError:
        return []
    mounts = _mount_points()
    folders = [Path(os.path.realpath(parent), name) for name in names]
    return [folder for folder in folders if folder not in mounts and _is_abandoned(folder)]


def _is_abandoned(folder: Path) -> bool:
    try:
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            return False
        mark = os.open(folder / MARK, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            is_ours = os.read(mark, 1024) == _signature(folder)
            fcntl.flock(mark, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return is_ours
        finally:
            os.close(mark)
    except OSError:
        return False


# A run may use folders that a later run would not search, such as another TMPDIR. So it lists them
# in a record. The record is itself a scratch folder, in the fixed folder `records`.

_PLACES = "places"


def record_places(places: Iterable[Path], records: Path) -> Scratch:
    """Have later sweeps search these places, if this process dies and leaves the record."""
    record = Scratch("record", records)
    with contextlib.suppress(OSError):  # A full disk is for the writers of data to report.
        (record.path / _PLACES).write_bytes(b"\0".join(map(os.fsencode, places)))
    return record


def _recorded_places(record: Path) -> list[Path]:
    try:
        stored = (record / _PLACES).read_bytes()
    except OSError:
        return []
    return [Path(os.fsdecode(place)) for place in stored.split(b"\0") if place]


def leftovers(*places: str | Path, records: Path | None = None) -> list[Path]:
    """Return the abandoned folders in these places, and in those that dead runs have recorded."""
    searched = set(places)
    if records:
        for record in abandoned(records):
            searched.update(_recorded_places(record))
    return sorted({folder for place in searched for folder in abandoned(place)})


def forget_swept(records: Path) -> None:
    """Remove the records of dead runs that have nothing left."""
    for record in abandoned(records):
        if not leftovers(*_recorded_places(record)):
            remove_folder(record)
    with contextlib.suppress(OSError):  # It is not empty.
        records.rmdir()


def sweep(*places: str | Path, records: Path | None = None) -> bool:
    """Remove what `leftovers` finds, and return whether all of it went."""
    removed = [remove_folder(folder) for folder in leftovers(*places, records=records)]
    if records:
        forget_swept(records)
    return all(removed)


def remove_folder(folder: Path) -> bool:
    """Return whether the folder went. One with a mount in it keeps its mark, for a later sweep."""
    folder = Path(os.path.realpath(folder.parent), folder.name)
    for path, is_folder in _contents(folder, _mount_points(), unlock=True):
        with contextlib.suppress(OSError):
            if is_folder:
                path.rmdir()
            elif path != folder / MARK:
                path.unlink()
    with contextlib.suppress(OSError):
        if os.listdir(folder) == [MARK]:
            (folder / MARK).unlink()
        folder.rmdir()
    return not os.path.lexists(folder)


def size_of(folder: Path) -> int:
    """Return the bytes that `remove_folder` would free."""
    size = 0
    for path, is_folder in _contents(folder, _mount_points()):
        with contextlib.suppress(OSError):
            size += 0 if is_folder else path.lstat().st_size
    return size


def mounts_in(folder: Path) -> list[Path]:
    return sorted(mount for mount in _mount_points() if mount.is_relative_to(folder))


def _contents(folder: Path, mounts: set[Path], unlock: bool = False) -> Iterator[tuple[Path, bool]]:
    """Yield each path, deepest first, and whether it is a folder. Enter no link and no mount."""
    try:
        if folder in mounts or folder.is_symlink():
            return
        if unlock and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            folder.chmod(0o700)  # Tests leave read-only folders in their tmp_path.
        device = folder.lstat().st_dev
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        path = folder / name
        if path in mounts:  # A mount that hangs would block lstat.
            continue
        try:
            status = path.lstat()
        except OSError:
            continue
        if not stat.S_ISDIR(status.st_mode):
            yield path, False
        elif status.st_dev == device:
            yield from _contents(path, mounts, unlock)
            yield path, True


def _mount_points() -> set[Path]:
    """Return Linux's list, which has bind mounts too. Elsewhere, a mount shows by its device."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    escaped = [line.split(b" ")[4] for line in lines]
    plain = [re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), name) for name in escaped]
    return {Path(os.fsdecode(name)) for name in plain}


_GROUP = "group"
"""The file in which the janitor finds the process group of the program."""
_POLL_SECONDS = 0.1
"""The janitor is done before a person can start the next run, and costs no CPU until then."""
_SECONDS_TO_UNMOUNT = 5.0
"""A file system may end a small upload in this time, and one that hangs delays little."""
_SECONDS_TO_DIE = 2.0
"""Killed processes are gone well within this. The wait is bounded because zombies look alive."""


class Janitor:
    """Runs a program that has a scratch folder, and lets neither outlive this process.

    A small process watches this one. If this one dies, it kills the program with all its children,
    unmounts, removes the folder, and sweeps the folder's parent and the recorded places.

    Args:
        scratch: the folder, which now belongs to the janitor.
        mount: where the program mounts a file system, if it does.
        records: the folder that was given to `record_places`.
    """

    def __init__(
        self, scratch: Scratch, mount: Path | None = None, records: Path | None = None
    ) -> None:
        self._scratch = scratch
        self._mount = mount
        self._program: subprocess.Popen[bytes] | None = None
        paths = [os.path.abspath(path) if path else "" for path in (scratch.path, mount, records)]
        self._watcher = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", __file__, str(os.getpid()), *paths],
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
            # With the lock, no other run sweeps the folder before the program has ended.
            pass_fds=[] if scratch.lock is None else [scratch.lock],
        )
        self.pid = self._watcher.pid

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        """Start the program in a process group of its own. The options are those of `Popen`."""
        with open(self._scratch.path / _GROUP, "wb", buffering=0) as note:

            def enter_own_group() -> None:
                # It gets a session of its own only if the options ask, since that has another share
                # of the cores than ours, under Linux's autogroups.
                if not options.get("start_new_session"):
                    os.setpgrp()
                # The child writes the note, so that the program never runs without one.
                with contextlib.suppress(OSError):
                    note.write(b"%d" % os.getpid())

            self._program = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, preexec_fn=enter_own_group, **options
            )
        return self._program

    def stop(self, seconds: float = _SECONDS_TO_UNMOUNT) -> None:
        """Give the program this long to end on SIGTERM, then kill its group, and unmount."""
        program = self._program
        if not program:
            return
        try:
            if seconds:
                program.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    program.wait(seconds)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(program.pid, signal.SIGKILL)
            program.wait()
            self._program = None
            with contextlib.suppress(OSError):
                (self._scratch.path / _GROUP).unlink()
            if self._mount:
                _unmount(self._mount)

    def close(self) -> None:
        """Stop the program, remove the folder, and end the process that watches."""
        self.stop()
        self._scratch.remove()
        self._watcher.kill()
        self._watcher.wait()


def _unmount(mount: str | Path) -> None:
    for command in (["fusermount3", "-uz"], ["fusermount", "-uz"], ["umount", "-l"]):
        if shutil.which(command[0]):
            subprocess.run([*command, mount], capture_output=True, check=False)
            return


def _signal_and_wait(group: int, number: signal.Signals, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):  # The group is gone.
        os.killpg(group, number)
        while time.monotonic() < deadline:
            os.killpg(group, 0)
            time.sleep(_POLL_SECONDS)


def _clean_up_after(owner: int, folder: Path, mount: str, records: str) -> None:
    """Wait for the owner to die, and clean up. This is the janitor's process."""
    while os.getppid() == owner:
        time.sleep(_POLL_SECONDS)
    with contextlib.suppress(OSError, ValueError):  # No program is running.
        group = int((folder / _GROUP).read_text())
        if mount:  # A file system gets the chance to end its uploads.
            _signal_and_wait(group, signal.SIGTERM, _SECONDS_TO_UNMOUNT)
        _signal_and_wait(group, signal.SIGKILL, _SECONDS_TO_DIE)
    if mount:
        _unmount(mount)
    # A process outside the group, such as git, may write there for a moment longer.
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while not remove_folder(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    sweep(folder.parent, records=Path(records) if records else None)


# multiprocessing's sockets need a home, and their paths may be only about 100 bytes long.

_LONGEST_PATH = 103
"""This is macOS's limit. Linux allows 107."""
_SOCKET = "/listener-12345678"
_FOLDERS = f"/{PREFIX}mp-12345678/pymp-12345678"
_SHORT_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_AFTER_MULTIPROCESSING = -101
"""multiprocessing removes its own folder at the exit priority -100."""


@functools.cache
def settle_sockets() -> Path:
    """Move the sockets into a scratch folder with a short path, and return the folder's parent.

    multiprocessing chooses its folder once, and hands it down to every worker.
    """
    scratch = _short_scratch()
    usual = tempfile.tempdir
    util.Finalize(None, scratch.remove, exitpriority=_AFTER_MULTIPROCESSING)
    tempfile.tempdir = str(scratch.path)
    try:
        util.get_temp_dir()
    finally:
        tempfile.tempdir = usual
    return scratch.path.parent


def _short_scratch() -> Scratch:
    usual = tempfile.gettempdir()
    if len(os.fsencode(usual + _FOLDERS + _SOCKET)) <= _LONGEST_PATH:
        return Scratch("mp")
    for place in filter(os.path.isdir, _SHORT_PLACES):
        with contextlib.suppress(OSError):
            return Scratch("mp", place)
    raise OSError(errno.ENAMETOOLONG, "its path is too long for the workers' sockets", usual)


if __name__ == "__main__":
    _clean_up_after(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4])
