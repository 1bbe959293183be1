"""A dataset's objects, and how many samples each holds. It is all that an audit needs."""

from __future__ import annotations

import functools
import io
import json
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...model.errors import DataError
from .formats.base import Count
from .remarks import Remarks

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
