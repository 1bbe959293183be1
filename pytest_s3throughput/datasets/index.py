"""The index of a dataset: where each sample lies, and what it should be.

An index is a set of flat arrays. They are stored as an `.npz` archive, and shared with workers
through a mapped file, so that no worker has a copy of its own. A column of text is a blob of bytes
with a second array of where each item ends.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import mmap
import os
import re
import uuid
import zipfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..backends.stores import FolderStore
from ..results.errors import DataError, StoreError
from ..results.versions import DATASETS
from .names import NO_CLASS, classes_of
from .samples import Count, Entry, Part, Remarks, Traits

_TEXT_COLUMNS = {
    "names": "name_ends",
    "companions": "companion_ends",
    "keys": "key_ends",
    "parts": "part_ends",
}
"""Maps the blob of each text column to the array of its items' ends."""
_NUMBER_COLUMNS = (
    *_TEXT_COLUMNS.values(),
    *("sizes", "sample_ends", "companion_sizes"),
    *("offsets", "lengths", "labels", "digests", "extras", "traits"),
)
_ARRAYS = (*_TEXT_COLUMNS, *_NUMBER_COLUMNS, "about")
_TAR_FRAMING = 2048
"""The bytes that a tar spends on each sample's header, padding and label."""
_TAR_ENDING = 10240
"""The most bytes of padding at the end of a tar."""
_CACHED_NAME = re.compile(r"[0-9a-f]{24}\.npz(\.[0-9a-f]{8}\.partial)?")
_VERSION_MEMBER = "about.json"
"""This member of a cached index holds its format version. Version 1 lacks the member."""

Arrays = dict[str, NDArray[Any]]
_Places = dict[str, tuple[str, int, int]]
"""The type, length and offset of each array in a mapped file."""
OutlineT = TypeVar("OutlineT", bound="Outline")


class Outline:
    """A dataset's objects and how many samples each holds, which is all that an audit needs.

    Objects are numbered from 0, and so are samples, object by object. Companions are the objects
    that hold no payload: captions, masks, labels and notes.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.sizes = arrays["sizes"]
        self.sample_ends = arrays["sample_ends"]

    def __len__(self) -> int:
        return int(self.sample_ends[-1]) if self.objects else 0

    @property
    def objects(self) -> int:
        return len(self.sizes)

    @functools.cached_property
    def _about(self) -> dict[str, Any]:
        return dict(json.loads(self._arrays["about"].tobytes() or "{}"))

    @functools.cached_property
    def remarks(self) -> Remarks:
        return Remarks(**self._about.get("remarks", {}))

    @functools.cached_property
    def stored_bytes(self) -> tuple[int, int]:
        """Return the stored size of all samples, without and then with their other fields."""
        return self._about["least_bytes"], int(self.sizes.sum())

    def _item(self, column: str, number: int) -> bytes:
        ends = self._arrays[_TEXT_COLUMNS[column]]
        start = ends[number - 1] if number else 0
        return self._arrays[column][start : ends[number]].tobytes()

    def name(self, object_number: int) -> str:
        return self._item("names", object_number).decode()

    def companion(self, number: int) -> str:
        return self._item("companions", number).decode()

    def files(self) -> Iterator[tuple[str, int]]:
        """Yield the name and size of each object, and then of each companion."""
        for number, size in enumerate(self.sizes.tolist()):
            yield self.name(number), size
        for number, size in enumerate(self._arrays["companion_sizes"].tolist()):
            yield self.companion(number), size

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
    def from_bytes(cls: type[OutlineT], data: bytes, origin: str) -> OutlineT:
        try:
            with np.load(io.BytesIO(data)) as stored:
                arrays = {name: stored[name] for name in _ARRAYS if name in stored}
            return cls(_with_arrays_of_version_2(arrays))
        except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{origin} is not a whole index: {error}") from None


class Index(Outline):
    """An outline that also has an entry for each sample, as the built-in loader needs."""

    def __init__(self, arrays: Arrays, mapping: tuple[Path, _Places] | None = None) -> None:
        super().__init__(arrays)
        self._mapping = mapping
        self.lengths = arrays["lengths"]
        self.extras = arrays["extras"]

    @functools.cached_property
    def payload_bytes(self) -> int:
        return int(self.lengths.sum())

    @functools.cached_property
    def stored_bytes(self) -> tuple[int, int]:
        payload = _sum_by_object(self.lengths, self.sample_ends)
        whole = payload + _sum_by_object(self.extras, self.sample_ends)
        # A compressed shard is smaller than its samples, and its payloads shrink in proportion.
        stored = whole if self._about.get("is_loose") else np.minimum(whole, self.sizes)
        return round((payload * (stored / np.maximum(whole, 1))).sum()), int(stored.sum())

    @functools.cached_property
    def _traits(self) -> list[Traits]:
        # Format version 1 stored no traits, and read only the column `image` of a table.
        stored = self._about.get("traits", [Traits(column="image")])
        return [Traits(*rest)._replace(shape=tuple(shape)) for *rest, shape in stored]

    def key(self, sample: int) -> str:
        return self._item("keys", sample).decode()

    def entry(self, sample: int, with_parts: bool = False) -> Entry:
        arrays = self._arrays
        parts = self._item("parts", sample) if with_parts else b""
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

    def shared_through(self, folder: Path) -> Index:
        """Return the same index, mapped from a file in `folder`, so that it pickles as a path.

        All the arrays share one file, since each map takes a file descriptor.
        """
        path = folder / f"index-{uuid.uuid4().hex}"
        places: _Places = {}
        with open(path, "wb") as file:
            for name, values in self._arrays.items():
                places[name] = (values.dtype.str, len(values), file.tell())
                file.writelines([np.ascontiguousarray(values).data, bytes(-values.nbytes % 8)])
        return _mapped_index(path, places)

    def __reduce__(self) -> tuple[Any, ...]:
        return (_mapped_index, self._mapping) if self._mapping else (Index, (self._arrays,))


def _sum_by_object(values: NDArray[Any], sample_ends: NDArray[Any]) -> NDArray[Any]:
    totals: NDArray[Any] = np.concatenate([[0], values.cumsum()])[sample_ends]
    return np.diff(totals, prepend=0)


def _with_arrays_of_version_2(arrays: Arrays) -> Arrays:
    """Add the arrays that format version 1 lacks."""
    added = dict.fromkeys(("companion_ends", "companion_sizes"), np.zeros(0, np.int64))
    added |= dict.fromkeys(("companions", "parts", "about"), np.zeros(0, np.uint8))
    if "lengths" in arrays:  # An outline may have no columns of samples.
        added |= dict.fromkeys(("part_ends", "traits"), np.zeros(len(arrays["lengths"]), np.int64))
        if "extras" not in arrays:
            added["extras"] = _estimate_extras(arrays)
    return added | arrays


def _estimate_extras(arrays: Arrays) -> NDArray[Any]:
    """Estimate what version 1 did not record, from the bytes that tar framing cannot explain."""
    counts = np.diff(arrays["sample_ends"], prepend=0)
    rest = arrays["sizes"] - _sum_by_object(arrays["lengths"], arrays["sample_ends"])
    per_sample = rest // np.maximum(counts, 1) - _TAR_FRAMING
    has_more = rest > 2 * _TAR_FRAMING * counts + _TAR_ENDING  # Long names double the framing.
    return np.repeat(np.where(has_more, per_sample, 0), counts)


def _mapped_index(path: Path, places: _Places) -> Index:
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays = {name: np.frombuffer(data, *place) for name, place in places.items()}
    return Index(arrays, (path, places))


class IndexBuilder:
    """Collects objects in order. Use `add` and `index`, or else `add_counted` and `outline`."""

    def __init__(self) -> None:
        self.remarks = Remarks()
        self.samples = 0
        self._least_bytes = 0
        self._columns = {name: array("Q" if name == "digests" else "q") for name in _NUMBER_COLUMNS}
        self._blobs = {name: bytearray() for name in _TEXT_COLUMNS}
        # These three give each distinct value a number, in the order of first appearance.
        self._traits: dict[Traits, int] = {}
        self._folders: dict[str, int] = {}
        self._class_names: dict[str, int] = {}
        self._folder_of_sample = array("q")
        self._class_of_sample = array("q")

    def _append(self, column: str, data: bytes) -> None:
        self._blobs[column] += data
        self._columns[_TEXT_COLUMNS[column]].append(len(self._blobs[column]))

    def add_companion(self, name: str, size: int) -> int:
        """Add an object that holds no payload, and return its number."""
        self._append("companions", _encode_name(name))
        self._columns["companion_sizes"].append(size)
        return len(self._columns["companion_sizes"]) - 1

    def add_counted(self, name: str, size: int, count: Count) -> None:
        """Add an object whose samples were only counted."""
        self._least_bytes += min(count.least_bytes, size)
        self.samples += count.samples
        self._end_object(name, size)

    def add(self, name: str, size: int, entries: Iterable[Entry]) -> None:
        """Add an object with the entries of its samples."""
        columns = self._columns
        for entry in entries:
            parts = json.dumps(entry.parts).encode() if entry.parts else b""
            self._append("keys", entry.key.encode(errors="replace"))
            self._append("parts", parts)
            columns["offsets"].append(entry.offset)
            columns["lengths"].append(entry.length)
            columns["digests"].append(entry.digest)
            columns["extras"].append(entry.extra)
            columns["traits"].append(_number_of(entry.traits, self._traits))
            if isinstance(entry.label, str):
                columns["labels"].append(-1)
                self._class_of_sample.append(_number_of(entry.label, self._class_names))
            else:
                columns["labels"].append(entry.label)
                self._class_of_sample.append(-1)
            self._folder_of_sample.append(_number_of(entry.key.rpartition("/")[0], self._folders))
            self.samples += 1
        self._end_object(name, size)

    def _end_object(self, name: str, size: int) -> None:
        self._append("names", _encode_name(name))
        self._columns["sizes"].append(size)
        self._columns["sample_ends"].append(self.samples)

    def outline(self) -> Outline:
        return Outline(self._arrays(least_bytes=self._least_bytes))

    def index(self, is_loose: bool) -> Index:
        """Finish the index. `is_loose` says that each object is one sample's payload."""
        arrays = self._arrays(traits=list(self._traits), is_loose=is_loose)
        arrays["labels"] = self._final_labels(arrays["labels"])
        return Index(arrays)

    def _arrays(self, **about: object) -> Arrays:
        arrays: Arrays = {
            name: np.array(column, column.typecode) for name, column in self._columns.items()
        }
        blobs = self._blobs | {
            "about": json.dumps({"remarks": vars(self.remarks)} | about).encode()
        }
        return arrays | {name: np.frombuffer(blob, np.uint8) for name, blob in blobs.items()}

    def _final_labels(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        """Number named classes alphabetically. Without any labels, take them from the folders."""
        if self._class_names:
            first = int(labels.max(initial=-1)) + 1
            order = {name: number for number, name in enumerate(sorted(self._class_names), first)}
            numbers = np.array([order[name] for name in self._class_names])
            classes = np.array(self._class_of_sample, np.int64)
            return np.where(classes < 0, labels, numbers[classes])
        if (labels == -1).all() and NO_CLASS not in self.remarks.notes:
            numbers = np.array(classes_of(self._folders), np.int64)
            return numbers[np.array(self._folder_of_sample, np.int64)]
        return labels


def _number_of(value: object, numbers: dict[Any, int]) -> int:
    return numbers.setdefault(value, len(numbers))


def _encode_name(name: str) -> bytes:
    try:
        return name.encode()
    except UnicodeError:
        raise DataError(f"{name!r} cannot be an S3 key: its name is not UTF-8") from None


class IndexCache:
    """The indexes and outlines of sources, kept on the local disk under their fingerprints."""

    def __init__(self, store: FolderStore) -> None:
        self.store = store

    def has(self, fingerprint: str) -> bool:
        path = self.store.root / f"{fingerprint}.npz"
        return os.path.isfile(path) and check_version(path, str(path)) == DATASETS.version

    def get(self, fingerprint: str, kind: type[OutlineT]) -> OutlineT | None:
        """Return the cached index, unless it is damaged or so old that its labels may be wrong."""
        if self.has(fingerprint):
            name = f"{fingerprint}.npz"
            with contextlib.suppress(StoreError, DataError):
                return kind.from_bytes(self.store.read(name) or b"", name)
        return None

    def put(self, fingerprint: str, index: Outline) -> None:
        buffer = io.BytesIO(index.to_bytes())
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(_VERSION_MEMBER, json.dumps({"version": DATASETS.version}))
        self.store.write(f"{fingerprint}.npz", buffer.getvalue())

    def files(self) -> Iterator[Path]:
        """Yield only our own files, since the data folder may hold the user's `indexes` too."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(self.store.root.iterdir()):
                if _CACHED_NAME.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                    yield path


def check_version(path: Path, origin: str) -> int:
    """Return the format version of a cached index, or raise if a later release wrote it."""
    try:
        with zipfile.ZipFile(path) as archive:
            about = dict(json.loads(archive.read(_VERSION_MEMBER)))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError):
        return 1
    DATASETS.read(about, origin)
    return int(about["version"])
