"""Arrow's files and streams, as Feather and Hugging Face's `save_to_disk` write them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..names import Remarks
from . import tables
from .base import Content, Count, Entry, Format, no_ranges
from .files import Remote, as_file


class Arrow(Format):
    seeks = is_counted = True

    def scan(self, path: Path, remarks: Remarks) -> list[Entry]:
        with tables.naming_damage("Arrow"), pa.memory_map(str(path)) as file:
            return tables.scan(_open(file).schema, lambda _: _batches(file), path, remarks)

    def count(self, shard: Remote, remarks: Remarks) -> Count | None:
        assert shard.path
        with tables.naming_damage("Arrow"), pa.memory_map(str(shard.path)) as file:
            if any(tables.is_binary(field.type) for field in _open(file).schema):
                return None  # a row without its bytes is no sample
            return Count(sum(batch.num_rows for batch in _batches(file)), shard.size)

    def in_order(self, shard: Remote, entries: Iterable[Entry], whole: bool) -> Iterator[Content]:
        file = as_file(shard)
        return tables.in_order(lambda _: _batches(file), entries, whole)

    def at_random(self, shard: Remote, whole: bool) -> Callable[[Entry], Content]:
        raise no_ranges(shard, "is Arrow")


def _open(file: Any) -> Any:
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _batches(file: Any) -> Iterator[Any]:
    reader = _open(file)
    is_stream = isinstance(reader, pa.RecordBatchReader)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        batch.validate(full=True)  # Arrow trusts its offsets, and bad ones would crash the process
        yield batch


FORMAT = Arrow()
