"""Samples from Arrow's record batches, which Parquet and Arrow files both give."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...results.errors import DataError
from .. import names as labels
from ..names import Remarks
from .base import Content, Entry, Traits, digest, with_rest_as_extra
from .fields import WHOLE_ROW, Roles, as_json, choose_payload, key_of

_ROWS_AT_ONCE = 64
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_BINARY = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_TEXT = ("string", "large_string", "string_view")
Batches = Callable[[list[str] | None], Iterable[Any]]
"""Gives the record batches of a whole file, with at least the named columns."""


@contextlib.contextmanager
def naming_damage(format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DataError(f"it is truncated, damaged or not {format}: {error}") from None


def is_binary(kind: Any) -> bool:
    """Bytes, Hugging Face's struct of `bytes` and `path`, or a list of either."""
    if isinstance(kind, (*_LISTS, pa.DictionaryType)):
        return is_binary(kind.value_type)
    if isinstance(kind, pa.StructType):
        return any(field.name == "bytes" and is_binary(field.type) for field in kind)
    return str(kind).partition("[")[0] in _BINARY


def _split(value: Any) -> tuple[bytes | None, Any]:
    """The first bytes in a value, and what else it holds."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            data, rest = _split(item)
            if data is not None:
                others = [*value[:number], *[rest] * bool(rest), *value[number + 1 :]]
                return data, others or None
        return None, None
    if isinstance(value, dict):
        rest = value | {"bytes": None}
        return value["bytes"], rest if any(part is not None for part in rest.values()) else None
    return value.encode() if isinstance(value, str) else value, None


def _rows(batches: Iterable[Any], columns: list[str] | None) -> Iterator[dict[str, Any]]:
    for batch in batches:
        chosen = batch.select(columns) if columns else batch
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            yield from chosen.slice(start, _ROWS_AT_ONCE).to_pylist()


def _payload_column(schema: Any, batches: Batches) -> str | None:
    """A column that is null throughout, as that of images which lie elsewhere, is none."""
    binary = [field.name for field in schema if is_binary(field.type)]
    columns = binary + [field.name for field in schema if str(field.type) in _TEXT]
    examples: dict[str, bytes] = {}
    for number, row in enumerate(_rows(batches(columns), columns) if columns else ()):
        found = {name: _split(value)[0] for name, value in row.items()}
        examples = {name: data for name, data in found.items() if data is not None} | examples
        if examples.keys() >= {*binary} and (number >= _ROWS_AT_ONCE or len(examples) == len(row)):
            break
    texts = {name: data for name, data in examples.items() if name not in binary}
    column = choose_payload({name: examples[name] for name in binary if name in examples}, texts)
    return None if column in Roles.among(schema.names, None) and column in texts else column


def scan(schema: Any, batches: Batches, path: Path, remarks: Remarks) -> list[Entry]:
    column = _payload_column(schema, batches)
    roles = Roles.among(schema.names, column)
    is_text = column is not None and not is_binary(schema.field(column).type)
    traits = Traits("txt" * is_text, column) if column else Traits("json", WHOLE_ROW)
    used = [name for name in roles if name] if column else None
    entries, has_more = [], bool(used) and len(schema) > len(used or ())
    for number, row in enumerate(_rows(batches(used), used)):
        data, rest = _payload(row, traits)
        if data is None:
            remarks.note(f"rows left out, as their {column} is null", f"row {number}")
            remarks.rival("with null rows", 1)
            continue
        has_more |= isinstance(rest, list)
        label = labels.label_of(row.get(roles.label or ""), remarks, f"row {number}")
        key = key_of(row.get(roles.key or ""))
        entries.append(Entry(key, number, len(data), label, digest(data), 0, traits))
    return with_rest_as_extra(entries, path) if has_more else entries


def _payload(row: dict[str, Any], traits: Traits) -> tuple[bytes | None, Any]:
    if traits.column == WHOLE_ROW:
        return as_json(row), None
    data, rest = _split(row[traits.column or "image"])
    return data or b"" if traits.extension == "txt" else data, rest


def columns_for(entry: Entry, whole: bool) -> list[str] | None:
    return None if whole or entry.traits.column == WHOLE_ROW else [entry.traits.column or "image"]


def content(row: dict[str, Any], entry: Entry, whole: bool) -> Content:
    (data, rest), column = _payload(row, entry.traits), entry.traits.column or "image"
    if not whole:
        return data or b"", None
    fields = row if column == WHOLE_ROW else Roles.among(row, column).others(row)
    return data or b"", fields | ({} if rest is None else {column: rest})


def in_order(batches: Batches, entries: Iterable[Entry], whole: bool) -> Iterator[Content]:
    rows, position = None, 0
    for entry in entries:
        columns = columns_for(entry, whole)
        rows = rows or _rows(batches(columns), columns)
        if (row := next(itertools.islice(rows, entry.offset - position, None), None)) is None:
            raise DataError(f"it ends before row {entry.offset:,}")
        position = entry.offset + 1
        yield content(row, entry, whole)
