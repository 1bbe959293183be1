"""HDF5 files with one variable-length uint8 row per encoded sample."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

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


class HDF5(Format):
    extension = "h5"
    seeks = True

    def write(self, samples: Iterable[Sample], path: Path) -> None:
        keys, labels = [], []
        with h5py.File(path, "w") as file:
            kind = h5py.vlen_dtype(np.uint8)
            images = file.create_dataset("image", (0,), kind, maxshape=(None,), chunks=(1024,))
            for number, sample in enumerate(samples):
                images.resize((number + 1,))
                images[number] = np.frombuffer(sample.data, np.uint8)
                keys.append(sample.key)
                labels.append(sample.label)
            file.create_dataset("key", data=keys, dtype=h5py.string_dtype())
            file.create_dataset("label", data=labels, dtype=np.int64)

    def scan(self, path: Path) -> Iterator[Entry]:
        entries = []
        try:
            with h5py.File(path, "r") as file:
                rows = _rows(file)
                has_more = sum(name.lower() not in KEY_FIELDS + LABEL_FIELDS for name in file) > 1
                keys = _beside(file, KEY_FIELDS, len(rows), "")
                labels = _beside(file, LABEL_FIELDS, len(rows), -1)
                for number, key, label in zip(range(len(rows)), keys, labels, strict=False):
                    data = rows[number].tobytes()
                    named = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
                    labelled = label if isinstance(label, int) else -1
                    entries.append(Entry(named, number, len(data), labelled, digest(data)))
        except OSError as error:
            raise DataError(f"it is truncated, damaged or not HDF5: {error}") from None
        return iter(with_rest_as_extra(entries, path) if has_more else entries)

    def in_order(self, shard: Remote, entries: Iterable[Entry]) -> Iterator[bytes]:
        with h5py.File(as_file(shard), "r") as file:
            rows = _rows(file)
            for entry in entries:
                yield rows[entry.offset].tobytes()

    def at_random(self, shard: Remote) -> Callable[[Entry], bytes]:
        rows = _rows(h5py.File(RangeFile(shard), "r"))
        return lambda entry: rows[entry.offset].tobytes()


def _rows(file: Any) -> Any:
    tables = {name: item for name, item in file.items() if isinstance(item, h5py.Dataset)}
    tables = {name: table for name, table in tables.items() if table.ndim}
    ragged = [name for name in tables if h5py.check_vlen_dtype(tables[name].dtype) == np.uint8]
    name = choose_field(list(tables), DATA_FIELDS) or next(iter(ragged), None)
    if name is None:
        found = ", ".join(tables) or "none"
        raise DataError(f"it has no top-level dataset named image or data (found: {found})")
    return tables[name]


def _beside(file: Any, fields: tuple[str, ...], rows: int, default: object) -> Iterable[Any]:
    name = choose_field(list(file), fields)
    if name is None or getattr(file[name], "shape", None) != (rows,):
        return itertools.repeat(default)
    return list(file[name][:].tolist())


FORMAT = HDF5()
