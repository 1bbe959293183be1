"""Every sample of a dataset: where it lies, and what it should be.

Flat arrays in files that workers map, so that no worker has a copy of its own.
"""

from __future__ import annotations

import functools
import io
import zipfile
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...model.errors import DataError
from .formats.base import Entry

_COLUMNS = {
    "name_ends": "q",
    "sizes": "q",
    "sample_ends": "q",
    "key_ends": "q",
    "offsets": "q",
    "lengths": "q",
    "labels": "q",
    "digests": "Q",
    "extras": "q",
}
_ARRAYS = (*_COLUMNS, "names", "keys")
_TAR_FRAMING, _TAR_ENDING = 2048, 10240
"""A header, padding and a label for each sample, and what pads the archive."""


class Index:
    """Objects are numbered from 0, and so are samples, object by object."""

    def __init__(self, arrays: dict[str, NDArray[Any]], folder: Path | None = None) -> None:
        self._arrays = arrays
        self._folder = folder
        self.sizes = arrays["sizes"]
        self.lengths = arrays["lengths"]
        self.sample_ends = arrays["sample_ends"]

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def objects(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def payload_bytes(self) -> int:
        return int(self.lengths.sum())

    @functools.cached_property
    def stored_bytes(self) -> tuple[int, int]:
        """Of all samples, without and with their other parts. Compressed, if a shard is."""
        payload = _by_object(self.lengths, self.sample_ends)
        whole = payload + _by_object(self._arrays["extras"], self.sample_ends)
        stored = np.minimum(whole, self.sizes)
        return round((payload * (stored / np.maximum(whole, 1))).sum()), int(stored.sum())

    def _text(self, blob: str, ends: str, number: int) -> str:
        start = self._arrays[ends][number - 1] if number else 0
        return self._arrays[blob][start : self._arrays[ends][number]].tobytes().decode()

    def name(self, object_number: int) -> str:
        return self._text("names", "name_ends", object_number)

    def key(self, sample: int) -> str:
        return self._text("keys", "key_ends", sample)

    def entry(self, sample: int) -> Entry:
        arrays = self._arrays
        return Entry(
            self.key(sample),
            int(arrays["offsets"][sample]),
            int(self.lengths[sample]),
            int(arrays["labels"][sample]),
            int(arrays["digests"][sample]),
            int(arrays["extras"][sample]),
        )

    def samples_of(self, object_number: int) -> range:
        start = self.sample_ends[object_number - 1] if object_number else 0
        return range(start, self.sample_ends[object_number])

    def object_of(self, sample: int) -> int:
        return int(self.sample_ends.searchsorted(sample, side="right"))

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **self._arrays)  # type: ignore[arg-type]
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, origin: str) -> Index:
        try:
            with np.load(io.BytesIO(data)) as stored:
                arrays = {name: stored[name] for name in _ARRAYS if name != "extras"}
                extras = stored["extras"] if "extras" in stored else _likely_extras(arrays)
                return cls(arrays | {"extras": extras})
        except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{origin} is not a whole index: {error}") from None

    def shared_through(self, folder: Path) -> Index:
        """The same index, which pickles as the path of its files."""
        for name, values in self._arrays.items():
            np.save(folder / f"{name}.npy", values)
        return _mapped(folder)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_mapped, (self._folder,)) if self._folder else (Index, (self._arrays,))


def _by_object(values: NDArray[Any], sample_ends: NDArray[Any]) -> NDArray[Any]:
    totals: NDArray[Any] = np.concatenate([[0], values.cumsum()])[sample_ends]
    return np.diff(totals, prepend=0)


def _likely_extras(arrays: dict[str, NDArray[Any]]) -> NDArray[Any]:
    """For an index that did not record them: what no framing could explain."""
    counts = np.diff(arrays["sample_ends"], prepend=0)
    rest = arrays["sizes"] - _by_object(arrays["lengths"], arrays["sample_ends"])
    each = rest // np.maximum(counts, 1) - _TAR_FRAMING
    has_more = rest > 2 * _TAR_FRAMING * counts + _TAR_ENDING  # long names double the framing
    return np.repeat(np.where(has_more, each, 0), counts)


def _mapped(folder: Path) -> Index:
    # asarray drops np.memmap's slow indexing and keeps the mapping.
    arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in _ARRAYS}
    return Index(arrays, folder)


class IndexBuilder:
    def __init__(self) -> None:
        self._columns: dict[str, array[int]] = {
            name: array(code) for name, code in _COLUMNS.items()
        }
        self._names, self._keys = bytearray(), bytearray()
        self._folders: dict[str, int] = {}
        self._folder_of = array("q")

    def __len__(self) -> int:
        return len(self._folder_of)

    def add(self, name: str, size: int, entries: Iterable[Entry]) -> None:
        columns = self._columns
        for entry in entries:
            self._keys += entry.key.encode(errors="replace")
            columns["key_ends"].append(len(self._keys))
            columns["offsets"].append(entry.offset)
            columns["lengths"].append(entry.length)
            columns["labels"].append(entry.label)
            columns["digests"].append(entry.digest)
            columns["extras"].append(entry.extra)
            folder = entry.key.rpartition("/")[0]
            self._folder_of.append(self._folders.setdefault(folder, len(self._folders)))
        try:
            self._names += name.encode()
        except UnicodeError:
            raise DataError(f"{name!r} cannot be an S3 key: its name is not UTF-8") from None
        columns["name_ends"].append(len(self._names))
        columns["sizes"].append(size)
        columns["sample_ends"].append(len(self))

    def finish(self) -> Index:
        arrays = {name: np.array(values, _COLUMNS[name]) for name, values in self._columns.items()}
        arrays["names"] = np.frombuffer(self._names, np.uint8)
        arrays["keys"] = np.frombuffer(self._keys, np.uint8)
        if len(self) and (arrays["labels"] == -1).all():
            arrays["labels"] = self._labels_from_folders()
        return Index(arrays)

    def _labels_from_folders(self) -> NDArray[np.int64]:
        """Folder names in order, as torchvision's ImageFolder has it. No folder, no label."""
        classes = [folder.rpartition("/")[2] for folder in self._folders]
        numbers = {name: number for number, name in enumerate(sorted(set(classes) - {""}))}
        by_folder = np.array([numbers.get(name, -1) for name in classes], np.int64)
        return by_folder[np.array(self._folder_of, np.int64)]
