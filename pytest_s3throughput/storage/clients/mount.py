"""Reads through a file system on which the bucket is already mounted."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from ...model.errors import SettingError, StoreError
from ...runtime.threads import parallel_map
from .base import Client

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
