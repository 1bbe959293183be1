"""Turns small files into shards at a place of the user's choice, and resumes if interrupted."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from ..backends.stores import Store
from ..results.errors import DataError, SettingError
from ..results.versions import PACK_RECORDS
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map
from .formats import load_format
from .formats.base import scan_shard
from .index import Index
from .layout import Plan, threads_with_room, write_shard
from .samples import Entry
from .source import Source

RECORD = ".s3throughput-pack.json"
_START_ANEW = "pack into a new folder or prefix"


class Packed(NamedTuple):
    written: int
    kept: int


def pack(
    plan: Plan, source: Source, index: Index, destination: Store, progress: Progress
) -> Packed:
    """Write the shards that `destination` lacks.

    A shard appears whole or not at all, so one that exists under our record is finished.
    """
    record = {
        "version": PACK_RECORDS.version,
        "source": source.fingerprint,
        "format": plan.format,
        "shard_ends": [*plan.shard_starts[1:], plan.samples],
    }
    numbers = {plan.shard_name(number): number for number in range(plan.shards)}
    present = {item.name for item in destination.list()}
    found = _read_record(destination)
    if found is None:
        if present - {""}:
            raise SettingError(f"{destination.uri} is not empty; {_START_ANEW}")
    elif found.get("may_lack_fields"):
        if found != record | {"source": source.first_fingerprint, "may_lack_fields": True}:
            raise SettingError(
                f"{destination.uri} was packed from other data or with other settings, or by an "
                f"earlier release that left fields out; {_START_ANEW}"
            )
        for name, number in numbers.items():
            if name in present:
                _require_same_samples(plan, number, index, destination)
    elif found != record:
        raise SettingError(
            f"{destination.uri} was packed from other data or with other settings; {_START_ANEW}"
        )

    lacking = [number for name, number in numbers.items() if name not in present]
    kept = plan.shards - len(lacking)
    partial = [
        name for name in present if name.endswith(".partial") and name.rsplit(".", 2)[0] in numbers
    ]
    threads = threads_with_room(plan, lacking, destination)
    written = parallel_map(lambda number: write_shard(plan, number, destination), lacking, threads)
    with plan.reading(map(plan.samples_of, lacking)), contextlib.closing(written):
        if found != record:
            destination.write(RECORD, json.dumps(record).encode())
        destination.delete(partial)
        for done, _ in enumerate(written, start=kept + 1):
            progress.update(f"packed {done:,} of {plan.shards:,} shards")
    progress.clear()
    return Packed(len(lacking), kept)


def _read_record(destination: Store) -> dict[str, object] | None:
    stored = destination.read(RECORD)
    if stored is None:
        return None
    origin = destination.uri + RECORD
    try:
        return PACK_RECORDS.read(dict(json.loads(stored)), origin)
    except (ValueError, TypeError) as error:
        raise DataError(f"{origin} is damaged: {error}") from None


def _require_same_samples(plan: Plan, number: int, index: Index, destination: Store) -> None:
    """Check a shard of version 1, which dropped fields and labelled by the innermost folder."""

    def summary(entries: Iterable[Entry]) -> list[object]:
        return [(entry.length, entry.label, bool(entry.extra)) for entry in entries]

    name = plan.shard_name(number)
    with destination.local_copy(name) as path:
        found = scan_shard(load_format(plan.format), path, name, destination.uri)
    if summary(found) != summary(map(index.entry, plan.samples_of(number))):
        raise SettingError(
            f"an earlier release packed {destination.uri}{name} without some fields, or with "
            f"wrong labels; {_START_ANEW}"
        )
