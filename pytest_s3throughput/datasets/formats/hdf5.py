"""HDF5 files with a row for each sample: encoded bytes, text, or an array."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...results.errors import DataError
from .. import names as labels
from ..names import Remarks
from .base import Content, Entry, Format, Sample, Traits, check_size, digest, with_rest_as_extra
from .fields import DATA_FIELDS, Roles, as_files, choose_field, choose_payload, key_of
from .files import RangeFile, Remote, as_file

with contextlib.suppress(ImportError):
    import hdf5plugin  # noqa: F401  # registers Blosc and other filters


class HDF5(Format):
    extension = "h5"
    seeks = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        keys, numbers = [], []
        kind, tables = h5py.vlen_dtype(np.uint8), {}
        with h5py.File(path, "w") as file:
            for number, sample in enumerate(samples):
                files = {"image": sample.data} | as_files(sample, ["image", "key", "label", ""])
                for name, data in files.items():
                    if name not in tables:
                        options = {"maxshape": (None,), "chunks": (1024,)}
                        tables[name] = file.create_dataset(name, (0,), kind, **options)
                    tables[name].resize((number + 1,))
                    tables[name][number] = np.frombuffer(data, np.uint8)
                keys.append(sample.key)
                numbers.append(sample.label)
            for table in tables.values():
                table.resize((len(keys),))
            file.create_dataset("key", data=keys, dtype=h5py.string_dtype())
            file.create_dataset("label", data=numbers, dtype=np.int64)

    def scan(self, path: Path, remarks: Remarks) -> list[Entry]:
        entries = []
        try:
            with h5py.File(path, "r") as file:
                column = _payload_table(_tables(file))
                beside = _beside(file, column)
                rows, roles = beside[column], Roles.among(beside, column)
                for name in sorted(file.keys() - beside.keys()):
                    remarks.note(
                        "HDF5 datasets left out, as they have no row for each sample", name
                    )
                traits = _traits(rows, column)
                stored, keys = (beside[name][:] if name else None for name in roles[1:])
                for number in range(len(rows)):
                    data, place = _bytes(rows[number]), f"row {number}"
                    key = "" if keys is None else key_of(_value(keys, number))
                    label = (
                        -1 if stored is None else labels.label_of(stored[number], remarks, place)
                    )
                    entries.append(Entry(key, number, len(data), label, digest(data), 0, traits))
                has_more = bool(beside.keys() - {*roles})
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise DataError(f"it is truncated, damaged or not HDF5: {error}") from None
        return with_rest_as_extra(entries, path) if has_more else entries

    def in_order(self, shard: Remote, entries: Iterable[Entry], whole: bool) -> Iterator[Content]:
        with h5py.File(as_file(shard), "r") as file:
            yield from map(_picker(file, whole), entries)

    def at_random(self, shard: Remote, whole: bool) -> Callable[[Entry], Content]:
        return _picker(h5py.File(RangeFile(shard), "r"), whole)


def _picker(file: Any, whole: bool) -> Callable[[Entry], Content]:
    tables: dict[str, Any] = {}

    def pick(entry: Entry) -> Content:
        column = entry.traits.column or "image"
        if not tables:
            tables.update(_beside(file, column) if whole else {column: file[column]})
        data = _bytes(tables[column][entry.offset])
        if not whole:
            return data, None
        row = {name: _value(it, entry.offset) for name, it in tables.items() if name != column}
        return data, Roles.among(row, column).others(row)

    return pick


def _tables(file: Any) -> dict[str, Any]:
    found = {}
    for name, item in file.items():
        with contextlib.suppress(TypeError):  # a type that NumPy lacks, such as PyTables' times
            if isinstance(item, h5py.Dataset) and item.dtype and item.ndim:
                found[name] = item
    return found


def _beside(file: Any, column: str) -> dict[str, Any]:
    """Those that can be read, and have as many rows."""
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
    if (number := _missing_filter(tables[name])) is not None:
        raise DataError(f"its dataset {name} needs HDF5's filter {number}; pip install hdf5plugin")
    check_size(f"a row of {name}", tables[name].nbytes // max(len(tables[name]), 1))
    return name


def _missing_filter(table: Any) -> int | None:
    settings = table.id.get_create_plist()
    numbers = (settings.get_filter(at)[0] for at in range(settings.get_nfilters()))
    return next((number for number in numbers if not h5py.h5z.filter_avail(number)), None)


def _traits(rows: Any, column: str) -> Traits:
    """One row of uint8 is an encoded file."""
    if rows.dtype.kind in "biuf" and (rows.ndim > 2 or rows.dtype != np.uint8):
        return Traits("bin", column, dtype=rows.dtype.str, shape=rows.shape[1:])
    is_text = rows.dtype.kind == "O" and rows.ndim == 1 and h5py.check_string_dtype(rows.dtype)
    return Traits("txt" if is_text else "", column)


def _bytes(row: Any) -> bytes:
    if isinstance(row, np.ndarray) and row.dtype.hasobject:  # several of variable length
        return b"".join(map(_bytes, row))
    return bytes(row) if isinstance(row, bytes) else bytes(row.tobytes())


def _value(table: Any, number: int) -> Any:
    row = table[number]
    if isinstance(row, np.ndarray) and not row.dtype.hasobject:
        return row.tobytes() if table.dtype.hasobject and row.dtype == np.uint8 else row
    return row.tolist() if hasattr(row, "tolist") else row


FORMAT = HDF5()
