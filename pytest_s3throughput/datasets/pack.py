"""Turns small files into shards at a place of the user's choice, and resumes if interrupted."""

from __future__ import annotations

import contextlib
import json
from typing import NamedTuple

from ..backends.stores import Store
from ..results.errors import DataError, SettingError
from ..results.versions import PACK_RECORDS
from ..runtime.progress import Progress
from ..runtime.threads import parallel_map
from .formats import load_format
from .index import Index
from .layout import Plan, require_room_for_shards, shard_threads, write_shard
from .source import Source, scan_shard

RECORD = ".s3throughput-pack.json"


class Packed(NamedTuple):
    written: int
    kept: int


def _read_record(stored: bytes, origin: str) -> dict[str, object]:
    try:
        return PACK_RECORDS.read(dict(json.loads(stored)), origin)
    except (ValueError, TypeError) as error:
        raise DataError(f"{origin} is damaged: {error}") from None


def _require_same_samples(plan: Plan, index: Index, present: set[str], destination: Store) -> None:
    """Version 1 dropped fields, and labelled by the innermost folder."""
    for number, shard in enumerate(plan.shards):
        if (name := plan.shard_name(number)) not in present:
            continue
        with destination.local_copy(name) as path:
            found = scan_shard(load_format(plan.format), path, name, destination.uri)
        wanted = [(one.length, one.label, bool(one.extra)) for one in map(index.entry, shard)]
        if [(one.length, one.label, bool(one.extra)) for one in found] != wanted:
            raise SettingError(
                f"an earlier release packed {destination.uri}{name} without some fields, or with "
                "wrong labels; pack into a new folder or prefix"
            )


def pack(
    plan: Plan, source: Source, index: Index, destination: Store, progress: Progress
) -> Packed:
    """A shard appears whole or not at all, so one that exists under our record is finished."""
    record = {
        "version": PACK_RECORDS.version,
        "source": source.fingerprint,
        "format": plan.format,
        "shard_ends": [shard.stop for shard in plan.shards],
    }
    present = {item.name for item in destination.list()}
    stored = destination.read(RECORD)
    if stored is None and present - {""}:
        raise SettingError(f"{destination.uri} is not empty; pack into a new folder or prefix")
    found = record if stored is None else _read_record(stored, destination.uri + RECORD)
    is_old = bool(found.get("may_lack_fields"))
    if is_old and found.get("source") == source.first_fingerprint:
        found = {name: found.get(name) for name in record} | {"source": source.fingerprint}
    if found != record:
        raise SettingError(
            f"{destination.uri} was packed from other data or with other settings"
            f"{', or by an earlier release that left fields out' * is_old}; "
            "pack into a new folder or prefix"
        )
    if is_old:
        _require_same_samples(plan, index, present, destination)
    ours = {plan.shard_name(number) for number in range(len(plan.shards))}
    partial = [n for n in present if n.endswith(".partial") and n.rsplit(".", 2)[0] in ours]
    lacking = [n for n in range(len(plan.shards)) if plan.shard_name(n) not in present]
    shards = parallel_map(
        lambda number: write_shard(plan, number, destination), lacking, shard_threads(destination)
    )
    require_room_for_shards(plan, lacking, destination)
    kept = len(plan.shards) - len(lacking)
    with plan.reading(plan.shards[number] for number in lacking), contextlib.closing(shards):
        if stored is None or is_old:
            destination.write(RECORD, json.dumps(record).encode())
        destination.delete(partial)
        for done, _ in enumerate(shards, start=kept + 1):
            progress.update(f"packed {done:,} of {len(plan.shards):,} shards")
    progress.clear()
    return Packed(len(lacking), kept)
