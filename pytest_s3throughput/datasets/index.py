"""Every sample of a dataset: where it lies, and what it should be.

Flat arrays in a file that workers map, so that no worker has a copy of its own.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import mmap
import os
import re
import zipfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..backends.stores import FolderStore
from ..results.errors import DataError, StoreError
from ..results.versions import DATASETS
from .formats.base import Count, Entry, Part, Traits
from .names import NO_CLASS, Remarks, classes_of

# A dataset's objects, and how many samples each holds. It is all that an audit needs.

Arrays = dict[str, NDArray[Any]]
T = TypeVar("T", bound="Outline")
_OF_OBJECTS = ("names", "name_ends", "sizes", "sample_ends")


class Outline:
    """Objects are numbered from 0, and so are samples, object by object.

    Companions are the objects that hold no payload: captions, masks, labels and notes.
    """

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays
        self.sizes, self.sample_ends = arrays["sizes"], arrays["sample_ends"]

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
        """Of all samples, without and with their other parts. Compressed, if a shard is."""
        return self._about["least_bytes"], int(self.sizes.sum())

    def _bytes(self, blob: str, ends: str, number: int) -> bytes:
        start = self._arrays[ends][number - 1] if number else 0
        return self._arrays[blob][start : self._arrays[ends][number]].tobytes()

    def name(self, object_number: int) -> str:
        return self._bytes("names", "name_ends", object_number).decode()

    def companion(self, number: int) -> str:
        return self._bytes("companions", "companion_ends", number).decode()

    def files(self) -> Iterator[tuple[str, int]]:
        """The name and size of each object and companion."""
        for name, sizes in ((self.name, "sizes"), (self.companion, "companion_sizes")):
            yield from ((name(n), size) for n, size in enumerate(self._arrays[sizes].tolist()))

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
    def from_bytes(cls: type[T], data: bytes, origin: str) -> T:
        try:
            with np.load(io.BytesIO(data)) as stored:
                return cls(cls.completed(dict(stored)))
        except (ValueError, KeyError, OSError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"{origin} is not a whole index: {error}") from None

    @classmethod
    def completed(cls, stored: Arrays) -> Arrays:
        """Return this class's arrays, with defaults for those that format version 1 lacks.

        The archive may have other members, such as the version that the index cache adds.
        """
        empty = dict.fromkeys(("companion_ends", "companion_sizes"), np.zeros(0, np.int64))
        empty |= dict.fromkeys(("companions", "about"), np.zeros(0, np.uint8))
        optional = {name: stored.get(name, default) for name, default in empty.items()}
        return optional | {name: stored[name] for name in _OF_OBJECTS}


def as_array(about: object) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(about).encode(), np.uint8)


def encoded_name(name: str) -> bytes:
    try:
        return name.encode()
    except UnicodeError:
        raise DataError(f"{name!r} cannot be an S3 key: its name is not UTF-8") from None


def outline_of(shards: Sequence[tuple[str, int, Count]], remarks: Remarks) -> Outline:
    """From the name, size and count of each."""
    names = [encoded_name(name) for name, _, _ in shards]
    least = sum(min(count.least_bytes, size) for _, size, count in shards)
    arrays: Arrays = {
        "names": np.frombuffer(b"".join(names), np.uint8),
        "name_ends": np.cumsum([*map(len, names)]),
        "sizes": np.array([size for _, size, _ in shards], np.int64),
        "sample_ends": np.cumsum([count.samples for _, _, count in shards]),
        "about": as_array({"remarks": vars(remarks), "least_bytes": least}),
    }
    return Outline(Outline.completed(arrays))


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


# The indexes of sources' shards, kept on the local disk by the source's fingerprint.

_NAME = re.compile(r"[0-9a-f]{24}\.npz(\.[0-9a-f]{8}\.partial)?")
_ABOUT = "about.json"
"""A member of the archive. The first release wrote none."""


class IndexCache:
    def __init__(self, store: FolderStore) -> None:
        self.store = store

    def has(self, fingerprint: str) -> bool:
        path = self.store.root / f"{fingerprint}.npz"
        return os.path.isfile(path) and check_version(path, str(path)) == DATASETS.version

    def get(self, fingerprint: str, kind: type[T]) -> T | None:
        """None also for one that is damaged, or whose labels follow older rules."""
        name = f"{fingerprint}.npz"
        try:
            stored = self.store.read(name) or b""
        except StoreError:
            return None
        if check_version(io.BytesIO(stored), self.store.uri + name) < DATASETS.version:
            return None
        try:
            return kind.from_bytes(stored, name)
        except DataError:
            return None

    def put(self, fingerprint: str, index: Outline) -> None:
        buffer = io.BytesIO(index.to_bytes())
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.writestr(_ABOUT, json.dumps({"version": DATASETS.version}))
        self.store.write(f"{fingerprint}.npz", buffer.getvalue())

    def files(self) -> Iterator[Path]:
        """Only ours: the data folder may be one that holds the user's own `indexes`."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            for path in sorted(self.store.root.iterdir()):
                if _NAME.fullmatch(path.name) and path.is_file() and not path.is_symlink():
                    yield path


def check_version(file: Path | BinaryIO, origin: str) -> int:
    """Raises for a later one."""
    try:
        with zipfile.ZipFile(file) as archive:
            about = dict(json.loads(archive.read(_ABOUT)))
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, OSError):
        return 1
    DATASETS.read(about, origin)
    return int(about["version"])
