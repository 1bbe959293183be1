"""Temporary folders that can be told from anyone else's, and removed once their owner has died.

Each holds a mark, which its owner keeps locked. The kernel drops the lock however the owner ends.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import re
import stat
import tempfile
from collections.abc import Iterator
from multiprocessing import util
from pathlib import Path

PREFIX = "s3throughput-"
MARK = ".s3throughput-scratch"


class Scratch:
    """Made at once, in `parent` or the temporary folder. As a context manager, gives its path."""

    def __init__(self, purpose: str, parent: str | Path | None = None) -> None:
        if parent:
            os.makedirs(parent, exist_ok=True)
        self.path = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{purpose}-", dir=parent))
        self.lock: int | None = None
        """A child process that inherits this descriptor keeps the folder alive too."""
        self._owner: int | None = os.getpid()
        try:
            self.lock = os.open(self.path / MARK, os.O_CREAT | os.O_RDWR, 0o600)
            with contextlib.suppress(OSError):  # where nobody can lock, nobody sweeps either
                fcntl.flock(self.lock, fcntl.LOCK_EX)
            os.write(self.lock, _signature(self.path))  # last, so that it is never seen unlocked
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        if self._owner == os.getpid():
            self._owner = None
            remove_folder(self.path)
            if self.lock is not None:
                os.close(self.lock)
                with contextlib.suppress(OSError):  # NFS keeps a deleted file while it is open
                    self.path.rmdir()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()

    def __getstate__(self) -> dict[str, object]:
        """A copy may use the folder, but does not own it."""
        return vars(self) | {"lock": None, "_owner": None}


def _signature(folder: Path) -> bytes:
    """With the name, so that a copy which someone made to keep is not ours."""
    return b"temporary folder of pytest-s3throughput: %s\n" % os.fsencode(folder.name)


def abandoned(parent: str | Path) -> list[Path]:
    """This user's scratch folders in `parent` whose owners have died."""
    try:
        names = sorted(name for name in os.listdir(parent) if name.startswith(PREFIX))
    except OSError:
        return []
    mounts, real = _mount_points(), Path(os.path.realpath(parent))
    return [real / n for n in names if real / n not in mounts and _is_abandoned(real / n)]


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


def sweep(parent: str | Path) -> bool:
    """Removes the abandoned folders in `parent`. Returns whether all of them went."""
    kept = [folder for folder in abandoned(parent) if not remove_folder(folder)]
    return not kept


def remove_folder(folder: Path) -> bool:
    """Returns whether it went. What holds a mount stays, with its mark, for a later sweep."""
    folder = Path(os.path.realpath(folder.parent), folder.name)
    for path, is_folder in _contents(folder, _mount_points(), unlock=True):
        if path != folder / MARK:
            with contextlib.suppress(OSError):
                path.rmdir() if is_folder else path.unlink()
    with contextlib.suppress(OSError):
        if os.listdir(folder) == [MARK]:
            (folder / MARK).unlink()
        folder.rmdir()
    return not os.path.lexists(folder)


def size_of(folder: Path) -> int:
    size = 0
    for path, is_folder in _contents(folder, _mount_points()):
        with contextlib.suppress(OSError):
            size += 0 if is_folder else path.lstat().st_size
    return size


def mounts_in(folder: Path) -> list[Path]:
    return sorted(mount for mount in _mount_points() if mount.is_relative_to(folder))


def _contents(folder: Path, mounts: set[Path], unlock: bool = False) -> Iterator[tuple[Path, bool]]:
    """Each path, deepest first, and whether it is a folder. Enters no link and no mount."""
    try:
        if folder in mounts or folder.is_symlink():
            return
        if unlock and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            folder.chmod(0o700)  # tests leave read-only folders in their tmp_path
        device, names = folder.lstat().st_dev, os.listdir(folder)
    except OSError:
        return
    for path in (folder / name for name in names):
        try:
            status = None if path in mounts else path.lstat()  # a hung mount would block lstat
        except OSError:
            continue
        if status and not stat.S_ISDIR(status.st_mode):
            yield path, False
        elif status and status.st_dev == device:
            yield from _contents(path, mounts, unlock)
            yield path, True


def _mount_points() -> set[Path]:
    """Linux's own list, since a bind mount has its parent's device. Elsewhere the device tells."""
    try:
        lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    except OSError:
        return set()
    escaped = (line.split(b" ")[4] for line in lines)
    plain = (re.sub(rb"\\([0-7]{3})", lambda m: bytes([int(m[1], 8)]), one) for one in escaped)
    return {Path(os.fsdecode(one)) for one in plain}


# A home for multiprocessing's sockets, whose paths may be only about 100 bytes long.

_LONGEST_PATH = 103
"""On macOS. Linux allows 107."""
_SOCKET = "/listener-12345678"
_FOLDERS = f"/{PREFIX}mp-12345678/pymp-12345678"
_SHORT_PLACES = ("/tmp", "/var/tmp", "/dev/shm")
_AFTER_MULTIPROCESSING = -101


@functools.cache
def settle_sockets() -> Path:
    """Moves them into a scratch folder with a short path, and returns the folder's parent.

    multiprocessing chooses its folder once, and hands it down to every worker.
    """
    scratch, usual = _short_scratch(), tempfile.tempdir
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
