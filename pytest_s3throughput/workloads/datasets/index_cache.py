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
from typing import BinaryIO

from ...model.errors import DataError, StoreError
from ...model.versions import DATASETS
from ...storage.backends.stores import FolderStore
from .index import Index

_NAME = re.compile(r"[0-9a-f]{24}\.npz(\.[0-9a-f]{8}\.partial)?")
_ABOUT = "about.json"
"""A member of the archive. The first release wrote none."""


class IndexCache:
    def __init__(self, store: FolderStore) -> None:
        self.store = store

    def has(self, fingerprint: str) -> bool:
        return os.path.isfile(self.store.root / f"{fingerprint}.npz")

    def get(self, fingerprint: str) -> Index | None:
        """None also for one that is damaged, since it can be made again."""
        name = f"{fingerprint}.npz"
        try:
            stored = self.store.read(name) or b""
        except StoreError:
            return None
        check_version(io.BytesIO(stored), self.store.uri + name)
        try:
            return Index.from_bytes(stored, name)
        except DataError:
            return None

    def put(self, fingerprint: str, index: Index) -> None:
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


def check_version(file: Path | BinaryIO, origin: str) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            about = dict(json.loads(archive.read(_ABOUT)))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError):
        return
    DATASETS.read(about, origin)
