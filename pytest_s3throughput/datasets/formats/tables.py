"""Parquet and Arrow files. Both give Arrow's record batches, with a sample in each row."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...results.errors import DataError
from ..samples import (
    WHOLE_ROW,
    Count,
    Entry,
    Fields,
    Remarks,
    Roles,
    Sample,
    Traits,
    as_json,
    as_row,
    choose_payload,
    digest,
    key_of,
    other_fields,
)
from .base import Content, Format, RangeFile, Shard, as_file, no_ranges, with_rest_as_extra

ROW_GROUP_SIZE = 1 << 20
"""A row group is the least that can be read. Small groups keep ranged reads cheap."""
_WRITER_OPTIONS = {"compression": "none", "use_dictionary": False, "write_statistics": False}
_ROWS_AT_ONCE = 64
"""Rows become Python objects a few at a time, so that no large batch is held twice."""
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BINARY_TYPES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_TEXT_TYPES = ("string", "large_string", "string_view")

ReadBatches = Callable[[list[str] | None], Iterable[Any]]
"""Gives the record batches of a whole file, with at least the named columns."""


class Parquet(Format):
    extension = "parquet"
    seeks = True
    is_counted = True
    counts_cheaply = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        writer = None
        try:
            for rows in _row_groups(samples):
                columns = dict.fromkeys(name for row in rows for name in row)
                group = pa.table({name: [row.get(name) for row in rows] for name in columns})
                writer = writer or pq.ParquetWriter(path, group.schema, **_WRITER_OPTIONS)
                group = _widened(group, writer.schema)
                if group.schema != writer.schema:  # A field came late, or needs a wider type.
                    writer.close()
                    writer = _rewritten(path, group.schema)
                writer.write_table(group)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise DataError(
                f"the samples' fields fit no Parquet table ({error}); use tar"
            ) from None
        finally:
            if writer:
                writer.close()

    def scan(self, shard: Shard, remarks: Remarks) -> list[Entry]:
        with _reporting_damage("Parquet"), pq.ParquetFile(shard.path) as file:

            def batches(columns: list[str] | None) -> Any:
                return file.iter_batches(_ROWS_AT_ONCE, columns=columns)

            return _scan(shard, file.schema_arrow, batches, remarks)

    def count(self, shard: Shard, remarks: Remarks) -> Count | None:
        with _reporting_damage("Parquet"):
            metadata = pq.ParquetFile(RangeFile(shard)).metadata
        column_sizes: Counter[int] = Counter()
        for group in map(metadata.row_group, range(metadata.num_row_groups)):
            for number in range(group.num_columns):
                column = metadata.schema.column(number)
                chunk = group.column(number)
                column_sizes[number] += chunk.total_compressed_size
                is_binary = "BYTE" in column.physical_type and column.logical_type.type == "NONE"
                if is_binary and column.max_definition_level and _may_have_nulls(chunk.statistics):
                    return None  # A row without its bytes is no sample.
        return Count(metadata.num_rows, max(column_sizes.values(), default=0))

    def can_skip_to(self, entry: Entry) -> bool:
        return False  # One row group may hold the whole file.

    def in_order(
        self, shard: Shard, entries: Iterable[Entry], with_fields: bool
    ) -> Iterator[Content]:
        file = pq.ParquetFile(as_file(shard), pre_buffer=False)

        def groups(columns: list[str] | None) -> Iterator[Any]:
            for group in range(file.num_row_groups):
                yield file.read_row_group(group, columns=columns, use_threads=False)

        return _in_order(groups, entries, with_fields)

    def at_random(self, shard: Shard, with_fields: bool) -> Callable[[Entry], Content]:
        metadata = pq.ParquetFile(RangeFile(shard), pre_buffer=False).metadata
        rows = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        starts = [0, *itertools.accumulate(rows)]

        def pick(entry: Entry) -> Content:
            number = bisect.bisect_right(starts, entry.offset) - 1
            # Each call has a reader of its own, so that threads do not share a file position.
            file = pq.ParquetFile(RangeFile(shard), metadata=metadata, pre_buffer=False)
            group = file.read_row_group(number, _columns_for(entry, with_fields), use_threads=False)
            (row,) = group.slice(entry.offset - starts[number], 1).to_pylist()
            return _content(row, entry, with_fields)

        return pick


def _may_have_nulls(statistics: Any) -> bool:
    return statistics is None or not statistics.has_null_count or statistics.null_count > 0


def _row_groups(samples: Iterable[Sample]) -> Iterator[list[Fields]]:
    """Yield the samples as lists of rows, each of about `ROW_GROUP_SIZE` bytes."""
    rows = []
    size = 0
    for sample in samples:
        row = {}
        for name, value in as_row(sample).items():
            row[name] = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, bytes | str) and name != "key":
                size += len(value)
        rows.append(row)
        if size >= ROW_GROUP_SIZE:
            yield rows
            rows = []
            size = 0
    if rows:
        yield rows


def _widened(group: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the rows with columns and types that also fit `schema`. Added columns hold nulls."""
    return pa.concat_tables([schema.empty_table(), group], promote_options="permissive")


def _rewritten(path: Path, schema: pa.Schema) -> pq.ParquetWriter:
    """Write a closed file's row groups again with a wider schema, and return the open writer."""
    with pq.ParquetFile(path) as earlier:
        path.unlink()
        writer = pq.ParquetWriter(path, schema, **_WRITER_OPTIONS)
        for number in range(earlier.num_row_groups):
            writer.write_table(_widened(earlier.read_row_group(number), schema))
    return writer


class Arrow(Format):
    """Arrow's files and streams, as Feather and Hugging Face's `save_to_disk` write them."""

    seeks = True
    is_counted = True

    def scan(self, shard: Shard, remarks: Remarks) -> list[Entry]:
        with _reporting_damage("Arrow"), pa.memory_map(str(shard.path)) as file:
            return _scan(shard, _open_arrow(file).schema, lambda _: _arrow_batches(file), remarks)

    def count(self, shard: Shard, remarks: Remarks) -> Count | None:
        with _reporting_damage("Arrow"), pa.memory_map(str(shard.path)) as file:
            if any(_is_binary(field.type) for field in _open_arrow(file).schema):
                return None  # A row without its bytes is no sample.
            return Count(sum(batch.num_rows for batch in _arrow_batches(file)), shard.size)

    def can_skip_to(self, entry: Entry) -> bool:
        return False

    def in_order(
        self, shard: Shard, entries: Iterable[Entry], with_fields: bool
    ) -> Iterator[Content]:
        file = as_file(shard)
        return _in_order(lambda _: _arrow_batches(file), entries, with_fields)

    def at_random(self, shard: Shard, with_fields: bool) -> Callable[[Entry], Content]:
        raise no_ranges(shard, "is Arrow")


def _open_arrow(file: Any) -> Any:
    file.seek(0)
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    return pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _arrow_batches(file: Any) -> Iterator[Any]:
    batches = _open_arrow(file)
    if not isinstance(batches, pa.RecordBatchReader):
        batches = map(batches.get_batch, range(batches.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # Arrow trusts its offsets, and bad ones would crash the process.
        yield batch


@contextlib.contextmanager
def _reporting_damage(format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"it is truncated, damaged or not {format}: {error}") from None


def _is_binary(kind: Any) -> bool:
    """Return whether a type is bytes, Hugging Face's struct with `bytes`, or a list of either."""
    if isinstance(kind, (*_LIST_TYPES, pa.DictionaryType)):
        return _is_binary(kind.value_type)
    if isinstance(kind, pa.StructType):
        return any(field.name == "bytes" and _is_binary(field.type) for field in kind)
    return str(kind).partition("[")[0] in _BINARY_TYPES


def _split_bytes(value: Any) -> tuple[bytes | None, Any]:
    """Return the first bytes in a cell, and what else it holds."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            data, rest = _split_bytes(item)
            if data is not None:
                others = value.copy()
                others[number : number + 1] = [rest] if rest else []
                return data, others or None
        return None, None
    if isinstance(value, dict):
        rest = value | {"bytes": None}
        has_rest = any(part is not None for part in rest.values())
        return value["bytes"], (rest if has_rest else None)
    return (value.encode() if isinstance(value, str) else value), None


def _rows(batches: ReadBatches, columns: list[str] | None) -> Iterator[dict[Any, Any]]:
    for batch in batches(columns):
        chosen = batch.select(columns) if columns else batch
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            yield from chosen.slice(start, _ROWS_AT_ONCE).to_pylist()


def _payload_column(schema: Any, batches: ReadBatches) -> str | None:
    """Choose the payload's column. A column of nulls, as for images kept elsewhere, is skipped."""
    binary = [field.name for field in schema if _is_binary(field.type)]
    columns = binary + [field.name for field in schema if str(field.type) in _TEXT_TYPES]
    if not columns:
        return None
    examples: dict[str, bytes] = {}
    for number, row in enumerate(_rows(batches, columns)):
        found = {name: _split_bytes(value)[0] for name, value in row.items()}
        examples = {name: data for name, data in found.items() if data is not None} | examples
        has_enough_text = number >= _ROWS_AT_ONCE or len(examples) == len(row)
        if examples.keys() >= set(binary) and has_enough_text:
            break
    texts = {name: data for name, data in examples.items() if name not in binary}
    column = choose_payload({name: examples[name] for name in binary if name in examples}, texts)
    is_key_or_label = column in texts and column in Roles.among(schema.names, None)
    return None if is_key_or_label else column


def _scan(shard: Shard, schema: Any, batches: ReadBatches, remarks: Remarks) -> list[Entry]:
    column = _payload_column(schema, batches)
    roles = Roles.among(schema.names, column)
    if column:
        traits = Traits("" if _is_binary(schema.field(column).type) else "txt", column)
        used = [name for name in roles if name]
        has_more_fields = len(schema) > len(used)
    else:
        traits = Traits("json", WHOLE_ROW)
        used = None
        has_more_fields = False
    entries = []
    for number, row in enumerate(_rows(batches, used)):
        data, rest = _split_payload(row, traits)
        if data is None:
            remarks.note(f"rows left out, as their {column} is null", f"row {number}")
            remarks.rival("with null rows", 1)
            continue
        has_more_fields |= isinstance(rest, list)
        label = remarks.label_of(row.get(roles.label), f"row {number}")
        key = key_of(row.get(roles.key))
        entries.append(Entry(key, number, len(data), label, digest(data), 0, traits))
    return with_rest_as_extra(entries, shard) if has_more_fields else entries


def _split_payload(row: dict[str, Any], traits: Traits) -> tuple[bytes | None, Any]:
    if traits.column == WHOLE_ROW:
        return as_json(row), None
    data, rest = _split_bytes(row[traits.column])
    if data is None and traits.extension == "txt":
        data = b""
    return data, rest


def _columns_for(entry: Entry, with_fields: bool) -> list[str] | None:
    needs_all = with_fields or entry.traits.column == WHOLE_ROW
    return None if needs_all else [entry.traits.column]


def _content(row: dict[str, Any], entry: Entry, with_fields: bool) -> Content:
    data, rest = _split_payload(row, entry.traits)
    if not with_fields:
        return data or b"", None
    column = entry.traits.column
    fields = row if column == WHOLE_ROW else other_fields(row, column)
    if rest is not None:
        fields[column] = rest
    return data or b"", fields


def _in_order(
    batches: ReadBatches, entries: Iterable[Entry], with_fields: bool
) -> Iterator[Content]:
    rows = None
    position = 0
    for entry in entries:
        if rows is None:
            rows = _rows(batches, _columns_for(entry, with_fields))
        row = next(itertools.islice(rows, entry.offset - position, None), None)
        if row is None:
            raise DataError(f"it ends before row {entry.offset:,}")
        position = entry.offset + 1
        yield _content(row, entry, with_fields)
