"""The indexes of sources' shards, kept on the local disk by the source's fingerprint."""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeVar

from ...model.errors import DataError, StoreError
from ...model.versions import DATASETS
from ...storage.backends.stores import FolderStore
from .outline import Outline

T = TypeVar("T", bound=Outline)
_NAME = re.compile(r"[0-9a-f]{24}\.npz(\.[0-9a-f]{8}\.partial)?")
_ABOUT = "about.json"
"""A member of the archive. The first release wrote none."""


class IndexCache:
    def __init__(self, store: FolderStore) -> None:
        self.store = store

    def has(self, fingerprint: str) -> bool:
        path = self.store.root / f"{fingerprint}.npz"
        return os.path.isfile(path) and check_version(path, str(path)) == DATASETS.version

    def get(self, fingerprint: str, kind: type[T]) -> T | None:
        """None also for one that is damaged, or whose labels follow older rules."""
        name = f"{fingerprint}.npz"
        try:
            stored = self.store.read(name) or b""
        except StoreError:
            return None
        if check_version(io.BytesIO(stored), self.store.uri + name) < DATASETS.version:
            return None
        try:
            return kind.from_bytes(stored, name)
        except DataError:
            return None

    def put(self, fingerprint: str, index: Outline) -> None:
        buffer = io.BytesIO(index.to_bytes())
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(_ABOUT, json.dumps({"version": DATASETS.version}))
        self.store.write(f"{fingerprint}.npz", buffer.getvalue())

    def files(self) -> Iterator[Path]:
        """Only ours: the data folder may be one that holds the user's own `indexes`."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(self.store.root.iterdir()):
                if _NAME.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                    yield path


def check_version(file: Path | BinaryIO, origin: str) -> int:
    """Raises for a later one."""
    try:
        with zipfile.ZipFile(file) as archive:
            about = dict(json.loads(archive.read(_ABOUT)))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError):
        return 1
    DATASETS.read(about, origin)
    return int(about["version"])
