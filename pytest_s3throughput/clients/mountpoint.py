"""Mountpoint for Amazon S3: a fresh `mount-s3` for each round."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ..results.errors import SettingError, StoreError
from ..results.redaction import redact
from ..runtime.disk import Disk
from ..runtime.scratch import Scratch
from ..runtime.threads import parallel_map
from .base import Client

# Reads through a file system on which the bucket is already mounted.

_LISTINGS_AT_ONCE = 16


def filesystem_at(path: str) -> Any:
    """psutil's record of the mount that holds `path`."""
    real = Path(os.path.realpath(path))
    holders = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    return max(reversed(holders), key=lambda mount: len(mount.mountpoint))


class FileClient(Client):
    reads_ahead = True

    def path(self, key: str) -> str:
        raise NotImplementedError

    def announce(self, objects: Iterable[tuple[str, int]]) -> None:
        """Lists their folders, as a real loader does first.

        Otherwise Mountpoint looks each name up, by a HEAD and a LIST, one at a time in a folder.
        """
        start = len(self.location.prefix)
        folders = {key[: key.rfind("/") + 1] for key, _ in objects}
        folders |= {one[: cut.end()] for one in folders for cut in re.finditer("/", one)}
        inside = {self.location.prefix, *(one for one in folders if len(one) > start)}
        for _, level in itertools.groupby(sorted(inside, key=_depth), _depth):
            list(parallel_map(self._list, [*level], _LISTINGS_AT_ONCE))

    def _list(self, folder: str) -> None:
        with contextlib.suppress(OSError):  # a read will name what is wrong
            os.listdir(self.path(folder))

    def connect(self, concurrency: int) -> None:
        self._most_idle, self._lock = concurrency, threading.Lock()
        self._idle: list[BinaryIO] = []
        """Closing a file would discard what the mount has read ahead of it."""

    def read(self, key: str, start: int, stop: int) -> bytes:
        path = self.path(key)
        with self._lock:
            before = [one for one in self._idle if one.name == path and one.tell() <= start]
            if file := max(before, key=lambda one: one.tell(), default=None):
                self._idle.remove(file)
        with contextlib.ExitStack() as stack:
            file = file or open(path, "rb")  # noqa: SIM115 - it may be kept
            stack.callback(self._close, file)
            file.seek(start)
            data = file.read(stop - start)
            if stop < os.fstat(file.fileno()).st_size:
                stack.pop_all()
                with self._lock:
                    self._idle.append(file)
                    if len(self._idle) > self._most_idle:
                        stack.callback(self._close, self._idle.pop(0))
        return data

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        with open(self.path(key), "rb", buffering=0) as file:
            while piece := file.read(1 << 20):
                yield piece
            self.after_reading(file.fileno())

    def close(self) -> None:
        while self._idle:
            with contextlib.suppress(OSError):  # the mount may have died
                self._close(self._idle.pop())

    def _close(self, file: BinaryIO) -> None:
        with file:
            self.after_reading(file.fileno())

    def after_reading(self, descriptor: int) -> None:
        pass


def _depth(folder: str) -> int:
    return folder.count("/")


class MountClient(FileClient):
    """The mount may show the whole bucket, or any prefix above the dataset."""

    cache = "unknown"

    def start(self) -> None:
        if self.options:
            raise SettingError("the mount client takes no options; tune the mount itself")
        root = self.paths.mount
        if not root or not os.path.isdir(root):
            raise StoreError(f"--s3-mount={root or ''} is not a folder")
        prefix = self.location.prefix
        for cut in [0, *(slash.end() for slash in re.finditer("/", prefix))]:
            self._folder = os.path.join(root, prefix[cut:])
            if os.path.isdir(self._folder):
                return

    def settings(self) -> dict[str, Any]:
        mount = filesystem_at(str(self.paths.mount))
        return {"filesystem": mount.fstype, "mounted_from": mount.device}

    def path(self, key: str) -> str:
        return self._folder + key[len(self.location.prefix) :]

    def after_reading(self, descriptor: int) -> None:
        # We cannot remount, but can keep the kernel's page cache from serving the next round.
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


PROGRAM = "mount-s3"
_MOUNT_SECONDS = 30


class MountpointClient(FileClient):
    """Options are mount-s3's flags: `max_threads=32` is `--max-threads 32`."""

    _guard: subprocess.Popen[bytes] | None = None
    _scratch: Scratch | None = None
    _home: Path | None = None
    _identity: dict[str, Any]

    @classmethod
    def missing(cls) -> str | None:
        if not shutil.which(PROGRAM):
            return (
                f"{PROGRAM} is not on PATH; install Mountpoint for Amazon S3 (Linux only): "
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
        if fixed := {"foreground", "read_only", "prefix", "cache"} & self.options.keys():
            raise SettingError(f"the plugin sets {PROGRAM}'s {', '.join(sorted(fixed))} itself")
        # Mountpoint empties its cache folder, so it only ever gets one that we made.
        disk = Disk.for_caches(self.paths.cache_dir)
        self._scratch = disk.scratch("mount")
        self._home = self._scratch.path
        try:
            with disk.writing():
                self._start_guard(self._home, self._scratch.lock)
            self._await_mount(self._home / "mount")
        except BaseException:
            self.stop()
            raise

    def _start_guard(self, home: Path, lock: int | None) -> None:
        for name in ("mount", "cache"):
            (home / name).mkdir()
        command = [PROGRAM, self.location.bucket, str(home / "mount")]
        for name, value in (self.flags(home) | self.options).items():
            if value is not None and value is not False:
                command += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        with open(home / "log", "wb") as log:
            self._guard = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.mount_guard", str(os.getpid()), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                pass_fds=[] if lock is None else [lock],  # nobody sweeps until it has unmounted
            )

    def _await_mount(self, mount: Path) -> None:
        deadline = time.monotonic() + _MOUNT_SECONDS
        while (found := filesystem_at(str(mount))).mountpoint != os.path.realpath(mount):
            if failure := self.failure():
                raise StoreError(failure)
            if time.monotonic() > deadline:
                raise StoreError(f"{PROGRAM} did not mount in {_MOUNT_SECONDS} s.{self._log()}")
            time.sleep(0.02)
        version = subprocess.run([PROGRAM, "--version"], capture_output=True, text=True, timeout=30)
        self._identity = {"filesystem": found.fstype, "version": version.stdout.strip()}
        if (found.device, found.fstype) != ("mountpoint-s3", "fuse"):
            self._identity["stand_in"] = found.fstype

    def failure(self) -> str | None:
        if self._guard is None:
            return None
        try:  # a read fails a moment before the guard has seen the daemon die
            self._guard.wait(0.5 if self._mounted_once else 0)
        except subprocess.TimeoutExpired:
            return None
        return f"{PROGRAM} has died.{self._log()}"

    @property
    def _mounted_once(self) -> bool:
        return hasattr(self, "_identity")

    def _log(self) -> str:
        assert self._home
        lines = (self._home / "log").read_text(errors="replace").splitlines()[-20:]
        return redact(" Its log ends:\n" + "\n".join(f"  {line}" for line in lines))

    def stop(self) -> None:
        if self._guard:
            self._guard.terminate()
            self._guard.wait()
        if self._scratch:
            self._scratch.remove()
        self._guard = self._home = self._scratch = None
        vars(self).pop("_identity", None)

    def settings(self) -> dict[str, Any]:
        assert self._home
        flags = self.flags(self._home) | self.options
        shown = {"metadata_ttl", "max_cache_size", *self.options}
        return {name: flags[name] for name in flags if name in shown} | self._identity

    def path(self, key: str) -> str:
        return f"{self._home}/mount/{key[len(self.location.prefix) :]}"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_guard": None}


class CachingMountpointClient(MountpointClient):
    cache = "fresh"

    def flags(self, home: Path) -> dict[str, Any]:
        size = self.paths.cache_size
        mebibytes = size and max(1, size >> 20)
        return super().flags(home) | {"cache": home / "cache", "max_cache_size": mebibytes}


class WritableMountpointClient(MountpointClient):
    def flags(self, home: Path) -> dict[str, Any]:
        rights = {"read_only": False, "allow_overwrite": True, "allow_delete": True}
        return super().flags(home) | rights
