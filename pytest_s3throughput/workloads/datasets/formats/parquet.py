"""Parquet files with a binary column, or Hugging Face's struct of `bytes` and `path`."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ....model.errors import DataError
from .base import (
    DATA_FIELDS,
    KEY_FIELDS,
    LABEL_FIELDS,
    Entry,
    Format,
    RangeFile,
    Remote,
    Sample,
    as_file,
    choose_field,
    digest,
    with_rest_as_extra,
)

ROW_GROUP_SIZE = 1 << 20
"""A row group is the least that can be read. Small ones give ranged reads their best chance."""
_SCHEMA = pa.schema([("key", pa.string()), ("label", pa.int64()), ("image", pa.binary())])


class Parquet(Format):
    extension = "parquet"
    seeks = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        plain = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        with pq.ParquetWriter(path, _SCHEMA, **plain) as writer:
            rows: list[dict[str, Any]] = []
            size = 0
            for sample in samples:
                rows.append({"key": sample.key, "label": sample.label, "image": bytes(sample.data)})
                size += len(sample.data)
                if size >= ROW_GROUP_SIZE:
                    writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))
                    rows, size = [], 0
            if rows:
                writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))

    def scan(self, path: Path) -> Iterator[Entry]:
        entries = []
        try:
            with pq.ParquetFile(path) as file:
                schema = file.schema_arrow
                column = _data_column(schema)
                integers = [field.name for field in schema if pa.types.is_integer(field.type)]
                label = choose_field(integers, LABEL_FIELDS)
                key = choose_field(schema.names, KEY_FIELDS)
                used = [name for name in (column, label, key) if name]
                batches = file.iter_batches(64, columns=used)
                rows = (row for batch in batches for row in batch.to_pylist())
                for number, row in enumerate(rows):
                    data = row[column]["bytes"] if isinstance(row[column], dict) else row[column]
                    if data is None:
                        raise DataError(f"row {number} has no {column}")
                    named = "" if row.get(key) is None else str(row[key])
                    labelled = -1 if row.get(label) is None else row[label]
                    entries.append(Entry(named, number, len(data), labelled, digest(data)))
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"it is truncated, damaged or not Parquet: {error}") from None
        return iter(with_rest_as_extra(entries, path) if len(schema) > len(used) else entries)

    def in_order(self, shard: Remote, entries: Iterable[Entry]) -> Iterator[bytes]:
        file = pq.ParquetFile(as_file(shard), pre_buffer=False)
        column = _data_column(file.schema_arrow)
        for group in range(file.num_row_groups):
            for value in _values(file, group, column):
                yield value.as_py()

    def at_random(self, shard: Remote) -> Callable[[Entry], bytes]:
        file = pq.ParquetFile(RangeFile(shard), pre_buffer=False)
        metadata, column = file.metadata, _data_column(file.schema_arrow)
        rows = (metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        starts = [0, *itertools.accumulate(rows)]

        def pick(entry: Entry) -> bytes:
            group = bisect.bisect_right(starts, entry.offset) - 1
            # A reader of its own, so that threads do not share a file position.
            own = pq.ParquetFile(RangeFile(shard), metadata=metadata, pre_buffer=False)
            return bytes(_values(own, group, column)[entry.offset - starts[group]].as_py())

        return pick


def _is_binary(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _data_column(schema: Any) -> str:
    binary: list[str] = [field.name for field in schema if _is_binary(field.type)]
    if not binary:
        raise DataError(f"none of its columns ({', '.join(schema.names)}) holds bytes")
    return choose_field(binary, DATA_FIELDS) or binary[0]


def _values(file: Any, group: int, column: str) -> Any:
    values = file.read_row_group(group, columns=[column], use_threads=False).column(0)
    return values.combine_chunks().field("bytes") if pa.types.is_struct(values.type) else values


FORMAT = Parquet()
