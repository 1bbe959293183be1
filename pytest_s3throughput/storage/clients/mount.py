"""Reads through a file system on which the bucket is already mounted."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ...model.errors import SettingError, StoreError
from .base import Client


def filesystem_at(path: str) -> Any:
    """psutil's record of the mount that holds `path`."""
    real = Path(os.path.realpath(path))
    holders = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    return max(reversed(holders), key=lambda mount: len(mount.mountpoint))


class FileClient(Client):
    def path(self, key: str) -> str:
        raise NotImplementedError

    def read(self, key: str, start: int, stop: int) -> bytes:
        with open(self.path(key), "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
            self.after_reading(file.fileno())
            return data

    def stream(self, key: str, size: int) -> Iterator[bytes]:
        with open(self.path(key), "rb", buffering=0) as file:
            while piece := file.read(1 << 20):
                yield piece
            self.after_reading(file.fileno())

    def after_reading(self, descriptor: int) -> None:
        pass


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
