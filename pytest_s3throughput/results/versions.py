"""The stored formats. Each is read by its version, and brought up to today's."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from .errors import DataError
from .metrics import Figures
from .result import LoaderSettings, Result, Workload

Document = dict[str, Any]
F = TypeVar("F", bound=Figures)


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


def _result_from_version_1(result: Document) -> Document:
    """Keep the figures as they were measured, and mark them for `as_baseline`."""
    warm = re.search(r"(\d+) of \d+ rounds were served", " ".join(result.get("warnings", ())))
    migrated = result | {"method": 1, "warm_rounds": int(warm[1]) if warm else 0}
    comparison = result.get("comparison")
    if comparison:
        is_beyond = (comparison.get("ratio") or 1) < 1 - (comparison.get("tolerance") or 0)
        is_suspect = is_beyond and comparison["verdict"] != "unchanged"
        migrated["comparison"] = comparison | {"suspect": is_suspect}
    return migrated


def _run_from_version_1(run: Document) -> Document:
    return run | {"results": [_result_from_version_1(result) for result in run["results"]]}


def _entry_from_version_1(entry: Document) -> Document:
    return entry | {"result": _result_from_version_1(entry["result"])}


RESULTS = StoredFormat((_run_from_version_1,))
BASELINES = StoredFormat((_entry_from_version_1,))
DATASETS = StoredFormat((lambda old: old,))  # Version 2 only adds arrays to the index.
PACK_RECORDS = StoredFormat((lambda old: old | {"may_lack_fields": True},))
PROFILES = StoredFormat()
SCRATCH_MARKS = StoredFormat()
DATASET_LEASES = StoredFormat()


def as_baseline(saved: Result, current: Result) -> Result:
    """Return a stored result without what cannot be trusted in a comparison with `current`.

    Loading keeps every stored value, so that `load_results` shows what was measured. This is the
    second half of the migration, after which the gate need not know where a baseline came from.
    """
    if saved.fewest_samples != saved.most_samples:
        saved = replace(saved, unconfirmed_count="one of several plausible counts")
    if saved.method > 1:
        return saved
    is_own_loader = not LoaderSettings.of(saved).client

    def blanked(figures: F) -> F:
        # Version 1 could miscount the bytes delivered, and overstate an own loader's steady rate.
        is_steady = figures.steady and not is_own_loader
        return replace(figures, bytes_delivered=None, read_amplification=None, steady=is_steady)

    return replace(
        blanked(saved),
        rounds=[blanked(figures) for figures in saved.rounds],
        unconfirmed_count="what format version 1 counted" if is_own_loader else None,
        workload=_workload_of_version_1(saved, current),
        accelerator=_accelerator_of_version_1(saved, current),
        findings=current.findings,  # It looked for none, so none is known to be new.
    )


def _workload_of_version_1(saved: Result, current: Result) -> Document:
    """Version 1 took a source's files for objects if it did not know their format."""
    old = Workload.of(saved)
    new = Workload.of(current)
    was_known = new.format in ("objects", "parquet", "hdf5") or new.shard_size
    if old.source and old.format == "objects" and not was_known:
        return saved.workload | {"format": new.format, "access": new.access}
    return saved.workload


def _accelerator_of_version_1(saved: Result, current: Result) -> str:
    """Version 1 named a GPU beside a test's own step if any earlier test had used one."""
    labels = (saved.accelerator, current.accelerator)
    if "own step" in labels and all(label.startswith("own step") for label in labels):
        return current.accelerator
    return saved.accelerator
