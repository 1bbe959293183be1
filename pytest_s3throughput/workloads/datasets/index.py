"""Every sample of a dataset: where it lies, and what it should be.

Flat arrays in a file that workers map, so that no worker has a copy of its own.
"""

from __future__ import annotations

import functools
import json
import mmap
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .formats.base import Entry, Part, Traits
from .labels import NO_CLASS, classes_of
from .outline import Arrays, Outline, as_array, encoded_name
from .remarks import Remarks

_OF_SAMPLES = ("key_ends", "offsets", "lengths", "labels", "digests")
_COLUMNS = (
    *("name_ends", "sizes", "sample_ends", "companion_ends", "companion_sizes"),
    *(*_OF_SAMPLES, "extras", "part_ends", "traits"),
)
_BLOBS = ("names", "companions", "keys", "parts")
_Layout = dict[str, tuple[str, int, int]]
"""Each array's type, length and offset."""
_TAR_FRAMING, _TAR_ENDING = 2048, 10240
"""A header, padding and a label for each sample, and what pads the archive."""


class Index(Outline):
    def __init__(self, arrays: Arrays, mapping: tuple[Path, _Layout] | None = None) -> None:
        super().__init__(arrays)
        self._mapping = mapping
        self.lengths, self.extras = arrays["lengths"], arrays["extras"]

    @functools.cached_property
    def payload_bytes(self) -> int:
        return int(self.lengths.sum())

    @functools.cached_property
    def stored_bytes(self) -> tuple[int, int]:
        payload = _by_object(self.lengths, self.sample_ends)
        whole = payload + _by_object(self.extras, self.sample_ends)
        stored = whole if self._about.get("is_loose") else np.minimum(whole, self.sizes)
        return round((payload * (stored / np.maximum(whole, 1))).sum()), int(stored.sum())

    @functools.cached_property
    def _traits(self) -> list[Traits]:
        stored = self._about.get("traits", [Traits()])
        return [Traits(*rest)._replace(shape=tuple(shape)) for *rest, shape in stored]

    def key(self, sample: int) -> str:
        return self._bytes("keys", "key_ends", sample).decode()

    def entry(self, sample: int, with_parts: bool = False) -> Entry:
        arrays = self._arrays
        parts = with_parts and self._bytes("parts", "part_ends", sample)
        return Entry(
            self.key(sample),
            int(arrays["offsets"][sample]),
            int(self.lengths[sample]),
            int(arrays["labels"][sample]),
            int(arrays["digests"][sample]),
            int(self.extras[sample]),
            self._traits[arrays["traits"][sample]],
            tuple(Part(*part) for part in json.loads(parts)) if parts else (),
        )

    @classmethod
    def completed(cls, stored: Arrays) -> Arrays:
        arrays = super().completed(stored) | {name: stored[name] for name in (*_OF_SAMPLES, "keys")}
        arrays["extras"] = stored["extras"] if "extras" in stored else _likely_extras(arrays)
        zeros = np.zeros_like(arrays["lengths"])
        defaults: Arrays = {"part_ends": zeros, "traits": zeros, "parts": np.zeros(0, np.uint8)}
        return arrays | {name: stored.get(name, default) for name, default in defaults.items()}

    def shared_through(self, folder: Path) -> Index:
        """The same index, which pickles as a path. One file, since each map takes a descriptor."""
        layout: _Layout = {}
        with open(path := folder / "index", "wb") as file:
            for name, values in self._arrays.items():
                layout[name] = values.dtype.str, len(values), file.tell()
                file.writelines([np.ascontiguousarray(values).data, bytes(-values.nbytes % 8)])
        return _mapped(path, layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_mapped, self._mapping) if self._mapping else (Index, (self._arrays,))


def _by_object(values: NDArray[Any], sample_ends: NDArray[Any]) -> NDArray[Any]:
    totals: NDArray[Any] = np.concatenate([[0], values.cumsum()])[sample_ends]
    return np.diff(totals, prepend=0)


def _likely_extras(arrays: Arrays) -> NDArray[Any]:
    """For an index that did not record them: what no framing could explain."""
    counts = np.diff(arrays["sample_ends"], prepend=0)
    rest = arrays["sizes"] - _by_object(arrays["lengths"], arrays["sample_ends"])
    each = rest // np.maximum(counts, 1) - _TAR_FRAMING
    has_more = rest > 2 * _TAR_FRAMING * counts + _TAR_ENDING  # long names double the framing
    return np.repeat(np.where(has_more, each, 0), counts)


def _mapped(path: Path, layout: _Layout) -> Index:
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays = {name: np.frombuffer(data, *place) for name, place in layout.items()}
    return Index(arrays, (path, layout))


class IndexBuilder:
    """`is_loose` says that each object is one sample, whose parts are companions."""

    def __init__(self, is_loose: bool = False) -> None:
        self.remarks, self._is_loose = Remarks(), is_loose
        self._columns = {name: array("Q" if name == "digests" else "q") for name in _COLUMNS}
        self._blobs = {name: bytearray() for name in _BLOBS}
        self._traits: dict[Traits, int] = {}
        self._folders: dict[str, int] = {}
        self._class_names: dict[str, int] = {}
        self._folder_of, self._class_of = array("q"), array("q")

    def __len__(self) -> int:
        return len(self._folder_of)

    def _append(self, blob: str, ends: str, data: bytes) -> None:
        self._blobs[blob] += data
        self._columns[ends].append(len(self._blobs[blob]))

    def add_companion(self, name: str, size: int) -> int:
        """Returns its number."""
        self._append("companions", "companion_ends", encoded_name(name))
        self._columns["companion_sizes"].append(size)
        return len(self._columns["companion_sizes"]) - 1

    def add(self, name: str, size: int, entries: Iterable[Entry]) -> None:
        columns = self._columns
        for entry in entries:
            self._append("keys", "key_ends", entry.key.encode(errors="replace"))
            self._append(
                "parts", "part_ends", json.dumps(entry.parts).encode() if entry.parts else b""
            )
            columns["offsets"].append(entry.offset)
            columns["lengths"].append(entry.length)
            columns["digests"].append(entry.digest)
            columns["extras"].append(entry.extra)
            columns["traits"].append(_number(self._traits, entry.traits))
            label = entry.label
            columns["labels"].append(-1 if isinstance(label, str) else label)
            self._class_of.append(
                _number(self._class_names, label) if isinstance(label, str) else -1
            )
            self._folder_of.append(_number(self._folders, entry.key.rpartition("/")[0]))
        self._append("names", "name_ends", encoded_name(name))
        columns["sizes"].append(size)
        columns["sample_ends"].append(len(self))

    def finish(self) -> Index:
        arrays: Arrays = {name: np.array(it, it.typecode) for name, it in self._columns.items()}
        arrays |= {name: np.frombuffer(blob, np.uint8) for name, blob in self._blobs.items()}
        arrays["labels"] = self._labels(arrays["labels"])
        about = {"remarks": vars(self.remarks), "traits": [*self._traits]}
        return Index(arrays | {"about": as_array(about | {"is_loose": self._is_loose})})

    def _labels(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        """Classes that have names are numbered in the order of those."""
        if self._class_names:
            first = int(numbers.max(initial=-1)) + 1
            order = {name: n for n, name in enumerate(sorted(self._class_names), first)}
            named = np.array(self._class_of, np.int64)
            return np.where(
                named < 0, numbers, np.array([*map(order.get, self._class_names)])[named]
            )
        if (numbers == -1).all() and NO_CLASS not in self.remarks.notes:
            return np.array(classes_of(self._folders), np.int64)[
                np.array(self._folder_of, np.int64)
            ]
        return numbers


def _number(numbers: dict[Any, int], value: object) -> int:
    return numbers.setdefault(value, len(numbers))
