"""The stored formats. Each is read by its version, and brought up to today's."""

from __future__ import annotations

import re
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


def _from_version_1(result: Document) -> Document:
    """Its figures stay as they were measured, and are marked so that the gate allows for that."""
    warm = re.search(r"(\d+) of \d+ rounds were served", " ".join(result.get("warnings", ())))
    marked = result | {"method": 1, "warm_rounds": int(warm[1]) if warm else 0}
    if seen := result.get("comparison"):
        is_beyond = (seen.get("ratio") or 1) < 1 - (seen.get("tolerance") or 0)
        marked["comparison"] = seen | {"suspect": is_beyond and seen["verdict"] != "unchanged"}
    return marked


RESULTS = StoredFormat((lambda old: old | {"results": [*map(_from_version_1, old["results"])]},))
BASELINES = StoredFormat((lambda old: old | {"result": _from_version_1(old["result"])},))
DATASETS = StoredFormat((lambda old: old,))  # version 2 adds arrays to the index
PACK_RECORDS = StoredFormat((lambda old: old | {"may_lack_fields": True},))
PROFILES = StoredFormat()
SCRATCH_MARKS = StoredFormat()
DATASET_LEASES = StoredFormat()
