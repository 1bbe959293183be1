"""Reports a local disk's failure in a line, with the folder and the setting that chooses it."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..results.errors import StoreError, ThroughputError
from ..results.units import format_size
from .scratch import Scratch

_NEARLY_FULL = 1 << 16
"""A disk with fewer bytes free is taken to be the cause of any error in writing."""
_LONGEST_CAUSE = 80
"""A longer message is not the system's own. h5py's is a paragraph."""

TEMPORARY_VARIABLE = "S3THROUGHPUT_TMPDIR"
"""Names the real temporary folder, while the tests have been given an empty one."""


@dataclass(frozen=True)
class Disk:
    """A folder that the plugin writes in."""

    folder: Path
    setting: str | None = None
    """The flag or variable that chooses another folder."""

    @classmethod
    def temporary(cls) -> Disk:
        try:
            return cls(Path(os.environ.get(TEMPORARY_VARIABLE) or tempfile.gettempdir()), "TMPDIR")
        except OSError as error:
            raise StoreError(f"{error.strerror}; choose a folder with TMPDIR") from None

    @classmethod
    def for_caches(cls, folder: str | None) -> Disk:
        return cls(Path(folder) if folder else cls.temporary().folder, "--s3-cache-dir")

    @classmethod
    def for_data(cls, folder: Path) -> Disk:
        return cls(folder, "--s3-data-dir")

    def error(self, cause: str) -> StoreError:
        remedy = f"; choose another folder with {self.setting}" if self.setting else ""
        return StoreError(f"cannot write in {self.folder}: {cause}{remedy}")

    def free(self) -> int | None:
        """Return the free bytes, or None where the file system does not say, as with some FUSE."""
        for folder in (self.folder, *self.folder.parents):
            with contextlib.suppress(OSError):
                usage = shutil.disk_usage(folder)
                return usage.free if usage.total else None
        return None

    def require(self, size: int, what: str) -> None:
        """Raise if `size` more bytes are known not to fit."""
        free = self.free()
        if free is not None and size > free:
            sizes = f"{format_size(size)} needed, {format_size(free)} free"
            raise self.error(f"No space left on device for {what} ({sizes})")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turn this disk's failures within the block into a `StoreError`."""
        try:
            yield
        except ThroughputError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno and self.holds(error.filename):
                cause = error.strerror or ""
                if len(cause) > _LONGEST_CAUSE:
                    cause = os.strerror(error.errno)
                raise self.error(cause) from None
            # numpy, SQLite and h5py each have their own way to report a full disk.
            free = self.free()
            if free is not None and free < _NEARLY_FULL:
                raise self.error("No space left on device") from None
            raise

    def holds(self, name: object) -> bool:
        """Return whether an error's file is in this folder, is above it, or is not named."""
        if not isinstance(name, str | Path):
            return True
        return Path(name).is_relative_to(self.folder) or self.folder.is_relative_to(name)

    def scratch(self, purpose: str) -> Scratch:
        with self.writing():
            return Scratch(purpose, self.folder)
