"""The stored formats. Each is read by its version, and brought up to today's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import DataError

Document = dict[str, Any]


@dataclass(frozen=True)
class StoredFormat:
    migrations: tuple[Callable[[Document], Document], ...] = ()
    """The first takes version 1 to version 2, and so on."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read(self, stored: Document, origin: str) -> Document:
        version = stored.get("version")
        if type(version) is not int or version < 1:
            raise DataError(f"{origin} is damaged: its format version is {version!r}")
        if version > self.version:
            raise DataError(
                f"{origin} has format version {version}, and this release reads up to "
                f"{self.version}; upgrade pytest-s3throughput"
            )
        for migrate in self.migrations[version - 1 :]:
            stored = migrate(stored)
        return stored | {"version": self.version}


RESULTS = StoredFormat()
BASELINES = StoredFormat()
DATASETS = StoredFormat()
PACK_RECORDS = StoredFormat()
