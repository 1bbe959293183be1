"""Clients that read files from a mounted bucket: the user's own mount, or a fresh Mountpoint."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ..backends.location import folder_of
from ..results.errors import SettingError, StoreError
from ..results.redaction import redact
from ..runtime.disk import Disk
from ..runtime.scratch import Janitor
from ..runtime.threads import parallel_map
from .base import PIECE_SIZE, Client

_PROGRAM = "mount-s3"
_LISTINGS_AT_ONCE = 16
"""Mountpoint has that many threads by default."""
_MOUNT_SECONDS = 30
"""Mountpoint itself gives up after that long when it runs in the background."""
_POLL_SECONDS = 0.02
"""A test waits for each new mount, and a look only reads the table of mounts."""
_EXIT_SECONDS = 0.5
"""A read can fail a moment before the daemon has ended."""
_LOG_LINES = 20
"""This much of Mountpoint's log is quoted, which is enough for the error that ended it."""


def _filesystem_at(path: str) -> Any:
    """Return psutil's record of the mount that holds `path`."""
    real = Path(os.path.realpath(path))
    mounts = psutil.disk_partitions(all=True)
    holders = [mount for mount in mounts if real.is_relative_to(mount.mountpoint)]
    # Of two mounts in one place, the later hides the earlier.
    return max(reversed(holders), key=lambda mount: len(mount.mountpoint))


def _folders_down_to(folder: str) -> list[str]:
    """Return "", "a/" and "a/b/" for "a/b/"."""
    return ["", *(folder[: slash.end()] for slash in re.finditer("/", folder))]


def _depth(folder: str) -> int:
    return folder.count("/")


class FileClient(Client):
    """Reads through a file system on which the bucket is mounted."""

    reads_ahead = True

    def path(self, key: str) -> str:
        raise NotImplementedError

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        """List the objects' folders from the top down, as a real loader does first.

        Otherwise Mountpoint looks each name up, by a HEAD and a LIST, one at a time in a folder.
        """
        root = self.location.prefix
        folders = {root}
        for leaf in {folder_of(key) for key, _ in objects}:
            folders.update(folder for folder in _folders_down_to(leaf) if len(folder) > len(root))
        for _, level in itertools.groupby(sorted(folders, key=_depth), _depth):
            list(parallel_map(self._list, list(level), _LISTINGS_AT_ONCE))

    def _list(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # A read will name what is wrong.
            os.listdir(self.path(folder))

    def connect(self, concurrency: int) -> None:
        self._max_idle = concurrency
        self._lock = threading.Lock()
        self._idle: list[BinaryIO] = []
        """Files stay open between reads, or the mount would discard what it has read ahead."""

    def read(self, key: str, start: int, stop: int) -> bytes:
        file = self._take_file(self.path(key), start)
        try:
            file.seek(start)
            data = file.read(stop - start)
            has_more = stop < os.fstat(file.fileno()).st_size
        except BaseException:
            self._close(file)
            raise
        if has_more:
            self._keep_idle(file)
        else:
            self._close(file)
        return data

    def _take_file(self, path: str, start: int) -> BinaryIO:
        """Return the idle file that has come closest to `start`, or else a new one."""
        with self._lock:
            usable = [file for file in self._idle if file.name == path and file.tell() <= start]
            if usable:
                closest = max(usable, key=lambda file: file.tell())
                self._idle.remove(closest)
                return closest
        return open(path, "rb")

    def _keep_idle(self, file: BinaryIO) -> None:
        with self._lock:
            self._idle.append(file)
            oldest = self._idle.pop(0) if len(self._idle) > self._max_idle else None
        if oldest:
            self._close(oldest)

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        with open(self.path(key), "rb", buffering=0) as file:
            while piece := file.read(PIECE_SIZE):
                yield piece
            self.after_reading(file.fileno())

    def close(self) -> None:
        while self._idle:
            with contextlib.suppress(OSError):  # The mount may have died.
                self._close(self._idle.pop())

    def _close(self, file: BinaryIO) -> None:
        with file:
            self.after_reading(file.fileno())

    def after_reading(self, descriptor: int) -> None:
        """Do what is needed before a file is closed."""


class MountClient(FileClient):
    """Reads through the user's mount, of the whole bucket or of any prefix above the dataset."""

    cache = "unknown"

    def start(self) -> None:
        if self.options:
            raise SettingError("the mount client takes no options; tune the mount itself")
        root = self.paths.mount
        if not root or not os.path.isdir(root):
            raise StoreError(f"--s3-mount={root or ''} is not a folder")
        prefix = self.location.prefix
        for mounted in _folders_down_to(prefix):
            self._folder = os.path.join(root, prefix.removeprefix(mounted))
            if os.path.isdir(self._folder):
                return

    def settings(self) -> dict[str, Any]:
        mount = _filesystem_at(str(self.paths.mount))
        return {"filesystem": mount.fstype, "mounted_from": mount.device}

    def path(self, key: str) -> str:
        return self._folder + key[len(self.location.prefix) :]

    def after_reading(self, descriptor: int) -> None:
        # We cannot remount, but can keep the kernel's page cache from serving the next round.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


class MountpointClient(FileClient):
    """Mounts anew for each round. Its options are flags: `max_threads=32` is `--max-threads 32`."""

    _home: Path
    """The scratch folder that holds the mount, the cache and the log."""
    _janitor: Janitor | None = None
    _daemon: subprocess.Popen[bytes] | None = None
    _identity: dict[str, Any] | None = None
    """What was mounted, and by which version. It is None until the mount is there."""

    @classmethod
    def missing(cls) -> str | None:
        if not shutil.which(_PROGRAM):
            return (
                f"{_PROGRAM} is not on PATH; install Mountpoint for Amazon S3 (Linux only): "
                "https://github.com/awslabs/mountpoint-s3/blob/main/doc/INSTALL.md"
            )
        if not os.access("/dev/fuse", os.R_OK | os.W_OK):
            return "Mountpoint needs /dev/fuse; in a container, add --device /dev/fuse"
        return None

    def flags(self, home: Path) -> dict[str, Any]:
        location = self.location
        return {
            "foreground": True,
            "read_only": True,
            "metadata_ttl": "indefinite",
            "region": location.region,
            "prefix": location.prefix or None,
            "endpoint_url": location.endpoint_url,
            "force_path_style": location.path_style,
            "requester_pays": location.requester_pays,
            "no_sign_request": location.unsigned,
            "profile": None if location.unsigned else location.profile,
        }

    def start(self) -> None:
        fixed = {"foreground", "read_only", "prefix", "cache"} & self.options.keys()
        if fixed:
            raise SettingError(f"the plugin sets {_PROGRAM}'s {', '.join(sorted(fixed))} itself")
        # Mountpoint empties its cache folder, so it only ever gets one that we made.
        disk = Disk.for_caches(self.paths.cache_dir)
        scratch = disk.scratch("mount")
        self._home = scratch.path
        mount = self._home / "mount"
        self._janitor = Janitor(scratch, mount=mount)
        try:
            with disk.writing():
                mount.mkdir()
                (self._home / "cache").mkdir()
                with open(self._home / "log", "wb") as log:
                    self._daemon = self._janitor.start(
                        self._command(mount), stdout=log, stderr=log, start_new_session=True
                    )
            self._await_mount(mount)
        except BaseException:
            self.stop()
            raise

    def _command(self, mount: Path) -> list[str]:
        command = [_PROGRAM, self.location.bucket, str(mount)]
        for name, value in (self.flags(self._home) | self.options).items():
            flag = f"--{name.replace('_', '-')}"
            if value is True:
                command.append(flag)
            elif value is not None and value is not False:
                command += [flag, str(value)]
        return command

    def _await_mount(self, mount: Path) -> None:
        deadline = time.monotonic() + _MOUNT_SECONDS
        while True:
            filesystem = _filesystem_at(str(mount))
            if filesystem.mountpoint == os.path.realpath(mount):
                break
            if failure := self.failure():
                raise StoreError(failure)
            if time.monotonic() > deadline:
                raise StoreError(f"{_PROGRAM} did not mount in {_MOUNT_SECONDS} s. {self._log()}")
            time.sleep(_POLL_SECONDS)
        version = subprocess.run(
            [_PROGRAM, "--version"], capture_output=True, text=True, timeout=_MOUNT_SECONDS
        )
        self._identity = {"filesystem": filesystem.fstype, "version": version.stdout.strip()}
        if (filesystem.device, filesystem.fstype) != ("mountpoint-s3", "fuse"):
            self._identity["stand_in"] = filesystem.fstype

    def failure(self) -> str | None:
        if self._daemon is None:
            return None
        try:
            status = self._daemon.wait(_EXIT_SECONDS if self._identity else 0)
        except subprocess.TimeoutExpired:
            return None
        return f"{_PROGRAM} has died. {self._log()}\n  (exit status {status})"

    def _log(self) -> str:
        lines = (self._home / "log").read_text(errors="replace").splitlines()[-_LOG_LINES:]
        return redact("\n  ".join(["Its log ends:", *lines]))

    def stop(self) -> None:
        if self._janitor:
            self._janitor.close()
        self._janitor = None
        self._daemon = None
        self._identity = None

    def settings(self) -> dict[str, Any]:
        assert self._identity
        flags = self.flags(self._home) | self.options
        shown = {"metadata_ttl", "max_cache_size", *self.options}
        return {name: value for name, value in flags.items() if name in shown} | self._identity

    def path(self, key: str) -> str:
        return f"{self._home}/mount/{key[len(self.location.prefix) :]}"

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the processes, which a worker neither needs nor can unpickle."""
        return vars(self) | {"_janitor": None, "_daemon": None}


class CachingMountpointClient(MountpointClient):
    cache = "fresh"

    def flags(self, home: Path) -> dict[str, Any]:
        size = self.paths.cache_size
        mebibytes = max(1, size >> 20) if size else None
        return super().flags(home) | {"cache": home / "cache", "max_cache_size": mebibytes}


class WritableMountpointClient(MountpointClient):
    def flags(self, home: Path) -> dict[str, Any]:
        rights = {"read_only": False, "allow_overwrite": True, "allow_delete": True}
        return super().flags(home) | rights
