"""Parquet files, of images or of text."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...results.errors import DataError
from ..names import Remarks
from . import tables
from .base import Content, Count, Entry, Fields, Format, Sample
from .fields import as_row
from .files import RangeFile, Remote, as_file

ROW_GROUP_SIZE = 1 << 20
"""A row group is the least that can be read. Small ones give ranged reads their best chance."""
_PLAIN = {"compression": "none", "use_dictionary": False, "write_statistics": False}


class Parquet(Format):
    extension = "parquet"
    seeks = is_counted = counts_cheaply = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        writer = None
        try:
            for rows in _row_groups(samples):
                names = dict.fromkeys(name for row in rows for name in row)
                group = pa.table({name: [row.get(name) for row in rows] for name in names})
                writer = _widened(writer, group, path)
                writer.write_table(_as(writer.schema, group))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"the samples' fields fit no Parquet table ({error}); use tar"
            ) from None
        finally:
            if writer:
                writer.close()

    def scan(self, path: Path, remarks: Remarks) -> list[Entry]:
        with tables.naming_damage("Parquet"), pq.ParquetFile(path) as file:
            return tables.scan(
                file.schema_arrow, lambda used: file.iter_batches(64, columns=used), path, remarks
            )

    def count(self, shard: Remote, remarks: Remarks) -> Count | None:
        with tables.naming_damage("Parquet"):
            metadata = pq.ParquetFile(RangeFile(shard)).metadata
        sizes: Counter[int] = Counter()
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for number in range(group.num_columns):
                column, chunk = metadata.schema.column(number), group.column(number)
                sizes[number] += chunk.total_compressed_size
                is_binary = "BYTE" in column.physical_type and column.logical_type.type == "NONE"
                if is_binary and column.max_definition_level and _may_have_nulls(chunk.statistics):
                    return None  # such a row may be no sample
        return Count(metadata.num_rows, max(sizes.values(), default=0))

    def in_order(self, shard: Remote, entries: Iterable[Entry], whole: bool) -> Iterator[Content]:
        file = pq.ParquetFile(as_file(shard), pre_buffer=False)

        def groups(columns: list[str] | None) -> Iterator[Any]:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns=columns, use_threads=False)

        return tables.in_order(groups, entries, whole)

    def at_random(self, shard: Remote, whole: bool) -> Callable[[Entry], Content]:
        metadata = pq.ParquetFile(RangeFile(shard), pre_buffer=False).metadata
        rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        starts = [0, *itertools.accumulate(rows)]

        def pick(entry: Entry) -> Content:
            number = bisect.bisect_right(starts, entry.offset) - 1
            # A reader of its own, so that threads do not share a file position.
            own = pq.ParquetFile(RangeFile(shard), metadata=metadata, pre_buffer=False)
            group = own.read_row_group(number, tables.columns_for(entry, whole), use_threads=False)
            (row,) = group.slice(entry.offset - starts[number], 1).to_pylist()
            return tables.content(row, entry, whole)

        return pick


def _may_have_nulls(statistics: Any) -> bool:
    return statistics is None or not statistics.has_null_count or statistics.null_count > 0


def _row_groups(samples: Iterable[Sample]) -> Iterator[list[Fields]]:
    rows, size = [], 0
    for sample in samples:
        row = as_row(sample)
        rows.append({k: v.tolist() if hasattr(v, "tolist") else v for k, v in row.items()})
        size += sum(
            len(v) for name, v in row.items() if isinstance(v, bytes | str) and name != "key"
        )
        if size >= ROW_GROUP_SIZE:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _as(schema: Any, group: Any) -> Any:
    rows, present = group.num_rows, group.schema.names
    columns = [group[it.name] if it.name in present else pa.nulls(rows, it.type) for it in schema]
    return pa.table(columns, schema.names).cast(schema)


def _widened(writer: Any, group: Any, path: Path) -> Any:
    """A writer that can take `group`. A field that comes late has the file written again."""
    if writer is None:
        return pq.ParquetWriter(path, group.schema, **_PLAIN)
    schema = pa.unify_schemas([writer.schema, group.schema], promote_options="permissive")
    if schema == writer.schema:
        return writer
    writer.close()
    with pq.ParquetFile(path) as earlier:
        path.unlink()
        writer = pq.ParquetWriter(path, schema, **_PLAIN)
        for number in range(earlier.num_row_groups):
            writer.write_table(_as(schema, earlier.read_row_group(number)))
    return writer


FORMAT = Parquet()
