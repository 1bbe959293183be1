"""HDF5 files with a row for each sample: encoded bytes, text, or an array.

What HDF5 calls a dataset is called a table here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...results.errors import DataError
from ..samples import (
    DATA_FIELDS,
    Entry,
    Remarks,
    Roles,
    Sample,
    Traits,
    as_files,
    check_size,
    choose_field,
    choose_payload,
    digest,
    key_of,
    other_fields,
)
from .base import Content, Format, RangeFile, Shard, as_file, with_rest_as_extra

with contextlib.suppress(ImportError):
    import hdf5plugin  # noqa: F401  # Importing it registers Blosc and other filters.

_GROWING_TABLE = {"dtype": h5py.vlen_dtype(np.uint8), "maxshape": (None,), "chunks": (1024,)}


class HDF5(Format):
    extension = "h5"
    seeks = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        keys = []
        labels = []
        tables = {}
        with h5py.File(path, "w") as file:
            for number, sample in enumerate(samples):
                files = {"image": sample.data} | as_files(sample, ["image", "key", "label", ""])
                for name, data in files.items():
                    if name not in tables:
                        tables[name] = file.create_dataset(name, (0,), **_GROWING_TABLE)
                    tables[name].resize((number + 1,))
                    tables[name][number] = np.frombuffer(data, np.uint8)
                keys.append(sample.key)
                labels.append(sample.label)
            for table in tables.values():
                table.resize((len(keys),))
            file.create_dataset("key", data=keys, dtype=h5py.string_dtype())
            file.create_dataset("label", data=labels, dtype=np.int64)

    def scan(self, shard: Shard, remarks: Remarks) -> list[Entry]:
        try:
            with h5py.File(shard.path, "r") as file:
                return _scan(shard, file, remarks)
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise DataError(f"it is truncated, damaged or not HDF5: {error}") from None

    def in_order(
        self, shard: Shard, entries: Iterable[Entry], with_fields: bool
    ) -> Iterator[Content]:
        with h5py.File(as_file(shard), "r") as file:
            yield from map(_picker(file, with_fields), entries)

    def at_random(self, shard: Shard, with_fields: bool) -> Callable[[Entry], Content]:
        return _picker(h5py.File(RangeFile(shard), "r"), with_fields)


def _scan(shard: Shard, file: Any, remarks: Remarks) -> list[Entry]:
    column = _payload_table(_tables(file))
    tables = _tables_like(file, column)
    for name in sorted(file.keys() - tables.keys()):
        remarks.note("HDF5 datasets left out, as they have no row for each sample", name)
    roles = Roles.among(tables, column)
    traits = _traits(tables[column], column)
    labels = tables[roles.label][:] if roles.label else None
    keys = tables[roles.key][:] if roles.key else None
    entries = []
    for number in range(len(tables[column])):
        data = _bytes(tables[column][number])
        key = "" if keys is None else key_of(_value(keys, number))
        label = -1 if labels is None else remarks.label_of(labels[number], f"row {number}")
        entries.append(Entry(key, number, len(data), label, digest(data), 0, traits))
    return with_rest_as_extra(entries, shard) if tables.keys() - set(roles) else entries


def _picker(file: Any, with_fields: bool) -> Callable[[Entry], Content]:
    """Return a function that reads an entry's row from the open file."""
    tables: dict[str, Any] = {}

    def pick(entry: Entry) -> Content:
        column = entry.traits.column
        if not tables:
            tables.update(_tables_like(file, column) if with_fields else {column: file[column]})
        data = _bytes(tables[column][entry.offset])
        if not with_fields:
            return data, None
        row = {name: _value(tables[name], entry.offset) for name in tables if name != column}
        return data, other_fields(row, column)

    return pick


def _tables(file: Any) -> dict[str, Any]:
    found = {}
    for name, item in file.items():
        with contextlib.suppress(TypeError):  # NumPy lacks some types, such as PyTables' times.
            if isinstance(item, h5py.Dataset) and item.dtype and item.ndim:
                found[name] = item
    return found


def _tables_like(file: Any, column: str) -> dict[str, Any]:
    """Return the tables that can be read and have as many rows as the one named `column`."""
    rows = len(file[column])
    return {
        name: table
        for name, table in _tables(file).items()
        if len(table) == rows and _missing_filter(table) is None
    }


def _payload_table(tables: dict[str, Any]) -> str:
    name = choose_field(tables, DATA_FIELDS)
    if name is None:
        examples = {
            name: _bytes(table[0]) if len(table) and _missing_filter(table) is None else b""
            for name, table in tables.items()
            if table.ndim > 1 or table.dtype.kind in "OSV"
        }
        name = choose_payload(examples, {})
    if name is None:
        found = ", ".join(tables) or "none"
        raise DataError(f"it has no top-level dataset named image or data (found: {found})")
    missing = _missing_filter(tables[name])
    if missing is not None:
        raise DataError(f"its dataset {name} needs HDF5's filter {missing}; pip install hdf5plugin")
    check_size(f"a row of {name}", tables[name].nbytes // max(len(tables[name]), 1))
    return name


def _missing_filter(table: Any) -> int | None:
    """Return the number of a compression filter that the table needs and h5py lacks."""
    settings = table.id.get_create_plist()
    filters = (settings.get_filter(place)[0] for place in range(settings.get_nfilters()))
    return next((number for number in filters if not h5py.h5z.filter_avail(number)), None)


def _traits(table: Any, column: str) -> Traits:
    """Describe the table's rows. Numbers are an array, but a flat row of uint8 is a file."""
    dtype = table.dtype
    if dtype.kind in "biuf" and (table.ndim > 2 or dtype != np.uint8):
        return Traits("bin", column, dtype=dtype.str, shape=table.shape[1:])
    is_text = dtype.kind == "O" and table.ndim == 1 and h5py.check_string_dtype(dtype)
    return Traits("txt" if is_text else "", column)


def _bytes(row: Any) -> bytes:
    if isinstance(row, np.ndarray) and row.dtype.hasobject:  # It has several variable-length items.
        return b"".join(map(_bytes, row))
    return bytes(row) if isinstance(row, bytes) else bytes(row.tobytes())


def _value(table: Any, number: int) -> Any:
    row = table[number]
    if isinstance(row, np.ndarray) and not row.dtype.hasobject:
        is_file = table.dtype.hasobject and row.dtype == np.uint8
        return row.tobytes() if is_file else row
    return row.tolist() if hasattr(row, "tolist") else row
